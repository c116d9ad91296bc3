"""From rows to the values of the quantities: layer by layer on a CPU, and in stacks on a GPU."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from lightning_geom._errors import Note, describe, is_out_of_memory
from lightning_geom.functional._arithmetic import full_precision
from lightning_geom.functional._cloud import Cloud, PointCloud, Stack
from lightning_geom.functional._map import map_sketch, map_stride
from lightning_geom.functional._neighbours import chance_accuracy
from lightning_geom.functional._quantities import Geometry, Samples
from lightning_geom.functional._spectrum import GramOnly
from lightning_geom.functional._units import Units, mean_share
from lightning_geom.measurement.assembling import LayerResult, layer_result
from lightning_geom.measurement.fetching import Pending, Values, fetch, result_values
from lightning_geom.measurement.options import Options
from lightning_geom.measurement.shares import Shares
from lightning_geom.measurement.start import pack_start, unpack_start
from lightning_geom.metrics._registry import LayerView, Quantities
from lightning_geom.probing.layers.capture import Captured
from lightning_geom.probing.layers.plan import Plan
from lightning_geom.probing.samples.labels import LabelChoice
from lightning_geom.probing.samples.sources import split_evenly


@dataclass
class Shared:
    """What measurements of one probe have in common, and need not compute again."""

    samples: Samples
    chance: float
    colours: list[Any]
    inputs: dict[str, Geometry[PointCloud]] = field(default_factory=dict)
    start_squares: WeakIdKeyDictionary = field(default_factory=WeakIdKeyDictionary)  # By packed start.

    @classmethod
    def of(cls, count: int, device: torch.device, labels: LabelChoice, seed: int) -> "Shared":
        codes, targets = None, None if labels.targets is None else labels.targets.to(device)
        if (classes := labels.classes) is not None:
            # Strings become 0, 1, 2, ... for users' quantities.
            numbers = {name: number for number, name in enumerate(sorted(set(classes)))}
            codes = torch.tensor([numbers[c] if isinstance(c, str) else int(c) for c in classes], device=device)
        colours = [str(name) for name in classes or ()] or ([] if targets is None else targets[:, 0].tolist())
        samples = Samples(count, codes, device, seed, targets)
        return cls(samples, chance_accuracy(classes or []), colours[:: map_stride(count)])


@dataclass(frozen=True)
class _Layer:
    sketched: Geometry[PointCloud]
    exact: Geometry[PointCloud]
    units: Units | None

    def view(self, is_exact: bool) -> LayerView:
        return LayerView(self.exact if is_exact else self.sketched, _units=self.units)


@dataclass
class Outcome:
    """One rank's part of a measurement."""

    layers: dict[str, LayerResult]
    new_starts: dict[str, Tensor]
    failures: list[Note]


