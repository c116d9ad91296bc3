"""Teach two towers to match the upper half of a digit with its lower half, and follow the partners."""

import sys

import torch
from following import Model, fit, pictures, show
from lightning.pytorch import seed_everything
from torch import Tensor, nn

from lightning_geom import GeometryMonitor


def tower() -> nn.Sequential:
    return nn.Sequential(nn.Flatten(), nn.Linear(98, 256), nn.ReLU(), nn.Linear(256, 32))


class TwoTowers(Model):
    def __init__(self) -> None:
        super().__init__()
        self.upper, self.lower = tower(), tower()

    def cosines(self, upper: Tensor, lower: Tensor) -> Tensor:
        return nn.functional.cosine_similarity(self.upper(upper)[None], self.lower(lower)[:, None], dim=2)

    def loss(self, upper: Tensor, lower: Tensor) -> Tensor:
        return nn.functional.cross_entropy(
            10 * self.cosines(upper, lower), torch.arange(len(upper), device=self.device)
        )

    def score(self, upper: Tensor, lower: Tensor) -> Tensor:
        return (self.cosines(upper, lower).argmax(1) == torch.arange(len(upper), device=self.device)).float().mean()


def main(mnist_root: str | None = None, steps: int = 160) -> list[list[float]]:
    seed_everything(0)
    options = {"every_n_steps": steps // 8, "dirpath": "outputs/two-towers", "report": False}
    monitor = GeometryMonitor(pairs=("upper", "lower"), **options)
    fit(model := TwoTowers(), pictures(mnist_root)[0].chunk(2, 2), monitor, steps)
    for quantity in ("pair_cosine", "modality_gap"):
        print(quantity, *(f"{snapshot.scalars['lower'][quantity]:.2f}" for snapshot in monitor.history))
    return show(model, "accuracy within a batch of 128", monitor, "retrieval_accuracy", ["lower"])


if __name__ == "__main__":
    main(*sys.argv[1:2], steps=800)
