"""Turning each layer's tensor into a row of some hundred numbers, and each input into a hash."""

import math
from collections.abc import Callable, Sequence
from functools import reduce

import torch
from torch import Tensor, nn

from lightning_geom._errors import ProbeError
from lightning_geom.functional._arithmetic import full_precision, seeded
from lightning_geom.probing.reading.layer_spec import LayerSpec
from lightning_geom.probing.reading.points import sample_rows
from lightning_geom.probing.reading.pooling import as_real
from lightning_geom.probing.reading.sketch import Sketch
from lightning_geom.runtime.ranks.group import Ranks
from lightning_geom.runtime.state.screen import unjournaled

# A map is pooled to a grid that leaves at most this many features.
GRID_FEATURES = 768
_POOLS: dict[int, Callable[..., Tensor]] = {
    1: nn.functional.adaptive_avg_pool1d,
    2: nn.functional.adaptive_avg_pool2d,
    3: nn.functional.adaptive_avg_pool3d,
}
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int32}


def _has_positions(layer: LayerSpec, tensor: Tensor) -> bool:
    """Return whether a layer is a map or a set of patches that would otherwise be flattened."""
    return layer.pooling in (None, "auto") and layer.token_axis is None and 3 <= tensor.ndim <= 5


def _grid_rows(layer: LayerSpec, tensor: Tensor) -> Tensor:
    """Average a map over the cells of a coarse grid. That also gives images of any size the same width."""
    maps = tensor.movedim(layer.feature_axis or 1, 1).to(torch.promote_types(tensor.dtype, torch.float32))
    rank = maps.ndim - 2
    side = max(1, math.floor((GRID_FEATURES / maps.shape[1]) ** (1 / rank) + 1e-9))
    return _POOLS[rank](maps, [min(side, size) for size in maps.shape[2:]]).flatten(1)


class InputHasher:
    """Gives equal inputs one number, whatever their batch or their padding. The sums are exact, and wrap around."""

    def __init__(self) -> None:
        self._weights = torch.empty(0, dtype=torch.long, device="cpu")

    def _first_weights(self, count: int, device: torch.device) -> Tensor:
        if len(self._weights) < count:  # A longer draw starts with the shorter one.
            self._weights = torch.randint(1 << 61, (2 * count,), generator=seeded("hash"), device="cpu") * 2 + 1
        self._weights = self._weights.to(device)
        return self._weights[:count]

    def __call__(self, tensor: Tensor, mask: Tensor | None) -> Tensor:
        values = as_real(tensor).reshape(len(tensor), 1 if mask is None else tensor.shape[1], -1) + 0  # -0 becomes 0.
        bits = values.contiguous().view(_INTEGERS[values.element_size()])
        sums = (bits * self._first_weights(bits.shape[2], bits.device)).sum(2)
        if mask is None:
            return sums[:, 0]
        mask = mask.to(sums.device)
        places = self._first_weights(mask.shape[1] + 1, sums.device)[mask.cumsum(1)]
        return (sums * places * mask).sum(1)


class RowCollector:
    """Keeps the rows of one rank's samples in host memory.

    Args:
        own: The samples of each batch that this rank gets.
        most_features: Wider rows are sketched to this.
        scanned: The layer whose rows are also kept as a scan reads them, with its sketch.
        advance: Gets the number of samples of each batch that is done.

    Attributes:
        numbers: This rank's samples.
        rows: By layer.
        hashes: By input.
    """

    def __init__(
        self,
        own: Sequence[range],
        most_features: int,
        scanned: tuple[str, Sketch | None] | None,
        seed: int,
        advance: Callable[[int], object],
    ) -> None:
        self.numbers = torch.tensor([sample for samples in own for sample in samples], dtype=torch.long, device="cpu")
        self.rows: dict[str, Tensor] = {}
        self.hashes: dict[str, Tensor] = {}
        self.scanned_rows: Tensor | None = None
        self._sketch = Sketch(most_features, seed)
        self._scanned = scanned
        self._hash = InputHasher()
        self._advance = advance

    def _stored(self, store: Tensor | None, samples: range, rows: Tensor, sketch: Sketch | None = None) -> Tensor:
        """Return `store`, or a new one, with `rows` in the places of these samples."""
        if sketch is not None and rows.shape[1] > sketch.width:
            rows = sketch.into(rows.new_empty(len(rows), sketch.width), rows)
        if store is None:
            store = torch.zeros(len(self.numbers), *rows.shape[1:], dtype=rows.dtype, device="cpu")
        first, end = torch.searchsorted(self.numbers, self.numbers.new_tensor([samples.start, samples.stop])).tolist()
        if store.shape[1:] != rows.shape[1:]:
            raise ProbeError(
                f"Rows have {rows.shape[1]} features here, and {store.shape[1]} in other batches. Set `pooling`."
            )
        store[first:end] = rows[: end - first]
        return store

    def receive(self, samples: range, layer: LayerSpec, tensor: Tensor, mask: Tensor | None) -> None:
        if tensor.device.type == "mps":  # It lacks both uneven pooling and 64-bit products.
            tensor, mask = tensor.cpu(), None if mask is None else mask.cpu()
        name = layer.name
        is_scanned = self._scanned is not None and name == self._scanned[0]
        is_map = _has_positions(layer, tensor) and mask is None and not tensor.is_complex()
        # The user's `pooling` may run here.
        plain = sample_rows(layer, tensor, mask, len(samples)).to(layer.dtype) if is_scanned or not is_map else tensor
        with unjournaled(), full_precision():
            if self._scanned is not None and is_scanned:
                self.scanned_rows = self._stored(self.scanned_rows, samples, plain, self._scanned[1])
            rows = _grid_rows(layer, tensor) if is_map else plain
            self.rows[name] = self._stored(self.rows.get(name), samples, rows.float(), self._sketch)
            if layer.is_input:
                hashes = self._hash(tensor, mask).view(len(samples), -1)
                hashes = (hashes * torch.arange(1, 2 * hashes.shape[1], 2, device=hashes.device)).sum(1)
                self.hashes[name] = self._stored(self.hashes.get(name), samples, hashes)

    def joined_hashes(self) -> Tensor:
        """Return one number for all inputs of each sample."""
        return reduce(lambda joined, own: 3 * joined + own, self.hashes.values(), torch.zeros_like(self.numbers))

    def agree_on_widths(self, ranks: Ranks) -> None:
        """Give a rank that had no batch empty tensors of the first rank's shapes."""
        scanned = None if self.scanned_rows is None else self.scanned_rows[:0].clone()
        empty = ranks.broadcast(({name: rows[:0].clone() for name, rows in self.rows.items()}, scanned))
        if not len(self.numbers):
            self.rows, self.scanned_rows = empty

    def non_finite(self, names: Sequence[str]) -> dict[int, str]:
        """Return, by sample, the first of these layers at which its row is not finite."""
        found: dict[int, str] = {}
        for name in reversed(names):
            found |= dict.fromkeys(self.numbers[~self.rows[name].sum(1).isfinite()].tolist(), name)
        return found

    def finish_batch(self, samples: range) -> None:
        self._advance(len(samples))
