"""`GeometryMonitor`."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from os import PathLike
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_info
from typing_extensions import override

from lightning_geom.callbacks import internals, old_pickles
from lightning_geom.callbacks.base import GuardedCallback, after_all_callbacks
from lightning_geom.callbacks.budget import Budget, check_budget
from lightning_geom.callbacks.feed import check_probe
from lightning_geom.callbacks.monitor_run import MonitorRun, Unfinished
from lightning_geom.callbacks.probe_builder import MAIN, ProbeBuilder, further
from lightning_geom.callbacks.runtime import TrainerRuntime
from lightning_geom.callbacks.schedule import Progress, Schedule, Watchers, epochs_align, is_one_epoch, last_step
from lightning_geom.callbacks.scheduled_probe import ScheduledProbe
from lightning_geom.callbacks.spawn_results import SpawnResults
from lightning_geom.callbacks.training_check import TrainingCheck
from lightning_geom.findings.finding import Finding
from lightning_geom.measurement.clock import Clock
from lightning_geom.measurement.keys import Keys
from lightning_geom.measurement.lightning_module import overrides
from lightning_geom.measurement.options import (
    Layers,
    Options,
    check_name,
    checked_probes,
    checked_stop_on,
    reject_unknown,
)
from lightning_geom.measurement.record import FINISHED, RUNNING, Heading, RunRecord
from lightning_geom.measurement.snapshot import Snapshot
from lightning_geom.measurement.tracker import ProbeTracker
from lightning_geom.metrics._resolve import Metrics, resolve_metrics
from lightning_geom.probing.options import MAX_FEATURES, MAX_MEMORY_GIB, PROBE_SIZE, ForwardFn
from lightning_geom.probing.reading.masks import MaskFn
from lightning_geom.probing.reading.pooling import Pooling
from lightning_geom.probing.samples.class_names import ClassNames
from lightning_geom.probing.samples.labels import LabelFn
from lightning_geom.reporting.console import closing_summary
from lightning_geom.reporting.html import write_report
from lightning_geom.reporting.locations import as_argument, locate
from lightning_geom.reporting.outputs import Outputs
from lightning_geom.reporting.stored import REPORT, Run, holds_curves

_ONE_EPOCH = "This run may be a single epoch, and so be measured only at its ends. `budget=0.01` fills it in."


def _checked_probes(probe: Any, extra_probes: Mapping[str, Any] | None) -> dict[str, Any]:
    """Return the user's data by the name of their probe, the main one first."""
    if probe is not None:
        check_probe(probe, "`probe`")
    return {MAIN: probe, **checked_probes(extra_probes, check_probe)}


