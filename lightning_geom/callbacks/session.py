"""One run of a monitor: taking each measurement that falls due, now or as soon as it is possible."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_info

from lightning_geom.callbacks.backlog import Backlog
from lightning_geom.callbacks.faults import Faults
from lightning_geom.callbacks.feed import Feed
from lightning_geom.callbacks.outputs import Keys, Outputs, set_callback_metrics
from lightning_geom.callbacks.record import Record
from lightning_geom.callbacks.runtime import TrainerRuntime
from lightning_geom.callbacks.schedule import Moment, Schedule, Watchers
from lightning_geom.measurement.measurer import Measurer
from lightning_geom.measurement.options import Options
from lightning_geom.measurement.snapshot import Snapshot
from lightning_geom.probing.guard import unbuilt_modules
from lightning_geom.probing.weights import Weights, init_gaussian, load_weights, scratch_weights
from lightning_geom.reporting.stored import Run


@dataclass(kw_only=True)
class Session:
    options: Options
    schedule: Schedule
    keys: Keys
    faults: Faults
    record: Record
    wants_baseline: bool
    renamed_layers: Callable[[Trainer], dict[str, str]]
    moment: Moment
    watchers: Watchers
    model_id: int
    name: str = "run"
    feed: Feed | None = None
    measurer: Measurer | None = None
    outputs: Outputs | None = None  # On the first rank.
    backlog: Backlog = field(default_factory=Backlog)
    _requested: int = -1

    @property
    def run(self) -> Run:
        return Run(self.name, self.record.history, self.record.baseline)

    @property
    def _collecting(self) -> bool:
        return self.feed is not None and self.feed.collecting

    def begin(self, trainer: Trainer, stage: str, probe: Any) -> None:
        with self.faults.on_all_ranks(trainer, "Measuring") as runtime:
            self.feed = self.feed or Feed(runtime, stage, probe, self.options, self.record.copied)
        if not self.record.history:
            self.request(trainer, at_once=False)
            return
        self._requested = self.record.history[-1].step
        self._publish(trainer, self.record.history[-1])

    def offer(self, trainer: Trainer, batch: Any) -> None:
        if self.feed is not None and self.feed.collecting:
            with self.faults.on_all_ranks(trainer, "Measuring") as runtime:
                self.feed.offer(batch, runtime)

    def tick(self, trainer: Trainer, epoch_ends: bool, watched: bool) -> None:
        self.backlog.unhook()
        if self.feed is not None and epoch_ends:
            self.feed.collecting = False  # All the data has passed.
        if self.schedule.due(self.moment, epoch_ends) or watched:
            self.request(trainer, at_once=epoch_ends or watched)
        elif not self._collecting:
            self._catch_up(trainer)

    def request(self, trainer: Trainer, at_once: bool) -> None:
        """Measure the current weights, unless this step is done. `at_once` closes a probe that is still growing."""
        if at_once and self.feed is not None:
            self.feed.collecting = False
        is_new, self._requested = self.moment.step > self._requested, self.moment.step
        is_first = not self.record.history and not self.backlog.entries
        if self._collecting or (is_first and not at_once and unbuilt_modules(trainer.lightning_module)):
            with self.faults.on_all_ranks(trainer, "Measuring") as runtime:
                if is_new and not self.backlog.add(self.moment, runtime):
                    self.faults.report("Measurements are skipped until the probe is complete. Pass `probe` to get them")
            return
        self._catch_up(trainer)
        if is_new:
            self._measure(trainer, self.moment, None)

    def finish(self, trainer: Trainer) -> None:
        self.request(trainer, at_once=True)
        with self.faults.on_all_ranks(trainer, "Reporting"):
            self.draw()

    def draw(self) -> None:
        if self.outputs is not None:
            self.outputs.overview(self.run, self.moment.logger_step)

    def _catch_up(self, trainer: Trainer) -> None:
        for moment, weights in self.backlog.take():
            self._measure(trainer, moment, weights)

    def _prepared(self, runtime: TrainerRuntime) -> Measurer:
        assert self.feed is not None
        runtime.runs_transfer_hooks = not self.feed.is_copied
        if self.measurer is None:
            self.measurer, record = Measurer(self.options, self.feed.probe(runtime)), self.record
            earlier, record.probe_identity = record.probe_identity, self.measurer.probe.identity
            if earlier not in ("", record.probe_identity):
                record.start = {}
                self.faults.report(
                    "The probe differs from the checkpoint's, so curves may jump and cka_to_start starts again. "
                    "A fixed `probe` with the same `probe_size` and `seed` avoids this"
                )
            self.measurer.evaluator.start = record.start
        return self.measurer

    def _measure(self, trainer: Trainer, moment: Moment, weights: Weights | None) -> None:
        snapshot = None
        if self.feed is not None:
            with self.faults.on_all_ranks(trainer, "Measuring") as runtime, ExitStack() as stack:
                measurer = self._prepared(runtime)
                if weights is not None:
                    stack.enter_context(runtime.undisturbed())
                    stack.enter_context(scratch_weights(runtime.model, runtime.sharded))
                    load_weights(runtime.model, weights)
                snapshot = measurer.measure(runtime, self.faults.report)
        self._publish(trainer, snapshot)
        if snapshot is None:
            return
        snapshot.step, snapshot.epoch = moment.step, moment.epoch
        self.record.history.append(snapshot)
        with self.faults.on_all_ranks(trainer, "Reporting"):
            if not measurer.described:
                rank_zero_info(f"GeometryMonitor measures\n{measurer.describe()}")
                if complaint := self.keys.missing(snapshot):
                    self.faults.report(complaint)
            if self.outputs is not None:
                self.outputs.measurement(self.run, moment.logger_step)
        if self.wants_baseline and len(self.record.history) == 1:
            self._measure_baseline(trainer, moment)

    def _measure_baseline(self, trainer: Trainer, moment: Moment) -> None:
        with self.faults.on_all_ranks(trainer, "Measuring the random baseline") as runtime:
            measurer = self._prepared(runtime)
            with runtime.undisturbed(), scratch_weights(runtime.model, runtime.sharded):
                with runtime.editable_weights():
                    init_gaussian(runtime.model, seed=self.options.seed)
                # A random network may well die, which says nothing about the user's.
                self.record.baseline = measurer.measure(runtime, lambda *_: None)
            if self.outputs is not None:
                self.outputs.baseline(self.run, moment.logger_step)

    def _publish(self, trainer: Trainer, snapshot: Snapshot | None) -> None:
        """Set `callback_metrics`. After a failure, earlier values are withdrawn."""
        watched = self.watchers.modes
        if snapshot is not None:
            self.keys.renamed = self.renamed_layers(trainer)
            scalars = self.keys.scalars(snapshot, logged_only=False)
        else:
            known = [key for last in self.record.history[-1:] for key in self.keys.scalars(last, logged_only=False)]
            absent = [key for key in watched if key not in trainer.callback_metrics]
            scalars = dict.fromkeys(known + absent, math.nan)
        set_callback_metrics(trainer, scalars, watched)
