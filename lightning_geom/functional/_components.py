"""Principal components of one layer's rows, which the processes hold in parts."""

import torch
from torch import Tensor

from lightning_geom.functional._shards import Shard

WHITENED_COMPONENTS = 128
# Components with less than this fraction of the first one's variance are rounding errors.
_NEGLIGIBLE = 1e-8
# Those with less than this fraction of the mean variance are mostly noise, which whitening would set copies apart by.
_FAINT = 0.003
# Whitening shortens the rows of a large group of copies. Below this fraction of the usual length, a row is not
# stretched back, since their differences would be too.
_SHORT = 0.7


def _unit(rows: Tensor) -> Tensor:
    return rows / torch.linalg.vector_norm(rows, dim=1, keepdim=True).clamp(min=torch.finfo(rows.dtype).tiny)


class Directions:
    """A layer's rows, centred and scaled to unit length, with their principal axes.

    Attributes:
        axes: As columns, in ascending order of `squares`, the sum of squares along each.
    """

    def __init__(self, shard: Shard, rows: Tensor) -> None:
        self._shard = shard
        self._rows = rows
        self._centre = shard.total(lambda part: self._raw(part).sum(0)) / shard.count
        self._mean = shard.total(lambda part: _unit(self._raw(part) - self._centre).sum(0)) / shard.count

        def products(part: slice) -> Tensor:
            directions = self.at(part)
            return directions.T @ directions

        squares, self.axes = torch.linalg.eigh(shard.total(products))
        self.squares = squares.clamp(min=0)

    def _raw(self, part: slice | Tensor) -> Tensor:
        return self._rows[part].to(self._shard.device).double()

    def at(self, part: slice | Tensor) -> Tensor:
        """Return some of this process's rows, in float64 and with a mean of 0 over all."""
        return _unit(self._raw(part) - self._centre).sub_(self._mean)

    @property
    def whitened_width(self) -> int:
        """With too many components for the samples, whitening would put them all at one distance."""
        most = min(WHITENED_COMPONENTS, max(2, self._shard.count // 8))
        return min(most, int((self.squares > _NEGLIGIBLE * self.squares[-1]).sum()))

    def whitened(self, part: slice) -> Tensor:
        first = len(self.squares) - self.whitened_width
        squares = self.squares[first:] + _FAINT * self.squares[first:].mean()
        rows = self.at(part) @ (self.axes[:, first:] / squares.sqrt())
        usual = ((self.squares[first:] / squares).sum() / self._shard.count).sqrt()
        return rows / torch.linalg.vector_norm(rows, dim=1, keepdim=True).maximum(_SHORT * usual)


def joined_whitened(shard: Shard, layers: list[Directions]) -> Tensor:
    """Return this process's rows in the space in which copies are searched. Every layer counts equally there."""
    rows = torch.empty(
        len(shard.numbers), sum(layer.whitened_width for layer in layers), dtype=torch.float32, device="cpu"
    )
    for part in shard.chunks():
        rows[part] = torch.cat([layer.whitened(part) for layer in layers], 1)
    return rows
