"""Small LightningModules and data of the kinds that people train."""

import csv
import random
from collections import OrderedDict, UserDict
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import pytorch_lightning
import torch
import torchmetrics
from lightning.pytorch import LightningDataModule, LightningModule, Trainer
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset

from lightning_geom import GeometryMonitor

# Noise this faint changes the bits of the weights, and leaves the right numbers known.
FAINT = 1e-4


def make_trainer(*callbacks, kind=Trainer, **options):
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "enable_checkpointing": False}
    defaults = {"accelerator": "cpu", "logger": False, "max_epochs": 2, "log_every_n_steps": 1, **quiet}
    return kind(callbacks=list(callbacks), **(defaults | options))


def spy(function):
    """Wrap a function so that what it records during a pass lasts. The variables of plain ones are restored."""
    return lru_cache(maxsize=0)(function)


def vectors(count=48, seed=0, classes=3):
    labels = torch.arange(count) * classes // count
    return torch.randn(count, 8, generator=torch.Generator().manual_seed(seed)) + labels[:, None] % 3, labels


def loader(data=None, batch_size=12, **options):
    data = vectors() if data is None else data
    return DataLoader(TensorDataset(*data) if isinstance(data, tuple) else data, batch_size, **options)


def mlp(outputs=3):
    return nn.Sequential(
        OrderedDict(
            fc1=nn.Linear(8, 40),
            norm=nn.BatchNorm1d(40),
            relu1=nn.ReLU(),
            drop=nn.Dropout(0.2),
            fc2=nn.Linear(40, 36),
            relu2=nn.ReLU(),
            head=nn.Linear(36, outputs),
        )
    )


def settled(model):
    """In evaluation mode, and with used BatchNorm statistics, so that a plain call gives what is measured."""
    for module in model.modules():
        if isinstance(module, nn.modules.batchnorm._BatchNorm):
            module.running_mean += 0.1
    return model.eval()


class Steps:
    def __init__(self, net=None):
        super().__init__()
        self.net = mlp() if net is None else net

    def loss(self, batch):
        return F.cross_entropy(self.net(batch[0]), batch[1])

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.log("loss", loss, batch_size=1)
        return loss

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.log("val_loss", self.loss(batch), batch_size=1)

    test_step = validation_step

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.05, momentum=0.9)


class NoForward(Steps, LightningModule):
    pass


class Plain(NoForward):
    def forward(self, x):
        return self.net(x)


class OldPackage(Steps, pytorch_lightning.LightningModule):
    def forward(self, x):
        return self.net(x)


class Split(NoForward):
    """No `forward`, a functional activation between its parts, and a step full of side effects."""

    def __init__(self):
        super().__init__(nn.Sequential(nn.Linear(8, 20), nn.Tanh(), nn.Linear(20, 20)))
        self.head, self.teacher = nn.Linear(20, 3), nn.Linear(20, 3).requires_grad_(False)
        self.accuracy = torchmetrics.classification.MulticlassAccuracy(3)
        self.seen, self.calls = [], 0

    def loss(self, batch):
        self.calls += 1
        self.teacher.weight.data.lerp_(self.head.weight.data, 0.1)
        self.accuracy.update(batch[1], batch[1])
        logits = self.head(F.relu(self.net(batch[0] / 2)))
        self.seen.append(1)
        return F.cross_entropy(logits, batch[1]) * (1 + self.calls + len(self.seen) + self.accuracy.tp.sum()) / 100


@dataclass
class Record:
    features: torch.Tensor
    label: torch.Tensor


class Encoding(UserDict):
    pass


def collate_as(kind):
    def collate(samples):
        x, y = torch.utils.data.default_collate(samples)
        return Record(x, y) if kind is Record else kind({"id": ["a"] * len(y), "label": y, "features": x})

    return collate


