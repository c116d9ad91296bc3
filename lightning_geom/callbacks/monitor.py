"""`GeometryMonitor`."""

from collections.abc import Iterable
from contextlib import suppress
from os import PathLike
from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer
from typing_extensions import override

from lightning_geom.callbacks import internals
from lightning_geom.callbacks.base import GuardedCallback
from lightning_geom.callbacks.handoff import Handoff
from lightning_geom.callbacks.outputs import Keys, Outputs
from lightning_geom.callbacks.record import Record
from lightning_geom.callbacks.schedule import Moment, Schedule, Watchers, ends_epoch
from lightning_geom.callbacks.session import Session
from lightning_geom.measurement import options as defaults
from lightning_geom.measurement.options import Layers, Metrics, Options, reject_unknown
from lightning_geom.measurement.snapshot import Snapshot
from lightning_geom.probing.calling import ForwardFn
from lightning_geom.probing.labels import LabelFn
from lightning_geom.probing.pooling import Pooling
from lightning_geom.reporting.stored import RunWriter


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
        self._session: Session | None = None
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
        with self._faults.tolerating("Reading the state in the checkpoint"):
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
            with self._faults.tolerating("Returning the history to the main process"):
                extra = {"dirpath": str(self._dirpath or ""), "has_trained": self._has_trained}
                self._handoff.send(self._record.state_dict(complete=True) | extra)

    @override
    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._has_trained = True
        self._begin(trainer, "fit")

    @override
    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        if self._session is not None:
            self._session.offer(trainer, batch)

    @override
    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        if (session := self._session) is not None:
            session.moment = Moment.of(trainer, after_batch=True)
            # The epoch's measurement is taken here, ahead of validation and of any checkpoint of this step.
            epoch_ends = ends_epoch(trainer, batch_idx)
            session.tick(trainer, epoch_ends, session.watchers.check_now(trainer, epoch_ends))

    @override
    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        if self._session is not None:
            self._session.tick(trainer, epoch_ends=True, watched=self._session.watchers.by_epoch)

    @override
    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        if self._session is not None:
            self._session.finish(trainer)

    @override
    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        if self._stage != "fit":
            self.on_test_start(trainer, pl_module)
        elif self._session is not None and self._session.watchers.by_epoch and not trainer.sanity_checking:
            self._session.request(trainer, at_once=True)

    @override
    def on_test_start(self, trainer: Any, pl_module: Any) -> None:
        if self._evaluating:
            self._check_model(trainer)
            self._begin(trainer, "test" if trainer.testing else "validate")

    @override
    def on_test_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if self._evaluating and self._session is not None and dataloader_idx == 0:
            self._session.offer(trainer, batch)

    @override
    def on_test_end(self, trainer: Any, pl_module: Any) -> None:
        if self._evaluating and self._session is not None:
            self._session.finish(trainer)

    on_validation_batch_start = on_test_batch_start
    on_validation_end = on_test_end

    @override
    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        stage, self._stage = self._stage, None
        if self._session is not None and stage == "fit":
            self._session.backlog.take()
            with suppress(Exception):  # The exception that ended the run is the one to see.
                self._session.draw()

    @property
    def _evaluating(self) -> bool:
        """`validate` and `test` measure only if there is no training history to protect."""
        return self._stage != "fit" and not self._has_trained

    def _renamed_layers(self, trainer: Trainer) -> dict[str, str]:
        """Other key names for the layers that an earlier monitor of this Trainer measures too."""
        ahead = self._peers(trainer, GeometryMonitor)[: self._number - 1]
        taken = (layer for peer in ahead for first in peer.history[:1] for layer in first.scalars)
        return {layer: f"monitor{self._suffix}/{layer}" for layer in taken}

    def _begin(self, trainer: Trainer, stage: str) -> None:
        moment, earlier, history = Moment.of(trainer), self._session, self._record.history
        same_model = earlier is None or earlier.model_id == id(trainer.lightning_module)
        continues = stage == "fit" and same_model and bool(history) and history[-1].step <= moment.step > 0
        if not continues:
            self._record, self._schedule.last_step = Record(), moment.step
            self._faults.warned.clear()
        session = self._session = Session(
            options=self._options,
            schedule=self._schedule,
            keys=self._keys,
            faults=self._faults,
            record=self._record,
            wants_baseline=self._wants_baseline,
            renamed_layers=self._renamed_layers,
            moment=moment,
            watchers=Watchers(trainer),
            model_id=id(trainer.lightning_module),
        )
        if continues and earlier is not None:
            session.feed, session.measurer = earlier.feed, earlier.measurer
        with self._faults.on_all_ranks(trainer, "Preparing the outputs") as runtime:
            if trainer.is_global_zero:
                self._locate(trainer)
                session.name, resumed = self._name, len(self._record.history)
                writer = None if self._dirpath is None else RunWriter(self._dirpath, self._record.run_id, resumed)
                session.outputs = Outputs(writer, self._sinks(trainer), self._keys, self._writes_report, self._faults)
                if continues:
                    session.outputs.store(session.run)
            self._dirpath = runtime.broadcast(self._dirpath)
        session.begin(trainer, stage, self._probe)
