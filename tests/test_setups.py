"""The contract, across the ways in which people build models, load data and run a Trainer."""

import numpy as np
import pytest
import pytorch_lightning
import torch
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from lightning.pytorch.tuner import Tuner
from torch import nn
from torch.nn.utils.rnn import pad_packed_sequence
from torch.utils.data import BatchSampler, DataLoader, RandomSampler, SubsetRandomSampler, TensorDataset

from lightning_geom import measure
from tests import models as m
from tests.contract import Setup, both, check_contract, train_only
from tests.models import loader, vectors
from tests.oracle import Truth, masked_mean


def fit_twice(trainer, model, data):
    trainer.fit(model, *data)
    trainer.fit_loop.max_epochs += 1
    trainer.fit(model, *data)


def evaluate_around(trainer, model, data):
    trainer.validate(model, data[1], verbose=False)
    trainer.fit(model, *data)
    trainer.test(model, data[1], verbose=False)


def tune_first(trainer, model, data):
    model.lr = 0.1
    Tuner(trainer).lr_find(model, *data, num_training=5, update_attr=False)
    trainer.fit(model, *data)


def compiled(whole):
    model = m.Plain()
    if whole:
        return torch.compile(model, backend="aot_eager")
    model.net = torch.compile(model.net, backend="aot_eager")
    return model


def sequential(*layers):
    return lambda: m.Plain(nn.Sequential(*(make() for make in layers)))


def linear(a, b):
    return lambda: nn.Linear(a, b)


def noisy_collate():
    rng = np.random.default_rng(0)
    return loader(
        collate_fn=lambda rows: torch.utils.data.default_collate([(x + m.FAINT * rng.normal(), y) for x, y in rows])
    )


def structured(kind, batch):
    def field(value, name):
        return getattr(value, name) if isinstance(value, m.Record) else value[name]

    rows = {"box": lambda seen, _: seen.raw("box").features} if kind == "dataclass" else {}
    truth = Truth(rows, labels=lambda batch: field(batch, "label"))
    return Setup(lambda: m.Structured(kind), both(collate_fn=m.collate_as(batch)), ("box",), truth=truth)


def text_truth(batch_first=True, **rows):
    def pool(x, batch):
        return x if x.ndim == 2 else masked_mean(x if batch_first else x.transpose(0, 1), batch["attention_mask"])

    return Truth(rows, pool, input="embed", labels=lambda batch: batch["labels"])


def transformer(batch_first=True, **texts):
    layers = (*(f"net.layers.{k}{part}" for k in (0, 1) for part in (".linear1.activation", "")), "head.input")
    return Setup(lambda: m.Transformer(batch_first), both(**m.texts(**texts)), layers, truth=text_truth(batch_first))


def unpacked(seen, batch):
    return masked_mean(pad_packed_sequence(seen.raw("net")[0], batch_first=True)[0], batch["attention_mask"])


def batch_second(tensor, _):
    return tensor.transpose(0, 1) if tensor.ndim == 3 else tensor


def drawn(data):
    """The samples that a measurement gives its model, which a hook can tell whatever the model is."""
    (x, y), net, given = data[-1].dataset.tensors, nn.Sequential(nn.Tanh()), set()
    net.register_forward_pre_hook(m.spy(lambda _, args: given.update(map(tuple, args[0].tolist()))))
    measure(net, data[-1], metrics="mean_width")
    rows = torch.tensor([tuple(row) in given for row in x.tolist()])
    return [(x[rows], y[rows])]


def on(batch, **changes):
    return Truth(batches=lambda _: [batch], **changes)


