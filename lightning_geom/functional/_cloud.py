"""Distances and angles from one centred Gram matrix: the home of the delicate numerics.

`|x|^2 + |y|^2 - 2<x, y>` loses every digit under a large offset, and `arccos` of a cosine is 0 below
3e-4 rad in float32. So rows are centred first, angles come from distances and float64 norms, and the
pairs that still cancel are recomputed from the rows.
"""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from lightning_geom.functional._arithmetic import as_rows, chunk_length, full_precision, product_dtype, row_norms

Space = Literal["euclidean", "angle"]
SPACES: tuple[Space, Space] = ("euclidean", "angle")

# Up to this many rows, N x N matrices are built once and shared. Above it they never exist.
DENSE_ROWS = 2048
# A difference below this share of the squared norms that it came from has too few digits left.
CANCELLATION = {torch.float32: 1 / 32, torch.float64: 1e-8}
# The square of the cosine of half an angle, below which the angle is recomputed whatever the precision.
_NEAR_OPPOSITE = 1e-8
# Past this share of cancelled pairs, a float64 product is cheaper than redoing them one by one.
_REDO_SHARE = 1 / 128
_BLOCK_ELEMENTS = 1 << 22
# Rows are sums, in a layer or in the sketch, and so are off by more than one rounding.
_ROUNDINGS = 4


def centre(rows: Tensor, dtype: torch.dtype) -> Tensor:
    """Subtract the centroid. The second pass removes the first one's rounding error."""
    centred = rows.to(dtype) - rows.mean(0, dtype=dtype)
    return centred.sub_(centred.mean(0))


