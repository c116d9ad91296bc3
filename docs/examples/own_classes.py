"""A model and a DataModule of one's own, for the configs in `conf/`."""

import torch
from lightning.pytorch import LightningDataModule
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset


class Gated(nn.Module):
    def __init__(self, shape: list[int], classes: int, width: int = 64) -> None:
        super().__init__()
        self.body = nn.Sequential(nn.Linear(shape[0], 2 * width), nn.GLU(), nn.Linear(width, 2 * width), nn.GLU())
        self.head = nn.Linear(width, classes)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.body(x))


class Spirals(LightningDataModule):
    num_classes = 3

    def __init__(self, batch_size: int = 50) -> None:
        super().__init__()
        self.batch_size = batch_size

    def _samples(self, count: int) -> TensorDataset:
        radius, labels = torch.linspace(0.2, 2, count), torch.arange(count) % self.num_classes
        angle = 2 * radius + 2 * torch.pi * labels / self.num_classes
        return TensorDataset(radius[:, None] * torch.stack([angle.cos(), angle.sin()], 1), labels)

    def train_dataloader(self) -> DataLoader:
        return DataLoader(self._samples(1500), self.batch_size, shuffle=True)

    def val_dataloader(self) -> DataLoader:
        return DataLoader(self._samples(300), self.batch_size)
