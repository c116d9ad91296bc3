"""The start of a network whose BatchNorm layers have seen no data."""

import copy

import pytest
import torch
import torchvision
from torch import nn

from lightning_geom import Tracker, measure
from tests import models as m
from tests.models import monitor
from tests.oracle import start_batch_norm


def stack(depth):
    return nn.Sequential(*(part for _ in range(depth) for part in (nn.Linear(8, 8), nn.BatchNorm1d(8), nn.ReLU())))


@pytest.mark.parametrize("size", [1, 7, 48])
def test_a_few_layers_get_the_probes_exact_statistics_whatever_the_batch_size(size):
    net, x = stack(4), m.vectors()[0]
    before, expected = copy.deepcopy(net.state_dict()), copy.deepcopy(net).eval()
    start_batch_norm(expected, lambda model, batch: model(batch), [x])
    rows = Tracker(net, m.loader((x,), size)).capture()
    torch.testing.assert_close(rows["11"], expected(x).detach(), atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(net.state_dict(), before, atol=0, rtol=0)


@pytest.mark.slow
def test_a_resnet_with_fixed_weights_does_not_seem_to_learn():
    class Still(m.Plain):
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.0)

    labels = torch.arange(256) // 64
    images = torch.randn(256, 3, 16, 16) + torch.randn(4, 3, 16, 16)[labels]
    callback = monitor(layers="net.avgpool", metrics=["participation_ratio", "angle_ratio"])
    trainer = m.make_trainer(callback, max_epochs=6)
    trainer.fit(Still(torchvision.models.resnet18()), m.loader((images, labels), 32, shuffle=True))
    first, last = (callback.history[k].scalars["net.avgpool"] for k in (0, -1))
    for name in ("participation_ratio", "angle_ratio"):
        assert first[name] == pytest.approx(last[name], rel=0.15)


def test_published_statistics_and_frozen_layers_are_left_alone():
    net, x = stack(2), m.vectors()[0]
    net[1].running_var *= 3  # Its count of batches is still 0.
    net[4].eval()
    torch.testing.assert_close(Tracker(net, x).capture()["5"], net.eval()(x).detach())


def test_the_random_baseline_is_normalised_too():
    net = m.settled(stack(1))
    tracker = Tracker(net, m.vectors()[0] * 100, layers="1", random_baseline=True)
    assert tracker.measure().scalars["1"]["rms"] > 20
    assert tracker.baseline.scalars["1"]["rms"] == pytest.approx((47 / 48) ** 0.5, rel=1e-4)


def test_a_model_that_never_leaves_evaluation_mode_is_measured_as_it_trains():
    tracker = Tracker(net := stack(1).eval(), x := m.vectors()[0] * 100, layers="1")
    assert tracker.measure().scalars["1"]["rms"] == measure(net, x, layers="1").scalars["1"]["rms"] < 1
    assert tracker.measure().scalars["1"]["rms"] > 20


def test_a_deep_network_gets_the_statistics_of_the_whole_probe():
    net = nn.Sequential(*(part for _ in range(5) for part in (nn.Conv2d(8, 8, 1), nn.BatchNorm2d(8), nn.ReLU())))
    for rare in (0, 100, 200):  # It has a fifth of the variance, so a part of the probe would be about 10% off.
        x = torch.randn(256, 8, 8, 8)
        x[rare] *= 8
        exact = copy.deepcopy(net).eval()
        start_batch_norm(exact, lambda model, batch: model(batch), [x])
        found = measure(net, m.loader((x,), 4), layers="14", metrics=["rms"]).scalars["14"]["rms"]
        assert found == pytest.approx(float(exact(x).detach().square().mean().sqrt()), rel=0.05)