SETUPS = {
    "plain": Setup(),
    "no forward": Setup(m.NoForward),
    "step with side effects": Setup(m.Split, layers=("net.1", "net.activation")),
    "dict batch, tuple output": structured("tuple", dict),
    "mapping batch, dict output": structured("dict", m.Encoding),
    "dataclasses": structured("dataclass", m.Record),
    "residual, shared in-place ReLU": Setup(
        sequential(m.ResidualBlock, m.ResidualBlock, linear(8, 3)),
        layers=("net.0.relu", "net.0", "net.1.relu", "net.1"),
    ),
    "right padding": transformer(side="right"),
    "left padding": transformer(side="left"),
    "sequence-first transformer": transformer(batch_first=False, length=12),
    "packed LSTM": Setup(m.Packed, both(**m.texts()), ("net", "head.input"), truth=text_truth(net=unpacked)),
    "sequence-first GRU": Setup(
        m.SequenceFirst, both(batch_size=4), ("net", "head.input"), truth=Truth(pool=batch_second)
    ),
    "autoencoder, unlabelled": Setup(
        m.Autoencoder,
        both(data=vectors()[:1]),
        ("net.relu1", "net.relu2", "net", "decoder.1"),
        features="net",
        labelled=False,
    ),
    "regression": Setup(m.Regression, both(data=(vectors()[0], vectors()[1].float())), labelled=False),
    "two views": Setup(
        m.TwoViews,
        train_only(lambda: loader(m.Views(), shuffle=True)),
        truth=Truth(pool=lambda x, batch: x[: len(batch[1])], tolerance=1e-3),
        warns="BoundaryScan: The samples of 'train' are augmented",
    ),
    "GAN": Setup(
        m.GAN,
        train_only(loader),
        ("critic.1",),
        truth=Truth(input="critic.input", step=lambda model, batch: model.critic(batch[0])),
    ),
    "frozen BatchNorm": Setup(m.FrozenNorm),
    "own generator and cache": Setup(m.OwnNoise, train_only(loader), truth=Truth(tolerance=1e-3)),
    "lazy": Setup(
        sequential(lambda: nn.LazyLinear(20), nn.LazyBatchNorm1d, nn.ReLU, lambda: nn.LazyLinear(3)),
        train_only(loader),
        ("net.2",),
    ),
    "quantisation-aware": Setup(m.Quantised, train_only(loader), ("net.2",), pickles=False),
    "parametrised": Setup(
        sequential(lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(8, 20)), nn.GELU, linear(20, 3)),
        layers=("net.1",),
        pickles=False,
    ),
    "TorchScript part": Setup(
        sequential(lambda: torch.jit.script(m.mlp(20)), nn.Tanh, linear(20, 3)), layers=("net.1",), pickles=False
    ),
    "compiled part": Setup(lambda: compiled(False)),
    "compiled module": Setup(lambda: compiled(True), pickles=False),
    "transfer hooks": Setup(data=lambda: (m.Hooks(),), truth=on((2 * vectors()[0], vectors()[1]))),
    "several validation loaders": Setup(data=lambda: (loader(), [loader(), loader(vectors(20))]), truth=on(vectors())),
    "several training loaders": Setup(
        m.TwoSources, lambda: ({"a": loader(), "b": loader(vectors(seed=1))},), scans=False, truth=on(vectors())
    ),
    "subset sampler": Setup(data=train_only(lambda: loader(sampler=SubsetRandomSampler(range(0, 48, 2)))), samples=24),
    "stateful sampler": Setup(data=train_only(lambda: loader(sampler=m.EpochSampler())), samples=24),
    "batch sampler": Setup(
        data=train_only(lambda: loader(batch_size=1, batch_sampler=BatchSampler(RandomSampler(range(48)), 8, False)))
    ),
    "sampler of lists": Setup(
        data=train_only(lambda: DataLoader(TensorDataset(*vectors()), None, sampler=BatchSampler(range(48), 8, False)))
    ),
    "ready-made batches": Setup(data=train_only(lambda: DataLoader(list(loader()), None)), scans=False),
    "loader's generator": Setup(
        data=train_only(lambda: loader(shuffle=True, generator=torch.Generator().manual_seed(3)))
    ),
    "collate function's generator": Setup(data=train_only(noisy_collate)),
    "persistent workers": Setup(data=both(num_workers=1, persistent_workers=True)),
    "iterable": Setup(data=lambda: (loader(m.Stream()), loader(m.Stream())), scans=False),
    "one-shot": Setup(data=train_only(lambda: loader(m.Stream(once=True))), trainer={"max_epochs": 1}, scans=False),
    "generator": Setup(data=lambda: ((batch for batch in loader()),), trainer={"max_epochs": 1}, scans=False),
    "a thousand classes": Setup(
        lambda: m.Plain(m.mlp(1000)),
        both(data=vectors(4000, classes=1000), batch_size=1000),
        samples=1024,
        scans=False,
        truth=Truth(batches=drawn),
    ),
    **{
        name: Setup(trainer={"precision": name}, truth=Truth(tolerance=1e-4 if name == "64-true" else 2e-3))
        for name in ("64-true", "bf16-true", "bf16-mixed", "16-true")
    },
    "accumulation": Setup(trainer={"accumulate_grad_batches": 3}),
    "rare validation": Setup(trainer={"check_val_every_n_epoch": 2, "num_sanity_val_steps": 0}),
    "fast_dev_run": Setup(trainer={"fast_dev_run": True}),
    "deterministic": Setup(trainer={"deterministic": True}),
    "tuner": Setup(run=tune_first),
    "several loggers": Setup(trainer={"logger": lambda: [CSVLogger("."), TensorBoardLogger(".")]}),
    "two monitors": Setup(monitors=2, trainer={"enable_checkpointing": True}),
    "second fit": Setup(run=fit_twice),
    "validate and test": Setup(run=evaluate_around),
    "pytorch_lightning": Setup(m.OldPackage, trainer={"kind": pytorch_lightning.Trainer, "logger": True}),
}


@pytest.mark.parametrize("name", SETUPS)
def test_training_is_untouched_and_measured(name):
    check_contract(SETUPS[name])
