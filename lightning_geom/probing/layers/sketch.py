"""A one-pass random projection of wide layers: fixed random signs, folded into buckets."""

import torch
from torch import Tensor

from lightning_geom.functional._arithmetic import seeded

_MANY_FOLDS = 6


class Sketch:
    """Maps rows to `width` columns, keeping distances and angles in expectation. It depends on `seed` alone."""

    def __init__(self, width: int, seed: int) -> None:
        self.width, self.seed = width, seed
        # An even number of buckets would line up with the spatial grid.
        self._buckets = width - (width % 2 == 0)
        self._signs = torch.empty(0)

    def _signs_for(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        if len(self._signs) < x.shape[1]:
            # A longer draw starts with the shorter one, so layers share a single vector.
            bits = torch.randint(2, (x.shape[1],), generator=seeded("sketch", self.seed), device="cpu")
            self._signs = bits * 2 - 1
        self._signs = self._signs.to(x.device, dtype)
        return self._signs[: x.shape[1]]

    def into(self, out: Tensor, x: Tensor) -> Tensor:
        """Write the sketch of `x` to `out`."""
        signs, k = self._signs_for(x, out.dtype), self._buckets
        whole = x.shape[1] // k * k
        out[:, k:] = 0
        if x.is_cpu and whole < _MANY_FOLDS * k:
            torch.mul(x[:, :k], signs[:k], out=out[:, :k])
            for start in range(k, whole, k):
                out[:, :k].addcmul_(x[:, start : start + k], signs[start : start + k])
        else:
            # One kernel for many folds, a few rows at a time to bound the temporary.
            step = max(1, (1 << (20 if x.is_cpu else 26)) // whole)
            for rows, target in zip(x.split(step), out.split(step), strict=True):
                target[:, :k] = (rows[:, :whole] * signs[:whole]).view(len(rows), -1, k).sum(1)
        out[:, : x.shape[1] - whole].addcmul_(x[:, whole:], signs[whole:])
        return out
