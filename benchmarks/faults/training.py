"""One run: what it is made of, and how it is trained."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.faults.data import Part
from lightning_geom import GeometryMonitor

MEASUREMENTS = 4  # After the one at the start.


def cross_entropy(net: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    return nn.functional.cross_entropy(net(x).flatten(0, -2), y.flatten())


@dataclass
class Run:
    """A healthy run, which a case then changes. `weights` is a module in the middle, and `after` the layer it feeds."""

    net: nn.Module
    train: Part
    validation: Part
    weights: str = ""
    after: str = ""
    loss: Callable[..., Tensor] = cross_entropy
    optimizer: Callable[..., torch.optim.Optimizer] = torch.optim.Adam
    lr: float = 1e-3
    steps: int = 120
    batch_size: int = 64
    options: dict[str, Any] = field(default_factory=dict)
    groups: Iterable[Any] | None = None  # What the optimiser gets, if not all parameters.
    schedule: Any = None  # Factors of the learning rate by step, as `LambdaLR` takes them.
    augment: Callable[[Tensor], Tensor] | None = None
    before_step: Callable[[int], Any] | None = None

    @property
    def middle(self) -> int:
        """A step between the first and the second measurement of training."""
        return 3 * self.steps // (2 * MEASUREMENTS)

    def map_inputs(self, change: Callable[[Tensor], Tensor]) -> None:
        self.train, self.validation = ((change(x), y) for x, y in (self.train, self.validation))

    def map_labels(self, change: Callable[[Tensor], Tensor]) -> None:
        self.train, self.validation = ((x, change(y)) for x, y in (self.train, self.validation))


def loader(part: Part, batch_size: int, shuffle: bool = False) -> DataLoader:
    return DataLoader(TensorDataset(*part), batch_size, shuffle, drop_last=shuffle)


class _Model(LightningModule):
    def __init__(self, run: Run) -> None:
        super().__init__()
        self.net, self.loss, self.augment = run.net, run.loss, run.augment
        self.run = lambda: run  # Behind a function, since the monitor would save and restore all its data.

    def on_after_batch_transfer(self, batch: Any, _: int) -> Any:
        return (self.augment(batch[0]), batch[1]) if self.augment and self.trainer.training else batch

    def on_train_batch_start(self, *_: Any) -> None:
        if before_step := self.run().before_step:
            with torch.no_grad():
                before_step(self.global_step)

    def training_step(self, batch: Any) -> Tensor:
        return self.loss(self.net, *batch)

    validation_step = training_step

    def configure_optimizers(self) -> Any:
        run = self.run()
        optimizer = run.optimizer(run.groups or self.parameters(), lr=run.lr)
        if run.schedule is None:
            return optimizer
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, run.schedule)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


def train(run: Run, folder: Path | None) -> None:
    """Without a `folder` nothing is measured."""
    options = {"probe_size": 512, "every_n_steps": run.steps // MEASUREMENTS, "report": False, **run.options}
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "enable_checkpointing": False}
    Trainer(
        callbacks=[] if folder is None else [GeometryMonitor(dirpath=folder, **options)],
        max_steps=run.steps,
        accelerator="cpu",
        logger=False,
        num_sanity_val_steps=0,
        check_val_every_n_epoch=10_000,
        **quiet,
    ).fit(_Model(run).train(), loader(run.train, run.batch_size, True), loader(run.validation, 64))
