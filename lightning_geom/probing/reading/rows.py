"""Collecting each layer's rows during a pass, and bringing them to the ranks that need them."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

import torch
from torch import Tensor

from lightning_geom.probing.reading.layer_spec import LayerSpec
from lightning_geom.probing.reading.sketch import Sketch
from lightning_geom.runtime.ranks.group import Ranks

Destinations = Mapping[str, Collection[int]]  # By layer, the ranks that need its rows.


class RowStore:
    """The rows of one pass on one rank.

    Attributes:
        matrices: All rows of each layer that this rank needs. Of the others, it keeps only those that it computes.
    """

    def __init__(
        self,
        layers: Sequence[LayerSpec],
        count: int,
        sketch: Sketch | None,
        destinations: Destinations,
        ranks: Ranks,
        device: torch.device,
    ) -> None:
        self._layers = layers
        self._count = count
        self._sketch = sketch
        self._destinations = destinations
        self._ranks = ranks
        self._device = device
        self._pieces: dict[str, list[tuple[int, Tensor]]] = defaultdict(list)
        needed = [layer for layer in layers if ranks.rank in destinations[layer.name]]
        self.matrices = {layer.name: self._allocate(layer, count) for layer in needed}
        if ranks.world_size > 1:  # Each rank fills its own rows, so a sum joins them.
            for rows in self.matrices.values():
                rows.zero_()

    def _allocate(self, layer: LayerSpec, count: int) -> Tensor:
        return torch.empty(count, layer.stored_width(self._sketch), dtype=layer.dtype, device=self._device)

    def add(self, layer: LayerSpec, first: int, rows: Tensor) -> None:
        """Copy or sketch `rows`, the first of which has the number `first`."""
        if layer.name in self.matrices:
            target = self.matrices[layer.name][first : first + len(rows)]
        else:
            target = self._allocate(layer, len(rows))
            self._pieces[layer.name].append((first, target))
        if self._sketch is not None and layer.width > self._sketch.width:
            self._sketch.into(target, rows.to(self._device))
        else:
            target.copy_(rows)

    def exchange(self) -> None:
        """Fill `matrices` with the rows of all ranks. Every rank must call it."""
        sizes = {
            layer.name: self._count * layer.stored_width(self._sketch) * layer.dtype.itemsize
            for layer in self._layers
            if layer.name not in self.matrices
        }
        # Allocated before the ranks agree, so that none runs out of memory while the others wait.
        scratch = torch.empty(max(sizes.values(), default=0), dtype=torch.uint8, device=self._device)
        self._ranks.agree()
        for layer in self._layers:
            if (rows := self.matrices.get(layer.name)) is None:
                rows = scratch[: sizes[layer.name]].zero_().view(layer.dtype).view(self._count, -1)
                for first, piece in self._pieces.pop(layer.name, ()):
                    rows[first : first + len(piece)] = piece
            self._ranks.sum(rows, self._destinations[layer.name])
