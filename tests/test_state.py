"""The user's own state is as it would have been without the monitor, or there is a warning."""

import itertools
import os
import signal
from collections import defaultdict, deque
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from lightning.pytorch import Callback
from torch import nn
from torch.nn import functional as F
from torch.utils.data import Dataset

from lightning_geom import BoundaryScan, GeometryWarning, measure
from tests import models as m
from tests.contract import Setup, check_contract, outcome, train_only
from tests.models import loader, make_trainer, monitor, vectors
from tests.reference import assert_same_scalars
from tests.test_monitor import NO_START


class Meter:
    total = 0


def bump(holder, key=0):
    holder[key] += 1
    return float(holder[key])


def add_to(meter):
    meter.total += 1
    return meter.total


# How to make the state, and how the step changes it and reads a number from it.
STATES = {
    "deque": (lambda: deque(maxlen=50), lambda state: state.append(1) or len(state)),
    "set": (set, lambda state: state.add(len(state)) or len(state)),
    "array": (lambda: np.zeros(3), bump),
    "large tensor": (lambda: torch.zeros(2**21), bump),
    "defaultdict": (lambda: defaultdict(int), bump),
    "nested containers": (lambda: {"a": [(torch.zeros(1), [0])]}, lambda s: bump(s["a"][0][0]) + bump(s["a"][0][1])),
    "own object": (Meter, add_to),
    "namespace": (lambda: [SimpleNamespace(total=0)], lambda state: add_to(state[0])),
    "parameter written through data": (lambda: nn.Parameter(torch.zeros(1), False), lambda state: bump(state.data)),
}


class Keeps(m.Plain):
    def __init__(self, name):
        super().__init__()
        self.name, self.state = name, STATES[name][0]()

    def loss(self, batch):
        weight = 1 / STATES[self.name][1](self.state)
        return weight * super().loss(batch)


@pytest.mark.parametrize("name", STATES)
def test_state_is_restored(name):
    check_contract(Setup(lambda: Keeps(name)))


class Recurrent(m.NoForward):
    """It starts each batch from the state that the last one left."""

    def __init__(self):
        super().__init__(nn.GRU(2, 10, batch_first=True))
        self.hidden = None

    def loss(self, batch):
        output, hidden = self.net(batch[0].view(-1, 4, 2), self.hidden)
        self.hidden = hidden.detach()
        return 0 * output.sum()


def test_the_state_of_a_training_batch_does_not_reach_the_probe():
    callback = monitor(probe_size=45)
    make_trainer(callback).fit(Recurrent(), loader())
    assert_same_scalars(callback.history[0], callback.history[-1])


class Adapts(m.Plain):
    def __init__(self):
        super().__init__()
        self.weights = itertools.count(1)

    def loss(self, batch):
        return 1 / next(self.weights) * super().loss(batch)


def test_an_iterator_is_never_advanced():
    check_contract(Setup(Adapts, warns="advances an iterator that training reads.*forward"))


def test_state_that_cannot_be_restored_is_reported_and_the_advice_works():
    calls = itertools.count()
    draw = m.spy(calls.__next__)

    class Drifts(m.Plain):
        def loss(self, batch):
            return super().loss((batch[0] * (1 + draw()), batch[1]))

    with pytest.warns(GeometryWarning, match="cannot be restored.*`forward_fn`"):
        measure(Drifts(), vectors())
    before = next(calls)
    measure(Drifts(), vectors(), forward_fn=lambda module, batch: module(batch[0]))
    assert next(calls) == before + 1


def test_a_large_array_is_not_written():
    class Fills(nn.Tanh):
        def forward(self, x):
            self.bank[0] += 1
            return x

    net = nn.Sequential(nn.Linear(8, 8), Fills())
    net[1].bank = np.zeros(2**24)
    with pytest.raises(ValueError, match="read-only"):
        measure(net, vectors())
    assert not net[1].bank.any() and net[1].bank.flags.writeable


