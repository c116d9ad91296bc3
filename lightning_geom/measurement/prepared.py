"""A probe with the plan for it, and the way from there to a snapshot."""

from dataclasses import dataclass, replace

from torch import Tensor

from lightning_geom._errors import Note
from lightning_geom.measurement.evaluation import Evaluation, Shared
from lightning_geom.measurement.faults import Faults
from lightning_geom.measurement.memory import stack_size
from lightning_geom.measurement.options import Options
from lightning_geom.measurement.snapshot import Snapshot
from lightning_geom.metrics._resolve import resolve_metrics
from lightning_geom.probing.layers.batch_norm import estimate_statistics
from lightning_geom.probing.layers.capture import Captured, Pass, capture, draw_points, own_batches
from lightning_geom.probing.layers.plan import Plan
from lightning_geom.probing.layers.points import Points, TokenPoints
from lightning_geom.probing.layers.sketch import Sketch
from lightning_geom.probing.runtime import Runtime
from lightning_geom.probing.samples.labels import Columns, LabelChoice, choose_labels, token_labels
from lightning_geom.probing.samples.probe import Probe
from lightning_geom.probing.state.randomness import kept_randomness


@dataclass
class Prepared:
    """The points, the labels and the shared geometry come with the first pass."""

    runtime: Runtime
    options: Options
    probe: Probe
    plan: Plan
    points: Points | None = None
    labels: LabelChoice | None = None
    shared: Shared | None = None

    def __post_init__(self) -> None:
        self.probe.scatter(self.runtime.ranks, own_batches(self.runtime, self.plan, self.probe))

    def inputs_of(self, probe: Probe) -> "Prepared":
        """For the inputs of other samples alone, and how they relate to their labels."""
        plan = self.plan
        taps = [tap for tap in plan.taps if tap.input is None]
        options = replace(self.options, metrics=resolve_metrics(["knn_accuracy", "knn_r2"]))
        return Prepared(self.runtime, options, probe, replace(plan, taps=taps, pairs=None, entrances=[]))

    def _choose_labels(self, columns: list[Columns]) -> LabelChoice:
        tokens, points = self.plan.tokens, self.points
        if tokens is None or not isinstance(points, TokenPoints):
            return choose_labels(columns, self.plan.label_use, self.probe.size)
        if tokens.labels is not None and points.labels is not None:
            return token_labels(tokens.labels.origin, points.labels)
        return choose_labels(columns or [{}], self.plan.label_use, self.probe.size).of_tokens(points.owners)

    def capture(
        self, sketch: Sketch | None, fresh: list[str], reads_units: bool = False, reads_moments: bool = False
    ) -> tuple[Captured, list[Note]]:
        """`fresh` are the BatchNorm layers whose statistics are to be estimated."""
        runtime, plan, probe, options = self.runtime, self.plan, self.probe, self.options
        label_fn, seed = options.label_fn, options.seed
        self.points = self.points or draw_points(runtime, plan, probe, options.probe_size, label_fn, seed)
        statistics = estimate_statistics(runtime, plan, probe, fresh, seed)
        reads_labels = self.labels is None and (plan.tokens is None or plan.tokens.uses_sample_labels)
        wanted = Pass(self.points, sketch, label_fn, seed, statistics, reads_labels, reads_units, reads_moments)
        captured = capture(runtime, plan, probe, wanted)
        if self.labels is not None:
            return captured, []
        self.labels = self._choose_labels(captured.columns)
        return captured, self.labels.notes

    def evaluate(
        self, captured: Captured, starts: dict[str, Tensor] | None, faults: Faults, draws_maps: bool
    ) -> tuple[Snapshot, list[Note]]:
        """The first rank computes the geometry for all."""
        ranks, options = self.runtime.ranks, self.options
        found: tuple[Snapshot, list[Note]] = Snapshot(), []
        with ranks.together():
            if ranks.rank == 0:
                rows = next(iter(captured.rows.values()))
                self.shared = self.shared or Shared.of(rows, self.labels or LabelChoice(""), options.seed)
                with kept_randomness(self.runtime.device):  # A user's quantity may draw random numbers.
                    evaluation = Evaluation(captured, self.plan, options, self.shared, starts, faults, draws_maps)
                    found = evaluation.snapshot(stack_size(self.runtime.model, self.probe, self.plan, options, rows))
            return ranks.broadcast(found)

    def describe(self, origin: str) -> str:
        if self.labels is None or self.points is None:
            return ""
        summary = self.plan.summary
        tokens = "" if self.plan.tokens is None else f"{self.points.count} tokens of "
        lines = {
            "data": f"{tokens}{self.probe.size} samples from {origin}",
            "model": summary["call"],
            "layers": summary["layers"],
            "pooling": summary["pooling"],
            "reference": f"{self.options.reference} ({summary['inputs']})",
            "labels": self.labels.description,
            "pairs": " with ".join(self.plan.pairs or ()),
            "hint": summary["hint"],
        }
        return "\n".join(f"  {name + ':':<11}{text}" for name, text in lines.items() if text)
