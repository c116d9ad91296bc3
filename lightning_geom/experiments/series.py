"""Curves from a finished run: its checkpoints, each measured at its own step."""

import glob
import inspect
import logging
import re
from collections.abc import Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

from lightning.pytorch import LightningDataModule
from lightning.pytorch.loggers import Logger
from torch import nn

from lightning_geom import Tracker
from lightning_geom.experiments.datamodule import Data
from lightning_geom.experiments.errors import reading_options
from lightning_geom.experiments.initialisation import checkpoint, read_checkpoint

log = logging.getLogger("lightning_geom")

_SUFFIXES = (".ckpt", ".pt", ".pth", ".safetensors")


class Checkpoint(NamedTuple):
    step: int
    epoch: int
    path: Path


def is_series(path: str | None) -> bool:
    if path is None or Path(path).expanduser().is_file():
        return False
    return Path(path).expanduser().is_dir() or glob.has_magic(path)


def _dated(file: Path) -> Checkpoint:
    content = read_checkpoint(str(file), advice="Move it away, or leave it out with a glob.")
    if isinstance(content, Mapping) and "global_step" in content:
        return Checkpoint(int(content["global_step"]), int(content.get("epoch", 0)), file)
    numbers = re.findall(r"step\D?(\d+)", file.stem) or re.findall(r"\d+", file.stem)
    if not numbers:
        raise ValueError(f"{file} holds no step, and its name has no number. Rename it, or leave it out with a glob.")
    return Checkpoint(int(numbers[-1]), 0, file)


def find_checkpoints(path: str) -> list[Checkpoint]:
    """Those in a folder or matching a glob, in step order. Of several at one step, as `last.ckpt` often is, one."""
    given = Path(path).expanduser()
    if given.is_dir():
        files = [file for file in given.rglob("*") if file.suffix in _SUFFIXES]
    else:
        files = [Path(name) for name in glob.glob(str(given), recursive=True)]  # noqa: PTH207  It may be absolute.
    files = [file for file in files if file.is_file() and not file.name.startswith(".")]
    if not files:
        raise ValueError(f"There are no checkpoints ({', '.join(_SUFFIXES)}) at {given.absolute()}.")
    by_step: dict[int, Checkpoint] = {}
    for found in sorted(map(_dated, files)):
        if (first := by_step.setdefault(found.step, found)) is not found:
            log.warning("%s is left out: %s is of the same step, %d.", found.path, first.path, found.step)
    return list(by_step.values())


def track_checkpoints(
    model: nn.Module, data: Any, checkpoints: list[Checkpoint], options: dict[str, Any], logger: Logger
) -> Tracker:
    """`options` are those of the monitor, of which the schedule does not apply."""
    accepted = {name: value for name, value in options.items() if name in inspect.signature(Tracker).parameters}
    if isinstance(data, Data):
        model.on_after_batch_transfer = lambda batch, _: (data.prepare(batch[0]), batch[1])  # type: ignore[assignment]
    else:  # Without a Trainer, only the module's hooks run.
        for hook in ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer"):
            if getattr(type(data), hook) is not getattr(LightningDataModule, hook):
                setattr(model, hook, getattr(data, hook))
        data.trainer = SimpleNamespace(training=False)
    tracker = Tracker(model, data.val_dataloader(), **accepted)
    for step, epoch, path in checkpoints:
        with reading_options("init"):
            checkpoint(model, str(path))
        tracker.measure(step, epoch)
        logger.log_metrics(tracker.scalars(options.get("log", "default")) | {"epoch": epoch}, step)
        log.info("Measured %s at step %d", path, step)
    if options.get("report", True) and tracker.dirpath is not None:
        tracker.write_report()
    return tracker