class Boxed(nn.ReLU):
    def __init__(self, kind):
        super().__init__()
        self.kind = kind

    def forward(self, x):
        x = super().forward(x)
        return {"tuple": (x, None), "dict": {"loss": x.sum(), "out": x}, "dataclass": Record(x, None)}[self.kind]


class Structured(NoForward):
    def __init__(self, kind="tuple"):
        super().__init__(nn.Linear(8, 16))
        self.box, self.head = Boxed(kind), nn.Linear(16, 3)

    def forward(self, features):
        out = self.box(self.net(features))
        return self.head(out.features if isinstance(out, Record) else out["out"] if isinstance(out, dict) else out[0])

    def loss(self, batch):
        batch = vars(batch) if isinstance(batch, Record) else batch
        return F.cross_entropy(self(batch["features"]), batch["label"])


class ResidualBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.relu = nn.Linear(8, 20), nn.Linear(20, 8), nn.ReLU(inplace=True)

    def forward(self, x):
        return self.relu(self.b(self.relu(self.a(x))) + x)


def texts(side="right", length=None, count=48):
    """Token ids with 0 as padding, an attention mask and labels."""
    generator = torch.Generator().manual_seed(0)
    rows = [torch.randint(1, 30, (3 + k % 7,), generator=generator) for k in range(count)]

    def collate(indices):
        ids = nn.utils.rnn.pad_sequence([rows[k] for k in indices], batch_first=True, padding_side=side)
        extra = (length or ids.shape[1]) - ids.shape[1]
        ids = F.pad(ids, (0, extra) if side == "right" else (extra, 0))
        return {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": torch.tensor(indices) % 3}

    return {"data": list(range(count)), "collate_fn": collate}


class Transformer(NoForward):
    def __init__(self, batch_first=True):
        layer = nn.TransformerEncoderLayer(12, 2, 24, batch_first=batch_first)
        super().__init__(nn.TransformerEncoder(layer, 2, enable_nested_tensor=batch_first))
        self.embed, self.head, self.batch_first = nn.Embedding(30, 12, max_norm=2), nn.Linear(12, 3), batch_first

    def forward(self, input_ids, attention_mask):
        x = self.embed(input_ids if self.batch_first else input_ids.T)
        x = self.net(x, src_key_padding_mask=attention_mask == 0)
        x = x if self.batch_first else x.transpose(0, 1)
        return self.head((x * attention_mask[..., None]).sum(1) / attention_mask.sum(1, keepdim=True))

    def loss(self, batch):
        return F.cross_entropy(self(batch["input_ids"], batch["attention_mask"]), batch["labels"])


class Packed(NoForward):
    def __init__(self):
        super().__init__(nn.LSTM(6, 10, batch_first=True))
        self.embed, self.head = nn.Embedding(30, 6), nn.Linear(10, 3)

    def forward(self, ids, lengths):
        packed = nn.utils.rnn.pack_padded_sequence(self.embed(ids), lengths.cpu(), True, enforce_sorted=False)
        return self.head(self.net(packed)[1][0][-1])

    def loss(self, batch):
        return F.cross_entropy(self(batch["input_ids"], (batch["input_ids"] > 0).sum(1)), batch["labels"])


class SequenceFirst(NoForward):
    def __init__(self):
        super().__init__(nn.GRU(2, 10))
        self.head = nn.Linear(10, 3)

    def forward(self, x):
        return self.head(self.net(x.view(-1, 4, 2).transpose(0, 1))[0][-1])

    def loss(self, batch):
        return F.cross_entropy(self(batch[0]), batch[1])


class Autoencoder(NoForward):
    def __init__(self):
        super().__init__(mlp(4))
        self.decoder = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 8))

    def loss(self, batch):
        return F.mse_loss(self.decoder(self.net(batch[0])), batch[0])


class Regression(Plain):
    def loss(self, batch):
        return F.mse_loss(self(batch[0])[:, 0], batch[1])


