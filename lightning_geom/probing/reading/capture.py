"""The pass over the whole probe, shared by the ranks. Each layer's rows go straight into one matrix."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from lightning_geom.functional._units import Units, sample_units
from lightning_geom.probing.reading.batch_norm import Statistics, set_statistics
from lightning_geom.probing.reading.input_statistics import sample_sums, summarise_sums
from lightning_geom.probing.reading.layer_spec import LayerSpec
from lightning_geom.probing.reading.names import layer_modules
from lightning_geom.probing.reading.output import OutputReader, OutputSpec, Predictions
from lightning_geom.probing.reading.plan import Plan
from lightning_geom.probing.reading.points import Points, SamplePoints, TokenPoints
from lightning_geom.probing.reading.pooling import as_real
from lightning_geom.probing.reading.rows import Destinations, RowStore
from lightning_geom.probing.reading.sketch import Sketch
from lightning_geom.probing.reading.tokens import Candidates, candidates_per_sample
from lightning_geom.probing.samples.labels import Columns, LabelFn, read_columns
from lightning_geom.probing.samples.probe import Probe
from lightning_geom.runtime.batches import Batch
from lightning_geom.runtime.passes import Runtime
from lightning_geom.runtime.state.screen import unjournaled

T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class Wanted:
    """What to take from a pass over the probe.

    Attributes:
        destinations: The layers to read, each with the ranks that get its rows.
        sketch: What wider layers are projected with.
        new_batch_norms: The BatchNorm modules whose statistics are first estimated from the probe.
        units: Whether to gather statistics of each layer's units.
        input_statistics: Whether to gather the mean and the spread of the network's inputs.
        score: Whether to go on to the model's output, and score it.
    """

    destinations: Destinations
    sketch: Sketch | None
    new_batch_norms: tuple[str, ...] = ()
    units: bool = False
    input_statistics: bool = False
    score: bool = False


@dataclass
class Captured:
    """What a pass gave, by layer. A rank has the `rows` of those layers only that it is a destination of."""

    device: torch.device
    rows: dict[str, Tensor]
    units: dict[str, Units] = field(default_factory=dict)
    input_statistics: dict[str, dict[str, float]] = field(default_factory=dict)


def own_batches(runtime: Runtime, plan: Plan, probe: Probe) -> Iterator[tuple[int, Batch]]:
    """Yield this rank's batches, each with the position of its first sample in the probe."""
    ranks = runtime.ranks
    total = len(probe.counts)
    numbers = range(total) if plan.uses_collectives else range(ranks.rank, total, ranks.world_size)
    yield from probe.positioned(numbers)
    # A sharded model needs equally many passes on every rank. The rows of this one lie past the end of the probe.
    if runtime.sharded and len(numbers) * ranks.world_size < total:
        yield probe.size, probe.trials[0]


def gather_in_order(runtime: Runtime, own: dict[int, T]) -> list[T]:
    """Return what all ranks found, sorted by the position in the probe."""
    gathered = {position: found for part in runtime.ranks.gather(own) for position, found in part.items()}
    return [gathered[position] for position in sorted(gathered)]


def draw_points(runtime: Runtime, plan: Plan, probe: Probe, size: int, label_fn: LabelFn | None, seed: int) -> Points:
    """Return what the rows are to be. Tokens take a pass of their own, which finds the real and labelled ones."""
    if (tokens := plan.tokens) is None:
        return SamplePoints(probe.size)
    modules = layer_modules(runtime.model)
    most = candidates_per_sample(size, probe.size)
    candidates: dict[int, Candidates] = {}

    def read(first: int, count: int, batch: Any) -> None:
        labels = None if tokens.labels is None else tokens.labels.read(batch, count, label_fn)
        samples = range(first, min(first + count, probe.size))

        def receive(_: LayerSpec, tensor: Tensor, mask: Tensor | None) -> None:
            candidates.update(tokens.candidates(tensor, mask, labels, samples, most, seed))

        plan.read_batch(modules, [tokens.drawn_at], count, receive, batch)

    with runtime.ranks.together(), runtime.passes(plan.caller) as run:
        for first, batch in own_batches(runtime, plan, probe):
            run(batch, partial(read, first, batch.count), "batch", seed, first)
    return TokenPoints(tokens.grids, tokens.draw(gather_in_order(runtime, candidates), size, seed))


def _batch_units(layer: LayerSpec, tensor: Tensor, mask: Tensor | None, samples: int) -> Units:
    """Return the unit statistics of a batch's first `samples`. The rest only fill up the probe's last batch."""
    length = samples * layer.sequences_per_sample
    tensor = as_real(tensor[:length])
    mask = None if mask is None else mask[:length]
    if layer.unit_axis is None:
        return sample_units(tensor[..., None], -1, mask).total()
    return sample_units(tensor, layer.unit_axis, mask).total()


