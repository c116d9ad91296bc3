"""One training job, which Lightning, the Hugging Face Trainer and a plain loop each run with their own adapter."""

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import chain, islice, repeat

import lightning
import torch
import transformers
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset, default_collate

from lightning_geom import GeometryMonitor, Tracker
from lightning_geom.huggingface import GeometryCallback
from tests import models as m

BATCH = 32


def perceptron(*end, outputs=4):
    hidden = (nn.Linear(8, 40), nn.ReLU(), nn.Linear(40, 40), nn.ReLU())
    return nn.Sequential(*hidden, nn.Linear(40, outputs), *end)


@dataclass
class Job:
    net: Callable = perceptron
    loss: Callable = F.cross_entropy
    train: tuple = field(default_factory=m.blobs)
    validation: tuple = field(default_factory=lambda: m.blobs(1, 128))
    trained: Callable = nn.Module.parameters
    lr: float = 3e-3
    steps: int = 16
    every: int = 8
    shuffles: bool = True
    clears: bool = True
    batch_size: int = BATCH
    collate: Callable = default_collate
    scheduler: Callable = lambda optimizer: torch.optim.lr_scheduler.ConstantLR(optimizer, 1)
    options: dict = field(default_factory=dict)

    def build(self):
        torch.manual_seed(0)
        net = self.net()
        optimizer = torch.optim.Adam(self.trained(net), self.lr)
        if not self.clears:
            optimizer.zero_grad = lambda *_, **__: None
        return net, optimizer, self.scheduler(optimizer)

    def loaders(self):
        train = DataLoader(TensorDataset(*self.train), self.batch_size, self.shuffles, collate_fn=self.collate)
        return train, DataLoader(TensorDataset(*self.validation), BATCH, collate_fn=self.collate)


def under_lightning(job):
    net, optimizer, scheduler = job.build()

    class Model(lightning.LightningModule):
        def training_step(self, batch, _):
            return job.loss(self.net(batch[0]), batch[1])

        def validation_step(self, batch, _):
            return job.loss(self.net(batch[0]), batch[1])

        def configure_optimizers(self):
            return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    model = Model()
    model.net = net
    monitor = GeometryMonitor(**{"every_n_steps": job.every, "report": False} | job.options)
    m.make_trainer(monitor, max_epochs=-1, max_steps=job.steps, check_val_every_n_epoch=1000).fit(model, *job.loaders())
    return monitor


class _WithLoss(nn.Module):
    def __init__(self, net, loss):
        super().__init__()
        self.net, self.loss = net, loss

    def forward(self, x, labels):
        return {"loss": self.loss(self.net(x), labels)}


def under_hugging_face(job):
    def rows(data):
        return [{"x": x, "labels": y} for x, y in zip(*data, strict=True)]

    def collate(samples):
        return dict(zip(("x", "labels"), job.collate([(each["x"], each["labels"]) for each in samples]), strict=True))

    net, optimizer, scheduler = job.build()
    arguments = transformers.TrainingArguments(
        "run",
        max_steps=job.steps,
        per_device_train_batch_size=job.batch_size,
        per_device_eval_batch_size=BATCH,
        train_sampling_strategy="random" if job.shuffles else "sequential",
        max_grad_norm=0,
        **{"report_to": "none", "use_cpu": True, "disable_tqdm": True, "save_strategy": "no"},
    )
    trainer = transformers.Trainer(
        _WithLoss(net, job.loss),
        arguments,
        collate,
        rows(job.train),
        rows(job.validation),
        optimizers=(optimizer, scheduler),
    )
    options = {"every_n_steps": job.every, "report": False} | job.options
    options["extra_probes"] = {
        name: data if isinstance(data, str) else rows(data) for name, data in options.get("extra_probes", {}).items()
    }
    trainer.model.zero_grad = optimizer.zero_grad
    trainer.add_callback(callback := GeometryCallback(trainer, **options))
    trainer.train()
    return callback


def in_a_plain_loop(job):
    (net, optimizer, scheduler), (train, validation) = job.build(), job.loaders()
    options = {"forward_fn": lambda model, batch: job.loss(model.net(batch[0]), batch[1])} | job.options
    options["extra_probes"] = options.get("extra_probes", {}) | {"train": train}
    tracker = Tracker(nn.ModuleDict({"net": net}), validation, **options)
    tracker.measure(0)
    for step, (x, y) in enumerate(islice(chain.from_iterable(repeat(train)), job.steps), 1):
        optimizer.zero_grad()
        tracker.observe(loss := job.loss(net(x), y), optimizer)
        loss.backward()
        optimizer.step()
        scheduler.step()
        if step % job.every == 0:
            tracker.measure(step)
    return tracker


TRAINERS = {"Lightning": under_lightning, "Hugging Face": under_hugging_face}
FRAMEWORKS = TRAINERS | {"plain loop": in_a_plain_loop}
