"""A run of Lightning's Trainer, as the core sees it: its progress, its folder, its loggers and its other callbacks."""

import math
from pathlib import Path
from typing import Any

import torch
from lightning.fabric.utilities.data import sized_len
from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_info
from typing_extensions import override

from lightning_geom.callbacks import internals, loaders
from lightning_geom.callbacks.runtime import TrainerRuntime
from lightning_geom.measurement.options import Options
from lightning_geom.measurement.readings import OVERVIEW_PREFIX
from lightning_geom.measurement.snapshot import Snapshot
from lightning_geom.monitoring.loop import Loop, Passing, Place, Progress
from lightning_geom.probing.data import ProbeData
from lightning_geom.reporting.loggers.keys import KEY_PREFIX, Keys
from lightning_geom.reporting.loggers.sinks import Sink, TensorBoardSink
from lightning_geom.reporting.loggers.wandb import WandbSink
from lightning_geom.runtime.ranks.group import Ranks
from lightning_geom.runtime.state.randomness import kept_randomness
from lightning_geom.storage.files import GivenPath, locate

_WORST = {"min": torch.finfo(torch.float32).max, "max": torch.finfo(torch.float32).min}
# By name, because `lightning.pytorch` and `pytorch_lightning` each have their own classes.
_SINKS = {"WandbLogger": WandbSink, "TensorBoardLogger": TensorBoardSink}


def progress_of(trainer: Trainer, after_batch: bool = False) -> Progress:
    return Progress(trainer.global_step, trainer.current_epoch, internals.logger_step(trainer, after_batch))


def ends_epoch(trainer: Trainer, batch_idx: int) -> bool:
    return trainer.is_last_batch or batch_idx + 1 == trainer.num_training_batches


def epochs_align(trainer: Trainer, ranks: Ranks) -> bool:
    """Return whether epochs end at the same steps on all ranks. Iterable data and unequal loaders may not."""
    lengths = set(ranks.gather(trainer.num_training_batches))
    return ranks.world_size == 1 or (len(lengths) == 1 and math.inf not in lengths)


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


class Watchers:
    """The checkpoints, early stoppers and plateau schedulers that act on one of our keys.

    Attributes:
        modes: By watched key, "min" or "max".
        by_epoch: Whether one of them looks after each epoch or validation.
    """

    def __init__(self, trainer: Trainer) -> None:
        self.modes: dict[str, str] = {}
        self._by_batch: list[Any] = []
        self.by_epoch = False
        for watcher in [*trainer.callbacks, *trainer.lr_scheduler_configs]:  # type: ignore[attr-defined]
            key = getattr(watcher, "monitor", None)
            if isinstance(key, str) and key.startswith((KEY_PREFIX, OVERVIEW_PREFIX)):
                self.modes[key] = getattr(getattr(watcher, "scheduler", watcher), "mode", "min")
                if internals.checks_by_batch(watcher):
                    self._by_batch.append(watcher)
                else:
                    self.by_epoch = True

    def check_now(self, trainer: Trainer, epoch_ends: bool) -> bool:
        """Return whether a watcher is about to read its key."""
        answers = [internals.checks_this_batch(watcher, trainer) for watcher in self._by_batch]
        return any(answers) or (epoch_ends and self.by_epoch)


class TrainerLoop(Loop):
    """One `fit`, `validate` or `test`.

    Args:
        earlier: The monitors that come before this one among the Trainer's callbacks.
    """

    runtime: TrainerRuntime
    logs_epoch = True

    def __init__(self, trainer: Trainer, suffix: str, earlier: list[Any]) -> None:
        super().__init__(TrainerRuntime(trainer), suffix)
        self._trainer: Any = trainer
        self._earlier = earlier
        self.stage = (trainer.state.fn and trainer.state.fn.value) or "fit"
        self.watchers = Watchers(trainer)

    @override
    def place(self, dirpath: GivenPath | None, name: str | None) -> Place:
        if self._trainer.fast_dev_run:
            return Place(dirpath, name or type(self.runtime.model).__name__)
        folder, loggers_name = _log_folder(self._trainer)
        if dirpath is None and isinstance(root := locate(str(folder)), Path):
            dirpath = root.absolute() / f"geometry{self.suffix}"
        dirpath = dirpath or f"{str(folder).rstrip('/')}/geometry{self.suffix}"
        return Place(dirpath, name or loggers_name or type(self.runtime.model).__name__)

    @override
    def data(self, given: Any, argument: str, options: Options) -> ProbeData | Passing:
        return loaders.probe_data(self.runtime, given, argument, options)

    @override
    def settings(self) -> dict[str, str]:
        return self.runtime.settings()

    @override
    def sinks(self) -> list[Sink]:
        def kind_for(logger: Any) -> type[Sink]:
            return next((_SINKS[each.__name__] for each in type(logger).__mro__ if each.__name__ in _SINKS), Sink)

        return [kind_for(logger)(logger, f"geometry{self.suffix}") for logger in self._trainer.loggers]

    @override
    def batch_size(self, split: str) -> int | None:
        with kept_randomness(self.runtime.device):  # The user's `val_dataloader` may run.
            return loaders.users_batch_size(self._trainer, split)

    @override
    def epoch_steps(self) -> float:
        return float(self._trainer.num_training_batches / self._trainer.accumulate_grad_batches)

    @override
    def update_samples(self) -> float:
        batches: int = self._trainer.accumulate_grad_batches * self._trainer.world_size
        return (self.batch_size("train") or math.inf) * batches

    @override
    def training_samples(self) -> float:
        sizes = [sized_len(data) for data in loaders.data_sets(self._trainer)]
        return sizes[0] or math.nan if len(sizes) == 1 else math.nan

    @override
    def schedulers(self) -> list[Any]:
        return [config.scheduler for config in self._trainer.lr_scheduler_configs if config.interval == "step"]

    @override
    def training_sources(self) -> list[Any]:
        return loaders.data_sets(self._trainer)

    @override
    def validates_on_training_data(self) -> bool:
        return loaders.validates_on_training_data(self._trainer)

    @override
    def layer_key(self, layer: str) -> str:
        is_taken = any(layer in first.scalars for monitor in self._earlier for first in monitor.history[:1])
        return super().layer_key(layer) if is_taken else layer

    @override
    def publish(self, keys: Keys, history: list[Snapshot], has_failed: bool) -> None:
        """Write the last snapshot into `callback_metrics`. After a failure, its values are withdrawn."""
        metrics, watched = self._trainer.callback_metrics, self.watchers.modes
        scalars = keys.for_callback_metrics(history[-1]) if history else {}
        if has_failed:
            scalars = dict.fromkeys([*scalars, *(key for key in watched if key not in metrics)], math.nan)
        with torch.inference_mode(False):
            for key, value in scalars.items():
                # A missing key would end the job of whoever watches it, and so would NaN.
                shown = _WORST[watched[key]] if key in watched and math.isnan(value) else value
                # Separate tensors: as views of one, each would carry all the others into a checkpoint.
                metrics[key] = torch.tensor(shown, dtype=torch.float32, device="cpu")

    @override
    def stop(self) -> None:
        self._trainer.should_stop = True

    @override
    def say(self, text: str) -> None:
        rank_zero_info(text)
