"""The pairs that distortion statistics run over: all of them, or a seeded sample for a large set."""

from functools import cached_property

import torch
from torch import Tensor

from lightning_geom.functional._arithmetic import seeded
from lightning_geom.functional._cloud import DENSE_ROWS, Cloud, PointCloud, Space

MAX_PAIRS = DENSE_ROWS * (DENSE_ROWS - 1) // 2
# Rank statistics need a sort, so they read at most this many pairs.
RANKED_PAIRS = 1 << 15


class Pairs:
    """Pairs i < j of `count` rows, same-class pairs first.

    Past `MAX_PAIRS`, rows are shuffled into equal groups and the pairs inside groups are used. Every
    pair is then equally likely, and each group needs only its own small Gram matrix.
    """

    def __init__(self, count: int, codes: Tensor | None, device: torch.device, seed: int) -> None:
        self.seed = seed
        self.groups: Tensor | None = None
        size = count
        if count > DENSE_ROWS:
            size = count // -(-count // max(64, 2 * MAX_PAIRS // count))
            number = min(count // size, MAX_PAIRS // (size * (size - 1) // 2))
            shuffled = torch.randperm(count, generator=seeded("pairs", seed), device="cpu")
            self.groups = shuffled[: number * size].view(number, size).to(device)
        first, second = torch.triu_indices(size, size, 1, device=device)
        self._cells = first * size + second
        if self.groups is not None:
            starts = torch.arange(len(self.groups), device=device)[:, None] * size * size
            self._cells = (starts + self._cells).flatten()
            first, second = self.groups[:, first].flatten(), self.groups[:, second].flatten()
        # The order before sorting by class, so that labels do not change which pairs `sample` picks.
        self._natural = torch.arange(len(first), device=device)
        self.intra: int | None = None
        if codes is not None:
            other = codes[first] != codes[second]
            order = torch.cat([(~other).nonzero(), other.nonzero()]).flatten()
            self._cells, self._natural = self._cells[order], order
            self.intra = len(other) - int(other.sum())

    def __len__(self) -> int:
        return len(self._cells)

    def values(self, cloud: Cloud, space: Space) -> Tensor:
        """The distance or angle of each pair."""
        if self.groups is None or not isinstance(cloud, PointCloud):
            return cloud.matrix(space).flatten(-2).index_select(-1, self._cells)
        matrices = [PointCloud(cloud.rows[group]).matrix(space).double() for group in self.groups]
        values = torch.stack(matrices).take(self._cells)
        return values if cloud.finite else values.fill_(torch.nan)

    @cached_property
    def sample(self) -> Tensor:
        """Positions of at most `RANKED_PAIRS` pairs."""
        drawn = torch.randperm(len(self), generator=seeded("ranked", self.seed), device="cpu") < RANKED_PAIRS
        return drawn.to(self._natural.device)[self._natural].nonzero().flatten()
