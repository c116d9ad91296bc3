"""Searches for partners in a large set of class-sorted rows, a tile at a time and never N x N."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from lightning_geom.functional._arithmetic import avoids_waits, row_norms

_TILE = {"cpu": 1024, "cuda": 4096}
_BAND_ELEMENTS = {"cpu": 1 << 24, "cuda": 1 << 26}


class _Extreme:
    """The largest or smallest squared distance seen so far for each row, and where it was."""

    def __init__(self, like: Tensor, largest: bool) -> None:
        self.largest = largest
        self.nothing = -math.inf if largest else math.inf
        self.value = torch.full_like(like, self.nothing)
        self.index = torch.full_like(like, -1, dtype=torch.long)

    def offer(self, tile: Tensor, top: int, left: int) -> None:
        self._offer_rows(tile, top, left)
        if top != left:
            self._offer_rows(tile.T, left, top)

    def _offer_rows(self, tile: Tensor, top: int, left: int) -> None:
        known = self.value[top : top + len(tile)]
        if avoids_waits(tile.device):
            best, column = tile.max(1) if self.largest else tile.min(1)
            improved, index = best > known if self.largest else best < known, self.index[top : top + len(tile)]
            torch.where(improved, column + left, index, out=index)
            torch.where(improved, best, known, out=known)
            return
        # A reduction without indices is several times faster, and few rows improve in later tiles.
        best = tile.amax(1) if self.largest else tile.amin(1)
        (better,) = (best > known if self.largest else best < known).nonzero(as_tuple=True)
        if len(better):
            rows = tile.index_select(0, better) if tile.is_contiguous() else tile.T.index_select(1, better).T
            self.index[top + better] = left + (rows.max(1) if self.largest else rows.min(1)).indices
            known[better] = best[better]


def search_partners(centred: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Farthest same-class and closest other-class row for centred rows sorted by label; -1 for none."""
    size = _TILE.get(centred.device.type, 1024)
    spreads = row_norms(centred).square_().to(centred.dtype)
    farthest, closest = _Extreme(spreads, largest=True), _Extreme(spreads, largest=False)
    starts = range(0, len(centred), size)
    spans = [(int(part[0]), int(part[-1])) for part in labels.split(size)]
    buffer = centred.new_empty(min(size, len(centred)) ** 2)
    for a, top in enumerate(starts):
        rows = centred[top : top + size] * -2
        for b, left in enumerate(starts[a:], a):
            columns = centred[left : left + size]
            tile = buffer[: len(rows) * len(columns)].view(len(rows), len(columns))
            torch.add(spreads[top : top + size, None], spreads[left : left + size], out=tile)
            tile.addmm_(rows, columns.T)
            if spans[a][1] < spans[b][0]:
                closest.offer(tile, top, left)
                continue
            if spans[a][0] != spans[b][1]:
                same = labels[top : top + size, None] == labels[left : left + size]
                closest.offer(tile.masked_fill(same, math.inf), top, left)
                tile.masked_fill_(same.logical_not_(), -math.inf)
            if a == b:
                tile.fill_diagonal_(-math.inf)
            farthest.offer(tile, top, left)
    return farthest.index, closest.index


def smallest(values: Tensor, count: int, offset: int = 0) -> Tensor:
    """Per row, the columns of the `count` smallest finite values, plus `offset`, filled up with -1."""
    found = values.topk(min(count, values.shape[1]), largest=False)
    index = (found.indices + offset).masked_fill_(found.values.isinf(), -1)
    return torch.nn.functional.pad(index, (0, count - index.shape[1]), value=-1)


def search_neighbours(centred: Tensor, labels: Tensor, rows: Tensor, count: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield parts of `rows` (ascending) with the rows that each is compared with, -1 for none.

    The columns are the farthest same-class row, then the `count` nearest same-class rows, then the `count`
    nearest other-class rows. `centred` is sorted by label, so class mates lie in a narrow band.
    """
    spreads = row_norms(centred).square_().to(centred.dtype)
    length = max(32, _BAND_ELEMENTS.get(centred.device.type, 1 << 24) // len(centred))
    buffer = centred.new_empty(min(length, len(rows)), len(centred))

    for part in rows.split(length):
        # A row's own norm shifts all its distances alike, so ranking does without it.
        block = torch.addmm(spreads, centred[part], centred.T, alpha=-2, out=buffer[: len(part)])
        left, right = (int(torch.searchsorted(labels, labels[part[k]], right=bool(k))) for k in (0, -1))
        band, same = block[:, left:right], labels[part, None] == labels[left:right]
        mates = same.scatter(1, part[:, None] - left, False)
        farthest = smallest(torch.where(mates, -band, math.inf), 1, left)
        intra = smallest(torch.where(mates, band, math.inf), count, left)
        band.masked_fill_(same, math.inf)
        yield part, torch.cat([farthest, intra, smallest(block, count)], 1)
