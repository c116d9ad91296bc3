"""Measuring with other weights than the model's current ones: earlier ones, or the paper's random ones."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from lightning_geom.functional._arithmetic import seeded
from lightning_geom.runtime.state.tensors import local_part

Weights = dict[str, Tensor]


def _local(tensor: Tensor) -> Tensor:
    """Return this rank's part of a tensor, outside autograd's version counting."""
    return local_part(tensor).data


def _named_tensors(model: nn.Module, prefix: str = "") -> dict[str, Tensor]:
    named = chain(model.named_parameters(prefix), model.named_buffers(prefix))
    return {name: tensor for name, tensor in named if not is_lazy(tensor)}


def copy_weights(model: nn.Module, prefix: str = "") -> Weights:
    """Return a copy of the parameters and buffers, in host memory."""
    return {name: _local(tensor).to("cpu", copy=True) for name, tensor in _named_tensors(model, prefix).items()}


def load_weights(model: nn.Module, weights: Weights) -> None:
    """Load what `copy_weights` gave. Use inside `scratch_weights`."""
    for name, tensor in _named_tensors(model).items():
        if name in weights:
            if _local(tensor).shape != weights[name].shape:  # Quantisation observers resize their buffers.
                tensor.data = weights[name].to(tensor.device, copy=True)
            _local(tensor).copy_(weights[name])


@contextmanager
def scratch_weights(model: nn.Module, sharded: bool) -> Iterator[None]:
    """Undo, on leaving, whatever is written to parameters and buffers inside."""
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        for tensor in _named_tensors(model).values():
            if sharded and isinstance(tensor, nn.Parameter):
                # FSDP holds views of this storage, so it must be written in place.
                stack.callback(_local(tensor).copy_, _local(tensor).to("cpu", copy=True))
            else:
                stack.callback(setattr, tensor, "data", tensor.data)
                tensor.data = tensor.data.clone()
        yield


def _is_normalisation(module: nn.Module) -> bool:
    """Return whether a module is a normalisation layer. Its name alone does not tell: `NormedLinear` is not one."""
    if hasattr(module, "normalized_shape"):
        return True
    is_matrix = (sum(size > 1 for size in p.shape) > 1 for p in module.parameters(recurse=False) if not is_lazy(p))
    mixes_features = isinstance(module, nn.Linear | nn.modules.conv._ConvNd) or any(is_matrix)
    return not mixes_features and any("norm" in kind.__name__.lower() for kind in type(module).__mro__)


def _output_width(module: nn.Module, weight: Tensor) -> int:
    if hasattr(module, "out_channels"):
        return int(module.out_channels) * math.prod(weight.shape[2:])  # type: ignore[arg-type]
    # Tables, learned tokens and GPT-2's `Conv1D` keep the output axis last.
    last = isinstance(module, nn.Embedding | nn.EmbeddingBag) or weight.ndim > 2 or hasattr(module, "nf")
    return weight.shape[-1 if last else 0]


def _assign(parameter: Any, value: Tensor) -> None:
    if hasattr(parameter, "to_local"):
        from torch.distributed.tensor import distribute_tensor

        value = distribute_tensor(value, parameter.device_mesh, parameter.placements).to_local()
    _local(parameter).copy_(value)


@torch.no_grad()
def init_gaussian(model: nn.Module, gain: float = 1.0, seed: int = 0) -> None:
    """Give `model` the paper's random weights, in place.

    Weights are drawn from `N(0, gain / m)`, where m is the output width (channels times kernel area for
    a convolution). Biases become 0 and normalisation layers are reset. The global generator is not used.

    Examples:
        >>> layer = nn.Linear(1000, 400)
        >>> init_gaussian(layer)
        >>> round(400 * layer.weight.var().item(), 1)
        1.0
    """
    if not gain > 0:
        raise ValueError(f"`gain` must be positive, got {gain!r}.")
    generator = seeded("weights", seed)
    for module in model.modules():
        is_norm = _is_normalisation(module)
        if hasattr(module, "reset_running_stats"):
            module.reset_running_stats()  # type: ignore[operator]
        for name, parameter in module.named_parameters(recurse=False):
            if is_lazy(parameter) or not parameter.is_floating_point():
                continue
            if "bias" in name or (is_norm and name == "beta"):
                _local(parameter).zero_()
            elif is_norm:
                _local(parameter).fill_(1)
            elif isinstance(module, nn.PReLU):
                _local(parameter).fill_(module.init)
            elif parameter.ndim > 1:
                drawn = torch.randn(parameter.shape, generator=generator, dtype=torch.float32, device="cpu")
                _assign(parameter, drawn.mul_(math.sqrt(gain / _output_width(module, parameter))))
