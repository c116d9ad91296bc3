"""What every data source returns."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Dataset


class Samples(Dataset[tuple[Tensor, int]]):
    """Images as C x H x W bytes, or float vectors. `inputs` is a tensor, or loads them on demand."""

    def __init__(
        self,
        inputs: Any,
        targets: Sequence[int],
        classes: Sequence[Any],
        files: Sequence[str] = (),
        root: Path | None = None,
    ) -> None:
        self.inputs, self.targets, self.classes = inputs, list(targets), [str(name) for name in classes]
        self.samples = list(zip(files, targets, strict=False))  # As torchvision lists them.
        self.root = root

    def permute_labels(self, seed: int) -> None:
        order = torch.randperm(len(self), generator=torch.Generator().manual_seed(seed))
        self.targets = [self.targets[index] for index in order.tolist()]

    def __len__(self) -> int:
        return len(self.targets)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return self.inputs[index], self.targets[index]


@dataclass
class Splits:
    name: str
    train: Samples | None
    val: Samples