def _symmetric_product(rows: Tensor, block: int = 256) -> Tensor:
    """On a CPU, half of a wide product is spared. For narrow rows, mirroring would cost more than it saves."""
    if rows.device.type != "cpu" or rows.shape[1] < 2 * block:
        return rows @ rows.T
    products = rows.new_empty(len(rows), len(rows))
    for start in range(0, len(rows), block // 2):
        lower = rows[start:] @ rows[start : start + block // 2].T
        products[start : start + block // 2, start:] = lower.T
        products[start:, start : start + block // 2] = lower
    return products


class Sizes(NamedTuple):
    """Of each row, in the precision of the products: its squared distance to the centroid, and its norm."""

    spreads: Tensor
    norms: Tensor
    offsets: Tensor  # The norm less the mean norm, so that differences of norms keep their digits.

    def of(self, index: Tensor) -> "Sizes":
        return Sizes(*(part[index] for part in self))


def _chords(products: Tensor, first: Sizes, second: Sizes, space: Space) -> Tensor:
    """`d^2`, or `sin^2(t / 2) = (d^2 - (|x| - |y|)^2) / (4 |x| |y|)`."""
    squares = (first.spreads[..., None] + second.spreads[..., None, :]).sub_(products, alpha=2)
    if space == "euclidean":
        return squares
    gaps = first.offsets[..., None] - second.offsets[..., None, :]
    squares.addcmul_(gaps, gaps, value=-1)
    return squares.div_(torch.mul(4 * first.norms[..., None], second.norms[..., None, :], out=gaps))


def _from_chords(chords: Tensor, space: Space) -> Tensor:
    return chords.sqrt_() if space == "euclidean" else chords.sqrt_().asin_().mul_(2)


def _is_cancelled(least: Tensor, most: Tensor, floor: Tensor, space: Space) -> Tensor:
    """An angle also loses its digits near pi."""
    if space == "euclidean":
        return least < floor
    return (least < floor) | (most > 1 - floor.clamp(min=_NEAR_OPPOSITE))


class Cloud:
    """What follows from the products of centred rows. A `Stack` has one more axis in front of each tensor."""

    norms: Tensor
    spreads: Tensor  # Each row's squared distance to the centroid. Like the norms, in float64.
    products: Tensor
    dtype: torch.dtype
    least_angle: float  # Up to this, an angle may come from the rounding of parallel rows.

    def __len__(self) -> int:
        return self.norms.shape[-1]

    @property
    def dense(self) -> bool:
        return len(self) <= DENSE_ROWS

    @cached_property
    def radius(self) -> Tensor:
        """RMS distance to the centroid."""
        return self.spreads.mean(-1).sqrt()

    @cached_property
    def gram(self) -> Tensor:
        return self.products.double()

    def times_gram(self, vectors: Tensor) -> Tensor:
        """`vectors @ gram`, in float64."""
        return vectors @ self.gram

    @cached_property
    def gram_square(self) -> Tensor:
        """The sum of the squared entries of `gram`."""
        return torch.linalg.vector_norm(self.gram, dim=(-2, -1)).square()

    @property
    def may_have_nan(self) -> bool:
        """In its matrices."""
        return True

    def _sizes(self) -> Sizes:
        offsets = self.norms - self.norms.mean(-1, keepdim=True)
        # A zero row has no angles, which NaN passes on to all its pairs.
        return Sizes(
            *(part.to(self.dtype) for part in (self.spreads, self.norms.where(self.norms > 0, math.nan), offsets))
        )

    def _rough_matrix(self, space: Space) -> tuple[Tensor, Tensor]:
        """All distances or angles, and the rows in which some may have lost their digits. Nothing here waits."""
        sizes = self._sizes()
        chords = _chords(self.products, sizes, sizes, space)
        diagonal = chords.diagonal(dim1=-2, dim2=-1)
        if space == "euclidean":
            diagonal.fill_(math.inf)
            # Rows that are so close have about the same spread.
            bound, least, most = 3 * sizes.spreads, chords.amin(-1), diagonal
        else:
            diagonal.fill_(0.5)
            known = chords.nan_to_num(0.5) if self.may_have_nan else chords
            inverse, reach = (1 / sizes.norms).nan_to_num(0), (sizes.spreads / sizes.norms).nan_to_num(0)
            bound = (reach * inverse.amax(-1, keepdim=True) + inverse * reach.amax(-1, keepdim=True)) / 4
            least, most = known.amin(-1), known.amax(-1)
        doubtful = _is_cancelled(least, most, bound * CANCELLATION[self.dtype], space)
        diagonal.copy_(0 * (sizes.spreads if space == "euclidean" else sizes.norms))
        return _from_chords(chords, space), doubtful

    def matrix(self, space: Space) -> Tensor:
        """All N x N distances or angles. The result is shared: do not write to it."""
        raise NotImplementedError

    def blocks(self, space: Space) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield row numbers with their distances to all rows, a bounded number of rows at a time."""
        yield torch.arange(len(self), device=self.norms.device), self.matrix(space)


class Stack(Cloud):
    """Several dense clouds of equally many rows, computed together and with no wait for the device.

    It repairs nothing. `doubtful` says afterwards which clouds need that, and are to be computed again one by one.
    """

    def __init__(self, clouds: Sequence["PointCloud"]) -> None:
        self.dtype = torch.float64
        self.least_angle = max(cloud.least_angle for cloud in clouds)
        self._matrices: dict[Space, Tensor] = {}
        self.norms, self.spreads, self.products = (
            torch.stack([getattr(cloud, part) for cloud in clouds]) for part in ("norms", "spreads", "products")
        )
        self.doubtful = ~self.spreads.isfinite().all(-1)

    def matrix(self, space: Space) -> Tensor:
        if space not in self._matrices:
            self._matrices[space], rows = self._rough_matrix(space)
            self.doubtful = self.doubtful | rows.any(-1)
        return self._matrices[space]


class PointCloud(Cloud):
    """N points, with everything derived from them computed at most once. Use under `full_precision`."""

    def __init__(self, x: Tensor, name: str = "x", dtype: torch.dtype | None = None) -> None:
        """`dtype` is the precision of products of rows. By default it depends on their size."""
        self.rows = as_rows(x, name)
        self.least_angle = _ROUNDINGS * torch.finfo(self.rows.dtype).eps
        self._matrices: dict[Space, Tensor] = {}
        if dtype is not None:
            self.dtype = dtype

    def __len__(self) -> int:
        return self.rows.shape[0]

    @cached_property
    def norms(self) -> Tensor:  # type: ignore[override]
        return row_norms(self.rows)

    @cached_property
    def finite(self) -> bool:
        return bool(self.norms.isfinite().all())

    @cached_property
    def may_have_nan(self) -> bool:
        return not self.finite or bool((self.norms == 0).any())

    @cached_property
    def dtype(self) -> torch.dtype:  # type: ignore[override]
        # Outside this range, squares overflow or underflow float32.
        ordinary = len(self) > 0 and 1e-10 < float(self.norms.max()) < 1e15
        return product_dtype(self.rows) if ordinary else torch.float64

    @cached_property
    def centred(self) -> Tensor:
        return centre(self.rows, self.dtype)

    @cached_property
    def spreads(self) -> Tensor:  # type: ignore[override]
        return row_norms(self.centred).square_()

    @cached_property
    def products(self) -> Tensor:  # type: ignore[override]
        return _symmetric_product(self.centred)

    @property
    def is_narrow(self) -> bool:
        """Whether it is less work to go through the rows than through the Gram matrix."""
        return not self.dense or 2 * self.rows.shape[1] <= len(self)

    def times_gram(self, vectors: Tensor) -> Tensor:
        if not self.is_narrow:
            return super().times_gram(vectors)
        rows = self.centred.double()
        return vectors @ rows @ rows.T

    @cached_property
    def gram_square(self) -> Tensor:
        return covariance_square(self, self) if self.is_narrow else row_norms(self.products).square().sum()

    def _forget(self, *derived: str) -> None:
        for name in derived:
            self.__dict__.pop(name, None)

    def keep_only_products(self) -> None:
        """Free the centred copy of the rows, which a `Stack` does not need."""
        _ = self.spreads, self.products
        self._forget("centred")

    def matrix(self, space: Space) -> Tensor:
        if space not in self._matrices:
            self._matrices[space] = self._repaired_matrix(space)
        return self._matrices[space]

    def _repaired_matrix(self, space: Space) -> Tensor:
        if not self.finite or len(self) == 0:
            return self.norms.new_full((len(self), len(self)), math.nan)
        values, doubtful = self._rough_matrix(space)
        (rows,) = doubtful.nonzero(as_tuple=True)
        if len(rows):
            row, column = self._cancelled(rows, self._own_chords(rows, self.products[rows], space), space)
            if self._takes_float64(len(row) // 2, values.numel()):
                return self._repaired_matrix(space)
            # Both rows of a cancelled pair are doubtful, so each pair is here twice.
            first, second = rows[row][rows[row] < column], column[rows[row] < column]
            values[first, second] = values[second, first] = self.between(first, second, space).to(values.dtype)
        return values

    def blocks(self, space: Space, index: Tensor | None = None) -> Iterator[tuple[Tensor, Tensor]]:
        if self.dense and index is None:
            yield from super().blocks(space)
            return
        if index is None:
            index = torch.arange(len(self), device=self.rows.device)
        for part in index.split(max(64, _BLOCK_ELEMENTS // max(1, len(self)))):
            yield part, self._block(part, space)

    def _own_chords(self, own: Tensor, products: Tensor, space: Space) -> Tensor:
        sizes = self._sizes()
        return _chords(products, sizes.of(own), sizes, space)

    def _cancelled(self, own: Tensor, chords: Tensor, space: Space) -> tuple[Tensor, ...]:
        """The places in `chords` that have lost their digits."""
        sizes = self._sizes()
        floor = (sizes.spreads[own, None] + sizes.spreads).mul_(CANCELLATION[self.dtype])
        if space == "angle":
            floor.div_(4 * sizes.norms[own, None] * sizes.norms)
        return _is_cancelled(chords, chords, floor, space).scatter_(1, own[:, None], False).nonzero(as_tuple=True)

    def _takes_float64(self, cancelled: int, pairs: int) -> bool:
        """Switch to float64 products if that is cheaper than the repair."""
        if self.dtype == torch.float64 or cancelled <= _REDO_SHARE * pairs:
            return False
        self.dtype = torch.float64
        self._forget("centred", "spreads", "products", "gram", "gram_square", "radius")
        return True

    def _block(self, own: Tensor, space: Space) -> Tensor:
        if not self.finite:
            return self.norms.new_full((len(own), len(self)), math.nan)
        chords = self._own_chords(own, self.centred[own] @ self.centred.T, space)
        row, column = self._cancelled(own, chords, space)
        if self._takes_float64(len(row), chords.numel()):
            return self._block(own, space)
        itself = own[:, None]
        values = _from_chords(chords.scatter_(1, itself, 0 * chords.gather(1, itself)), space).double()
        values[row, column] = self.between(own[row], column, space)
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


def covariance_square(a: PointCloud, b: PointCloud) -> Tensor:
    """The sum of the squared entries of `a.T @ b` for centred rows, which is that of `a.gram * b.gram`."""
    total = a.norms.new_zeros(())
    dtype = torch.promote_types(a.dtype, b.dtype) if a.dense else torch.float64
    for x in a.centred.split(DENSE_ROWS, 1):
        for y in b.centred.split(DENSE_ROWS, 1):
            cross = total.new_zeros(x.shape[1], y.shape[1])
            for left, right in zip(x.split(DENSE_ROWS), y.split(DENSE_ROWS), strict=True):
                cross += left.to(dtype).T @ right.to(dtype)
            total += cross.square_().sum()
    return total


@full_precision()
def pairwise_distances(x: Tensor) -> Tensor:
    """Euclidean distances between all rows.

    `x` has shape (N, ...) and is flattened. The result is N x N, in float32 unless `x` is float64.
    Duplicate rows are at distance exactly 0. A NaN or infinite entry makes the whole result NaN.

    Examples:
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

    Examples:
        >>> pairwise_angles(torch.tensor([[1.0, 0.0], [0.0, 2.0]]))
        tensor([[0.0000, 1.5708],
                [1.5708, 0.0000]])
    """
    cloud = PointCloud(x)
    return cloud.matrix("angle").to(cloud.rows.dtype)
