"""The pass of a measurement over the whole probe: each layer's rows go straight into one matrix."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from lightning_geom._errors import ProbeError
from lightning_geom.functional._units import Units, sample_units
from lightning_geom.probing.layers.batch_norm import Statistics, set_statistics
from lightning_geom.probing.layers.moments import sample_moments, summarise_moments
from lightning_geom.probing.layers.names import layer_modules
from lightning_geom.probing.layers.plan import Plan
from lightning_geom.probing.layers.points import Points, SamplePoints
from lightning_geom.probing.layers.pooling import as_real
from lightning_geom.probing.layers.rows import Readers, RowStore, stored_width
from lightning_geom.probing.layers.sketch import Sketch
from lightning_geom.probing.layers.taps import Tap
from lightning_geom.probing.layers.tokens import offer_size
from lightning_geom.probing.runtime import Runtime
from lightning_geom.probing.samples.batches import Batch
from lightning_geom.probing.samples.labels import Columns, LabelFn, read_columns
from lightning_geom.probing.samples.probe import Probe
from lightning_geom.probing.state.journal import unjournaled

T = TypeVar("T")


def _own_batches(runtime: Runtime, plan: Plan, probe: Probe) -> range:
    """The numbers of this rank's batches. If the model itself talks to other ranks, all must run the same ones."""
    ranks, total = runtime.ranks, len(probe.counts)
    return range(total) if plan.talks_to_ranks else range(ranks.rank, total, ranks.world_size)


def _turns(runtime: Runtime, plan: Plan, probe: Probe) -> Iterator[tuple[int, Batch]]:
    """A sharded model needs as many passes on every rank, so some run a batch whose rows lie past the end."""
    own = _own_batches(runtime, plan, probe)
    yield from probe.turns(own)
    if runtime.sharded and len(own) * runtime.ranks.world_size < len(probe.counts):
        yield probe.size, probe.trials[0]


def _in_order(runtime: Runtime, own: dict[int, T]) -> list[T]:
    """What all ranks found, by the position in the probe."""
    gathered = {start: found for part in runtime.ranks.gather(own) for start, found in part.items()}
    return [gathered[start] for start in sorted(gathered)]


def draw_points(runtime: Runtime, plan: Plan, probe: Probe, size: int, label_fn: LabelFn | None, seed: int) -> Points:
    """Tokens take a pass of their own, which finds the real and labelled ones."""
    if (tokens := plan.tokens) is None:
        return SamplePoints(probe.size)
    modules, offers = layer_modules(runtime.model), {}

    def read(start: int, count: int, batch: Any) -> None:
        labels = None if tokens.labels is None else tokens.labels.read(batch, count, label_fn)
        if tokens.labels is not None and labels is None:
            raise ProbeError(f"{tokens.labels.origin} must have a label for each position in every batch.")
        labels = None if labels is None else labels.clone()  # The step may change them.

        def take(_: Tap, tensor: Tensor, mask: Tensor | None) -> None:
            samples = range(start, min(start + count, probe.size))
            offers.update(tokens.offers(tensor, mask, labels, samples, offer_size(size, probe.size), seed))

        plan.read(modules, [tokens.drawn_at], count, take, batch)

    with runtime.ranks.together(), runtime.passes(plan.caller) as run:
        for start, batch in _turns(runtime, plan, probe):
            run(batch, partial(read, start, batch.count), "batch", seed, start)
    return tokens.draw(_in_order(runtime, offers), size, seed)


@dataclass(frozen=True)
class Pass:
    """What to take from a pass over the probe."""

    points: Points
    readers: Readers
    sketch: Sketch | None
    label_fn: LabelFn | None
    seed: int
    statistics: Statistics
    reads_labels: bool
    reads_units: bool
    reads_moments: bool


@dataclass
class Captured:
    """By layer, but for each batch's possible labels. A rank has the rows of the layers that it reads."""

    device: torch.device
    rows: dict[str, Tensor]
    units: dict[str, Units]
    columns: list[Columns]
    moments: dict[str, dict[str, float]]  # Of the fixed inputs and the entrances.


