"""Bringing all results from the device in one transfer, and sorting them into each layer's part of a snapshot."""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lightning_geom._errors import Note
from lightning_geom.functional._map import finished_map
from lightning_geom.functional._statistics import HISTOGRAM_BINS, Results, histograms
from lightning_geom.measurement.snapshot import Histogram, histogram_with
from lightning_geom.probing.reading.plan import Plan

Values = dict[tuple[Any, ...], Any]  # By kind and name: a tensor, and once fetched an array.


def result_values(results: dict[int, Results]) -> Values:
    """Return what a snapshot takes from the results of the quantity functions, which are given by their numbers."""
    values: Values = {}
    by_length = defaultdict(list)
    for number, found in results.items():
        values |= {("scalar", number, name): value for name, value in found.scalars.items()}
        values |= {("skipped", number, name): count for name, count in found.skipped.items()}
        if found.angle_map is not None:
            values["angles", number] = found.angle_map
        for name, distribution in found.distributions.items():
            values["histogram", number, name] = distribution
            by_length[distribution.shape[-1]].append(("histogram", number, name))
    for keys in by_length.values():
        values |= dict(zip(keys, histograms([values[key] for key in keys]).unbind(), strict=True))
    return values


@dataclass
class DeviceResults:
    """Results that are still on the device. Those of a stack have a row for each of its layers."""

    _entries: list[tuple[list[str], bool, Values]] = field(default_factory=list)

    def add(self, layer: str, values: Values) -> None:
        self._entries.append(([layer], False, values))

    def add_stack(self, layers: list[str], values: Values) -> None:
        self._entries.append((layers, True, values))

    def fetch(self) -> dict[str, Values]:
        """Return the values as arrays, by layer."""
        arrays = iter(fetch([v for *_, values in self._entries for v in values.values() if isinstance(v, Tensor)]))
        found: dict[str, Values] = defaultdict(dict)
        for layers, is_stack, values in self._entries:
            for key, value in values.items():
                array = next(arrays) if isinstance(value, Tensor) else np.asarray(value)
                for row, layer in enumerate(layers):
                    found[layer][key] = array[row] if is_stack and array.ndim else array
        return found


def fetch(tensors: list[Tensor]) -> list[NDArray[Any]]:
    """Return the tensors as arrays, with at most two transfers for each device and type among them."""
    groups = defaultdict(list)
    arrays: dict[int, NDArray[Any]] = {}
    for number, tensor in enumerate(tensors):
        groups[tensor.device, tensor.dtype, tensor.ndim == 0].append(number)
    for (_, dtype, are_scalars), numbers in groups.items():
        group = [tensors[number] for number in numbers]
        joined = (torch.stack(group) if are_scalars else torch.cat([tensor.flatten() for tensor in group])).detach()
        whole = (joined.float() if dtype == torch.bfloat16 else joined).cpu().numpy()
        parts = np.split(whole, np.cumsum([tensor.numel() for tensor in group])[:-1])
        arrays |= {number: part.reshape(tensors[number].shape) for number, part in zip(numbers, parts, strict=True)}
    return [arrays[number] for number in range(len(tensors))]


@dataclass
class LayerResult:
    """`radius` is 0 for a dead layer, and not finite if its activations are not."""

    radius: float
    scalars: dict[str, float] = field(default_factory=dict)
    skipped: dict[str, int] = field(default_factory=dict)
    histograms: dict[str, Histogram] = field(default_factory=dict)
    angle_map: NDArray[np.float64] | None = None
    map: NDArray[np.float32] | None = None
    token_cosine: float | None = None


def layer_result(values: Values) -> LayerResult:
    found = LayerResult(float(values["radius",]))
    for key in sorted((key for key in values if len(key) > 1), key=lambda key: key[1]):
        kind = key[0]
        value = values[key]
        if kind == "scalar":
            name = key[2]
            while name in found.scalars:  # A user's metric must not overwrite another quantity.
                name += "_own"
            found.scalars[name] = float(value)
            found.skipped[name] = int(values.get(("skipped", *key[1:]), 0))
        elif kind == "histogram" and value[:HISTOGRAM_BINS].any():
            found.histograms[key[2]] = histogram_with(value[:HISTOGRAM_BINS], value[HISTOGRAM_BINS:])
        elif kind == "angles" and len(rows := value[np.isfinite(value[:, 0])]):
            found.angle_map = rows
    if ("map",) in values and math.isfinite(found.radius):
        found.map = finished_map(values["map",])
    if ("token cosine",) in values:
        found.token_cosine = float(values["token cosine",])
    return found


def with_one_nan(scalars: dict[str, float]) -> dict[str, float]:
    """Return the scalars with one and the same object for every NaN, so that equal dictionaries compare equal."""
    return {name: math.nan if math.isnan(value) else value for name, value in scalars.items()}


def degenerate_layers(layers: dict[str, LayerResult], plan: Plan) -> list[Note]:
    """Return a warning for the layers that are not finite, and one for those that are dead."""
    notes = []
    if broken := [name for name, layer in layers.items() if not math.isfinite(layer.radius)]:
        notes.append(Note(f"NaN or infinite activations: the quantities of {', '.join(broken)} are NaN", is_fault=True))
    dead = [layer for layer in plan.layers if layers[layer.name].radius == 0]
    constant = {layer.name for layer in dead if layer.is_input}
    if any(layer.is_input and layer.name not in constant for layer in plan.layers):
        # One input of several may be the same in every sample, as a forecaster's time index is.
        dead = [layer for layer in dead if (layer.input or layer.name) not in constant]
    if dead:
        names = ", ".join(layer.name for layer in dead)
        text = f"Dead layer: every sample has the same output at {names}, so ratios are NaN"
        notes.append(Note(text, is_fault=True))
    return notes
