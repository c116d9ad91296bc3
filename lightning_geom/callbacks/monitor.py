"""`GeometryMonitor`."""

import math
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_info
from typing_extensions import override

from lightning_geom.callbacks import internals
from lightning_geom.callbacks.backlog import Backlog
from lightning_geom.callbacks.base import GuardedCallback
from lightning_geom.callbacks.feed import Feed
from lightning_geom.callbacks.handoff import Handoff
from lightning_geom.callbacks.outputs import Keys, Outputs, set_callback_metrics
from lightning_geom.callbacks.record import Record
from lightning_geom.callbacks.runtime import TrainerRuntime
from lightning_geom.callbacks.schedule import Moment, Schedule, Watchers, ends_epoch
from lightning_geom.measurement import options as defaults
from lightning_geom.measurement.measurer import Measurer
from lightning_geom.measurement.options import Layers, Metrics, Options, reject_unknown
from lightning_geom.measurement.snapshot import Snapshot
from lightning_geom.probing.calling import ForwardFn
from lightning_geom.probing.guard import unbuilt_modules
from lightning_geom.probing.labels import LabelFn
from lightning_geom.probing.pooling import Pooling
from lightning_geom.probing.weights import Weights, init_gaussian, load_weights, scratch_weights
from lightning_geom.reporting.stored import Run


@dataclass
class _Session:
    """What lives only as long as the process works on one run."""

    moment: Moment
    watchers: Watchers
    model_id: int
    requested: int = -1
    announced: bool = False
    feed: Feed | None = None
    measurer: Measurer | None = None
    outputs: Outputs | None = None
    backlog: Backlog = field(default_factory=Backlog)

    @property
    def collecting(self) -> bool:
        return self.feed is not None and self.feed.collecting


