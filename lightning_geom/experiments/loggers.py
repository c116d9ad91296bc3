"""The `logger` group."""

import os
from pathlib import Path
from typing import Any

from lightning.pytorch.loggers import CSVLogger, Logger, TensorBoardLogger, WandbLogger
from lightning.pytorch.utilities import rank_zero_only


def wandb_logger(folder: Path, name: str, **options: Any) -> Logger:
    try:
        import wandb
    except ImportError:
        raise ValueError("wandb is not installed. Run pip install '.[train]', or use logger=csv.") from None

    if "mode" not in options and "WANDB_MODE" not in os.environ and rank_zero_only.rank == 0:  # type: ignore[attr-defined]
        # Without a login, W&B would prompt or raise.
        if not wandb.login(prompt=False, verify=False):
            options["mode"] = "offline"
    options.setdefault("settings", wandb.Settings(quiet=True))
    return WandbLogger(name=name, save_dir=folder, **options)


def tensorboard_logger(folder: Path, name: str) -> Logger:
    return TensorBoardLogger(folder / "tensorboard", name, version="", default_hp_metric=False)


def csv_logger(folder: Path, name: str) -> Logger:
    return CSVLogger(folder / "csv", name, version="")


@rank_zero_only
def close(logger: Logger, failed: bool) -> str:
    """End the logger's run, so that the next job of a sweep starts its own. Returns where to read it."""
    logger.finalize("failed" if failed else "success")
    if not isinstance(logger, WandbLogger):
        return str(logger.log_dir)
    run = logger.experiment
    if run.disabled:
        where = "W&B is disabled"
    else:
        where = f"offline; to upload, run: wandb sync {Path(run.dir).parent}" if run.offline else str(run.url)
    run.finish(exit_code=int(failed))
    return where
