"""Collectives that refuse what NCCL refuses. gloo carries the bytes."""

from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import torch
import torch.distributed as dist
from lightning.pytorch.strategies import DDPStrategy
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_map_only

from tests.pretended.placement import is_on_device, put_on_device, tensors_in

_COLLECTIVES = ("all_reduce", "reduce", "broadcast", "scatter", "gather", "all_gather", "all_gather_into_tensor")


def _refusing(collective, calls):
    def call(*args, **kwargs):
        given = tensors_in([args, kwargs])
        for tensor in given:
            if not is_on_device(tensor):
                raise RuntimeError("No backend type associated with device type cpu")
            if not tensor.is_contiguous():
                raise ValueError("Tensors must be contiguous")
            if tensor.dtype == torch.int16:
                raise TypeError("Input tensor data type is not supported for NCCL process group: Short")
        calls.append(collective.__name__)
        # gloo works in threads of its own, which cannot write to a tensor from inference mode.
        with torch.inference_mode(False):
            args, kwargs = tree_map_only(torch.Tensor, torch.clone, (args, kwargs))
            collective(*args, **kwargs)
        for tensor, result in zip(given, tensors_in([args, kwargs]), strict=True):
            tensor.detach().copy_(result)

    return call


def _as_tensor(storage):
    with torch._C.DisableTorchFunction():
        return torch.empty(0, dtype=torch.uint8).set_(storage)


def _location_tag(storage):
    return "cuda:0" if is_on_device(_as_tensor(storage)) else "cpu"


def _to_device(storage, *, device):
    assert device.type == "cuda"
    put_on_device(_as_tensor(storage))
    return storage


@contextmanager
def pretended_nccl():
    """Inside, the backend calls itself NCCL, so that Lightning evaluates in inference mode. Yields the calls made."""
    calls, barrier = [], dist.barrier
    with ExitStack() as stack:
        for name in _COLLECTIVES:
            stack.enter_context(patch.object(dist, name, _refusing(getattr(dist, name), calls)))
        stack.enter_context(patch.object(dist, "get_backend", lambda *_: "nccl"))
        stack.enter_context(patch.object(dist, "barrier", lambda *_, **__: barrier()))
        # What ranks send is serialised by torch, which must take the pretended device's storages for real ones.
        stack.enter_context(patch("torch.serialization.location_tag", _location_tag))
        stack.enter_context(patch.object(torch.UntypedStorage, "to", _to_device))
        yield calls


class PretendedDDP(DDPStrategy):
    """Without `device_ids`, DDP needs no CUDA stream. The process group must have been started, with gloo."""

    def _setup_model(self, model):
        return DistributedDataParallel(model)
