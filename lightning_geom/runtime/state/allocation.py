"""Keeping a trial pass within the memory limit, before anything is known of the model's sizes.

A trial pass goes on to the loss, and a language model's logits alone may take gigabytes. Only their shape matters
there. So a result that is too large is replaced by a placeholder of that shape, which takes no memory, and so is
everything that is computed from one.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from lightning_geom.runtime.state.bounds import operation_name
from lightning_geom.runtime.state.tensors import ByStorage, operands, written

# An operation's input and output are alive together, and often one more tensor of that size.
LIVE_TENSORS = 3
# Below this, a trial is cheap, and the estimate of the whole measurement gives the better message.
_ALWAYS_ALLOWED_BYTES = 16 * 2**20


def _on_meta(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


def _product_size(left: Tensor, right: Tensor, *_: Any) -> int:
    return left.shape[:-1].numel() * right.shape[-1]


def _convolution_size(x: Tensor, weight: Tensor, _: Any, stride: list[int], *others: Any) -> int:
    _, _, is_transposed, _, groups = others
    positions = x.numel() // max(1, x.shape[1])
    if is_transposed:
        return int(positions * weight.shape[1] * groups * math.prod(stride))
    return positions * len(weight) // math.prod(stride)


def _upsampled_size(x: Tensor, size: list[int], *_: Any) -> int:
    return x.shape[:2].numel() * math.prod(size)


# The operations whose result can be many times their input, each with about the number of entries that it gives.
_RESULT_SIZES: dict[str, Callable[..., int]] = {
    **dict.fromkeys(("mm", "bmm"), _product_size),
    **dict.fromkeys(("addmm", "baddbmm"), lambda _, *factors: _product_size(*factors)),
    **dict.fromkeys(("upsample_nearest2d", "upsample_bilinear2d", "upsample_bicubic2d"), _upsampled_size),
    **dict.fromkeys(("upsample_nearest3d", "upsample_trilinear3d"), _upsampled_size),
    "convolution": _convolution_size,
}


class AllocationLimit:
    """Decides which operations of a pass are skipped, so that it fits in `max_bytes`, and stands in for them."""

    def __init__(self, max_bytes: float) -> None:
        self._largest = max(max_bytes / LIVE_TENSORS, _ALWAYS_ALLOWED_BYTES)
        self._placeholders: ByStorage[bool] = ByStorage()

    def is_placeholder(self, tensor: Tensor) -> bool:
        return bool(self._placeholders.get(tensor))

    def skips(self, operation: Any, args: Any, kwargs: dict[str, Any]) -> bool:
        name = operation_name(operation)
        if len(self._placeholders) and any(map(self.is_placeholder, operands([*args, *kwargs.values()]))):
            return not getattr(operation, "is_view", False) and name != "_local_scalar_dense"
        if name not in _RESULT_SIZES or any(x.is_nested or hasattr(x, "placements") for x in operands(args)):
            return False
        return bool(_RESULT_SIZES[name](*args) * args[0].itemsize > self._largest)

    def _placeholder(self, device: torch.device, like: Tensor) -> Tensor:
        single = torch.zeros((), dtype=like.dtype, device=device)
        self._placeholders[single] = True
        return single.expand(like.shape)

    def stand_in(self, operation: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Return what `operation` would, with a placeholder for each tensor."""
        for changed in written(operation, args, kwargs):
            self._placeholders[changed] = True
            return changed
        device = kwargs.get("device") or max(operands([*args, *kwargs.values()]), key=Tensor.dim).device
        args, kwargs = tree_map_only(Tensor, _on_meta, (args, kwargs))
        if "device" in kwargs:
            kwargs["device"] = torch.device("meta")
        return tree_map_only(Tensor, partial(self._placeholder, device), operation(*args, **kwargs))
