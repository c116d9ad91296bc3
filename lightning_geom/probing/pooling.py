"""From a layer's batch-first output to one row per sample."""

import inspect
from collections.abc import Callable

import torch
from torch import Tensor

from lightning_geom._errors import ProbeError

Pooling = str | Callable[..., Tensor] | None
TOKEN_POOLINGS = ("mean", "first_token", "last_token")
POOLINGS = ("auto", "flatten", *TOKEN_POOLINGS, "spatial_mean")


def _takes_mask(function: Callable[..., Tensor]) -> bool:
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # A built-in.
        return False
    return sum(p.default is p.empty or p.name == "mask" for p in parameters) > 1


def _pool_tokens(x: Tensor, mask: Tensor | None, pooling: str) -> Tensor:
    if mask is None:
        mask = torch.ones(x.shape[:2], dtype=torch.bool, device=x.device)
    if pooling == "mean":
        # Not a product with the mask: padding may hold NaN.
        x = x.to(torch.promote_types(x.dtype, torch.float32))
        return torch.where(mask[..., None], x, 0).sum(1) / mask.sum(1, keepdim=True).clamp(min=1)
    first = mask.byte().argmax(1)
    last = x.shape[1] - 1 - mask.flip(1).byte().argmax(1)
    return x[torch.arange(len(x), device=x.device), first if pooling == "first_token" else last]


def pool(x: Tensor, mask: Tensor | None, pooling: Pooling) -> Tensor:
    """With a `mask`, `x` is (samples, tokens, features)."""
    count = len(x)
    if callable(pooling):
        x = pooling(x, mask) if _takes_mask(pooling) else pooling(x)
        if not isinstance(x, Tensor) or x.ndim == 0 or len(x) != count:
            found = tuple(x.shape) if isinstance(x, Tensor) else type(x).__name__
            raise ProbeError(f"`pooling` must return a tensor of shape ({count}, ...), but it returned {found}.")
    elif pooling == "spatial_mean" and x.ndim > 2:
        x = x.flatten(2).mean(2, dtype=torch.promote_types(x.dtype, torch.float32))
    elif x.ndim == 3 and pooling in TOKEN_POOLINGS:
        x = _pool_tokens(x, mask, pooling)
    elif mask is not None and pooling in (None, "auto"):
        x = _pool_tokens(x, mask, "mean")
    return x.reshape(count, -1)
