"""Auditing a Trainer's data at the end of training."""

from dataclasses import replace
from os import PathLike
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_info
from typing_extensions import override

from lightning_geom._errors import Note, ProbeError, attempt
from lightning_geom.auditing.api import checked_presentation
from lightning_geom.auditing.auditor import Audited, Auditor
from lightning_geom.auditing.boundaries import hardest_samples, write_boundary_points
from lightning_geom.auditing.result import Audit, as_plain, counts_text, from_plain, write_files
from lightning_geom.auditing.showing import ShowFn
from lightning_geom.auditing.splits import as_splits
from lightning_geom.callbacks import internals
from lightning_geom.callbacks.base import GuardedCallback
from lightning_geom.callbacks.loaders import flat_loaders, is_indexable, users_batch_size, validation_loader
from lightning_geom.callbacks.loop import TrainerLoop, epochs_align, progress_of
from lightning_geom.callbacks.runtime import TrainerRuntime
from lightning_geom.measurement.options import Options, check_count, is_plain_name, reject_unknown
from lightning_geom.monitoring.loop import Progress
from lightning_geom.monitoring.outputs import lock_or_move
from lightning_geom.probing.options import MAX_FEATURES, MAX_MEMORY_GIB, ForwardFn
from lightning_geom.probing.reading.masks import MaskFn
from lightning_geom.probing.reading.names import OneLayer
from lightning_geom.probing.reading.pooling import Pooling
from lightning_geom.probing.samples.class_names import ClassNames
from lightning_geom.probing.samples.labels import LabelFn
from lightning_geom.reporting.page.html import write_report
from lightning_geom.runtime.faults import Faults
from lightning_geom.runtime.state.guard import unbuilt_modules
from lightning_geom.storage.files import as_argument, locate, set_aside
from lightning_geom.storage.lock import LockedFolder
from lightning_geom.storage.migrations import upgraded_scan
from lightning_geom.storage.reader import AUDIT_FILES, REPORT, SCAN_FILES, write_hardest

_ONLY_AT_THE_END = "Epochs may end at different steps on different ranks, so the only scan is at the end"
_NO_LABELS = "Found no class labels in the data, so only copies are looked for. Name the labels with `label_fn`"


