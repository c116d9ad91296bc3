"""Loaders, and the resizing and normalising that happen on the device."""

from typing import Any

import torch
from lightning.pytorch import LightningDataModule
from torch import Tensor, nn
from torch.utils.data import DataLoader, Subset
from typing_extensions import override

from lightning_geom._errors import unknown
from lightning_geom.experiments.errors import UsageError
from lightning_geom.experiments.splits import Samples, Splits

_NORMALIZATIONS = ("mean_image", "imagenet", "none")
_IMAGENET = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
_STATISTICS_PIXELS = 2**26


def _draw(total: int, count: int) -> list[int]:
    return sorted(torch.randperm(total, generator=torch.Generator().manual_seed(0))[:count].tolist())


class Data(LightningDataModule):
    """Loaders give raw samples, and `prepare` turns a batch of them into the model's input."""

    def __init__(
        self,
        splits: Splits,
        input_size: int | None,
        normalize: str,
        batch_size: int | None = 100,
        num_workers: int = 0,
        mirror: bool | None = None,
        limit: int | None = None,
    ) -> None:
        super().__init__()
        if normalize not in _NORMALIZATIONS:
            raise ValueError(unknown("normalisation", normalize, _NORMALIZATIONS))
        for name, value in (("batch_size", batch_size), ("limit", limit), ("input_size", input_size)):
            if value is not None and (not isinstance(value, int) or value < 1):
                raise ValueError(f"`{name}` must be a positive integer or null, got {value!r}.")
        self.splits, self.batch_size, self.num_workers, self.limit = splits, batch_size, num_workers, limit
        example = splits.val[0][0]
        self.is_images = example.ndim == 3
        self.shape = (len(example), input_size, input_size) if self.is_images and input_size else tuple(example.shape)
        self.classes = len(splits.val.classes)
        self.mirror = self.is_images and (len(example) == 3 if mirror is None else mirror)
        self.mean, self.std = torch.zeros(()), torch.ones(())
        if self.is_images and normalize == "imagenet":
            self.mean, self.std = _IMAGENET if len(example) == 3 else _IMAGENET.mean(1, keepdim=True)
        elif self.is_images and normalize == "mean_image":
            images = self._batch(splits.train or splits.val, _STATISTICS_PIXELS // (len(example) * self.shape[1] ** 2))[
                0
            ]
            self.mean = images.mean(0)
            self.std = images.sub_(self.mean).std().clamp(min=1e-6)

    def prepare(self, inputs: Tensor, mirror: bool = False) -> Tensor:
        if not self.is_images:
            return inputs
        images = inputs.float() / 255
        if images.shape[1:] != self.shape:
            images = nn.functional.interpolate(images, self.shape[1:], mode="bilinear", antialias=True)
        if mirror:
            flipped = torch.rand(len(images), 1, 1, 1, device=images.device) < 0.5
            images = torch.where(flipped, images.flip(3), images)
        return (images - self.mean.to(images.device)) / self.std.to(images.device)

    def _batch(self, samples: Samples, count: int) -> tuple[Tensor, Tensor]:
        inputs, labels = zip(*(samples[index] for index in _draw(len(samples), count)), strict=True)
        return self.prepare(torch.stack(inputs)), torch.tensor(labels)

    def held_out(self, count: int) -> tuple[Tensor, Tensor]:
        """A fixed draw of validation samples, ready for the model."""
        return self._batch(self.splits.val, count)

    def _loader(self, samples: Samples, shuffle: bool) -> DataLoader[Any]:
        chosen: Any = samples if self.limit is None else Subset(samples, _draw(len(samples), self.limit))
        size = self.batch_size or len(chosen)
        # BatchNorm cannot train on a last batch of one sample.
        lone_last = shuffle and len(chosen) > size and len(chosen) % size == 1
        return DataLoader(chosen, batch_size=size, shuffle=shuffle, num_workers=self.num_workers, drop_last=lone_last)

    @override
    def train_dataloader(self) -> DataLoader[Any]:
        if self.splits.train is None:
            raise UsageError(f"{self.splits.name} has no train/ folder. Add one, or only measure with train=false.")
        return self._loader(self.splits.train, shuffle=True)

    @override
    def val_dataloader(self) -> DataLoader[Any]:
        return self._loader(self.splits.val, shuffle=False)

    @override
    def on_after_batch_transfer(self, batch: Any, dataloader_idx: int) -> Any:
        assert self.trainer is not None
        inputs = self.prepare(batch[0], self.mirror and self.trainer.training)
        return self.trainer.precision_plugin.convert_input(inputs), batch[1]
