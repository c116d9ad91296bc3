"""What the examples without a class per sample share: digits, a short fit, and a curve beside the model's own score."""

from pathlib import Path

import torch
from lightning.pytorch import LightningModule, Trainer
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset
from torchvision.datasets import MNIST

from lightning_geom import GeometryMonitor


def pictures(mnist_root: str | None) -> tuple[Tensor, Tensor]:
    """12,000 of MNIST's images, or else scikit-learn's digits, at 14 x 14."""
    if mnist_root:
        mnist = MNIST(mnist_root)
        x, y = mnist.data[:12_000] / 255, mnist.targets[:12_000]
    else:
        digits = load_digits()
        x, y = torch.tensor(digits.images / 16).float(), torch.tensor(digits.target)
    return nn.functional.interpolate(x[:, None], 14, mode="bilinear", antialias=True), y


class Model(LightningModule):
    """Subclasses give `loss` and `score`, each a function of a batch's tensors."""

    def __init__(self) -> None:
        super().__init__()
        self.scores: dict[int, float] = {}

    def training_step(self, batch: list[Tensor]) -> Tensor:
        return self.loss(*batch)

    def validation_step(self, batch: list[Tensor]) -> None:
        self.log("score", self.score(*batch))

    def on_validation_end(self) -> None:
        self.scores[self.global_step] = float(self.trainer.callback_metrics["score"])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), 3e-3)


def fit(model: Model, data: tuple[Tensor, ...], monitor: GeometryMonitor, steps: int) -> None:
    """The last sixth of the data, up to 1,024 samples, is held out, and scored whenever the monitor measures."""
    held_out = min(1024, len(data[0]) // 6)
    train, validation = (TensorDataset(*(x[part] for x in data)) for part in (slice(-held_out), slice(-held_out, None)))
    schedule = {"max_steps": steps, "val_check_interval": steps // 8, "check_val_every_n_epoch": None}
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = Trainer(callbacks=[monitor], devices=1, num_sanity_val_steps=-1, **schedule, **quiet)
    trainer.fit(model, DataLoader(train, 64, shuffle=True), DataLoader(validation, 128))


def show(model: Model, score: str, monitor: GeometryMonitor, quantity: str, layers: list[str]) -> list[list[float]]:
    """Print and draw the curves. Returns the model's score, and the quantity at the last of the `layers`."""
    steps = [snapshot.step for snapshot in monitor.history]
    curves = {f"{quantity}/{layer}": [s.scalars[layer][quantity] for s in monitor.history] for layer in layers}
    scores = [model.scores[step] for step in steps]
    figure = Figure(figsize=(7, 2.6), layout="constrained")
    axes = figure.add_subplot(xlabel="step")
    for name, values in {**curves, score: scores}.items():
        print(f"{name:32}", *(f"{value:5.2f}" for value in values))
        axes.plot(steps, values, "k--" if name == score else ".-", label=name)
    figure.legend(loc="outside right center", frameon=False)
    figure.savefig(Path(monitor.dirpath) / "curve.png", dpi=90)
    return [scores, [*curves.values()][-1]]
