"""From rows to a snapshot."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from lightning_geom._errors import Note, is_out_of_memory
from lightning_geom.functional._arithmetic import full_precision
from lightning_geom.functional._cloud import PointCloud
from lightning_geom.functional._labels import label_codes
from lightning_geom.functional._map import map_stride, point_map
from lightning_geom.functional._neighbours import chance_accuracy
from lightning_geom.functional._quantities import Geometry, Samples
from lightning_geom.functional._spectrum import rows_with
from lightning_geom.functional._statistics import Results, histogram
from lightning_geom.functional._units import Units, mean_share
from lightning_geom.measurement.faults import Faults
from lightning_geom.measurement.options import Options
from lightning_geom.measurement.snapshot import Histogram, Snapshot
from lightning_geom.measurement.start import pack_start, unpack_start
from lightning_geom.metrics._registry import LayerView, Quantities
from lightning_geom.probing.layers.capture import Captured
from lightning_geom.probing.layers.moments import ENTRANCE
from lightning_geom.probing.layers.plan import Plan
from lightning_geom.probing.layers.sketch import Sketch
from lightning_geom.probing.layers.taps import Tap
from lightning_geom.probing.samples.labels import LabelChoice


@dataclass
class Shared:
    """What measurements of one probe have in common, and need not compute again."""

    samples: Samples
    chance: float
    colours: list[Any]
    inputs: dict[str, Geometry] = field(default_factory=dict)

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


@dataclass(frozen=True)
class _Layer:
    sketched: Geometry
    exact: Geometry
    units: Units | None

    def view(self, is_exact: bool) -> LayerView:
        return LayerView(self.exact if is_exact else self.sketched, _units=self.units)


def _layer(tap: Tap, captured: Captured, shared: Shared, sketch: Sketch | None) -> _Layer:
    narrow = rows = captured.rows.pop(tap.name)
    if sketch is not None and rows.shape[1] > sketch.width:
        narrow = sketch.into(rows.new_empty(len(rows), sketch.width), rows)
    geometry = Geometry(PointCloud(narrow), shared.samples)
    if tap.input is None:
        # An embedding that serves as the input does change.
        if tap.name in shared.inputs and torch.equal(shared.inputs[tap.name].cloud.rows, narrow):
            geometry = shared.inputs[tap.name]
        shared.inputs[tap.name] = geometry
    exact = geometry if narrow is rows else Geometry(PointCloud(rows), shared.samples)
    return _Layer(geometry, exact, captured.units.get(tap.name))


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


def _results(
    quantities: Iterable[Quantities],
    layer: _Layer,
    before: _Layer | None,
    partner: _Layer | None,
    start: Any,
    faults: Faults,
) -> list[Results]:
    results = []
    for entry in quantities:
        reference, other = (None if each is None else each.view("exact" in entry.needs) for each in (before, partner))
        view = replace(layer.view("exact" in entry.needs), reference=reference, partner=other, _start=start)
        if not all(map(view._has, entry.needs)):
            continue
        try:
            results.append(entry.evaluate(view))
        except Exception as error:
            if is_out_of_memory(error):
                raise
            faults.report(f"The metric {entry.title} failed", error)
    return results


def _record(snapshot: Snapshot, layer: str, results: list[Results]) -> None:
    scalars, histograms, skipped = (
        snapshot.scalars.setdefault(layer, {}),
        snapshot.histograms.setdefault(layer, {}),
        snapshot.skipped.setdefault(layer, {}),
    )
    for found in results:
        for name, value in found.scalars.items():
            free = name
            while free in scalars:  # A user's metric must not overwrite another quantity.
                free += "_own"
            # One NaN for all, so that equal snapshots have equal dictionaries.
            scalars[free] = math.nan if math.isnan(number := float(value)) else number
            skipped[free] = found.skipped.get(name, 0)
        for name, values in found.distributions.items():
            counts, edges = histogram(values)
            histograms[name] = Histogram(counts.numpy().copy(), edges.numpy().copy())
        if found.angle_map is not None:
            snapshot.angle_maps[layer] = found.angle_map.numpy().copy()


@full_precision()
def evaluate(
    captured: Captured,
    plan: Plan,
    options: Options,
    shared: Shared,
    starts: dict[str, Tensor] | None,
    faults: Faults,
    draws_maps: bool,
) -> tuple[Snapshot, list[Note]]:
    """Consumes the rows, so that each layer's memory is freed once nothing is compared with it.

    A layer that `starts` lacks is added to it. With None, there is no start.
    """
    taps, by_name = plan.taps, {tap.name: tap for tap in plan.taps}
    sketch, compared = options.sketch(), references(taps, options.reference)
    partners = {} if plan.pairs is None else {plan.pairs[1]: plan.pairs[0]}
    snapshot = Snapshot(samples=shared.samples.count, features_layer=plan.features, points=options.points)
    snapshot.chance, snapshot.colours = shared.chance, shared.colours
    snapshot.inputs = {name: captured.moments[name] for name in plan.fixed_inputs if name in captured.moments}
    snapshot.entrances = {n.removeprefix(ENTRANCE): m for n, m in captured.moments.items() if n not in snapshot.inputs}
    snapshot.inner = [tap.name for tap in taps if tap.is_inner]
    snapshot.sketched = [tap.name for tap in taps if sketch is not None and tap.width > sketch.width]
    snapshot.references = {name: tap.name for name, tap in compared.items()}
    snapshot.relu_depths = {t.name: max(0, t.relus - compared[t.name].relus) for t in taps if t.name in compared}
    kept: dict[str, _Layer] = {}

    def layer_at(tap: Tap) -> _Layer:
        if tap.name not in kept:
            kept[tap.name] = _layer(tap, captured, shared, sketch)
        return kept[tap.name]

    broken, dead = [], []
    for number, tap in enumerate(taps):
        layer, start = layer_at(tap), None
        cloud = layer.sketched.cloud
        if not cloud.finite:
            broken.append(tap.name)
        elif cloud.radius == 0:
            dead.append(tap.name)
        is_averaged = plan.tokens is None and tap.token_axis is not None and tap.pooling in (None, "auto", "mean")
        if is_averaged and layer.units is not None and not tap.is_signal:
            snapshot.token_cosines[tap.name] = float(mean_share(cloud.rows, tap.width, layer.units))
        if draws_maps and cloud.finite:
            snapshot.maps[tap.name] = point_map(layer.sketched).cpu().numpy()
        if starts is not None and options.needs("start"):
            if tap.name not in starts:
                starts[tap.name] = pack_start(cloud)
            start = unpack_start(starts[tap.name], cloud.rows.device)
        before = layer_at(compared[tap.name]) if tap.name in compared else None
        partner = layer_at(by_name[partners[tap.name]]) if tap.name in partners else None
        _record(snapshot, tap.name, _results(options.metrics, layer, before, partner, start, faults))
        later = [each.name for each in taps[number + 1 :]]
        needed = {*later, *map(snapshot.references.get, later), *map(partners.get, later)}
        for name in kept.keys() - needed:
            del kept[name]
    notes = []
    if broken:
        notes.append(Note(f"NaN or infinite activations: the quantities of {', '.join(broken)} are NaN", True))
    if dead:
        notes.append(
            Note(f"Dead layer: every sample has the same output at {', '.join(dead)}, so ratios are NaN", True)
        )
    return snapshot, notes


@full_precision()
def start_maps(starts: dict[str, Tensor], shared: Shared) -> dict[str, Any]:
    """A checkpoint holds no maps, but its starts give them again."""
    clouds = {name: unpack_start(start, shared.samples.device) for name, start in starts.items()}
    usable = {name: cloud for name, cloud in clouds.items() if cloud.spreads.isfinite().all()}
    rows = {
        name: cloud if isinstance(cloud, PointCloud) else PointCloud(rows_with(cloud.gram))
        for name, cloud in usable.items()
    }
    return {name: point_map(Geometry(cloud, shared.samples)).cpu().numpy() for name, cloud in rows.items()}
