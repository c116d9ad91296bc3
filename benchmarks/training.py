"""What the callback costs inside a Trainer."""

import tempfile
from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.loggers import CSVLogger
from torch.utils.data import DataLoader, Subset

from benchmarks.harness import Bench, Row, process_bytes, release_freed_memory
from lightning_geom import GeometryMonitor
from lightning_geom.experiments.classifier import Classifier


def _fit(bench: Bench, callbacks: list[Callback], samples: int | None = None, **options: Any) -> None:
    """Epoch 0 is a short warm-up, and epoch 1 has `samples`, by default all."""
    data = bench.data()

    def train_dataloader() -> DataLoader[Any]:
        count = samples or len(data.splits.train) if data.trainer.current_epoch else 1000
        return DataLoader(Subset(data.splits.train, range(0, 50_000, 50_000 // count)), 100, shuffle=True)

    data.train_dataloader = train_dataloader
    model = Classifier(bench.trained().train(), partial(torch.optim.SGD, lr=1e-3, momentum=0.9), one_cycle=False)
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "enable_checkpointing": False}
    with tempfile.TemporaryDirectory() as folder:
        Trainer(
            accelerator=bench.device.type,
            devices=1,
            callbacks=callbacks,
            logger=CSVLogger(folder),
            reload_dataloaders_every_n_epochs=1,
            **{"max_epochs": 2} | quiet | options,
        ).fit(model, data)


class _EpochClock(Callback):
    def __init__(self, bench: Bench) -> None:
        self.bench, self.seconds = bench, 0.0

    def on_train_epoch_start(self, *_: Any) -> None:
        self.start = self.bench.now()

    def on_train_epoch_end(self, *_: Any) -> None:
        self.seconds = self.bench.now() - self.start


def _epoch_seconds(bench: Bench, callbacks: list[Callback], samples: int | None = None) -> float:
    clock = _EpochClock(bench)
    _fit(bench, [*callbacks, clock], samples)
    return clock.seconds


def epoch(bench: Bench) -> Iterator[Row]:
    class Timed(GeometryMonitor):
        seconds = 0.0

        def on_train_batch_end(self, trainer: Trainer, *args: Any) -> None:
            hook = partial(super().on_train_batch_end, trainer, *args)
            if trainer.is_last_batch:
                self.seconds = bench.seconds(hook)
            else:
                hook()

    bare, monitored = _epoch_seconds(bench, []), _epoch_seconds(bench, [monitor := Timed()])
    yield Row(
        "A float32 CIFAR-10 epoch with the default callback",
        f"{monitored / bare - 1:+.1%} ({monitored:.4g} s against {bare:.4g} s); "
        f"the measurement took {monitor.seconds:.3g} s",
        "+3%",
        monitored / bare <= 1.03,
    )


class _Delve(Callback):
    def on_train_start(self, trainer: Trainer, model: Classifier) -> None:
        from delve import SaturationTracker

        self.tracker = SaturationTracker(f"{trainer.log_dir}-delve", "csv", model, device=str(model.device))

    def on_train_epoch_end(self, *_: Any) -> None:
        self.tracker.add_saturations()


def delve(bench: Bench) -> Iterator[Row]:
    work = "A fifth of that epoch with delve's `SaturationTracker`"
    if find_spec("delve") is None:
        yield Row(work, "delve is not installed")
        return
    bare, tracked = (_epoch_seconds(bench, callbacks, 10_000) for callbacks in ([], [_Delve()]))
    yield Row(work, f"{tracked / bare - 1:+.1%} ({tracked:.3g} s against {bare:.3g} s)")


class _Memory(Callback):
    def __init__(self) -> None:
        self.bytes: list[int] = []

    def on_train_batch_end(self, *_: Any) -> None:
        release_freed_memory()  # Freed blocks that the allocator keeps are not growth.
        device = torch.cuda.memory_allocated() if torch.cuda.is_initialized() else 0
        self.bytes.append(process_bytes("VmRSS") + device)


def repeated(bench: Bench) -> Iterator[Row]:
    memory = _Memory()
    _fit(bench, [GeometryMonitor(every_n_steps=1, report=False), memory], max_steps=115, limit_val_batches=1)
    growth = (memory.bytes[114] - memory.bytes[14]) / 100 / 1e6
    yield Row("100 measurements of `cifar_cnn` in a row", f"{growth:.2f} MB each", "1 MB", growth < 1)
