"""However an activation is written, the result is the same."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from lightning_geom import Tracker, measure
from tests import models as m
from tests.models import monitor


class OwnReLU(torch.autograd.Function):
    @staticmethod
    def forward(_, x):
        return x.clamp_min(0)


SPELLINGS = {
    "F.relu": (F.relu, nn.ReLU),
    "in place": (lambda x: F.relu(x, inplace=True), nn.ReLU),
    "a method": (lambda x: x.relu_(), nn.ReLU),
    "clamp": (lambda x: x.clamp(min=0), nn.ReLU),
    "maximum": (lambda x: torch.maximum(x, torch.zeros_like(x)), nn.ReLU),
    "a constant": (lambda x: torch.max(x, x.new_tensor(0.0)), nn.ReLU),
    "a mask": (lambda x: x * (x > 0).float(), nn.ReLU),
    "where": (lambda x: torch.where(x > 0, x, 0), nn.ReLU),
    "with dropout": (lambda x: F.dropout(F.relu(x), training=False), nn.ReLU),
    "a module built in forward": (lambda x: nn.ReLU()(x), nn.ReLU),
    "an autograd function": (OwnReLU.apply, nn.ReLU),
    "tanh": (torch.tanh, nn.Tanh),
    "swish by hand": (lambda x: x * torch.sigmoid(x), nn.SiLU),
    "GELU by hand": (lambda x: 0.5 * x * (1 + torch.erf(x / 2**0.5)), nn.GELU),
    "hard swish by hand": (lambda x: x * F.relu6(x + 3) / 6, nn.Hardswish),
}


class Net(nn.Module):
    """Its activations come after a norm and before pooling, after a sum, and before the head."""

    def __init__(self, activations):
        super().__init__()
        torch.manual_seed(0)
        self.conv, self.norm = nn.Conv2d(2, 10, 3, padding=1), nn.GroupNorm(2, 10)
        self.branch, self.fc, self.head = nn.Conv2d(10, 10, 1), nn.Linear(40, 12), nn.Linear(12, 3)
        self.norm.bias.data[:9] = -20
        self.first, self.second, self.third = activations

    def forward(self, x):
        x = F.max_pool2d(self.first(self.norm(self.conv(x))), 2)
        x = self.second(self.branch(x) + x)
        return F.log_softmax(self.head(self.third(self.fc(x.flatten(1)))), 1)


def images():
    return torch.randn(48, 2, 4, 4, generator=torch.Generator().manual_seed(0)), torch.arange(48) % 3


def assert_same_layers(found, expected):
    assert len(found.scalars) == len(expected.scalars)
    for ours, theirs in zip(found.scalars.values(), expected.scalars.values(), strict=True):
        assert ours == pytest.approx(theirs, rel=1e-3, abs=1e-5, nan_ok=True)
    assert list(found.relu_depths.values()) == list(expected.relu_depths.values())


@pytest.mark.parametrize("name", SPELLINGS)
def test_a_function_gives_the_numbers_of_its_module(name):
    function, module = SPELLINGS[name]
    found, expected = (measure(Net(each), images()) for each in ([function] * 3, [module() for _ in range(3)]))
    assert list(found.scalars) == ["input", "norm.activation", "branch.activation", "fc.activation"]
    assert found.features_layer == "fc.activation"
    assert_same_layers(found, expected)


def test_on_a_device(device):
    found = measure(Net([SPELLINGS["a constant"][0], F.relu, torch.relu_]).to(device), images())
    assert_same_layers(found, measure(Net([nn.ReLU() for _ in range(3)]).to(device), images()))


def test_dead_units_are_found_behind_a_function_among_modules():
    tracker = Tracker(Net([F.relu, nn.ReLU(), nn.ReLU()]), images())
    assert tracker.measure().scalars["norm.activation"]["dead_units"] == pytest.approx(0.9)
    assert [(finding.kind, finding.layers[0]) for finding in tracker.findings] == [("dead_units", "norm.activation")]


def test_the_users_own_functions_in_a_hook_do_not_shift_what_is_read():
    def pooling(x):
        return F.relu(F.relu(x) - 0).flatten(1)

    layers = ["norm", "norm.activation"]
    found = Tracker(net := Net([F.relu] * 3), images(), layers=layers, pooling=pooling).capture()
    torch.testing.assert_close(found["norm.activation"], net.norm(net.conv(images()[0])).relu().flatten(1))


NO_ACTIVATIONS = {
    "a softmax": lambda x: x.softmax(1),
    "a norm by hand": lambda x: x * torch.rsqrt(x.pow(2).mean(1, keepdim=True).clamp(min=1e-6)),
    "a log-variance": lambda x: (x / 2).exp(),
    "a guard against overflow": lambda x: x.clamp(-1e4, 1e4) * 2 + 1,
    "a running sum": lambda x: x.cumsum(1),
}


@pytest.mark.parametrize("name", NO_ACTIVATIONS)
def test_other_functions_are_no_layers(name):
    snapshot = measure(Net([nn.Tanh(), NO_ACTIVATIONS[name], nn.Tanh()]), images())
    assert list(snapshot.scalars) == ["input", "first", "third"]


def test_a_function_in_the_loss_is_no_layer_and_a_further_probe_gets_those_of_the_network():
    class Hinge(m.Plain):
        def loss(self, batch):
            return F.softplus(-self(batch[0])).gather(1, batch[1][:, None]).mean()

    callback = monitor(extra_probes={"train": "train"})
    m.make_trainer(callback, max_epochs=1).fit(Hinge(Net([torch.tanh] * 3)), m.loader(images()), m.loader(images()))
    for run in (callback, callback.probes["train"]):
        assert list(run.history[-1].scalars)[1:] == [f"net.{name}.activation" for name in ("norm", "branch", "fc")]
