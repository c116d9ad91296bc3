"""Small parts of real data sets. Each function gives training and validation tensors."""

import csv
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import torch
from torch import Tensor, nn
from torchvision.datasets import MNIST
from transformers import AutoTokenizer

from lightning_geom.experiments.image_folder import image_folder

Part = tuple[Tensor, ...]
Parts = tuple[Part, Part]

_TRAINING, _VALIDATION = 10_000, 1024


def _drawn(count: int, *columns: Tensor) -> Part:
    rows = torch.randperm(len(columns[0]), generator=torch.Generator().manual_seed(0))[:count]
    return tuple(column[rows] for column in columns)


@dataclass(frozen=True)
class Data:
    """`root` holds `MNIST/raw/`, `cifar10-jpeg/`, `banking77/test.csv` and `wikitext-2/valid.txt`."""

    root: Path

    @cache  # noqa: B019  There is one instance.
    def _pixels(self, name: str) -> Parts:
        if name == "mnist":
            splits = [(s.data[:, None], s.targets) for s in (MNIST(self.root, True), MNIST(self.root, False))]
        else:
            folder = image_folder(self.root / "cifar10-jpeg", 32)
            splits = [(s.inputs, torch.tensor(s.targets)) for s in (folder.train, folder.val)]
        return _drawn(_TRAINING, *splits[0]), _drawn(_VALIDATION, *splits[1])

    def images(self, name: str, size: int) -> Parts:
        """Pixels in [0, 1]."""
        train, validation = (
            (nn.functional.interpolate(x / 255, size, mode="bilinear", antialias=True), y)
            for x, y in self._pixels(name)
        )
        return train, validation

    def text(self, length: int, tokenizer: str | None = None) -> Parts:
        """Windows of WikiText-2, as bytes or as a published model's tokens, and the same one position later."""
        text = (self.root / "wikitext-2/valid.txt").read_text(encoding="utf-8")[:400_000]
        ids = AutoTokenizer.from_pretrained(tokenizer)(text[:100_000]).input_ids if tokenizer else list(text.encode())
        windows = torch.tensor(ids).unfold(0, length + 1, length)
        validation, train = windows[:512], windows[512:]
        return (train[:, :-1], train[:, 1:]), (validation[:, :-1], validation[:, 1:])

    def queries(self, tokenizer: str, classes: range) -> Parts:
        """Some of Banking77's classes, as token ids with 0 as padding."""
        with (self.root / "banking77/test.csv").open(newline="", encoding="utf-8") as file:
            rows = list(csv.reader(file))[1:]
        names = list(dict.fromkeys(name for _, name in rows))
        texts, labels = zip(
            *((t, names.index(n) - classes[0]) for t, n in rows if names.index(n) in classes), strict=True
        )
        ids = AutoTokenizer.from_pretrained(tokenizer)(
            texts, padding="max_length", truncation=True, max_length=14
        ).input_ids
        x, y = _drawn(len(labels), torch.tensor(ids), torch.tensor(labels))
        return (x[128:], y[128:]), (x[:128], y[:128])
