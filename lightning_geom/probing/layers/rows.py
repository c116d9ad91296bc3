"""Collecting each layer's rows during a pass, and bringing them to the ranks that need them."""

from collections import defaultdict
from collections.abc import Collection, Mapping

import torch
from torch import Tensor

from lightning_geom.probing.layers.sketch import Sketch
from lightning_geom.probing.layers.taps import Tap
from lightning_geom.probing.ranks.group import Ranks

Readers = Mapping[str, Collection[int]]  # By layer, the ranks that need its rows.


def stored_width(tap: Tap, sketch: Sketch | None) -> int:
    return tap.width if sketch is None else min(tap.width, sketch.width)


class RowStore:
    """A layer that this rank reads has a whole matrix. Of the others it keeps only the rows that it computes."""

    def __init__(
        self, taps: list[Tap], count: int, sketch: Sketch | None, readers: Readers, ranks: Ranks, device: torch.device
    ) -> None:
        self._taps, self._count, self._sketch = taps, count, sketch
        self._readers, self._ranks, self._device = readers, ranks, device
        self._pieces: dict[str, list[tuple[int, Tensor]]] = defaultdict(list)
        self.whole = {tap.name: self._new(tap, count) for tap in taps if ranks.rank in readers[tap.name]}
        if ranks.world_size > 1:  # Each rank fills its own rows, so a sum joins them.
            for rows in self.whole.values():
                rows.zero_()

    def _new(self, tap: Tap, count: int) -> Tensor:
        return torch.empty(count, stored_width(tap, self._sketch), dtype=tap.dtype, device=self._device)

    def add(self, tap: Tap, first: int, rows: Tensor) -> None:
        if tap.name in self.whole:
            target = self.whole[tap.name][first : first + len(rows)]
        else:
            target = self._new(tap, len(rows))
            self._pieces[tap.name].append((first, target))
        if self._sketch is not None and tap.width > self._sketch.width:
            self._sketch.into(target, rows.to(self._device))
        else:
            target.copy_(rows)

    def exchange(self) -> None:
        """Call on all ranks, to fill `whole`."""
        sizes = {
            tap.name: self._count * stored_width(tap, self._sketch) * tap.dtype.itemsize
            for tap in self._taps
            if tap.name not in self.whole
        }
        # Taken before the ranks agree, so that none runs out of memory while the others wait.
        scratch = torch.empty(max(sizes.values(), default=0), dtype=torch.uint8, device=self._device)
        self._ranks.agree()
        for tap in self._taps:
            if (rows := self.whole.get(tap.name)) is None:
                rows = scratch[: sizes[tap.name]].zero_().view(tap.dtype).view(self._count, -1)
                for first, piece in self._pieces.pop(tap.name, ()):
                    rows[first : first + len(piece)] = piece
            self._ranks.sum(rows, self._readers[tap.name])
