"""Measuring one probe, again and again."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise

from torch import Tensor

from lightning_geom.functional._cloud import DENSE_ROWS
from lightning_geom.measurement.evaluation import Evaluator, OnFault
from lightning_geom.measurement.options import Options
from lightning_geom.measurement.snapshot import Snapshot
from lightning_geom.metrics import HammingDistortion
from lightning_geom.probing.capture import capture, padded_turns, stored_width
from lightning_geom.probing.labels import LabelChoice, choose_labels
from lightning_geom.probing.plan import Plan, Tap, make_plan
from lightning_geom.probing.probe import Probe
from lightning_geom.probing.randomness import kept_randomness
from lightning_geom.probing.runtime import Runtime


class Measurer:
    """All ranks run the model on their share of the probe; the first computes the geometry for all."""

    def __init__(self, options: Options, probe: Probe) -> None:
        self.options, self.probe = options, probe
        self.evaluator = Evaluator(options)
        self.plan: Plan | None = None
        self.labels: LabelChoice | None = None
        self.described = False
        self._sketch = options.sketch()
        # Hamming distortion needs the true signs, so the sketch then waits until after the pass.
        exact = any(isinstance(metric, HammingDistortion) for metric in options.metrics)
        self._hook_sketch = None if exact else self._sketch

    def _make_plan(self, runtime: Runtime, on_fault: OnFault) -> Plan:
        options, size = self.options, self.probe.size
        plan = make_plan(
            runtime,
            self.probe.trials,
            layers=options.layers,
            also=options.reference_layer,
            pooling=options.pooling,
            forward_fn=options.forward_fn,
            ragged=self.probe.ragged,
        )
        widths = [stored_width(tap, self._hook_sketch) for tap in plan.taps]
        rows = size * sum(width * tap.dtype.itemsize for width, tap in zip(widths, plan.taps, strict=True))
        # Beside the rows: float64 copies of a layer and its reference, and some 24 float64 tables of pairs.
        work = 8 * (2 * size * max(widths) + 24 * min(size, DENSE_ROWS) ** 2)
        options.check_memory(rows + work, "fewer `layers`, a smaller `probe_size` or `max_features`, or `pooling`")
        for doubt in plan.doubts:
            on_fault(doubt, None)
        return plan

    @contextmanager
    def _planned(self, runtime: Runtime, on_fault: OnFault) -> Iterator[Plan]:
        plan = self.plan or self._make_plan(runtime, on_fault)
        # After a failure the model may have changed shape, so the next measurement plans anew.
        self.plan = None
        with runtime.together():
            yield plan
        self.plan = plan

    def rows(self, runtime: Runtime, on_fault: OnFault) -> dict[str, Tensor]:
        options, probe = self.options, self.probe
        with self._planned(runtime, on_fault) as plan:
            turns = padded_turns(probe.own_batches(), len(probe.counts), probe.size, probe.trials[0], runtime)
            rows, columns = capture(runtime, plan, turns, probe.size, self._hook_sketch, options.label_fn, options.seed)
        if self.labels is None:
            self.labels = choose_labels([columns[start] for start in sorted(columns)], plan.model_inputs)
            if self.labels.doubt:
                on_fault(self.labels.doubt, None)
        return rows

    def measure(self, runtime: Runtime, on_fault: OnFault) -> Snapshot:
        rows = self.rows(runtime, on_fault)
        assert self.plan is not None and self.labels is not None
        snapshot = Snapshot()
        if runtime.rank == 0:
            classes = self.labels.classes and self.labels.classes[: self.probe.size]
            with kept_randomness(runtime.device):  # A user's metric may draw random numbers.
                snapshot = self.evaluator.evaluate(rows, classes, self._sketch, on_fault)
            snapshot.features_layer = self.plan.features
            snapshot.sketched = [tap.name for tap in self.plan.taps if stored_width(tap, self._sketch) < tap.width]
            snapshot.relu_depths = self._relu_depths(self.plan.taps)
        return runtime.broadcast(snapshot)

    def _relu_depths(self, taps: list[Tap]) -> dict[str, int]:
        fixed = next((tap for tap in taps if tap.name == self.options.reference), None)
        return {tap.name: max(0, tap.relus - (fixed or previous).relus) for previous, tap in pairwise(taps)}

    def describe(self) -> str:
        """What was chosen, for the message at the start."""
        assert self.plan is not None and self.labels is not None
        plan, self.described = self.plan, True
        lines = {
            "data": f"{self.probe.size} samples from {self.probe.origin}",
            "model": plan.caller.description + (f", with padding from {plan.mask[0][0]}" if plan.mask else ""),
            "layers": ", ".join(tap.name for tap in plan.taps[1:]),
            "reference": f"{self.options.reference} (input is {plan.input_description})",
            "labels": self.labels.description,
        }
        return "\n".join(f"  {name + ':':<11}{text}" for name, text in lines.items())