class Views(Dataset):
    """Two noisy views, from the global generators and from one of its own."""

    def __init__(self):
        self.x, self.y = vectors()
        self.rng = np.random.default_rng(0)

    def __len__(self):
        return len(self.x)

    def __getitem__(self, k):
        noise = FAINT * (random.random() + np.random.rand() + float(self.rng.normal()))
        return [self.x[k] + noise, self.x[k].flip(0).exp() / 4 + FAINT * torch.randn(8)], self.y[k]


class TwoViews(NoForward):
    def loss(self, batch):
        first, second = self.net(torch.cat(batch[0])).chunk(2)
        return -F.cosine_similarity(first, second.detach()).mean()


class GAN(LightningModule):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.generator = nn.Sequential(nn.Linear(5, 16), nn.ReLU(), nn.Linear(16, 8))
        self.critic = nn.Sequential(nn.Linear(8, 16), nn.LeakyReLU(), nn.Linear(16, 1))

    def forward(self, z):
        return self.generator(z)

    def training_step(self, batch):
        real = batch[0]
        for optimizer, sign in zip(self.optimizers(), (-1, 1), strict=True):
            self.toggle_optimizer(optimizer)
            loss = sign * self.critic(self(torch.randn(len(real), 5).to(real))).mean()
            self.manual_backward(loss if sign < 0 else loss - self.critic(real).mean())
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)
            self.untoggle_optimizer(optimizer)

    def configure_optimizers(self):
        return [torch.optim.Adam(part.parameters(), 0.01) for part in (self.generator, self.critic)]


class FrozenNorm(Plain):
    def on_train_start(self):
        self.net.norm.eval()


class OwnNoise(Plain):
    """Draws from its own generator and caches a tensor, in evaluation mode too."""

    def __init__(self):
        super().__init__()
        self.generator, self.cache = torch.Generator().manual_seed(1), None

    def forward(self, x):
        if self.cache is None:
            self.cache = torch.rand(3)
        return self.net(x + FAINT * torch.randn(x.shape, generator=self.generator)) * self.cache

    def loss(self, batch):
        return F.cross_entropy(self(batch[0]), batch[1])


class Quantised(Plain):
    def __init__(self):
        from torch.ao import quantization

        net = nn.Sequential(quantization.QuantStub(), nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 3))
        net.qconfig = quantization.get_default_qat_qconfig("fbgemm")
        super().__init__(quantization.prepare_qat(net))


class Stream(IterableDataset):
    def __init__(self, once=False, count=48):
        samples = list(zip(*vectors(count), strict=True))
        self.samples = iter(samples) if once else samples

    def __iter__(self):
        return iter(self.samples)


class Hooks(LightningDataModule):
    """Transfer hooks that restructure the batch, work in place, and augment in training."""

    def train_dataloader(self):
        return loader(shuffle=True, collate_fn=collate_as(dict))

    def val_dataloader(self):
        return loader(collate_fn=collate_as(dict))

    def on_before_batch_transfer(self, batch, dataloader_idx):
        return batch["features"].mul_(2), batch["label"]

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return (batch[0] + torch.randn_like(batch[0]), batch[1]) if self.trainer.training else batch


class EpochSampler(torch.utils.data.Sampler):
    def __init__(self):
        self.epoch = 0

    def __len__(self):
        return 24

    def __iter__(self):
        self.epoch += 1
        return iter(torch.randperm(24, generator=torch.Generator().manual_seed(self.epoch)).tolist())


class TwoSources(Plain):
    def training_step(self, batch, batch_idx):
        return self.loss(batch["a"]) + self.loss(batch["b"])


def monitor(**options):
    return GeometryMonitor(**{"report": False, "strict": True} | options)


def steps(callback):
    return [snapshot.step for snapshot in callback.history]


def csv_rows(folder):
    with (folder / "scalars.csv").open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def blobs(seed=0, count=256, classes=4):
    labels = torch.arange(count) % classes
    noise = torch.randn(count, 8, generator=torch.Generator().manual_seed(seed))
    return noise + 3 * F.one_hot(labels, 8), labels
