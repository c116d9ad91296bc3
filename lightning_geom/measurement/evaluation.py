"""From rows to a snapshot."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from lightning_geom._errors import Note, is_out_of_memory
from lightning_geom.functional._arithmetic import full_precision
from lightning_geom.functional._cloud import Cloud, PointCloud, Stack
from lightning_geom.functional._labels import label_codes
from lightning_geom.functional._map import finished_map, map_sketch, map_stride
from lightning_geom.functional._neighbours import chance_accuracy
from lightning_geom.functional._quantities import Geometry, Samples
from lightning_geom.functional._spectrum import GramOnly, rows_with
from lightning_geom.functional._units import Units, mean_share
from lightning_geom.measurement.faults import Faults
from lightning_geom.measurement.fetching import Pending, Values, fetch, record, result_values
from lightning_geom.measurement.options import Options
from lightning_geom.measurement.snapshot import Snapshot
from lightning_geom.measurement.start import pack_start, unpack_start
from lightning_geom.metrics._registry import LayerView, Quantities
from lightning_geom.probing.layers.capture import Captured
from lightning_geom.probing.layers.moments import ENTRANCE
from lightning_geom.probing.layers.plan import Plan
from lightning_geom.probing.layers.taps import Tap
from lightning_geom.probing.samples.labels import LabelChoice
from lightning_geom.probing.samples.sources import split_evenly


@dataclass
class Shared:
    """What measurements of one probe have in common, and need not compute again."""

    samples: Samples
    chance: float
    colours: list[Any]
    inputs: dict[str, Geometry[PointCloud]] = field(default_factory=dict)

    @classmethod
    def of(cls, rows: Tensor, labels: LabelChoice, seed: int) -> "Shared":
        codes, targets = None, None if labels.targets is None else labels.targets.to(rows.device)
        if (classes := labels.classes) is not None:
            # Strings become 0, 1, 2, ... for users' quantities.
            numbers = {name: number for number, name in enumerate(sorted(set(classes)))}
            codes = label_codes([numbers[c] if isinstance(c, str) else c for c in classes], rows)
        colours = [str(name) for name in classes or ()] or ([] if targets is None else targets[:, 0].tolist())
        samples = Samples(len(rows), codes, rows.device, seed, targets)
        return cls(samples, chance_accuracy(classes or []), colours[:: map_stride(len(rows))])


def references(taps: list[Tap], reference: str) -> dict[str, Tap]:
    """By layer, the tap that it is compared with: its own input, the previous layer from that, or one for all."""
    by_name, previous, found = {tap.name: tap for tap in taps}, {}, {}
    for tap in taps:
        if tap.input is None:
            previous[tap.name] = tap
            continue
        found[tap.name] = (
            previous[tap.input]
            if reference == "previous"
            else by_name[tap.input if reference == "input" else reference]
        )
        previous[tap.input] = tap
    return found


@dataclass(frozen=True)
class _Layer:
    sketched: Geometry[PointCloud]
    exact: Geometry[PointCloud]
    units: Units | None

    def view(self, is_exact: bool) -> LayerView:
        return LayerView(self.exact if is_exact else self.sketched, _units=self.units)


@dataclass
class Evaluation:
    """The quantities of a pass's rows. A layer that `starts` lacks is added to it. With None, there is no start."""

    captured: Captured
    plan: Plan
    options: Options
    shared: Shared
    starts: dict[str, Tensor] | None
    faults: Faults
    draws_maps: bool

    def __post_init__(self) -> None:
        self._taps, self._sketch = {tap.name: tap for tap in self.plan.taps}, self.options.sketch()
        self._references = {name: tap.name for name, tap in references(self.plan.taps, self.options.reference).items()}
        self._partners = {} if self.plan.pairs is None else {self.plan.pairs[1]: self.plan.pairs[0]}
        self._new_starts: dict[str, Tensor] = {}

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
        return unpack_start((self.starts | self._new_starts)[name], cloud.rows.device, dtype)

    def _values(self, view_of: Callable[[Quantities], LayerView | None]) -> Values:
        results = {}
        for number, entry in enumerate(self.options.metrics):
            if (view := view_of(entry)) is None or not all(map(view._has, entry.needs)):
                continue
            try:
                results[number] = entry.evaluate(view)
            except Exception as error:
                if is_out_of_memory(error):
                    raise
                self.faults.report(f"The metric {entry.title} failed", error)
        return result_values(results)

    def _own_values(
        self, name: str, layer_at: Callable[[str], _Layer], start: Cloud | None, is_stacked: bool
    ) -> Values:
        """Of one layer. If it is part of a stack, only what needs its rows."""
        tap, layer = self._taps[name], layer_at(name)

        def view_of(entry: Quantities) -> LayerView | None:
            if is_stacked and entry.stacks:
                return None
            names = self._references.get(name), self._partners.get(name)
            reference, partner = (None if n is None else layer_at(n).view("exact" in entry.needs) for n in names)
            return replace(layer.view("exact" in entry.needs), reference=reference, partner=partner, _start=start)

        values = self._values(view_of) | ({} if is_stacked else self._outline(layer.sketched))
        is_averaged = self.plan.tokens is None and tap.token_axis is not None and tap.pooling in (None, "auto", "mean")
        if is_averaged and layer.units is not None and not tap.is_signal:
            values["token cosine",] = mean_share(layer.sketched.cloud.rows, tap.width, layer.units)
        return values

    def _outline(self, geometry: Geometry) -> Values:
        return {("radius",): geometry.cloud.radius} | ({("map",): map_sketch(geometry)} if self.draws_maps else {})

    def one_by_one(self, names: list[str]) -> dict[str, Values]:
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
            for done in kept.keys() - {*later, *map(self._references.get, later), *map(self._partners.get, later)}:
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

    def in_stacks(self, names: list[str], size: int) -> dict[str, Values]:
        """The accelerator's path. It waits once, for all results, unless some layer turns out to need repair."""
        pending, layers = Pending(), [name for name in names if name in self._references]
        known: dict[tuple[str, ...], Geometry[Stack]] = {}
        for name in (name for name in names if name not in layers):
            self._stack([name], pending, known)
        for part in split_evenly(layers, size):
            self._stack(part, pending, known)
        found = pending.fetch()
        return found | self.one_by_one([name for name in names if found[name]["doubtful",]])

    @full_precision()
    def snapshot(self, stack_size: int) -> tuple[Snapshot, list[Note]]:
        """With a `stack_size` of 0, the layers are computed one by one."""
        names, taps, moments = list(self._taps), self.plan.taps, self.captured.moments
        found = self.in_stacks(names, stack_size) if stack_size else self.one_by_one(names)
        if self.starts is not None:
            packed = fetch(list(self._new_starts.values()))
            self.starts |= {
                name: torch.tensor(rows, device="cpu") for name, rows in zip(self._new_starts, packed, strict=True)
            }
        snapshot = Snapshot(
            samples=self.shared.samples.count,
            features_layer=self.plan.features,
            sketched=[tap.name for tap in taps if self._sketch is not None and tap.width > self._sketch.width],
            relu_depths={n: max(0, self._taps[n].relus - self._taps[r].relus) for n, r in self._references.items()},
            references=self._references,
            inner=[tap.name for tap in taps if tap.is_inner],
            points=self.options.points,
            chance=self.shared.chance,
            token_cosines={n: float(found[n]["token cosine",]) for n in names if ("token cosine",) in found[n]},
            inputs={name: moments[name] for name in self.plan.fixed_inputs if name in moments},
            entrances={n.removeprefix(ENTRANCE): m for n, m in moments.items() if n not in self.plan.fixed_inputs},
            colours=self.shared.colours,
        )
        radii = {name: float(found[name]["radius",]) for name in names}
        for name in names:
            record(snapshot, name, found[name])
            if self.draws_maps and math.isfinite(radii[name]):
                snapshot.maps[name] = finished_map(found[name]["map",])
        return snapshot, _notes(radii)


def _notes(radii: dict[str, float]) -> list[Note]:
    notes = []
    if broken := [name for name, radius in radii.items() if not math.isfinite(radius)]:
        notes.append(Note(f"NaN or infinite activations: the quantities of {', '.join(broken)} are NaN", True))
    if dead := [name for name, radius in radii.items() if radius == 0]:
        text = f"Dead layer: every sample has the same output at {', '.join(dead)}, so ratios are NaN"
        notes.append(Note(text, is_fault=True))
    return notes


@full_precision()
def start_maps(starts: dict[str, Tensor], shared: Shared) -> dict[str, Any]:
    """A checkpoint holds no maps, but its starts give them again."""
    maps = {}
    for name, packed in starts.items():
        if packed.isfinite().all():
            start = unpack_start(packed, shared.samples.device)
            cloud = start if isinstance(start, PointCloud) else PointCloud(rows_with(start.gram))
            maps[name] = finished_map(map_sketch(Geometry(cloud, shared.samples)).cpu().numpy())
    return maps