@dataclass
class Evaluation:
    """A layer that `starts` lacks gets a new start. With None, there are no starts."""

    captured: Captured
    plan: Plan
    options: Options
    shares: Shares
    shared: Shared
    starts: dict[str, Tensor] | None
    raises: bool  # Whether a quantity that fails ends the measurement.
    draws_maps: bool

    def __post_init__(self) -> None:
        self._taps, self._sketch = {tap.name: tap for tap in self.plan.taps}, self.options.sketch()
        self._references = self.shares.references
        self._new_starts: dict[str, Tensor] = {}
        self._failures: list[Note] = []

    def _layer(self, name: str, dtype: torch.dtype | None) -> _Layer:
        narrow = rows = self.captured.rows[name]
        if self._sketch is not None and rows.shape[1] > self._sketch.width:
            narrow = self._sketch.into(rows.new_empty(len(rows), self._sketch.width), rows)
        geometry = Geometry(PointCloud(narrow, dtype=dtype), self.shared.samples)
        if name not in self._references and dtype is None:
            # An embedding that serves as the input does change.
            if name in self.shared.inputs and torch.equal(self.shared.inputs[name].cloud.rows, narrow):
                geometry = self.shared.inputs[name]
            self.shared.inputs[name] = geometry
        exact = geometry if narrow is rows else Geometry(PointCloud(rows), self.shared.samples)
        return _Layer(geometry, exact, self.captured.units.get(name))

    def _start(self, name: str, cloud: PointCloud, dtype: torch.dtype | None) -> Cloud | None:
        if self.starts is None or not self.options.needs("start"):
            return None
        if name not in self.starts:
            self._new_starts[name] = pack_start(cloud)
        packed, squares = (self.starts | self._new_starts)[name], self.shared.start_squares
        start = unpack_start(packed, cloud.rows.device, dtype)
        if dtype is None:  # A stack computes its own.
            if packed not in squares:
                squares[packed] = start.gram_square
            start.gram_square = squares[packed]
        return start

    def _values(self, view_of: Callable[[Quantities], LayerView | None]) -> Values:
        results = {}
        for number, entry in enumerate(self.options.metrics):
            if (view := view_of(entry)) is None or not all(map(view._has, entry.needs)):
                continue
            try:
                results[number] = entry.evaluate(view)
            except Exception as error:
                if self.raises or is_out_of_memory(error):
                    raise
                self._failures.append(Note(f"The metric {entry.title} failed: {describe(error)}", is_fault=True))
        return result_values(results)

    def _own_values(
        self, name: str, layer_at: Callable[[str], _Layer], start: Cloud | None, is_stacked: bool
    ) -> Values:
        """Of one layer. If it is part of a stack, only what needs its rows."""
        tap, layer = self._taps[name], layer_at(name)

        def view_of(entry: Quantities) -> LayerView | None:
            if is_stacked and entry.stacks:
                return None
            names = self._references.get(name), self.shares.partners.get(name)
            reference, partner = (None if n is None else layer_at(n).view("exact" in entry.needs) for n in names)
            return replace(layer.view("exact" in entry.needs), reference=reference, partner=partner, _start=start)

        values = self._values(view_of) | ({} if is_stacked else self._outline(layer.sketched))
        is_averaged = self.plan.tokens is None and tap.token_axis is not None and tap.pooling in (None, "auto", "mean")
        if is_averaged and layer.units is not None and not tap.is_signal:
            values["token cosine",] = mean_share(layer.sketched.cloud.rows, tap.width, layer.units)
        return values

    def _outline(self, geometry: Geometry) -> Values:
        return {("radius",): geometry.cloud.radius} | ({("map",): map_sketch(geometry)} if self.draws_maps else {})

    def _one_by_one(self, names: list[str]) -> dict[str, Values]:
        """Consumes the rows, so that each layer's memory is freed once nothing is compared with it."""
        pending = Pending()
        kept: dict[str, _Layer] = {}

        def layer_at(name: str) -> _Layer:
            if name not in kept:
                kept[name] = self._layer(name, None)
                del self.captured.rows[name]
            return kept[name]

        for number, name in enumerate(names):
            start = self._start(name, layer_at(name).sketched.cloud, None)
            pending.add(name, self._own_values(name, layer_at, start, is_stacked=False))
            later = names[number + 1 :]
            for done in kept.keys() - {*later, *self.shares.compared_with(later)}:
                del kept[done]
        return pending.fetch()

    def _stack(self, names: list[str], pending: Pending, known: dict[tuple[str, ...], Geometry[Stack]]) -> None:
        layer_at, samples, starts = cache(partial(self._layer, dtype=torch.float64)), self.shared.samples, []

        def stack_of(members: Sequence[str]) -> Geometry[Stack]:
            return Geometry(Stack([layer_at(name).sketched.cloud for name in members]), samples)

        for name in names:
            cloud = layer_at(name).sketched.cloud
            start = self._start(name, cloud, torch.float64)
            pending.add(name, self._own_values(name, layer_at, start, is_stacked=True))
            starts += [] if start is None else [start.gram]
            cloud.keep_only_products()
        geometry, reference = stack_of(names), None
        if names[0] not in self._references:
            known[tuple(names)] = geometry
        else:
            others = tuple(self._references[name] for name in names)
            others = others[:1] if len(set(others)) == 1 else others
            reference = known.get(others) or stack_of(others)
        start = GramOnly(torch.stack(starts)) if starts else None
        view = LayerView(geometry, None if reference is None else LayerView(reference), start)
        values = self._values(lambda entry: view if entry.stacks else None) | self._outline(geometry)
        doubtful = geometry.cloud.doubtful | (False if reference is None else reference.cloud.doubtful)
        pending.add_stack(names, values | {("doubtful",): doubtful})

    def _in_stacks(self, names: list[str], size: int) -> dict[str, Values]:
        """The accelerator's path. It waits once, for all results, unless some layer turns out to need repair."""
        pending, layers = Pending(), [name for name in names if name in self._references]
        known: dict[tuple[str, ...], Geometry[Stack]] = {}
        for name in (name for name in names if name not in layers):
            self._stack([name], pending, known)
        for part in split_evenly(layers, size):
            self._stack(part, pending, known)
        found = pending.fetch()
        return found | self._one_by_one([name for name in names if found[name]["doubtful",]])

    @full_precision()
    def run(self, names: list[str], stack_size: int) -> Outcome:
        """With a `stack_size` of 0, the layers are computed one by one."""
        found = self._in_stacks(names, stack_size) if stack_size else self._one_by_one(names)
        packed = zip(self._new_starts, fetch(list(self._new_starts.values())), strict=True)
        starts = {name: torch.tensor(rows, device="cpu") for name, rows in packed}
        return Outcome({name: layer_result(found[name]) for name in names}, starts, self._failures)
