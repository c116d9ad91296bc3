"""One contract for every kind of model, data and Trainer."""

import pickle
import random
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import pytest
import pytorch_lightning
import torch
from lightning.pytorch import Trainer, seed_everything
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from lightning.pytorch.tuner import Tuner
from torch import nn
from torch.utils.data import BatchSampler, DataLoader, RandomSampler, SubsetRandomSampler, TensorDataset

from lightning_geom import BoundaryScan, GeometryMonitor
from tests import models as m
from tests.models import loader, make_trainer, vectors


def fit(trainer, model, data):
    trainer.fit(model, *data)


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


def both(**options):
    return lambda: (loader(shuffle=True, **options), loader(**options))


def train_only(make):
    return lambda: (make(),)


@dataclass
class Setup:
    model: Callable = m.Plain
    data: Callable = field(default_factory=both)
    layers: tuple = ("net.relu1", "net.relu2")
    trainer: dict = field(default_factory=dict)
    run: Callable = fit
    labelled: bool = True
    samples: int = 48
    monitors: int = 1
    scans: bool = True
    pickles: bool = True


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
    return loader(collate_fn=lambda rows: torch.utils.data.default_collate([(x + rng.normal(), y) for x, y in rows]))


def transformer_layers():
    return ("net.layers.0", "net.layers.1", "head.input")


SETUPS = {
    "plain": Setup(),
    "no forward": Setup(m.NoForward),
    "step with side effects": Setup(m.Split, layers=("net.1", "head.input")),
    "dict batch, tuple output": Setup(m.Structured, both(collate_fn=m.collate_as(dict)), ("box",)),
    "mapping batch, dict output": Setup(
        lambda: m.Structured("dict"), both(collate_fn=m.collate_as(m.Encoding)), ("box",)
    ),
    "dataclasses": Setup(lambda: m.Structured("dataclass"), both(collate_fn=m.collate_as(m.Record)), ("box",)),
    "residual, shared in-place ReLU": Setup(
        sequential(m.ResidualBlock, m.ResidualBlock, linear(8, 3)),
        layers=("net.0.relu", "net.0", "net.1.relu", "net.1"),
    ),
    "right padding": Setup(m.Transformer, both(**m.texts("right")), transformer_layers()),
    "left padding": Setup(m.Transformer, both(**m.texts("left")), transformer_layers()),
    "sequence-first transformer": Setup(lambda: m.Transformer(False), both(**m.texts(length=12)), transformer_layers()),
    "packed LSTM": Setup(m.Packed, both(**m.texts()), ("net", "head.input")),
    "sequence-first GRU": Setup(m.SequenceFirst, both(batch_size=4), ("net", "head.input")),
    "autoencoder, unlabelled": Setup(
        m.Autoencoder, both(data=vectors()[:1]), ("net.relu1", "net.relu2", "decoder.1"), labelled=False
    ),
    "regression": Setup(m.Regression, both(data=(vectors()[0], vectors()[1].float())), labelled=False),
    "two views": Setup(m.TwoViews, train_only(lambda: loader(m.Views(), shuffle=True))),
    "GAN": Setup(m.GAN, train_only(loader), ("critic.1",)),
    "frozen BatchNorm": Setup(m.FrozenNorm),
    "own generator and cache": Setup(m.OwnNoise, train_only(loader)),
    "lazy": Setup(
        sequential(lambda: nn.LazyLinear(20), nn.LazyBatchNorm1d, nn.ReLU, lambda: nn.LazyLinear(3)),
        train_only(loader),
        ("net.2",),
    ),
    "quantisation-aware": Setup(m.Quantised, layers=("net.2",), pickles=False),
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
    "transfer hooks": Setup(data=lambda: (m.Hooks(),)),
    "several validation loaders": Setup(data=lambda: (loader(), [loader(), loader(vectors(20))])),
    "several training loaders": Setup(
        m.TwoSources, lambda: ({"a": loader(), "b": loader(vectors(seed=1))},), scans=False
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
        lambda: m.Plain(m.mlp(1000)), both(data=vectors(4000, classes=1000), batch_size=1000), samples=1024, scans=False
    ),
    **{name: Setup(trainer={"precision": name}) for name in ("64-true", "bf16-true", "bf16-mixed", "16-true")},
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


def outcome(setup, callbacks, **changes):
    seed_everything(5, verbose=False)
    options = {"kind": Trainer} | setup.trainer | changes
    if callable(options.get("logger")):
        options["logger"] = options["logger"]()
    model, trainer = setup.model(), make_trainer(*callbacks, **options)
    try:
        setup.run(trainer, model, setup.data())
    finally:
        torch.use_deterministic_algorithms(False)
    state = {
        "weights": {name: value.flatten().tolist() for name, value in model.state_dict().items()},
        "generators": (torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()),
        "numpy position": np.random.get_state()[2],
        "cuda generator": torch.cuda.get_rng_state().tolist() if torch.cuda.is_initialized() and changes else None,
        "hooks": [(len(module._forward_hooks), len(module._forward_pre_hooks)) for module in model.modules()],
        "modes": [module.training for module in model.modules()],
        "attributes": [sorted(vars(module)) for module in model.modules()],
        "metrics": {key: float(v) for key, v in trainer.callback_metrics.items() if not key.startswith("geom_")},
        "steps": trainer.global_step,
    }
    return model, state


def check_contract(setup, **changes):
    _, expected = outcome(setup, [], **changes)
    monitors = [GeometryMonitor(strict=True, report=False, random_baseline=True) for _ in range(setup.monitors)]
    scans = [BoundaryScan(strict=True, report=False, every_n_epochs=1)] if setup.scans and setup.labelled else []
    model, state = outcome(setup, monitors + scans, **changes)
    for name in expected:
        assert state[name] == expected[name], name
    for monitor in monitors:
        first, last = monitor.history[0], monitor.history[-1]
        assert (first.step, last.step) == (0, state["steps"])
        assert list(first.scalars) == list(monitor.baseline.scalars) == ["input", *setup.layers]
        assert first.samples == setup.samples
        values = last.scalars[setup.layers[-1]]
        assert np.isfinite(list(values.values())).all()
        assert ("boundary_margin" in values) == setup.labelled
        assert values["mean_width"] != first.scalars[setup.layers[-1]]["mean_width"]
    if setup.pickles:
        assert pickle.loads(pickle.dumps(model)).state_dict().keys() == model.state_dict().keys()


@pytest.mark.parametrize("name", SETUPS)
def test_training_is_untouched_and_measured(name):
    check_contract(SETUPS[name])
