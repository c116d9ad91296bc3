"""Distances and angles from one centred Gram matrix: the home of the delicate numerics.

`|x|^2 + |y|^2 - 2<x, y>` loses every digit under a large offset, and `arccos` of a cosine is 0 below
3e-4 rad in float32. So rows are centred first, angles come from distances and float64 norms, and the
pairs that still cancel are recomputed from the rows.
"""

import math
from collections.abc import Iterator
from functools import cached_property
from typing import Literal

import torch
from torch import Tensor

from lightning_geom.functional._arithmetic import as_rows, chunk_length, full_precision, product_dtype, row_norms

Space = Literal["euclidean", "angle"]
SPACES: tuple[Space, Space] = ("euclidean", "angle")

# Up to this many rows, N x N matrices are built once and shared. Above it they never exist.
DENSE_ROWS = 2048
# A difference below this share of the squared norms that it came from has too few digits left.
CANCELLATION = {torch.float32: 1 / 32, torch.float64: 1e-8}
# Past this share of cancelled pairs, a float64 product is cheaper than redoing them one by one.
_REDO_SHARE = 1 / 128
_BLOCK_ELEMENTS = 1 << 22


def centre(rows: Tensor, dtype: torch.dtype) -> Tensor:
    """Subtract the centroid. The second pass removes the first one's rounding error."""
    centred = rows.to(dtype) - rows.mean(0, dtype=dtype)
    return centred.sub_(centred.mean(0))


def _symmetric_product(rows: Tensor, block: int = 128) -> Tensor:
    gram = rows.new_empty(len(rows), len(rows), dtype=torch.float64)
    block = block if rows.device.type == "cpu" else max(1, len(rows))
    for start in range(0, len(rows), block):
        lower = rows[start:] @ rows[start : start + block].T
        gram[start : start + block, start:] = lower.T
        gram[start:, start : start + block] = lower
    return gram


class PointCloud:
    """N points, with everything derived from them computed at most once. Use under `full_precision`."""

    def __init__(self, x: Tensor, name: str = "x") -> None:
        self.rows = as_rows(x, name)
        self._matrices: dict[Space, Tensor] = {}

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def dense(self) -> bool:
        return len(self) <= DENSE_ROWS

    @cached_property
    def norms(self) -> Tensor:
        return row_norms(self.rows)

    @cached_property
    def finite(self) -> bool:
        return bool(self.norms.isfinite().all())

    @cached_property
    def dtype(self) -> torch.dtype:
        """The precision of products of rows."""
        # Outside this range, squares overflow or underflow float32.
        ordinary = len(self) > 0 and 1e-10 < float(self.norms.max()) < 1e15
        return product_dtype(self.rows) if ordinary else torch.float64

    @cached_property
    def centred(self) -> Tensor:
        return centre(self.rows, self.dtype)

    @cached_property
    def spreads(self) -> Tensor:
        """Squared distance of each row to the centroid."""
        return row_norms(self.centred).square_()

    @property
    def radius(self) -> Tensor:
        """RMS distance to the centroid."""
        return self.spreads.mean().sqrt()

    @cached_property
    def gram(self) -> Tensor:
        return _symmetric_product(self.centred)

    def _use_float64(self) -> None:
        self.dtype = torch.float64
        for derived in ("centred", "spreads", "gram"):
            self.__dict__.pop(derived, None)

    def matrix(self, space: Space) -> Tensor:
        """All N x N distances or angles in float64. The result is shared: do not write to it."""
        if space not in self._matrices:
            self._matrices[space] = self._block(None, space)
        return self._matrices[space]

    def blocks(self, space: Space, index: Tensor | None = None) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield row numbers with their distances to all rows, a bounded number of rows at a time."""
        if self.dense and index is None:
            yield torch.arange(len(self), device=self.rows.device), self.matrix(space)
            return
        if index is None:
            index = torch.arange(len(self), device=self.rows.device)
        for part in index.split(max(64, _BLOCK_ELEMENTS // max(1, len(self)))):
            yield part, self._block(part, space)

    def _block(self, index: Tensor | None, space: Space) -> Tensor:
        own = torch.arange(len(self), device=self.rows.device) if index is None else index
        if not self.finite:
            return self.norms.new_full((len(own), len(self)), math.nan)
        products = self.gram if index is None else (self.centred[index] @ self.centred.T).double()
        size = self.spreads[own, None] + self.spreads
        squares = torch.add(size, products, alpha=-2)
        floor = size.mul_(CANCELLATION[self.dtype])
        if space == "euclidean":
            cancelled = squares < floor
            values = squares.sqrt_()
        else:
            # These are 4|x||y| sin^2(t/2) and 4|x||y| cos^2(t/2).
            sine = squares.sub_((self.norms[own, None] - self.norms).square_())
            both = (4 * self.norms[own, None]) * self.norms
            cancelled = (torch.sub(both, sine).clamp_(max=sine) < floor) | (sine > both * (1 - 1e-8))
            values = sine.div_(both).sqrt_().asin_().mul_(2)
        diagonal = (torch.arange(len(own), device=own.device), own)
        values[diagonal] = 0
        cancelled[diagonal] = False
        if space == "angle" and bool((zero := self.norms == 0).any()):
            undefined = zero[own, None] | zero
            values.masked_fill_(undefined, math.nan)
            cancelled &= ~undefined
        if index is None:
            cancelled.triu_()
        row, column = cancelled.nonzero(as_tuple=True)
        if self.dtype == torch.float32 and len(row) > _REDO_SHARE * values.numel():
            self._use_float64()
            return self._block(index, space)
        values[row, column] = exact = self.between(own[row], column, space)
        if index is None:
            values[column, row] = exact
        return values

    def between(self, first: Tensor, second: Tensor, space: Space) -> Tensor:
        """Distances or angles of the listed pairs, straight from the rows in float64."""
        length = chunk_length(self.rows)
        parts = []
        for i, j in zip(first.split(length), second.split(length), strict=True):
            x, y = self.rows.index_select(0, i).double(), self.rows.index_select(0, j).double()
            if space == "euclidean":
                parts.append(x.sub_(y).norm(dim=1))
            else:
                x, y = x.div_(self.norms[i, None]), y.div_(self.norms[j, None])
                parts.append(2 * torch.atan2((x - y).norm(dim=1), x.add_(y).norm(dim=1)))
        return torch.cat(parts)


@full_precision()
def pairwise_distances(x: Tensor) -> Tensor:
    """Euclidean distances between all rows.

    `x` has shape (N, ...) and is flattened. The result is N x N, in float32 unless `x` is float64.
    Duplicate rows are at distance exactly 0. A NaN or infinite entry makes the whole result NaN.

    >>> pairwise_distances(torch.tensor([[0.0, 0.0], [3.0, 4.0]]))
    tensor([[0., 5.],
            [5., 0.]])
    """
    cloud = PointCloud(x)
    return cloud.matrix("euclidean").to(cloud.rows.dtype)


@full_precision()
def pairwise_angles(x: Tensor) -> Tensor:
    """Angles about the origin between all rows, in radians.

    Shapes are those of `pairwise_distances`. Angles with a zero row are NaN.

    >>> pairwise_angles(torch.tensor([[1.0, 0.0], [0.0, 2.0]]))
    tensor([[0.0000, 1.5708],
            [1.5708, 0.0000]])
    """
    cloud = PointCloud(x)
    return cloud.matrix("angle").to(cloud.rows.dtype)
