"""The monitor as a callback of Lightning's Trainer: which of its hooks mean what to the core."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Trainer
from typing_extensions import override

from lightning_geom._errors import Note
from lightning_geom.callbacks import internals
from lightning_geom.callbacks.base import GuardedCallback, after_all_callbacks, is_spawning
from lightning_geom.callbacks.loop import TrainerLoop, ends_epoch, epochs_align, progress_of
from lightning_geom.measurement.options import with_options
from lightning_geom.monitoring.adapter import Adapter, callback_results
from lightning_geom.monitoring.loop import check_probe
from lightning_geom.monitoring.options import MonitorOptions
from lightning_geom.monitoring.results import Results
from lightning_geom.monitoring.watch import Watch
from lightning_geom.runtime.lightning_module import overrides
from lightning_geom.storage.migrations import upgraded_monitor
from lightning_geom.storage.run import Run

_STANDS_STILL = (
    "`trainer.global_step` is still 0 after an epoch, and each step is measured only once. "
    "In manual optimisation, step the optimisers that `self.optimizers()` gives"
)


class GeometryMonitor(Adapter, GuardedCallback):  # type: ignore[misc]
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
        every_n_epochs: Without this and the next two, the schedule follows from the length of the run.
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
        show_samples: Put the files and the pictures or texts of the probe's hardest and most confused samples
            into the report. By default it has the indices and classes of the hardest. Loggers get neither.
        ignore: Kinds of finding to leave out.
        stop_on: Kinds of finding that stop training, as `EarlyStopping` would, or `"all"`.
        fail_on: Kinds of finding that raise `FindingError` once the files are written, or `"all"`.
        verbose: Whether to print the start message and the closing summary. Findings and warnings come either way.
        strict: Raise when something fails, instead of warning.
        seed: The only source of the monitor's randomness.
    """

    @with_options(MonitorOptions)
    def __init__(self, **arguments: Any) -> None:
        self._results = callback_results(self, arguments, check_probe)
        options = self._results.options
        super().__init__({name: getattr(options, name) for name in arguments}, options, self._results.faults)
        self._watch = None
        self._loop: TrainerLoop | None = None
        self._model_id: int | None = None
        self._stage: str | None = None
        self._epochs_align = True
        self._has_ended_epoch = False

    def _exported(self, complete: bool) -> dict[str, Any]:
        """Return the results as builtins and tensors, for another process."""
        results = self._results
        heading = [results.heading.name, results.heading.settings, results.heading.status]
        return {"state": results.state_dict(complete), "heading": heading}

    def _import(self, exported: dict[str, Any]) -> None:
        self._results.load_state_dict(exported["state"])
        name, settings, status = exported["heading"]
        self._results.heading = Run(name, settings=settings, status=status)

    @override
    def _latest_results(self) -> Results:
        """Return the results, after taking in those of a spawned worker if there are new ones."""
        if self._stage is None and (received := self._spawn_results.receive()) is not None:
            self._import(received)
            self._has_trained = received["trained"]
            folder = received["dirpath"]
            self._results.dirpath = Path(folder) if folder and "://" not in folder else folder or None
        return self._results

    def __getstate__(self) -> dict[str, Any]:
        options = self._latest_results().options
        state = super().__getstate__() | self._exported(complete=is_spawning())
        further = {name: self._pickled(data) for name, data in (options.extra_probes or {}).items()}
        state["arguments"] |= {"probe": self._pickled(options.probe), "extra_probes": further}
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = upgraded_monitor(state)
        super().__setstate__(state)
        self._import(state)
        self._results.is_loaded = False

    @property
    @override
    def state_key(self) -> str:
        # The Trainer rejects equal keys before `setup` can number the monitors.
        return f"GeometryMonitor{self._suffix}" if self._number else f"GeometryMonitor@{id(self)}"

    @override
    def state_dict(self) -> dict[str, Any]:
        results = self._latest_results()
        if self._watch is not None and self._loop is not None:
            trainer, progress = self._loop.runtime.trainer, self._watch.progress
            is_after_last_epoch = self._has_ended_epoch and progress.epoch + 1 == trainer.max_epochs
            is_ending = is_after_last_epoch or trainer.should_stop or 0 <= trainer.max_steps <= progress.step
            self._watch.note_unfinished(is_ending)
        results.store_copies()
        return results.state_dict()

    @override
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self._stage not in (None, "fit"):
            return  # Testing an earlier checkpoint must not cut the history short.
        with self._faults.tolerating("Reading the state in the checkpoint"):
            self._end_watch()
            self._results.load_state_dict(state_dict)
            self._model_id = None

    @override
    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._latest_results()
        super().setup(trainer, pl_module, stage)
        self._stage = stage

    @override
    def _end_watch(self) -> None:
        super()._end_watch()
        self._loop = None

    @override
    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._end_watch()
        self._stage = None
        if internals.is_spawned(trainer) and trainer.is_global_zero:
            with self._faults.tolerating("Returning the history to the main process"):
                extra = {"dirpath": str(self._results.dirpath or ""), "trained": self._has_trained}
                self._spawn_results.send(self._exported(complete=True) | extra)

    def _continues(self, trainer: Trainer) -> bool:
        """Return whether this fit carries on where the history ends."""
        if self._stage != "fit" or self._model_id not in (None, id(trainer.lightning_module)):
            return False
        if not self.history:
            return trainer.global_step > 0 and self._results.is_loaded
        return trainer.global_step > 0 and trainer.global_step >= self.history[-1].step

    def _start(self, trainer: Trainer) -> None:
        if not self._continues(trainer):
            self._results.start_anew(trainer.global_step)
        self._model_id = id(trainer.lightning_module)
        self._loop = loop = TrainerLoop(trainer, self._suffix, self._peers(trainer)[: self._number - 1])
        self._watch = Watch(self._results, loop, progress_of(trainer))
        self._epochs_align = self._stage != "fit" or epochs_align(trainer, loop.runtime.ranks)
        self._has_ended_epoch = False
        # The module's own hook runs after ours, and may set what its step reads.
        if self._stage != "fit" or not overrides(loop.runtime.model, "on_train_start"):
            self._watch.begin()

    @override
    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        splits = [given for given in self._results.options.probes.values() if isinstance(given, str)]
        if "validation" in splits and not trainer.enable_validation:
            raise ValueError("A probe is 'validation', but this run has no validation. Use 'train', or pass the data.")
        self._has_trained = True
        self._start(trainer)

    @override
    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        if self._watch is not None:
            self._watch.begin()

    @override
    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        if self._watch is not None:
            self._watch.begin()  # A run that resumes inside an epoch does not start one.
            self._watch.offer(batch, "train")

    @override
    def on_before_backward(self, trainer: Any, pl_module: Any, loss: Any) -> None:
        if self._watch is not None and self._watch.observer is not None:
            scaler = getattr(trainer.precision_plugin, "scaler", None)  # It has scaled the loss by now.
            scale = None if scaler is None else scaler.scale(torch.ones((), device=loss.device))
            self._watch.observer.see_loss(loss, trainer.optimizers, scale)

    @override
    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        # An epoch's measurement is taken here too, ahead of validation and of any checkpoint.
        if self._watch is None or self._loop is None:
            return
        progress, epoch_ends = progress_of(trainer, after_batch=True), ends_epoch(trainer, batch_idx)
        if not self._epochs_align:
            # Ranks are sure to meet only at an update, and then follow the first rank's epochs.
            if progress.step == self._watch.progress.step:
                return
            epoch, first_rank_ends = self._loop.runtime.ranks.first_numbers(progress.epoch, epoch_ends)
            progress, epoch_ends = replace(progress, epoch=epoch), bool(first_rank_ends)
        self._has_ended_epoch = epoch_ends
        self._watch.after_step(progress, epoch_ends, self._loop.watchers.check_now(trainer, epoch_ends))

    @override
    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        if self._watch is None or self._loop is None:
            return
        if trainer.global_step == 0:
            self._faults.note([Note(_STANDS_STILL)])
        if self._epochs_align:
            self._has_ended_epoch = True
            self._watch.after_step(self._watch.progress, True, self._loop.watchers.by_epoch)

    @override
    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        if self._watch is not None:
            self._watch.measure_last()
            self._watch.finish()

    @override
    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        if self._stage != "fit":
            self.on_test_start(trainer, pl_module)
        elif self._watch is not None and self._loop is not None and self._loop.watchers.by_epoch:
            self._watch.measure()

    @override
    def on_test_start(self, trainer: Any, pl_module: Any) -> None:
        # `validate` and `test` measure only if there is no training history to protect.
        if not self._has_trained:
            self._check_model(trainer)
            self._start(trainer)

    @override
    def on_test_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if self._watch is not None and dataloader_idx == 0:
            self._watch.offer(batch, "test" if trainer.testing else "validation")

    @override
    def on_test_end(self, trainer: Any, pl_module: Any) -> None:
        if self._stage != "fit":
            self.on_train_end(trainer, pl_module)
        elif self._watch is not None:
            self._watch.end_split("validation")

    on_validation_batch_start = on_test_batch_start
    on_validation_end = on_test_end

    @override
    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._stage = None

        def report() -> None:
            if self._watch is not None:
                self._watch.abandon(f"ended with {type(exception).__name__}")
            self._end_watch()

        # The user's checkpoint is saved by a later callback, and a job that is being killed has little time.
        after_all_callbacks(trainer, report)
