"""Predict by how much a digit was turned, and follow how well each layer's neighbours tell that."""

import sys

import torch
from following import Model, fit, pictures, show
from lightning.pytorch import seed_everything
from torch import Tensor, nn

from lightning_geom import GeometryMonitor


class Regressor(Model):
    def __init__(self) -> None:
        super().__init__()
        hidden = (nn.Linear(196, 128), nn.ReLU(), nn.Linear(128, 64), nn.ReLU())
        self.net = nn.Sequential(nn.Flatten(), *hidden, nn.Linear(64, 1), nn.Flatten(0))

    def loss(self, x: Tensor, angles: Tensor) -> Tensor:
        return nn.functional.mse_loss(self.net(x), angles)

    def score(self, x: Tensor, angles: Tensor) -> Tensor:
        return 1 - self.loss(x, angles) / angles.var()


def main(mnist_root: str | None = None, steps: int = 160) -> list[list[float]]:
    seed_everything(0)
    x = pictures(mnist_root)[0]
    angles = 2 * torch.rand(len(x)) - 1
    turns = torch.stack([angles.cos(), -angles.sin(), 0 * angles, angles.sin(), angles.cos(), 0 * angles], 1)
    grid = nn.functional.affine_grid(turns.view(-1, 2, 3), list(x.shape), align_corners=False)
    monitor = GeometryMonitor(every_n_steps=steps // 8, dirpath="outputs/regression", report=False)
    fit(model := Regressor(), (nn.functional.grid_sample(x, grid, align_corners=False), angles), monitor, steps)
    return show(model, "R² of the model", monitor, "knn_r2", ["input", "net.2", "net.4"])


if __name__ == "__main__":
    main(*sys.argv[1:2], steps=400)
