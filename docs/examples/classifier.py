"""The small classifier and data that the other examples share."""

from collections import OrderedDict

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset


def digits() -> tuple[Tensor, Tensor]:
    x, y = load_digits(return_X_y=True)
    return torch.tensor(x, dtype=torch.float32) / 8 - 0.6, torch.tensor(y)


def small_mlp() -> nn.Sequential:
    layers: dict[str, nn.Module] = {}
    for number, inputs in enumerate((64, 128, 128), 1):
        layers |= {f"linear{number}": nn.Linear(inputs, 128), f"relu{number}": nn.ReLU()}
    return nn.Sequential(OrderedDict(**layers, head=nn.Linear(128, 10)))


class Classifier(LightningModule):
    def __init__(self, net: nn.Module, lr: float) -> None:
        super().__init__()
        self.net, self.lr = net, lr

    def forward(self, x: Tensor) -> Tensor:
        return self.net(x)

    def training_step(self, batch: list[Tensor]) -> Tensor:
        return nn.functional.cross_entropy(self(batch[0]), batch[1])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), self.lr)


def fit(net: nn.Module, x: Tensor, y: Tensor, epochs: int, *callbacks: Callback, lr: float = 1e-3) -> None:
    trainer = Trainer(max_epochs=epochs, callbacks=list(callbacks), logger=False, enable_checkpointing=False, devices=1)
    trainer.fit(Classifier(net, lr), DataLoader(TensorDataset(x, y), 64, shuffle=True))
