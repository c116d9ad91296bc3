"""The search for boundary partners in a large set: upper tiles of class-sorted rows, never N x N."""

import math

import torch
from torch import Tensor

from lightning_geom.functional._arithmetic import row_norms

_TILE = {"cpu": 1024, "cuda": 8192}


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
        # A reduction without indices is several times faster, and few rows improve in later tiles.
        best = tile.amax(1) if self.largest else tile.amin(1)
        known = self.value[top : top + len(tile)]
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