class GeometryMonitor(GuardedCallback):
    """Measures what each layer does to the geometry of a fixed set of samples, the probe.

    It measures before the first update, on a schedule, and at the end of training, and changes nothing
    about the run. Loggers and `callback_metrics` get the keys `geom_<quantity>/<layer>`.

    Args:
        layers: Module names, globs or classes. By default, up to 16 activations and the like, and up to 32 blocks.
        metrics: Names of metrics or quantities, `"default"`, or `torchmetrics.Metric` instances.
        log: What loggers get: `"default"`, `"all"`, `"overview"`, or a list of quantities.
        probe: A batch, Dataset or DataLoader, or the Trainer's `"train"` or `"validation"` data. By default the
            validation data, else the training data.
        extra_probes: More probes by name, at the same steps and layers. Keys are `geom_<quantity>/<name>/<layer>`.
        probe_size: How many samples to draw from it.
        every_n_epochs: Every epoch by default, and never if only `every_n_steps` or `budget` is given.
        every_n_steps: In units of `trainer.global_step`.
        budget: A fraction of the training time, such as 0.01. Steps double at first, then come as often as it allows.
        reference: What distortion is measured against: `"input"`, `"previous"` or a layer.
        forward_fn: `(module, batch)`, to run the model in place of its own step.
        label_fn: `(batch)`, to pick the class labels, or a regression's float targets.
        mask_fn: `(batch)`, to give a mask of shape (samples, positions) that is true at real positions.
        pooling: `"flatten"`, `"mean"`, `"first_token"`, `"last_token"`, `"spatial_mean"` or a function.
            By default, texts and padded sequences are averaged over real tokens and everything else is flattened.
        points: What a row is: `"samples"`, or `"tokens"`, which include patches, pixels, frames and nodes.
        pairs: Two layers whose rows are partners, as in two towers or `("encoder", "encoder-2")`.
        max_features: Wider layers are sketched to this width. None is exact.
        max_memory_gib: A measurement that would need more is refused.
        random_baseline: Also measure, once, the same architecture with Gaussian weights.
        name: The run's name in reports. By default the logger's name for it, or else the model's class.
        class_names: A list by class number, or a mapping. By default, those of the data set or the model.
        dirpath: Where files go. By default `geometry/` in the run's log folder.
        report: Whether to draw `report.html` and the loggers' figures.
        ignore: Kinds of finding to leave out.
        stop_on: Kinds of finding that stop training, as `EarlyStopping` would.
        verbose: Whether to print the start message and the closing summary. Findings and warnings come either way.
        strict: Raise when something fails, instead of warning.
        seed: The only source of the monitor's randomness.
    """

    def __init__(
        self,
        *,
        layers: Layers = None,
        metrics: Metrics = None,
        log: str | Iterable[str] = "default",
        probe: Any = None,
        extra_probes: Mapping[str, Any] | None = None,
        probe_size: int = PROBE_SIZE,
        every_n_epochs: int | None = None,
        every_n_steps: int | None = None,
        budget: float | None = None,
        reference: str = "input",
        forward_fn: ForwardFn | None = None,
        label_fn: LabelFn | None = None,
        mask_fn: MaskFn | None = None,
        pooling: Pooling = None,
        points: str = "samples",
        pairs: Sequence[str] | None = None,
        max_features: int | None = MAX_FEATURES,
        max_memory_gib: float = MAX_MEMORY_GIB,
        random_baseline: bool = False,
        name: str | None = None,
        class_names: ClassNames = None,
        dirpath: str | PathLike[str] | None = None,
        report: bool = True,
        ignore: Iterable[str] | None = None,
        stop_on: Iterable[str] | None = None,
        verbose: bool = True,
        strict: bool = False,
        seed: int = 0,
        **unknown: Any,
    ) -> None:
        reject_unknown(GeometryMonitor, unknown)
        options = Options.from_arguments(
            layers=layers,
            metrics=resolve_metrics(metrics),
            probe_size=probe_size,
            reference=reference,
            forward_fn=forward_fn,
            label_fn=label_fn,
            mask_fn=mask_fn,
            pooling=pooling,
            points=points,
            pairs=pairs,
            max_features=max_features,
            max_memory_gib=max_memory_gib,
            ignore=ignore,
            class_names=class_names,
            seed=seed,
        )
        super().__init__(options, dirpath, strict, report, verbose)
        check_name(name)
        self._name = name
        self._stop_on = checked_stop_on(stop_on, options.ignore)
        self._log = log if isinstance(log, str) else list(log)
        Keys(self._log, options.metrics)  # It checks the names.
        check_budget(budget)
        self._budget = budget
        self._has_schedule = any(option is not None for option in (every_n_epochs, every_n_steps, budget))
        self._schedule = Schedule(every_n_epochs if self._has_schedule else 1, every_n_steps)
        self._given = _checked_probes(probe, extra_probes)
        self._wants_baseline = random_baseline
        self._trackers = self._new_trackers()
        self._spawn_results = SpawnResults()
        self._run: MonitorRun | None = None
        self._outputs: dict[str, Outputs] = {}  # By probe. They outlast the run, since a checkpoint may follow it.
        self._stored_as = ""
        self._model_id: int | None = None
        self._unfinished: Unfinished | None = None  # From a checkpoint, until the run begins.
        self._stage: str | None = None
        self._has_trained = False

    @property
    def history(self) -> list[Snapshot]:
        """The snapshots of the current or last run, in step order."""
        return self._received()[MAIN].history

    @property
    def findings(self) -> list[Finding]:
        """What has looked wrong with the run so far."""
        return self._received()[MAIN].findings

    @property
    def baseline(self) -> Snapshot | None:
        """The snapshot of the random network, with `random_baseline=True`."""
        return self._received()[MAIN].baseline

    @property
    def probes(self) -> dict[str, Run]:
        """The runs of `extra_probes` by name, each with its `history`."""
        return {name: Run(name, tracker.history) for name, tracker in further(self._received()).items()}

    @property
    @override
    def dirpath(self) -> Any:
        self._received()
        self._follow_outputs()
        return super().dirpath

    def _follow_outputs(self) -> None:
        """Take over the folder of the outputs, which move if another job takes a folder that has no lock."""
        if self._run is not None and self._run.main.outputs is not None and not self._stored_as:
            self._dirpath = self._run.main.outputs.folder

    def _record(self) -> RunRecord:
        trackers = self._received()
        return trackers[MAIN].record(further(trackers))

    def _new_trackers(self) -> dict[str, ProbeTracker]:
        return {name: ProbeTracker(self._faults.for_probe(name) if name else self._faults) for name in self._given}

    def _saved(self, complete: bool) -> dict[str, Any]:
        states = {name: tracker.state_dict(complete) for name, tracker in self._trackers.items()}
        unfinished = self._unfinished if self._run is None else self._run.unfinished()
        return states.pop(MAIN) | {
            "probes": states,
            "last_scheduled": self._schedule.last_step,
            "due": unfinished and unfinished.step,
            "due_epoch": unfinished and unfinished.epoch,
        }

    def _load(self, saved: dict[str, Any]) -> None:
        states = {MAIN: saved, **saved.get("probes", {})}
        trackers = self._new_trackers()
        for name in trackers.keys() & states.keys():
            trackers[name].load_state_dict(states[name])
        trackers[MAIN].heading = self._trackers[MAIN].heading
        self._trackers = trackers
        self._outputs = {}
        self._schedule.last_step = saved.get("last_scheduled", 0)
        self._unfinished = None if saved.get("due") is None else Unfinished(saved["due"], saved.get("due_epoch"))

    def _received(self) -> dict[str, ProbeTracker]:
        """Return the trackers, after taking in the results of a spawned worker if there are new ones."""
        if self._stage is None and (saved := self._spawn_results.receive()) is not None:
            self._load(saved)
            self._has_trained = saved["has_trained"]
            self._trackers[MAIN].heading = Heading(**saved["heading"])
            self._dirpath = locate(saved["dirpath"]) if saved["dirpath"] else None
        return self._trackers

    def __getstate__(self) -> dict[str, Any]:
        self._received()
        given = {name: self._pickled(data) for name, data in self._given.items()}
        trackers = {name: tracker.without_samples() for name, tracker in self._trackers.items()}
        of_this_process: dict[str, Any] = {"_run": None, "_model_id": None, "_outputs": {}}
        return super().__getstate__() | of_this_process | {"_given": given, "_trackers": trackers}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if old_pickles.LAYOUT_MARK in state:
            vars(self).update(state)
            return
        GeometryMonitor.__init__(self, **old_pickles.old_arguments(state))
        kept = ("_log", "_budget", "_has_schedule", "_schedule", "_given", "_wants_baseline")
        vars(self).update({name: state[name] for name in kept}, _options=old_pickles.old_options(state))
        self._trackers = self._new_trackers()

    @property
    @override
    def state_key(self) -> str:
        # The Trainer rejects equal keys before `setup` can number the monitors.
        return f"GeometryMonitor{self._suffix}" if self._number else f"GeometryMonitor@{id(self)}"

    @override
    def state_dict(self) -> dict[str, Any]:
        trackers = self._received()
        for name, outputs in self._outputs.items():
            if (folder := outputs.store_copies(trackers[name].copies)) is not None:
                trackers[name].remember_copies_folder(folder)
        return self._saved(complete=False)

    @override
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self._stage not in (None, "fit"):
            return  # Testing an earlier checkpoint must not cut the history short.
        with self._faults.tolerating("Reading the state in the checkpoint"):
            self._load(state_dict)
            self._run = None
            self._model_id = None

    @override
    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._received()
        super().setup(trainer, pl_module, stage)
        self._stage = stage

    def _end_run(self) -> None:
        self._follow_outputs()
        self._run = None
        self._locked_folder = None
        for tracker in self._trackers.values():
            tracker.detach()

    @override
    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._end_run()
        self._stage = None
        if internals.is_spawned(trainer) and trainer.is_global_zero:
            with self._faults.tolerating("Returning the history to the main process"):
                extra = {"dirpath": str(as_argument(self._dirpath) or ""), "has_trained": self._has_trained}
                heading = asdict(self._trackers[MAIN].heading)
                self._spawn_results.send(self._saved(complete=True) | extra | {"heading": heading})

    @override
    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        splits = [given for given in self._given.values() if isinstance(given, str)]
        if "validation" in splits and not trainer.enable_validation:
            raise ValueError("A probe is 'validation', but this run has no validation. Use 'train', or pass the data.")
        self._has_trained = True
        self._begin(trainer)
        if not self._has_schedule and is_one_epoch(trainer):
            self._say(_ONE_EPOCH)

    @override
    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        if self._run is not None:
            self._run.begin()

    @override
    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        if self._run is not None:
            self._run.begin()  # A run that resumes inside an epoch does not start one.
            self._run.offer(batch, "train")

    @override
    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        if self._run is not None:
            self._run.after_batch(batch_idx)

    @override
    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        if self._run is not None:
            self._run.after_epoch()

    @override
    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._finish()

    @override
    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        if self._stage != "fit":
            self.on_test_start(trainer, pl_module)
        elif self._run is not None and self._run.watchers.by_epoch:
            self._run.measure_now()

    @override
    def on_test_start(self, trainer: Any, pl_module: Any) -> None:
        # `validate` and `test` measure only if there is no training history to protect.
        if not self._has_trained:
            self._check_model(trainer)
            self._begin(trainer)

    @override
    def on_test_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if self._run is not None and dataloader_idx == 0:
            self._run.offer(batch, "test" if trainer.testing else "validation")

    @override
    def on_test_end(self, trainer: Any, pl_module: Any) -> None:
        if self._stage != "fit":
            self._finish()
        elif self._run is not None:
            self._run.stop_collecting("validation")
            self._run.catch_up()

    on_validation_batch_start = on_test_batch_start
    on_validation_end = on_test_end

    @override
    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._stage = None

        def report() -> None:
            if self._run is not None:
                self._trackers[MAIN].set_status(f"ended with {type(exception).__name__}")
                with suppress(Exception):  # The exception that ended the run is the one to see.
                    self._run.abandon()
            self._end_run()

        # The user's checkpoint is saved by a later callback, and a job that is being killed has little time.
        after_all_callbacks(trainer, report)

    def _finish(self) -> None:
        if (run := self._run) is None:
            return
        run.finish()
        self._trackers[MAIN].set_status(FINISHED)
        with self._faults.on_all_ranks(run.ranks, "Reporting"):
            run.main.draw(run.progress)
            if self._stored_as and self._writes_report and self._dirpath is not None:
                write_report(self._dirpath, path=self._dirpath / REPORT)
            if self._stage == "fit" and run.main.outputs is not None:
                unchecked = run.training_check.failure if run.training_check else ""
                self._say(closing_summary(self._record(), run.clock, run.main.outputs.report, unchecked))
                if run.budget is not None and run.budget.complaint:
                    rank_zero_info(run.budget.complaint)

    def _key_name(self, trainer: Trainer, layer: str) -> str:
        """Return a layer's name in keys. One that an earlier monitor of this Trainer measures too needs another."""
        earlier = self._peers(trainer, GeometryMonitor)[: self._number - 1]
        is_taken = any(layer in first.scalars for peer in earlier for first in peer.history[:1])
        return f"monitor{self._suffix}/{layer}" if is_taken else layer

    def _name_beside_training(self) -> str:
        """Return the name under which an evaluation is stored if its folder has training curves, and else ""."""
        if self._stage == "fit" or self._dirpath is None or not holds_curves(self._dirpath):
            return ""
        name = "test-stage" if self._stage == "test" else "validate-stage"
        rank_zero_info(f"{self._dirpath} keeps its training curves. This measurement joins them as the probe {name!r}.")
        return name

    def _continues(self, trainer: Trainer) -> bool:
        """Return whether this fit carries on where the history ends."""
        if self._stage != "fit" or not self.history or self._model_id not in (None, id(trainer.lightning_module)):
            return False
        return trainer.global_step > 0 and trainer.global_step >= self.history[-1].step

    def _heading(self, runtime: TrainerRuntime) -> Heading:
        settings = {}
        with suppress(Exception):  # A hyperparameter may be a config whose value is missing. Nothing depends on these.
            settings = runtime.settings()
        return Heading(self._name or self._loggers_name or type(runtime.model).__name__, settings, RUNNING)

    def _build_probes(self, runtime: TrainerRuntime, clock: Clock, watchers: Watchers) -> dict[str, ScheduledProbe]:
        trainer = runtime.trainer
        with self._faults.on_all_ranks(runtime.ranks, "Preparing the outputs"):
            if trainer.is_global_zero:
                self._locate(trainer)
                self._stored_as = self._name_beside_training()
            self._dirpath = runtime.ranks.broadcast(self._dirpath)
            self._trackers[MAIN].heading = self._heading(runtime)
        rename = partial(self._key_name, trainer)
        overview_prefix = f"geometry{self._suffix}_overview/"
        builder = ProbeBuilder(
            runtime=runtime,
            trackers=self._trackers,
            options=self._options,
            clock=clock,
            watched=watchers.modes,
            keys_for=lambda probe: Keys(self._log, self._options.metrics, probe, rename, overview_prefix),
            open_sinks=partial(self._open_sinks, trainer),
            folder=self._dirpath,
            stored_as=self._stored_as,
            writes_report=self._writes_report,
            wants_baseline=self._wants_baseline,
            say=self._say,
        )
        probes: dict[str, ScheduledProbe] = {}
        for name, given in self._given.items():
            # Outside `fit`, the Trainer has only the data that it is evaluating.
            if name == MAIN or self._stage == "fit" or not isinstance(given, str):
                probes[name] = builder.build(name, given, probes.get(MAIN))
        return probes

    def _wants_training_check(self) -> bool:
        is_read = bool(set(TrainingCheck.KINDS) - set(self._options.ignore))
        return self._stage == "fit" and is_read and not self.history  # A resumed run has had it.

    def _begin(self, trainer: Trainer) -> None:
        runtime = TrainerRuntime(trainer)
        progress = Progress.of(trainer)
        is_fit = self._stage == "fit"
        if not self._continues(trainer):
            self._trackers = self._new_trackers()
            self._schedule.last_step = progress.step
            self._faults.forget()
        self._model_id = id(trainer.lightning_module)
        clock = Clock(runtime.device)
        watchers = Watchers(trainer)
        probes = self._build_probes(runtime, clock, watchers)
        self._outputs = {name: probe.outputs for name, probe in probes.items() if probe.outputs is not None}
        budget = None
        if is_fit and self._budget is not None:
            budget = Budget(self._budget, progress.step, last_step(trainer), clock, runtime.ranks)
        training_check = None
        if self._wants_training_check():
            training_check = TrainingCheck(self._trackers[MAIN], self._options, runtime, clock)
        self._run = MonitorRun(
            trainer=trainer,
            ranks=runtime.ranks,
            probes=list(probes.values()),
            further_trackers=further(self._trackers),
            schedule=self._schedule,
            budget=budget,
            watchers=watchers,
            training_check=training_check,
            clock=clock,
            progress=progress,
            epochs_align=not is_fit or epochs_align(trainer, runtime.ranks),
            resumed=self._unfinished,
            stop_on=self._stop_on if is_fit else (),
        )
        self._unfinished = None
        # The module's own hook runs after ours, and may set what its step reads.
        if not is_fit or not overrides(runtime.model, "on_train_start"):
            self._run.begin()