def _merge_units(parts: list[Units]) -> list[Units]:
    """Merge statistics that have equally many units. Several remain only if the axis is really one of positions."""
    by_size: dict[int, Units] = {}
    for part in parts:
        size = len(part.low)
        by_size[size] = by_size[size].merge(part) if size in by_size else part
    return list(by_size.values())


class Pass:
    """One pass over the probe. Every rank must call `run`.

    Attributes:
        label_columns: After `run` with `reads_labels`, each batch's parts that could be the labels.
        predictions: After `run`, each batch's predictions or the reason why it has none, if a score is wanted.
    """

    def __init__(self, runtime: Runtime, plan: Plan, probe: Probe, points: Points, wanted: Wanted) -> None:
        self._runtime = runtime
        self._plan = plan
        self._probe = probe
        self._points = points
        self._wanted = wanted
        self._layers = [layer for layer in plan.layers if layer.name in wanted.destinations]
        self._summarised: list[LayerSpec] = []
        if wanted.input_statistics:
            raw = [layer for layer in self._layers if layer.name in plan.raw_inputs]
            self._summarised = [*raw, *plan.first_weight_inputs]
        self._sums: dict[str, dict[int, Tensor]] = {layer.name: {} for layer in self._summarised}
        self._units: dict[str, list[Units]] = defaultdict(list)
        self.label_columns: list[Columns] = []
        self.predictions: list[Predictions | str] = []

    def _rows_hold_every_entry(self, layer: LayerSpec) -> bool:
        return layer.is_vector and layer.width == layer.stored_width(self._wanted.sketch)

    def _receive(self, store: RowStore, samples: range, layer: LayerSpec, tensor: Tensor, mask: Tensor | None) -> None:
        counted = max(0, self._probe.size - samples.start)
        if layer.name in self._sums:
            self._sums[layer.name][samples.start] = sample_sums(tensor, mask)[:counted]
        if layer.name not in self._wanted.destinations:
            return
        first, rows = self._points.rows(layer, tensor, mask, samples)  # The user's `pooling` may run here.
        with unjournaled():
            store.add(layer, first, rows)
            if self._wanted.units and counted and not self._rows_hold_every_entry(layer):
                units = _batch_units(layer, tensor, mask, counted)
                self._units[layer.name] = _merge_units([*self._units[layer.name], units])

    def _all_units(self, rows: dict[str, Tensor]) -> dict[str, Units]:
        own = dict(self._units)
        by_rank = [own] if self._plan.uses_collectives else self._runtime.ranks.gather(own)
        found = {}
        for layer in self._layers:
            merged = _merge_units([part for parts in by_rank for part in parts.get(layer.name, ())])
            if len(merged) == 1:
                found[layer.name] = merged[0]
            elif layer.name in rows and self._rows_hold_every_entry(layer):
                found[layer.name] = sample_units(rows[layer.name][None], 2).total()
        return found

    def run(self, statistics: Statistics, label_fn: LabelFn | None, reads_labels: bool, seed: int) -> Captured:
        """Run this rank's batches, with BatchNorm set to `statistics`, and exchange the results."""
        runtime, plan, wanted = self._runtime, self._plan, self._wanted
        modules = layer_modules(runtime.model)
        layers = list({layer.name: layer for layer in [*self._layers, *self._summarised]}.values())
        device = torch.device("cpu") if runtime.device.type == "mps" else runtime.device  # MPS has no float64.
        columns: dict[int, Columns] = {}
        predictions: dict[int, Predictions | str] = {}
        spec = plan.output if wanted.score and isinstance(plan.output, OutputSpec) else None

        def read(first: int, count: int, batch: Any) -> None:
            if reads_labels and first < self._probe.size:
                columns[first] = read_columns(batch, count, label_fn, plan.label_use.loss_fields)
            set_statistics(modules, statistics)
            output = None if spec is None else OutputReader(spec, count, kept=max(0, self._probe.size - first))
            receive = partial(self._receive, store, range(first, first + count))
            plan.read_batch(modules, layers, count, receive, batch, output)
            if output is not None and first < self._probe.size:
                predictions[first] = output.result

        with runtime.ranks.together(), runtime.passes(plan.caller) as run:
            store = RowStore(
                self._layers, self._points.count, wanted.sketch, wanted.destinations, runtime.ranks, device
            )
            for first, batch in own_batches(runtime, plan, self._probe):
                run(batch, partial(read, first, batch.count), "batch", seed, first)
            if not plan.uses_collectives:
                store.exchange()
        captured = Captured(device, store.matrices)
        for name, sums in self._sums.items():
            captured.input_statistics[name] = summarise_sums(torch.cat(gather_in_order(runtime, sums)))
        if wanted.units:
            captured.units = self._all_units(store.matrices)
        if reads_labels:
            self.label_columns = gather_in_order(runtime, columns)
        if spec is not None:
            self.predictions = gather_in_order(runtime, predictions)
        return captured
