"""Train a two-view model with and without its stop-gradient, and watch the second one collapse."""

import torch
from lightning.pytorch import LightningModule, Trainer, seed_everything
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.nn.functional import cosine_similarity
from torch.utils.data import DataLoader, TensorDataset

from lightning_geom import GeometryMonitor


def block(inputs: int, hidden: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(inputs, hidden), nn.BatchNorm1d(hidden), nn.ReLU(), nn.Linear(hidden, outputs))


class TwoViews(LightningModule):
    def __init__(self, stop_gradient: bool) -> None:
        super().__init__()
        self.encoder = block(64, 256, 64)
        self.predictor, self.stop_gradient = block(64, 64, 64), stop_gradient

    def forward(self, x: Tensor) -> Tensor:
        return self.encoder(x)

    def training_step(self, batch: list[Tensor]) -> Tensor:
        a, b = (self(batch[0] + 0.2 * torch.randn_like(batch[0])) for _ in range(2))
        target_a, target_b = (a.detach(), b.detach()) if self.stop_gradient else (a, b)
        return -(cosine_similarity(self.predictor(a), target_b) + cosine_similarity(self.predictor(b), target_a)).mean()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), 0.3, momentum=0.9, weight_decay=1e-3)


def main() -> dict[str, GeometryMonitor]:
    x, y = load_digits(return_X_y=True)
    data = TensorDataset(torch.tensor(x, dtype=torch.float32) / 16, torch.tensor(y))
    monitors = {}
    for name, stop_gradient in (("healthy", True), ("no-stop-gradient", False)):
        seed_everything(0)
        monitors[name] = monitor = GeometryMonitor(layers="encoder", every_n_epochs=5, dirpath=f"outputs/{name}")
        trainer = Trainer(max_epochs=20, callbacks=[monitor], logger=False, enable_checkpointing=False, devices=1)
        trainer.fit(TwoViews(stop_gradient), DataLoader(data, 128, shuffle=True, drop_last=True))
    for name, monitor in monitors.items():
        for quantity in ("participation_ratio", "angle_ratio", "knn_accuracy"):
            print(name, quantity, *(f"{s.scalars['encoder'][quantity]:.2f}" for s in monitor.history))
    return monitors


if __name__ == "__main__":
    main()