class GeometryMonitor(GuardedCallback):
    """Measures what each layer does to the geometry of a fixed set of samples, the probe.

    It measures before the first update, on a schedule, and at the end of training, and changes nothing
    about the run. Loggers and `callback_metrics` get the keys `geom_<quantity>/<layer>`.

    Args:
        layers: Module names, globs or classes. By default, up to 16 activations, pooling layers and blocks.
        metrics: Names of metrics or quantities, `"default"`, or `torchmetrics.Metric` instances.
        log: What loggers get: `"default"`, `"all"`, or a list of quantities.
        probe: A batch, Dataset or DataLoader. By default the validation data, else the training data.
        probe_size: How many samples to draw from it.
        every_n_epochs: Every epoch by default, and never if only `every_n_steps` is given.
        every_n_steps: In units of `trainer.global_step`.
        reference: What distortion is measured against: `"input"`, `"previous"` or a layer.
        forward_fn: `(module, batch)`, to run the model where the automatic choice cannot.
        label_fn: `(batch)`, to pick the class labels.
        pooling: `"flatten"`, `"mean"`, `"first_token"`, `"last_token"`, `"spatial_mean"` or a function.
            By default, padded sequences are averaged over real tokens and everything else is flattened.
        max_features: Wider layers are sketched to this width. None is exact.
        max_memory_gib: A measurement that would need more is refused.
        random_baseline: Also measure, once, the same architecture with Gaussian weights.
        dirpath: Where files go. By default `geometry/` in the run's log folder.
        report: Whether to draw `report.html` and the loggers' figures.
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
        probe_size: int = defaults.PROBE_SIZE,
        every_n_epochs: int | None = None,
        every_n_steps: int | None = None,
        reference: str = "input",
        forward_fn: ForwardFn | None = None,
        label_fn: LabelFn | None = None,
        pooling: Pooling = None,
        max_features: int | None = defaults.MAX_FEATURES,
        max_memory_gib: float = defaults.MAX_MEMORY_GIB,
        random_baseline: bool = False,
        dirpath: str | PathLike[str] | None = None,
        report: bool = True,
        strict: bool = False,
        seed: int = 0,
        **unknown: Any,
    ) -> None:
        reject_unknown(GeometryMonitor, unknown)
        self._options = Options(
            layers=layers,
            metrics=metrics,
            probe_size=probe_size,
            reference=reference,
            forward_fn=forward_fn,
            label_fn=label_fn,
            pooling=pooling,
            max_features=max_features,
            max_memory_gib=max_memory_gib,
            seed=seed,
        )
        super().__init__(self._options, dirpath, strict, report)
        self._keys = Keys(log, self._options)
        self._schedule = Schedule(1 if every_n_epochs is every_n_steps is None else every_n_epochs, every_n_steps)
        self._probe, self._wants_baseline = probe, random_baseline
        self._record, self._handoff = Record(), Handoff()
        self._session: _Session | None = None
        self._stage: str | None = None
        self._has_trained = False

    @property
    def history(self) -> list[Snapshot]:
        """The snapshots of the current or last run, in step order."""
        self._receive()
        return self._record.history

    @property
    def baseline(self) -> Snapshot | None:
        """The snapshot of the random network, with `random_baseline=True`."""
        self._receive()
        return self._record.baseline

    @property
    @override
    def dirpath(self) -> Path | None:
        self._receive()
        return super().dirpath

    def _receive(self) -> None:
        if self._stage is None and (state := self._handoff.receive()) is not None:
            self._record, self._has_trained = Record.from_state_dict(state), state["has_trained"]
            self._dirpath = Path(state["dirpath"]) if state["dirpath"] else None

    def __getstate__(self) -> dict[str, Any]:
        self._receive()
        return vars(self) | {"_session": None}

    @property
    @override
    def state_key(self) -> str:
        # The Trainer rejects equal keys before `setup` can number the monitors.
        return f"GeometryMonitor{self._suffix}" if self._number else f"GeometryMonitor@{id(self)}"

    @override
    def state_dict(self) -> dict[str, Any]:
        self._receive()
        self._record.last_scheduled = self._schedule.last_step
        return self._record.state_dict()

    @override
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self._stage not in (None, "fit"):
            return  # Testing an earlier checkpoint must not cut the history short.
        with self._tolerating("Reading the state in the checkpoint"):
            self._record, self._session = Record.from_state_dict(state_dict), None
            self._schedule.last_step = self._record.last_scheduled

    @override
    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._receive()
        super().setup(trainer, pl_module, stage)
        self._stage = stage

    @override
    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._stage = None
        if internals.is_spawned(trainer) and trainer.is_global_zero:
            with self._tolerating("Returning the history to the main process"):
                extra = {"dirpath": str(self._dirpath or ""), "has_trained": self._has_trained}
                self._handoff.send(self._record.state_dict(complete=True) | extra)

    @override
    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._has_trained = True
        self._begin(trainer, "fit")

    @override
    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        self._offer(trainer, batch)

    @override
    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        if self._session is not None:
            self._session.moment = Moment.of(trainer, after_batch=True)
            # The epoch's measurement is taken here, ahead of validation and of any checkpoint of this step.
            self._tick(trainer, ends_epoch(trainer, batch_idx), after_batch=True)

    @override
    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        self._tick(trainer, epoch_ends=True, after_batch=False)

    @override
    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._finish(trainer)

    @override
    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        if self._stage != "fit":
            self.on_test_start(trainer, pl_module)
        elif self._session is not None and self._session.watchers.by_epoch and not trainer.sanity_checking:
            self._request(trainer, at_once=True)

    @override
    def on_validation_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if self._evaluating and dataloader_idx == 0:
            self._offer(trainer, batch)

    @override
    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        if self._evaluating:
            self._finish(trainer)

    @override
    def on_test_start(self, trainer: Any, pl_module: Any) -> None:
        if self._evaluating:
            self._check_model(trainer)
            self._begin(trainer, "test" if trainer.testing else "validate")

    on_test_batch_start = on_validation_batch_start
    on_test_end = on_validation_end

    @override
    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        stage, self._stage = self._stage, None
        if (session := self._session) is not None:
            session.backlog.take()
            if session.outputs is not None and stage == "fit":
                with suppress(Exception):  # The exception that ended the run is the one to see.
                    session.outputs.overview(self._run(), session.moment.logger_step)

    @property
    def _evaluating(self) -> bool:
        """`validate` and `test` measure only if there is no training history to protect."""
        return self._stage != "fit" and not self._has_trained

    def _run(self) -> Run:
        return Run(self._name, self._record.history, self._record.baseline)

    def _begin(self, trainer: Trainer, stage: str) -> None:
        moment, earlier, history = Moment.of(trainer), self._session, self._record.history
        same_model = earlier is None or earlier.model_id == id(trainer.lightning_module)
        continues = stage == "fit" and same_model and bool(history) and history[-1].step <= moment.step > 0
        session = self._session = _Session(moment, Watchers(trainer), id(trainer.lightning_module))
        if not continues:
            self._record, self._schedule.last_step = Record(), moment.step
            self._warned.clear()
        elif earlier is not None:
            session.feed, session.measurer, session.announced = earlier.feed, earlier.measurer, True
        with self._on_all_ranks(trainer, "Preparing the outputs") as runtime:
            if trainer.is_global_zero:
                self._locate(trainer)
                record, sinks = self._record, self._sinks(trainer)
                session.outputs = Outputs(
                    self._dirpath,
                    record.run_id,
                    len(record.history),
                    sinks,
                    self._keys,
                    self._writes_report,
                    self._tolerating,
                )
                if continues:
                    session.outputs.store(self._run())
            self._dirpath = runtime.broadcast(self._dirpath)
        with self._on_all_ranks(trainer, "Measuring") as runtime:
            session.feed = session.feed or Feed(runtime, stage, self._probe, self._options, self._record.copied)
        if continues:
            session.requested = history[-1].step
            self._publish(trainer, history[-1])
        else:
            self._request(trainer, at_once=False)

    def _offer(self, trainer: Trainer, batch: Any) -> None:
        if (session := self._session) is not None and session.feed is not None and session.feed.collecting:
            with self._on_all_ranks(trainer, "Measuring") as runtime:
                session.feed.offer(batch, runtime)

    def _tick(self, trainer: Trainer, epoch_ends: bool, after_batch: bool) -> None:
        if (session := self._session) is None:
            return
        watched = session.watchers.check_now(trainer, epoch_ends) if after_batch else session.watchers.by_epoch
        if session.backlog.entries:
            session.backlog.unhook()
        if session.feed is not None and epoch_ends:
            session.feed.collecting = False  # All the data has passed.
        if self._schedule.due(session.moment, epoch_ends) or watched:
            self._request(trainer, at_once=epoch_ends or watched)
        elif session.backlog.entries and not session.collecting:
            self._catch_up(trainer, session)

    def _request(self, trainer: Trainer, at_once: bool) -> None:
        """Measure the current weights, now or as soon as it is possible, unless this step is done."""
        session = self._session
        assert session is not None
        if at_once and session.feed is not None:
            session.feed.collecting = False
        is_new, session.requested = session.moment.step > session.requested, session.moment.step
        unbuilt = not self._record.history and not session.backlog.entries and unbuilt_modules(trainer.lightning_module)
        if session.collecting or (unbuilt and not at_once):
            with self._on_all_ranks(trainer, "Measuring") as runtime:
                if is_new and not session.backlog.add(session.moment, runtime):
                    self._fault("Measurements are skipped until the probe is complete. Pass `probe` to get them", None)
            return
        self._catch_up(trainer, session)
        if is_new:
            self._measure(trainer, session, session.moment, None)

    def _catch_up(self, trainer: Trainer, session: _Session) -> None:
        for moment, weights in session.backlog.take():
            self._measure(trainer, session, moment, weights)

    def _measurer(self, session: _Session, feed: Feed, runtime: TrainerRuntime) -> Measurer:
        runtime.runs_transfer_hooks = not feed.is_copied
        if session.measurer is None:
            session.measurer, record = Measurer(self._options, feed.probe(runtime)), self._record
            identity, earlier = session.measurer.probe.identity, record.probe_identity
            record.probe_identity = identity
            if earlier not in ("", identity):
                record.start = {}
                self._fault(
                    "The probe differs from the checkpoint's, so curves may jump and cka_to_start starts again. "
                    "A fixed `probe` with the same `probe_size` and `seed` avoids this",
                    None,
                )
            session.measurer.evaluator.start = record.start
        return session.measurer

    def _measure(self, trainer: Trainer, session: _Session, moment: Moment, weights: Weights | None) -> None:
        snapshot = None
        if session.feed is not None:
            with self._on_all_ranks(trainer, "Measuring") as runtime:
                measurer = self._measurer(session, session.feed, runtime)
                if weights is None:
                    snapshot = measurer.measure(runtime, self._fault)
                else:
                    with runtime.undisturbed(), scratch_weights(runtime.model, runtime.sharded):
                        load_weights(runtime.model, weights)
                        snapshot = measurer.measure(runtime, self._fault)
        self._publish(trainer, snapshot)
        if snapshot is None:
            return
        snapshot.step, snapshot.epoch = moment.step, moment.epoch
        self._record.history.append(snapshot)
        with self._on_all_ranks(trainer, "Reporting"):
            if not session.announced:
                session.announced = True
                rank_zero_info(f"{type(self).__name__} measures\n{measurer.describe()}")
                if complaint := self._keys.missing(snapshot):
                    self._fault(complaint, None)
            if session.outputs is not None:
                session.outputs.measurement(self._run(), moment.logger_step)
        if self._wants_baseline and len(self._record.history) == 1:
            self._measure_baseline(trainer, session, measurer, moment)

    def _measure_baseline(self, trainer: Trainer, session: _Session, measurer: Measurer, moment: Moment) -> None:
        with self._on_all_ranks(trainer, "Measuring the random baseline") as runtime:
            runtime.runs_transfer_hooks = not (session.feed and session.feed.is_copied)
            with runtime.undisturbed(), scratch_weights(runtime.model, runtime.sharded):
                with runtime.editable_weights():
                    init_gaussian(runtime.model, seed=self._options.seed)
                # A random network may well die, which says nothing about the user's.
                self._record.baseline = measurer.measure(runtime, lambda *_: None)
            if session.outputs is not None:
                session.outputs.baseline(self._run(), moment.logger_step)

    def _publish(self, trainer: Trainer, snapshot: Snapshot | None) -> None:
        """Set `callback_metrics`. After a failure, earlier values are withdrawn."""
        assert self._session is not None
        watched = self._session.watchers.modes
        if snapshot is not None:
            ahead = self._peers(trainer, GeometryMonitor)[: self._number - 1]
            taken = {layer for peer in ahead for first in peer.history[:1] for layer in first.scalars}
            self._keys.renamed = {layer: f"monitor{self._suffix}/{layer}" for layer in taken}
            scalars = self._keys.scalars(snapshot, logged_only=False)
        else:
            known = [key for last in self._record.history[-1:] for key in self._keys.scalars(last, False)]
            scalars = dict.fromkeys(
                [*known, *(key for key in watched if key not in trainer.callback_metrics)], math.nan
            )
        set_callback_metrics(trainer, scalars, watched)

    def _finish(self, trainer: Trainer) -> None:
        if (session := self._session) is None:
            return
        self._request(trainer, at_once=True)
        with self._on_all_ranks(trainer, "Reporting"):
            if session.outputs is not None:
                session.outputs.overview(self._run(), session.moment.logger_step)
