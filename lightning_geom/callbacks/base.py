"""What both callbacks do at set-up: refuse what they cannot serve, and find their folder and loggers."""

from collections.abc import Callable
from os import PathLike
from pathlib import Path
from typing import Any

import pytorch_lightning
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.utilities import rank_zero_info
from torch.utils._pytree import tree_leaves
from torch.utils.data import Dataset
from typing_extensions import override

from lightning_geom._errors import ProbeError
from lightning_geom.callbacks.runtime import check_strategy
from lightning_geom.measurement.faults import Faults
from lightning_geom.measurement.options import Options
from lightning_geom.measurement.state import is_spawning
from lightning_geom.reporting.folder_lock import LockedFolder
from lightning_geom.reporting.locations import as_argument, locate
from lightning_geom.reporting.outputs import lock_or_move
from lightning_geom.reporting.sinks import Sink, open_sink


class LeftOutData(Dataset[Any]):
    """Takes the place of the user's data in a callback that `save_hyperparameters()` puts into checkpoints."""

    def __len__(self) -> int:
        raise ProbeError(
            "This callback was loaded from a checkpoint's hyperparameters, which do not hold the data that it was "
            "given. Pass a new callback to `load_from_checkpoint`, under the same argument."
        )


def _log_folder(trainer: Trainer) -> tuple[str, str]:
    """Return the folder in which Lightning keeps this run's checkpoints, and its logger's name for it, if any."""
    logger = trainer.logger
    if logger is None:
        return trainer.default_root_dir, ""
    # For W&B this starts the run, which sets its version.
    title = getattr(getattr(logger, "experiment", None), "name", None)
    version = f"version_{logger.version}" if isinstance(logger.version, int) else logger.version or ""
    parts = [logger.save_dir or trainer.default_root_dir, logger.name or "", version]
    name = title if isinstance(title, str) else "/".join(filter(None, parts[1:]))
    return logger.log_dir or "/".join(map(str, filter(None, parts))), name


def after_all_callbacks(trainer: Trainer, action: Callable[[], None]) -> None:
    """From `on_exception`, have `action` run after those of all callbacks. The strategy's hook comes then."""
    strategy: Any = trainer.strategy
    hook = strategy.on_exception
    earlier = vars(strategy).get("on_exception")

    def once(exception: BaseException) -> None:
        del strategy.on_exception
        if earlier is not None:
            strategy.on_exception = earlier
        hook(exception)
        action()

    strategy.on_exception = once


class GuardedCallback(Callback, pytorch_lightning.Callback):  # type: ignore[misc]
    """A callback for the Trainers of both `lightning.pytorch` and `pytorch_lightning`."""

    def __init__(
        self, options: Options, dirpath: str | PathLike[str] | None, strict: bool, report: bool, verbose: bool
    ) -> None:
        self._is_verbose = verbose
        self._options = options
        self._given_dirpath = None if dirpath is None else locate(dirpath)
        self._locked_folder: LockedFolder | None = None
        self._dirpath = self._given_dirpath
        self._loggers_name = ""
        advice = "Training goes on; `strict=True` raises instead."
        self._faults = Faults(type(self).__name__, "all" if strict else "nothing", advice)
        self._writes_report = report
        self._number = 0  # Among the Trainer's callbacks of this kind, from 1.
        self._is_hyperparameter = False

    @property
    def dirpath(self) -> Any:
        """Where the outputs go: a `Path`, or a string for a URL. Without the argument, None until the run starts."""
        return as_argument(self._dirpath)

    def __getstate__(self) -> dict[str, Any]:
        # Each run gives a callback the module's `log` methods anew. They would pull the whole module into the pickle.
        own = {name: value for name, value in vars(self).items() if name not in ("log", "log_dict")}
        return own | {"_locked_folder": None}

    def _say(self, text: str) -> None:
        if self._is_verbose:
            rank_zero_info(text)

    def _pickled(self, data: Any) -> Any:
        """Return what a pickle of this callback holds in place of data that the user gave it."""
        goes_into_checkpoints = self._is_hyperparameter and not is_spawning()
        return LeftOutData() if goes_into_checkpoints and not isinstance(data, str | None) else data

    @override
    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._locked_folder = None

    @override
    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._locked_folder = None

    @property
    def _suffix(self) -> str:
        """What tells this callback's folder and keys from those of the first of its kind."""
        return "" if self._number <= 1 else f"-{self._number}"

    def _peers(self, trainer: Trainer, kind: type) -> list[Any]:
        return [callback for callback in trainer.callbacks if isinstance(callback, kind)]  # type: ignore[attr-defined]

    @override
    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        kind = next(cls for cls in type(self).__mro__ if GuardedCallback in cls.__bases__)
        self._number = 1 + self._peers(trainer, kind).index(self)
        self._faults.is_rank_zero = trainer.is_global_zero
        hyperparameters = [dict(owner.hparams) for owner in (pl_module, trainer.datamodule) if owner is not None]
        self._is_hyperparameter = any(leaf is self for leaf in tree_leaves(hyperparameters))
        check_strategy(trainer, type(self).__name__)

    @override
    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        self._check_model(trainer)

    def _check_model(self, trainer: Trainer) -> None:
        # Only now has `configure_model` built and sharded the modules.
        check_strategy(trainer, type(self).__name__)
        self._options.check_model(trainer.lightning_module)

    def _locate(self, trainer: Trainer) -> None:
        """Find and lock `dirpath`. Only the first rank may call it, since loggers answer properly there alone."""
        self._dirpath = self._given_dirpath
        if trainer.fast_dev_run:  # type: ignore[attr-defined]
            return
        with self._faults.tolerating("Finding the log folder"):
            folder, self._loggers_name = _log_folder(trainer)
            if self._dirpath is None:
                root = locate(str(folder))
                self._dirpath = (root.absolute() if isinstance(root, Path) else root) / f"geometry{self._suffix}"
            self._locked_folder = lock_or_move(self._dirpath, self._faults)
            self._dirpath = self._locked_folder.folder

    def _open_sinks(self, trainer: Trainer) -> list[Sink]:
        return [open_sink(logger, f"geometry{self._suffix}") for logger in trainer.loggers]