class BoundaryScan(GuardedCallback):
    """Audits the training and validation data at the end of training, as `audit` does.

    It also ranks every training sample by how deep among other classes it lies, in `boundary_points.csv`. The report
    shows the top of each ranking.

    Args:
        layer: The layer of that ranking. By default, the features that the head reads.
        data: What `audit` takes. By default, the training and the validation data.
        every_n_epochs: Also scan on this schedule, and not only at the end of training.
        log_samples: Send the pictures, texts and file names at the top of each ranking to W&B, and print them. By
            default both get counts alone, since W&B also uploads what a job prints.

    The other arguments are those of `audit` and `GeometryMonitor`.
    """

    def __init__(
        self,
        *,
        layer: str | None = None,
        data: Any = None,
        every_n_epochs: int | None = None,
        class_names: ClassNames = None,
        show_fn: ShowFn | None = None,
        forward_fn: ForwardFn | None = None,
        label_fn: LabelFn | None = None,
        mask_fn: MaskFn | None = None,
        pooling: Pooling = None,
        max_features: int | None = MAX_FEATURES,
        max_memory_gib: float = MAX_MEMORY_GIB,
        dirpath: str | PathLike[str] | None = None,
        report: bool = True,
        log_samples: bool = False,
        verbose: bool = True,
        strict: bool = False,
        seed: int = 0,
        **unknown: Any,
    ) -> None:
        arguments = {name: value for name, value in locals().items() if name not in ("self", "unknown", "__class__")}
        reject_unknown(BoundaryScan, unknown)
        check_count("every_n_epochs", every_n_epochs, 1, optional=True)
        if layer is not None and not is_plain_name(layer):
            raise ValueError(f"`layer` must be one layer's name or None, got {layer!r}.")
        if data is not None:
            as_splits(data)
        options = Options(
            forward_fn=forward_fn,
            label_fn=label_fn,
            mask_fn=mask_fn,
            pooling=pooling,
            max_features=max_features,
            max_memory_gib=max_memory_gib,
            seed=seed,
        )
        super().__init__(arguments, options.at([OneLayer(layer)]), Faults.of_callback(type(self).__name__, strict))
        self._given_dirpath = dirpath
        self._dirpath = None if dirpath is None else as_argument(locate(dirpath), dirpath)
        self._locked_folder: LockedFolder | None = None
        self._writes_report = report
        self._is_verbose = verbose
        self._data = data
        self._logs_samples = log_samples
        self._every_n_epochs = every_n_epochs
        self._layer = layer
        self._presentation = checked_presentation(class_names, show_fn)
        self._auditor: Auditor | None = None
        self._result: Audit | None = None
        self._progress = Progress(0, 0, 0)
        self._scanned_step: int | None = None
        self._epochs_align = True

    @property
    def result(self) -> Audit | None:
        """The last audit, as `audit` returns it, or None before the first."""
        if (received := self._spawn_results.receive()) is not None:
            self._result = from_plain(received)
        return self._result

    @property
    def dirpath(self) -> Any:
        """Where the files go: a `Path`, or a string for a URL. Without the argument, None until the run starts."""
        return self._dirpath

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        state["arguments"]["data"] = self._pickled(self._data)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(upgraded_scan(state))

    def _say(self, text: str) -> None:
        if self._is_verbose:
            rank_zero_info(text)

    @override
    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._locked_folder = None
        self._auditor = None
        if internals.is_spawned(trainer) and trainer.is_global_zero and self._result is not None:
            with self._faults.tolerating("Returning the audit to the main process"):
                self._spawn_results.send(as_plain(self._result))

    @override
    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._locked_folder = None

    @override
    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._has_trained = True
        self._begin(trainer)
        runtime = TrainerRuntime(trainer)
        with self._faults.on_all_ranks(runtime.ranks, "Scanning"):
            self._epochs_align = epochs_align(trainer, runtime.ranks)
            if self._every_n_epochs and not self._epochs_align:
                self._faults.note([Note(_ONLY_AT_THE_END)])
            # Say now, and not after a week, if the data cannot be scanned.
            auditor = self._auditor_for(runtime, with_validation=False)
            if not unbuilt_modules(runtime.model):
                auditor.effort()
                if not auditor.splits[0].reader.could_have_classes():
                    self._faults.report(_NO_LABELS)

    @override
    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        self._progress = progress_of(trainer, after_batch=True)

    @override
    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        if self._epochs_align and self._every_n_epochs and (self._progress.epoch + 1) % self._every_n_epochs == 0:
            self._scan(trainer)

    @override
    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._scan(trainer)

    @override
    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        if trainer.state.fn != "fit" and not self._has_trained and self._data is not None:
            self._check_model(trainer)
            self._begin(trainer)
            self._scan(trainer)

    on_test_end = on_validation_end

    def _begin(self, trainer: Trainer) -> None:
        self._progress = progress_of(trainer)
        self._scanned_step = None
        self._auditor = None
        loop = TrainerLoop(trainer, self._suffix, [])
        ranks = loop.runtime.ranks
        with self._faults.on_all_ranks(ranks, "Preparing the outputs"):
            if trainer.is_global_zero and (wanted := loop.place(self._given_dirpath, None).folder) is not None:
                self._locked_folder = lock_or_move(wanted, self._faults)
                folder = self._locked_folder.folder
                self._dirpath = as_argument(folder, wanted)
                # The report of a stored run is rewritten from its files, with the audit in it.
                set_aside(folder, SCAN_FILES if (folder / "run.json").exists() else AUDIT_FILES)
            self._dirpath = ranks.broadcast(self._dirpath)

    def _splits(self, trainer: Trainer) -> dict[str, Any]:
        if self._data is not None:
            return as_splits(self._data)
        loaders = flat_loaders(trainer.train_dataloader)
        if len(loaders) != 1 or not is_indexable(loaders[0]):
            raise ProbeError("The training data is not one DataLoader over a map-style data set. Pass one as `data`.")
        return {"train": loaders[0]}

    def _add_validation(self, auditor: Auditor, runtime: TrainerRuntime) -> None:
        """Add the Trainer's present validation data. If they cannot be read, the training data are audited alone."""
        loader = validation_loader(runtime.trainer)
        if [split.data for split in auditor.splits[1:]] == [loader]:
            return
        del auditor.splits[1:]
        if not all(runtime.ranks.gather(loader is not None)):
            return
        failures: list[str] = []
        with attempt(failures.append), runtime.ranks.together():
            auditor.add_split("validation", loader, "validation")
        for text in failures:
            del auditor.splits[1:]
            self._faults.note([Note(f"The validation data are left out of the audit: {text}")])

    def _auditor_for(self, runtime: TrainerRuntime, with_validation: bool) -> Auditor:
        """Return the auditor with its plans, or a new one if the Trainer has reloaded its data."""
        splits = self._splits(runtime.trainer)
        if self._auditor is None or self._auditor.splits[0].data is not next(iter(splits.values())):
            options = replace(self._options, layers=None)
            auditor = Auditor(runtime, options, self._faults.note, self._layer, must_scan=True)
            for name, data in splits.items():
                auditor.add_split(
                    name, data, "train" if self._data is None else None, users_batch_size(runtime.trainer)
                )
            self._auditor = auditor
        if with_validation and self._data is None:
            self._add_validation(self._auditor, runtime)
        return self._auditor

    def _scan(self, trainer: Trainer) -> None:
        if self._scanned_step == self._progress.step:
            return
        self._scanned_step = self._progress.step
        runtime = TrainerRuntime(trainer)
        with self._faults.on_all_ranks(runtime.ranks, "Scanning"):
            auditor = self._auditor_for(runtime, with_validation=True)
            audited = auditor.run(self._presentation, self._say if self._is_verbose else None)
            self._result = audited.result
            first = audited.examined.splits[0]
            self._faults.note(first.labels.notes)
            if first.labels.classes is None:
                self._faults.report(_NO_LABELS)
            if trainer.is_global_zero:
                self._report(trainer, audited)

    def _report(self, trainer: Trainer, audited: Audited) -> None:
        result, examined = audited
        split, names = examined.splits[0], examined.classes.names_in(0)
        hardest = None
        if (points := examined.boundaries.get(split.name)) is not None:
            self._say(f"{type(self).__name__} ranked {split.shard.count} samples at {split.scanned}")
            hardest = hardest_samples(split, points, self._progress.step, names, self._presentation.show_fn)
        if self._dirpath is not None:
            folder = locate(self._dirpath)
            with self._faults.tolerating(f"Writing to {folder}"):
                if points is not None and hardest is not None:
                    write_boundary_points(folder, split, points, names)
                    write_hardest(folder, hardest)
                write_files(result, folder)
                result.dirpath = self._dirpath
                if self._writes_report:
                    write_report(folder, path=folder / REPORT)
        self._say(str(result) if self._logs_samples else counts_text(result))
        for sink in TrainerLoop(trainer, self._suffix, []).sinks():
            with self._faults.tolerating(f"Logging to {type(sink.logger).__name__}"):
                sink.audit_counts(result.summary.splits, self._progress.logger_step)
                if self._logs_samples:
                    sink.audit_samples(result.summary, self._progress.logger_step)
                if self._logs_samples and hardest is not None:
                    sink.hardest(hardest, self._progress.logger_step)
