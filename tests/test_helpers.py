"""Objects that a model's step changes are restored, wherever their class comes from, or else a warning names them."""

import importlib
import os
import queue
import signal
import subprocess
import sys
import threading
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from lightning_geom import GeometryWarning
from tests import models as m
from tests.models import loader, make_trainer, monitor, steps

HELPERS = """
class Plain:
    count = 0
    def step(self):
        self.count += 1
        return self.count

class Slotted:
    __slots__ = ("count",)
    def step(self):
        self.count = getattr(self, "count", 0) + 1
        return self.count

class Nested:
    def __init__(self, depth=2):
        self.inner = [Nested(depth - 1)] if depth else [Plain()]
    def step(self):
        return self.inner[0].step()
"""


@pytest.fixture
def installed(monkeypatch):
    folder = Path("lib/site-packages").absolute()
    folder.mkdir(parents=True)
    (folder / "installed_helpers.py").write_text(HELPERS)
    monkeypatch.syspath_prepend(folder)
    yield importlib.import_module("installed_helpers")
    del sys.modules["installed_helpers"]


class Weighted(m.Plain):
    """Its loss is weighted by what a helper says."""

    def __init__(self, helper, ask=lambda helper: helper.step()):
        torch.manual_seed(0)
        super().__init__()
        self.helper, self.ask = helper, ask

    def loss(self, batch):
        weight = 1 / (1 + abs(float(self.ask(self.helper))))
        return weight * super().loss(batch)


def trained(model, *callbacks):
    make_trainer(*callbacks).fit(model, loader())
    return [parameter.tolist() for parameter in model.parameters()]


@pytest.mark.parametrize("name", ["Plain", "Slotted", "Nested"])
@pytest.mark.parametrize("held_as", ["object", "method", "partial"])
def test_a_helper_from_an_installed_package_is_restored(installed, name, held_as):
    def model():
        helper = getattr(installed, name)()
        if held_as == "object":
            return Weighted(helper)
        return Weighted(helper.step if held_as == "method" else partial(type(helper).step, helper), lambda call: call())

    assert trained(model(), monitor()) == trained(model())


@pytest.mark.parametrize("name", ["Pendulum-v1", "Acrobot-v1", "Taxi"])
def test_a_gymnasium_environment_is_restored(name):
    gymnasium = pytest.importorskip("gymnasium")

    def model():
        environment = gymnasium.make(next(known for known in gymnasium.registry if known.startswith(name)))
        environment.reset(seed=0)
        environment.action_space.seed(0)
        return Weighted(environment, lambda env: np.sum(env.step(env.action_space.sample())[0]))

    assert trained(model(), monitor()) == trained(model())


class Replay(torch.utils.data.Dataset):
    def __init__(self):
        self.items = []

    def step(self):
        self.items.append(1)
        return len(self.items)


@pytest.mark.parametrize(
    "make",
    [lambda: Weighted(Replay()), lambda: Weighted(torch.quasirandom.SobolEngine(1), lambda engine: engine.draw())],
)
def test_a_replay_buffer_and_a_sobol_engine_are_restored(make):
    assert trained(make(), monitor()) == trained(make())


class Queued:
    def __init__(self):
        self.queue = queue.Queue()

    def step(self):
        self.queue.put(1)
        return self.queue.qsize()


class Locked:
    def __init__(self):
        self.lock, self.count = threading.Lock(), 0

    def step(self):
        with self.lock:
            self.count += 1
        return self.count


class Simulator:
    """Its state is in an object of Rust's, which shows only through pickling."""

    def __init__(self):
        tokenizers = pytest.importorskip("tokenizers")
        self.native = tokenizers.Tokenizer(tokenizers.models.BPE())

    def step(self):
        return self.native.add_tokens([f"token {self.native.get_vocab_size()}"])


@pytest.mark.parametrize("helper", [Locked, Queued, Simulator])
def test_what_cannot_be_restored_is_named_and_the_advice_works(helper):
    with pytest.warns(GeometryWarning, match=rf"changes `helper` \({helper.__name__}\).*forward_fn"):
        trained(Weighted(helper()), monitor())
    advised = monitor(forward_fn=lambda module, batch: module.net(batch[0]))
    assert trained(Weighted(helper()), advised) == trained(Weighted(helper()))


@pytest.mark.parametrize("helper", [Locked, Simulator])
def test_such_an_object_gives_no_warning_if_the_step_only_reads_it(helper):
    trained(Weighted(helper(), lambda _: 1), callback := monitor())
    assert steps(callback) == [0, 4, 8]


def test_a_signal_handler_sees_the_models_own_state():
    class Model(m.Plain):
        def __init__(self):
            super().__init__()
            self.register_buffer("seen", torch.zeros(()))

        def validation_step(self, batch, index):
            self.seen += 1
            os.kill(os.getpid(), signal.SIGUSR1)
            super().validation_step(batch, index)

    def state():
        return {name: value.tolist() for name, value in model.state_dict().items()}

    model, saved = Model(), []
    own, before = state(), signal.signal(signal.SIGUSR1, lambda *_: saved.append(state()))
    try:
        make_trainer(monitor(), limit_val_batches=1, max_steps=1, num_sanity_val_steps=0).fit(model, loader(), loader())
    finally:
        signal.signal(signal.SIGUSR1, before)
    at_the_start = [found for found in saved if found["net.fc1.weight"] == own["net.fc1.weight"]]
    assert len(at_the_start) > 4 and all(found == own for found in at_the_start)


def test_a_warning_that_is_made_an_error_does_not_say_that_training_goes_on():
    model = m.Plain()
    nn.init.constant_(model.net.fc2.bias, -100)
    with warnings.catch_warnings(), pytest.raises(GeometryWarning, match=r"^GeometryMonitor: Dead layer") as caught:
        warnings.simplefilter("error", GeometryWarning)
        make_trainer(monitor(strict=False)).fit(model, loader())
    assert "Training goes on" not in str(caught.value)


@pytest.mark.parametrize("package", ["lightning.pytorch", "pytorch_lightning"])
@pytest.mark.slow
def test_importing_the_callback_keeps_lightnings_logger(package):
    script = f"""
import logging, {package}
from {package}.utilities import rank_zero_info
from lightning_geom import GeometryMonitor
rank_zero_info("heard")
logging.getLogger("{package}").setLevel(logging.ERROR)
rank_zero_info("silenced")
"""
    root = str(Path(__file__).parents[1])
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True, cwd=root)
    assert "heard" in done.stderr and "silenced" not in done.stderr