def _batch_units(tap: Tap, tensor: Tensor, mask: Tensor | None, samples: int) -> Units:
    """Of the first `samples`, since a last batch may be filled up."""
    length = samples * (1 if tap.mask is None else tap.mask.per_sample)
    tensor, mask = as_real(tensor[:length]), None if mask is None else mask[:length]
    if tap.unit_axis is None:
        return sample_units(tensor[..., None], -1, mask).total()
    return sample_units(tensor, tap.unit_axis, mask).total()


def _merged(parts: list[Units]) -> list[Units]:
    """One for each number of units. There are several only if that axis is really one of positions."""
    by_size: dict[int, Units] = {}
    for part in parts:
        by_size[len(part.low)] = by_size[len(part.low)].merge(part) if len(part.low) in by_size else part
    return list(by_size.values())


def _gathered_units(runtime: Runtime, plan: Plan, own: dict[str, list[Units]]) -> dict[str, Units]:
    everyone = [own] if plan.talks_to_ranks else runtime.ranks.gather(own)
    merged = {tap.name: _merged([part for parts in everyone for part in parts.get(tap.name, ())]) for tap in plan.taps}
    return {name: parts[0] for name, parts in merged.items() if len(parts) == 1}


def capture(runtime: Runtime, plan: Plan, probe: Probe, wanted: Pass) -> Captured:
    ranks, modules, sketch = runtime.ranks, layer_modules(runtime.model), wanted.sketch
    device = torch.device("cpu") if runtime.device.type == "mps" else runtime.device
    columns: dict[int, Columns] = {}
    units: dict[str, list[Units]] = {}
    # Where the rows hold every entry, the units are read from those, once.
    kept_whole = [tap.name for tap in plan.taps if tap.is_vector and tap.width == stored_width(tap, sketch)]
    moments: dict[str, dict[int, Tensor]] = {}
    entrances = plan.entrances if wanted.reads_moments else []

    def take(samples: range, tap: Tap, tensor: Tensor, mask: Tensor | None) -> None:
        length = max(0, probe.size - samples.start)
        if wanted.reads_moments and (tap.name in plan.fixed_inputs or tap in entrances):
            moments.setdefault(tap.name, {})[samples.start] = sample_moments(tensor, mask)[:length]
        if tap in entrances:
            return
        first, rows = wanted.points.rows(tap, tensor, mask, samples)  # The user's `pooling` may run here.
        with unjournaled():
            store.add(tap, first, rows)
            if wanted.reads_units and tap.name not in kept_whole and length:
                units[tap.name] = _merged([*units.get(tap.name, ()), _batch_units(tap, tensor, mask, length)])

    def read(start: int, count: int, batch: Any) -> None:
        if wanted.reads_labels and start < probe.size:
            columns[start] = read_columns(batch, count, wanted.label_fn)
        set_statistics(modules, wanted.statistics)
        plan.read(modules, [*plan.taps, *entrances], count, partial(take, range(start, start + count)), batch)

    with ranks.together(), runtime.passes(plan.caller) as run:
        store = RowStore(plan.taps, wanted.points.count, sketch, wanted.readers, ranks, device)
        for start, batch in _turns(runtime, plan, probe):
            run(batch, partial(read, start, batch.count), "batch", wanted.seed, start)
        if not plan.talks_to_ranks:
            store.exchange()
    names = [*plan.fixed_inputs, *(tap.name for tap in entrances)] if wanted.reads_moments else []
    summaries = {name: summarise_moments(torch.cat(_in_order(runtime, moments.get(name, {})))) for name in names}
    rows, merged = store.whole, _gathered_units(runtime, plan, units)
    merged |= {
        name: sample_units(rows[name][None], 2).total() for name in rows if name in kept_whole and wanted.reads_units
    }
    return Captured(device, rows, merged, _in_order(runtime, columns), summaries)
