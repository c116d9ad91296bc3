"""The core: one run of a loop, from the first measurement to the closing summary."""

import logging
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from typing import Any

from lightning_geom._errors import Note
from lightning_geom.findings.finding import UNMEASURED, FindingError
from lightning_geom.findings.predictions import wants_replay
from lightning_geom.findings.review import PASSED
from lightning_geom.measurement.readings import is_training_probe
from lightning_geom.monitoring.copying import Feed, TrainingCheck
from lightning_geom.monitoring.loop import Loop, Place, Progress
from lightning_geom.monitoring.observing import new_observer
from lightning_geom.monitoring.options import argument_of
from lightning_geom.monitoring.outputs import Destination
from lightning_geom.monitoring.probe import ScheduledProbe
from lightning_geom.monitoring.results import Results
from lightning_geom.monitoring.schedule import Schedule
from lightning_geom.reporting.console import closing_summary, first_steps_text
from lightning_geom.reporting.loggers.keys import Keys
from lightning_geom.reporting.summary import verdict
from lightning_geom.runtime.batches import Batch
from lightning_geom.runtime.devices import Clock
from lightning_geom.storage.checkpoint import Unfinished
from lightning_geom.storage.run import FINISHED, MAIN, RUNNING, Run
from lightning_geom.storage.writer import read_copies
from lightning_geom.training.record import FIRST_STEPS

log = logging.getLogger("lightning_geom")

_UNMEASURED_START = "the checkpoint was saved before the first measurement, as while a probe is still being copied"