class Lazy(Dataset):
    def __init__(self, path):
        self.path, self.file = path, None
        np.repeat(np.arange(48, dtype="f"), 8).tofile(path)

    def __len__(self):
        return 48

    def __getitem__(self, index):
        self.file = self.file or self.path.open("rb")
        self.file.seek(32 * index)
        return torch.tensor(np.frombuffer(self.file.read(32), "f")).sin() + torch.arange(8), index % 3


def test_a_lazily_opened_file_is_not_left_open_for_workers_to_share(tmp_path):
    data, open_at_forks = Lazy(tmp_path / "samples"), []

    class Looks(Callback):
        def on_train_epoch_end(self, *_):
            open_at_forks.append(data.file is not None)

    callbacks = monitor(probe=data), BoundaryScan(data=data, every_n_epochs=1, report=False, strict=True), Looks()
    make_trainer(*callbacks).fit(m.Plain(), loader(data, num_workers=1))
    assert open_at_forks == [False, False] and len(callbacks[0].history) == 3


def test_a_signal_handler_never_sees_the_random_baseline():
    model, seen = m.Plain(), []
    first = model.net.fc1.weight.detach().clone()

    def interrupt(module, _):
        if not module.weight.equal(first) and not model.trainer.global_step and not module.training:
            os.kill(os.getpid(), signal.SIGUSR1)

    model.net.fc1.register_forward_pre_hook(interrupt)
    before = signal.signal(signal.SIGUSR1, lambda *_: seen.append(model.net.fc1.weight.equal(first)))
    try:
        make_trainer(monitor(random_baseline=True), max_epochs=1).fit(model, loader())
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert seen and all(seen)


def test_step_zero_waits_for_the_modules_own_start():
    class Normalises(m.Plain):
        scale = 1

        def on_train_start(self):
            self.scale = 5

        def loss(self, batch):
            return super().loss((batch[0] / self.scale, batch[1]))

    model, callback = Normalises(), monitor()
    expected = measure(m.Plain(model.net), (vectors()[0] / 5, vectors()[1]))
    make_trainer(callback).fit(model, loader())
    assert_same_scalars(callback.history[0], expected, but=NO_START)


def test_a_step_count_that_stands_still_is_reported():
    class Raw(m.Plain):
        automatic_optimization = False

        def training_step(self, batch):
            F.cross_entropy(self(batch[0]), batch[1]).backward()
            self.trainer.optimizers[0].step()

    with pytest.warns(GeometryWarning, match="global_step` is still 0"):
        outcome(Setup(Raw, train_only(loader)), [monitor()])


@torch.jit.script
def _scripted_write(weight: torch.Tensor, amount: torch.Tensor):
    weight.add_(amount)


WRITES = {
    "add_": lambda weight, amount: weight.add_(amount),
    "through data": lambda weight, amount: weight.data.mul_(1 + amount),
    "inplace": lambda weight, amount: torch.nn.functional.relu(weight, inplace=True) if amount else None,
    "out": lambda weight, amount: torch.add(weight, amount, out=weight),
    "a view": lambda weight, amount: weight.view(-1).__setitem__(0, weight[0, 0] + amount),
    "a rare function": lambda weight, amount: weight.lerp_(weight + 1, amount),
    "TorchScript": _scripted_write,
}


@pytest.mark.parametrize("way", WRITES)
def test_a_write_to_a_weight_that_only_a_late_batch_makes_is_undone(way):
    net, (x, y) = m.mlp(), m.vectors()
    x[-1, 0] = 99

    def run(net, batch):
        is_late = bool((batch[0] == 99).any())
        if is_late or way == "TorchScript":
            WRITES[way](net.fc2.weight, torch.tensor(float(is_late)))
        net(batch[0])

    before = net.fc2.weight.tolist()
    measure(net, m.loader((x, y)), forward_fn=run)
    assert net.fc2.weight.tolist() == before
