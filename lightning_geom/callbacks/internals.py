"""Every use of Lightning's private members. `tests/test_lightning_internals.py` pins them."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

from lightning.pytorch import Trainer
from torch.utils._pytree import tree_unflatten


def logger_step(trainer: Trainer, after_batch: bool) -> int:
    """Return the number of updates so far on the loggers' axis, where the loss of the current weights will be drawn."""
    loop = trainer.fit_loop.epoch_loop
    # Lightning counts a batch only after its hooks and its validation.
    has_just_stepped = after_batch and not loop._should_accumulate()
    return loop._batches_that_stepped + int(has_just_stepped)


def evaluation_loaders(trainer: Trainer) -> Any:
    """Return this stage's validation or test loaders, also before Lightning has asked for them."""
    loops = {"validate": trainer.validate_loop, "test": trainer.test_loop}
    loop = loops.get(trainer.state.fn or "fit", trainer.fit_loop.epoch_loop.val_loop)
    return loop._data_source.dataloader() if loop._combined_loader is None else loop._combined_loader


def batch_joiner(loaders: Any) -> Callable[[list[Any]], Any] | None:
    """Return what builds a step's batch from one batch of each loader, if a `CombinedLoader` gives them together."""
    if getattr(loaders, "_mode", "sequential") == "sequential":
        return None
    return partial(tree_unflatten, treespec=loaders._spec)


def before_transfer(module: Any, batch: Any) -> Any:
    """Run `on_before_batch_transfer`, of the DataModule if it has one."""
    return module._on_before_batch_transfer(batch, dataloader_idx=0)


def checks_by_batch(callback: Any) -> bool:
    """Return whether `callback` is a `ModelCheckpoint` that saves by steps or by time."""
    return bool(getattr(callback, "_every_n_train_steps", 0) or getattr(callback, "_train_time_interval", None))


def checks_this_batch(callback: Any, trainer: Trainer) -> bool:
    """Return whether a callback that `checks_by_batch` will save after the present batch."""
    if callback._every_n_train_steps:
        return bool(trainer.global_step % callback._every_n_train_steps == 0)
    # A moment early, since the checkpoint reads the clock after us.
    waited = time.monotonic() + 0.25 - (callback._last_time_checked or time.monotonic())
    return bool(trainer.strategy.broadcast(waited >= callback._train_time_interval.total_seconds()))


def hyperparameters(owner: Any) -> list[dict[str, Any]]:
    """Return those of a module or DataModule that checkpoints get, and the copy of them that loggers get."""
    return [] if owner is None else [dict(owner.hparams), dict(getattr(owner, "_hparams_initial", {}))]


def logged_hyperparameters(owner: Any) -> dict[str, Any]:
    """Return those of a module or DataModule, unless `save_hyperparameters(logger=False)` keeps them from loggers."""
    return dict(owner.hparams) if getattr(owner, "_log_hyperparams", False) else {}


def is_spawned(trainer: Trainer) -> bool:
    """Return whether this process works on a copy of the callbacks, as under `ddp_spawn` and `ddp_notebook`."""
    return type(trainer.strategy.launcher).__name__ == "_MultiProcessingLauncher"
