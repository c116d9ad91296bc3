"""A pass over a whole data set that keeps nothing itself, and that one bad sample does not end."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate
from typing import Any, Protocol

from torch import Tensor

from lightning_geom._errors import attempt, is_out_of_memory
from lightning_geom.probing.reading.capture import gather_in_order, own_batches
from lightning_geom.probing.reading.layer_spec import LayerSpec
from lightning_geom.probing.reading.names import layer_modules
from lightning_geom.probing.reading.output import OutputReader, Predictions
from lightning_geom.probing.reading.plan import Plan
from lightning_geom.probing.samples.labels import Columns, LabelFn, read_columns
from lightning_geom.probing.samples.probe import Probe
from lightning_geom.runtime.batches import Batch
from lightning_geom.runtime.passes import RunPass, Runtime


class Visitor(Protocol):
    def receive(self, samples: range, layer: LayerSpec, tensor: Tensor, mask: Tensor | None) -> None:
        """Take one layer's tensor for these samples. It may end in samples that only fill up the last batch."""

    def finish_batch(self, samples: range) -> None: ...


def own_samples(runtime: Runtime, probe: Probe) -> list[range]:
    """Return the samples of each batch that this rank's visitor gets."""
    starts = list(accumulate(probe.counts, initial=0))
    numbers = range(runtime.ranks.rank, len(probe.counts), runtime.ranks.world_size)
    return [range(starts[number], min(starts[number + 1], probe.size)) for number in numbers]


@dataclass
class Visit:
    """One such pass. Every rank must call `run`.

    Attributes:
        label_columns: After it, each batch's parts that could be the labels.
        predictions: After it, those of each batch that has some.
        failures: After it, by sample, why it could not be read or run.
    """

    runtime: Runtime
    plan: Plan
    probe: Probe
    layers: Sequence[LayerSpec]
    visitor: Visitor
    label_fn: LabelFn | None
    seed: int
    label_columns: list[Columns] = field(default_factory=list)
    predictions: list[Predictions] = field(default_factory=list)
    failures: dict[int, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._modules = layer_modules(self.runtime.model)
        self._columns: dict[int, Columns] = {}
        self._predictions: dict[int, Predictions] = {}

    def _read(self, samples: range, is_own: bool, reads_labels: bool, batch: Any) -> None:
        if is_own and reads_labels:
            self._columns[samples.start] = read_columns(
                batch, len(samples), self.label_fn, self.plan.label_use.loss_fields
            )
        receive = partial(self.visitor.receive, samples) if is_own else lambda *_: None
        spec, kept = self.plan.output, max(0, self.probe.size - samples.start)
        output = (
            None
            if isinstance(spec, str) or spec.has_positions or spec.kind == "numbers"
            else OutputReader(spec, len(samples), kept)
        )
        self.plan.read_batch(self._modules, self.layers, len(samples), receive, batch, output)
        if is_own and output is not None and not isinstance(output.result, str):
            self._predictions[samples.start] = output.result.of_classes()

    def _run_one_by_one(self, run: RunPass, batch: Batch, samples: range, error: Exception) -> None:
        """Find the samples that the model fails on. If that is all of them, the fault is not the samples'."""
        failures: dict[int, str] = {}
        for row, sample in enumerate(samples):
            with attempt(partial(failures.__setitem__, sample)):
                run(batch.sample(row), partial(self._read, range(sample, sample + 1), True, False), self.seed, sample)
        if len(failures) == len(samples) > 1:
            raise error
        self.failures |= failures

    def run(self) -> None:
        runtime = self.runtime
        own = {samples.start for samples in own_samples(runtime, self.probe)}
        can_retry = not runtime.sharded and not self.plan.uses_collectives  # Otherwise the ranks must stay in step.
        with runtime.ranks.together(), runtime.passes(self.plan.caller) as run:
            for first, batch in own_batches(runtime, self.plan, self.probe):
                samples = range(first, first + batch.count)
                try:
                    run(batch, partial(self._read, samples, first in own, True), "batch", self.seed, first)
                except Exception as error:
                    if not can_retry or is_out_of_memory(error) or first not in self._columns:
                        raise
                    self._run_one_by_one(run, batch, samples, error)
                if first in own:
                    self.failures |= {first + row: text for row, text in batch.unreadable.items()}
                    self.visitor.finish_batch(samples)
        self.label_columns = gather_in_order(runtime, self._columns)
        self.predictions = gather_in_order(runtime, self._predictions)
        found = runtime.ranks.gather(self.failures)
        self.failures = {sample: text for part in found for sample, text in part.items() if sample < self.probe.size}