class Watch:
    """Measures all probes at the same steps, reviews them, and sends the results on. It adds to `results`.

    An adapter calls `begin`, then `offer` with each batch and `after_step` after each, and at last `finish` or
    `abandon`, and `close`. The other methods are optional. Every rank must make the same calls, but for `offer` and
    `abandon`.

    Attributes:
        progress: How far training is.
        observer: The adapter shows it each loss, before the backward pass. A loop that only evaluates has none.
    """

    def __init__(self, results: Results, loop: Loop, progress: Progress) -> None:
        self._results = results
        self.loop = loop
        self._options = results.options
        self.progress = progress
        self.clock = Clock(loop.runtime.device)
        self._has_begun = False
        self._reviewed: tuple[int, ...] = ()
        self._schedule = None
        if loop.stage == "fit":
            self._schedule = Schedule(self._options, loop, results.state, progress.step, self.clock)
        self._destination = self._open_destination()
        self._probes: list[ScheduledProbe] = []
        for name, given in self._options.probes.items():
            # A loop that only evaluates has no other split than the one that it is evaluating.
            if name == MAIN or loop.stage == "fit" or not isinstance(given, str):
                self._probes.append(self._new_probe(name, given))
        self._training_check = self._new_training_check()
        self.observer = new_observer(loop, results.state, progress.step) if loop.stage == "fit" else None
        self._has_told_first_steps = results.state.steps.steps >= FIRST_STEPS

    def _on_all_ranks(self, action: str) -> AbstractContextManager[None]:
        return self._results.faults.on_all_ranks(self.loop.runtime.ranks, action)

    def _open_destination(self) -> Destination | None:
        results, loop, options = self._results, self.loop, self._options
        place = Place(options.dirpath, options.name or type(loop.runtime.model).__name__)
        settings: dict[str, str] = {}
        destination = None
        with suppress(Exception):  # A hyperparameter may be a config whose value is missing. Nothing depends on these.
            settings = loop.settings()
        with self._on_all_ranks("Preparing the outputs"):
            if loop.is_writer:
                with results.faults.tolerating("Finding the log folder"):
                    place = loop.place(options.dirpath, options.name)
                destination = Destination(place.folder, loop, results.faults.for_outputs())
                results.dirpath = destination.dirpath(None)
            results.dirpath, place = loop.runtime.ranks.broadcast((results.dirpath, place))
        results.heading = Run(place.name, settings=settings, status=RUNNING if loop.is_trainer else "")
        results.outputs = {}
        return destination

    def _restored_copies(self, name: str) -> list[Batch]:
        """Return the batches that this run has copied for a probe before, unless it now trains on other data."""
        tracker, outputs = self._results.trackers[name], self._results.outputs.get(name)
        earlier, tracker.copied_from = tracker.copied_from, self.loop.training_sources()
        if outputs is None or not tracker.history:
            return []
        state = tracker.state
        copies = state.storable_copies or read_copies(state.run_id, [outputs.folder, state.copies_folder])
        outputs.store(self._results.run(name))
        if copies and earlier is not None and list(map(id, earlier)) != list(map(id, tracker.copied_from)):
            outputs.discard_copies()
            return []
        return copies

    def _new_probe(self, name: str, given: Any) -> ScheduledProbe:
        results, loop, options = self._results, self.loop, self._options
        tracker = results.trackers[name]
        keys = Keys(options.log, options.quantities, name, loop.layer_key, loop.suffix)
        copies, feed = [], None
        with tracker.faults.on_all_ranks(loop.runtime.ranks, "Preparing the outputs"):
            if self._destination is not None:
                results.outputs[name] = self._destination.outputs(name, tracker, options)
            copies = self._restored_copies(name)
        with tracker.faults.on_all_ranks(loop.runtime.ranks, "Measuring"):
            feed = Feed(loop, loop.data(given, argument_of(name), options), options, copies)
        return ScheduledProbe(name, results, loop, keys, self.clock, feed, next(iter(self._probes), None))

    def _new_training_check(self) -> TrainingCheck | None:
        results, loop = self._results, self.loop
        is_read = bool(set(TrainingCheck.KINDS) - set(self._options.ignored_kinds))
        if loop.stage != "fit" or not is_read or results.state.training is not None:
            return None
        if loop.is_trainer:
            return TrainingCheck(loop, results.main, self._options, None)
        training = [tracker for name, tracker in results.trackers.items() if is_training_probe(name)]
        return TrainingCheck(loop, results.main, self._options, training[0]) if training else None

    def begin(self) -> None:
        """Take the first measurement, or the one that a checkpoint left unfinished. Later calls do nothing."""
        if self._has_begun:
            return
        self._has_begun = True
        self._reviewed = self._evidence_counts()
        state = self._results.state
        resumed, state.unfinished = state.unfinished, None
        if self._results.is_loaded and not self._results.main.history and self.progress.step > 0:
            self._results.faults.note([Note(f"The curves start anew, since {_UNMEASURED_START}")])
        for probe in self._probes:
            probe.take_up_checkpoint()
            if resumed is not None and resumed.step == self.progress.step:
                epoch = self.progress.epoch if resumed.epoch is None else resumed.epoch
                probe.request(replace(self.progress, epoch=epoch), waits_for_lazy_modules=True)
            elif not probe.tracker.history:
                probe.request(self.progress, waits_for_lazy_modules=True)
        self.review_news()

    def offer(self, batch: Any, split: str) -> None:
        """Show a batch that is on its way to the model to all that copy batches."""
        for probe in self._probes:
            probe.offer(batch, split)
        if split == "train" and self._training_check is not None:
            self._training_check.offer(batch)
        if split == "train" and self.observer is not None:
            self.observer.see_batch(batch)

    def end_split(self, split: str | None) -> None:
        """Make do with the batches that have passed of that split, or of all, and take the measurements that waited."""
        self._stop_collecting(split)
        self._catch_up()

    def end_step(self, step: int) -> None:
        """Tell the observer that `step` is done. What it has seen is reviewed with the next news."""
        if self.observer is not None and self.observer.end_step(step):
            self._pool_steps()

    def _pool_steps(self) -> None:
        if self.observer is None:
            return
        with self._on_all_ranks("Watching the training steps"):
            self.observer.pool()
        record = self.observer.record
        if record.failure:
            self._results.faults.note([Note(f"The training steps are no longer watched: {record.failure}")])
        if record.blocks and (record.steps >= FIRST_STEPS or record.has_ended) and not self._has_told_first_steps:
            self._has_told_first_steps = True
            if self._options.verbose:
                self.loop.say(first_steps_text(record))

    def after_step(self, progress: Progress, epoch_ends: bool, is_needed: bool = False) -> None:
        """Measure if it is due, or `is_needed` by another callback. It may be called more than once at a step."""
        self.progress = progress
        self.end_step(progress.step)
        for probe in self._probes:
            if probe.feed is not None:
                probe.feed.stop_if_complete()
        if epoch_ends or is_needed:  # All the data have passed, or a probe that is still being copied closes early.
            self._stop_collecting("train")
        self._check_training(is_last_chance=epoch_ends)
        is_due = self._schedule is not None and self._schedule.is_due(progress, epoch_ends)
        if is_due or is_needed:
            self._request()
        self._catch_up()

    def measure(self, progress: Progress | None = None) -> None:
        """Measure now, whatever the schedule, unless this step is done."""
        self.progress = progress or self.progress
        self._stop_collecting("train")
        self._request()
        if not self.loop.is_trainer:
            self._check_training(is_last_chance=True)
        self.review_news()

    def measure_last(self) -> None:
        """Measure the weights that training ends with, and do all that has been put off."""
        self._stop_collecting(None)
        self._results.state.steps.has_ended = True
        self._request()
        for probe in self._probes:
            probe.retry_skipped(self.progress)
        self._check_training(is_last_chance=True)
        self.review_news()

    def _stop_collecting(self, split: str | None) -> None:
        for probe in self._probes:
            if probe.feed is not None:
                probe.feed.stop(split)

    def _request(self) -> None:
        self._pool_steps()
        for probe in self._probes:
            probe.request(self.progress)

    def _catch_up(self) -> None:
        for probe in self._probes:
            probe.catch_up()
        self.review_news()

    def _check_training(self, is_last_chance: bool) -> None:
        if self._training_check is not None and self._training_check.is_due(self.progress.step, is_last_chance):
            with self.clock.running(once=True):
                self._results.state.training = self._training_check.run(self.progress.step)

    def _evidence_counts(self) -> tuple[int, ...]:
        state = self._results.state
        news = state.training is not None, state.steps.step, state.steps.has_ended, bool(state.steps.failure)
        return sum(probe.attempts for probe in self._probes), *news

    def _replay_if_suspect(self) -> None:
        """Score training samples in evaluation mode, if this step's measurement gives cause to."""
        results = self._results
        if (
            self._training_check is None
            or not results.main.history
            or (now := results.main.history[-1]).step != self.progress.step
        ):
            return
        if wants_replay(now, results.replay, results.state.steps):
            with self.clock.running():
                results.replay = self._training_check.replay(now.step)

    def review_news(self) -> None:
        """Review, if there has been a measurement, a check of the training data or a pooling of steps."""
        if self._evidence_counts() == self._reviewed:
            return
        has_measured = self._evidence_counts()[:1] != self._reviewed[:1]
        if has_measured:
            self._pool_steps()
        self._replay_if_suspect()
        self._reviewed = self._evidence_counts()
        self._review(is_stored=has_measured)
        if has_measured and self._schedule is not None and self._schedule.budget is not None:
            self._schedule.budget.has_measured(self.progress.step)

    def _review(self, is_stored: bool) -> None:
        """Run the rules on all that is known at the present step, and act on new findings."""
        results, new = self._results, []
        with self.clock.running(), self._on_all_ranks("Reporting"):
            new = results.review(max(self.progress.step, results.state.steps.step), self._probes[0].has_failed)
            for finding in new if results.faults.is_rank_zero else ():
                log.warning("lightning_geom found %s", finding)
            stopping = [finding.kind for finding in new if finding.kind in self._options.stopping_kinds]
            if stopping and self.loop.stage == "fit":
                self.loop.stop()
                self.loop.say(f"{results.faults.owner} stops training, since {stopping[0]} is in `stop_on`.")
            if MAIN in results.outputs and (new or is_stored):
                results.outputs[MAIN].report_findings(results.run(), new, self.progress.logger_step)
                self._follow_outputs()
        if failing := [finding for finding in new if finding.kind in self._options.failing_kinds]:
            raise FindingError("\n".join(map(str, failing)))

    def _follow_outputs(self) -> None:
        """Take over the folder of the outputs, which move if another job takes a folder that has no lock."""
        if self._destination is not None:
            self._results.dirpath = self._destination.dirpath(self._results.outputs.get(MAIN))

    def note_unfinished(self, is_ending: bool) -> None:
        """Tell the next checkpoint if this step's measurement is under way, or is to follow as training `is_ending`."""
        if self._has_begun:
            is_open = is_ending or any(probe.is_behind for probe in self._probes)
            self._results.state.unfinished = Unfinished(self.progress.step, self.progress.epoch) if is_open else None

    def draw(self, force: bool = False) -> None:
        """Store all, and draw the report and the loggers' figures. With `force`, also if that was turned off."""
        with self.clock.running():
            for name, outputs in self._results.outputs.items():
                outputs.draw(self._results.run(name), self.progress.logger_step, force=force and name == MAIN)
            if self._destination is not None and self._options.report:
                self._destination.redraw_host()
        self._follow_outputs()

    def _sum_up(self) -> None:
        results, loop = self._results, self.loop
        if self._schedule is None or MAIN not in results.outputs:
            return
        unchecked = self._training_check.failure if self._training_check else ""
        if self._options.verbose:
            run, report = results.run(), results.outputs[MAIN].report
            loop.say(verdict(run))
            loop.say(closing_summary(results.faults.owner, run, self.clock, report, unchecked))
        if self._schedule.budget is not None and self._schedule.budget.complaint:
            loop.say(self._schedule.budget.complaint)

    def finish(self) -> None:
        """Draw and sum up a run that has reached its end. `measure_last` comes before."""
        self._results.heading.status = FINISHED
        with self._on_all_ranks("Reporting"):
            self.draw()
            self._sum_up()
        checks = self._results.state.review.checks
        is_unmeasured = any(checks.get(kind) == UNMEASURED for kind in self._options.failing_kinds)
        if is_unmeasured or (self._options.failing_kinds and PASSED not in checks.values()):
            raise FindingError("The run could not be checked, and so fails `fail_on`. The warnings say why.")

    def abandon(self, status: str) -> None:
        """Store and draw what there is of a run that will not reach its end, and measure nothing more."""
        self._results.heading.status = status
        for probe in self._probes:
            probe.drop_pending()
        with suppress(Exception):  # The exception that ended the run is the one to see.
            self.draw()

    def close(self) -> None:
        """Let go of the model and of the folder."""
        self._destination = None
        if self.observer is not None:
            self.observer.close()
        self._results.state.unfinished = None
        for tracker in self._results.trackers.values():
            tracker.detach()
