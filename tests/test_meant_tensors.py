"""The numbers are of the samples, the calls and the tensors that people mean."""

import random
import re

import pytest
import torch
from sklearn.metrics import r2_score
from torch import nn
from torch.nn import functional as F
from torch.utils.data import IterableDataset

from lightning_geom import GeometryMonitor, GeometryWarning, Tracker, functional, measure
from lightning_geom.reporting import load_run
from tests import models as m
from tests.models import monitor, steps
from tests.reference import assert_same_scalars


def perceptron(*widths, ends_linear=True):
    layers = [part for a, b in zip(widths, widths[1:], strict=False) for part in (nn.Linear(a, b), nn.ReLU())]  # noqa: RUF007
    return nn.Sequential(*(layers[:-1] if ends_linear else layers))


class Chain(m.NoForward):
    def __init__(self, **parts):
        super().__init__(nn.ModuleDict(parts))

    def forward(self, x):
        for part in self.net.values():
            x = part(x)
        return x

    def loss(self, batch):
        return F.cross_entropy(self(batch[0]), batch[1])


class Contrastive(Chain):
    def loss(self, batch):
        first, second = F.normalize(self(batch[0])), F.normalize(self(batch[0].flip(1)))
        return F.cross_entropy(first @ second.T, torch.arange(len(first)))


class JoinedViews(Chain):
    def loss(self, batch):
        first, second = self(torch.cat([batch[0], batch[0].flip(1)])).chunk(2)
        return -F.cosine_similarity(first, second).mean()


def body():
    return perceptron(8, 20, 16, ends_linear=False)


FEATURES = {
    "a projection head": (
        lambda: Contrastive(backbone=body(), projection_head=perceptron(16, 12, 10)),
        "net.backbone.3",
    ),
    "under other names": (lambda: Contrastive(f=body(), g=perceptron(16, 12, 10)), "net.f.3"),
    "with a predictor": (lambda: JoinedViews(f=body(), g=perceptron(16, 12, 10), h=perceptron(10, 6, 10)), "net.f.3"),
    "a linear end of the backbone": (lambda: Contrastive(f=perceptron(8, 20, 16), g=perceptron(16, 12, 10)), "net.f"),
    "a projector that classifies": (lambda: Chain(f=body(), projector=perceptron(16, 12, 3)), "net.projector.1"),
    "a backbone that holds the head": (lambda: Chain(backbone=perceptron(8, 20, 16, 3)), "net.backbone.3"),
    "an encoder that gives an embedding": (lambda: Contrastive(encoder=perceptron(8, 20, 16)), "net.encoder"),
}


@pytest.mark.parametrize("name", FEATURES)
def test_the_features(name):
    model, features = FEATURES[name]
    assert measure(model(), m.vectors()).features_layer == features


@pytest.mark.parametrize(
    ("parts", "features"),
    [
        ({"backbone": perceptron(8, 20, 16, 3)}, "backbone.3"),
        ({"backbone": perceptron(8, 20, 16)}, "backbone"),
        ({"f": body(), "projector": perceptron(16, 12, 10)}, "f.3"),
    ],
)
def test_without_a_loss_the_labels_tell_logits_from_an_embedding(parts, features):
    net = nn.Sequential()
    for name, part in parts.items():
        net.add_module(name, part)
    assert measure(net, m.vectors()).features_layer == features


class Adds(nn.Module):
    """Adds a key to the dictionary that it gets, as the modules of sentence-transformers do."""

    def __init__(self, source, target, module, is_in_place):
        super().__init__()
        self.source, self.target, self.module, self.is_in_place = source, target, module, is_in_place

    def forward(self, features):
        features = features if self.is_in_place else dict(features)
        features[self.target] = self.module(features[self.source])
        return features


@pytest.mark.parametrize("is_in_place", [False, True])
def test_a_module_that_passes_a_dictionary_along_is_read_at_what_it_adds(is_in_place):
    parts = [("x", "a", nn.Linear(8, 12)), ("a", "b", lambda a: a[:, :5]), ("b", "b", nn.Linear(5, 7))]
    net, x = nn.Sequential(nn.Sequential(*(Adds(*part, is_in_place) for part in parts))), m.vectors()[0]
    rows = Tracker(net, x, layers=["0.0", "0.1", "0.2", "0"], forward_fn=lambda net, x: net({"x": x})).capture()
    expected = net({"x": x})
    for layer, values in {
        "0.0": expected["a"],
        "0.1": expected["a"][:, :5],
        "0.2": expected["b"],
        "0": expected["b"],
    }.items():
        torch.testing.assert_close(rows[layer], values)


@pytest.mark.parametrize("draw", [random.random, lambda: torch.rand(1).item()], ids=["random", "torch"])
@pytest.mark.parametrize("chance", [lambda step: step / 16, lambda step: 1 - step / 16], ids=["rising", "falling"])
@pytest.mark.parametrize("shape", [(8,), (1, 8), (5, 8)])
def test_a_step_that_sometimes_runs_its_network_on_something_else(draw, chance, shape):
    class Agent(m.NoForward):
        def loss(self, batch):
            if draw() < chance(self.global_step):
                self.net(torch.ones(shape))
            values = self.net(batch[0])
            return F.cross_entropy(values - self.net(batch[0].flip(1)).detach() / 2, batch[1])

    model, callback = Agent(perceptron(8, 20, 3)), monitor()
    m.make_trainer(callback, max_epochs=4).fit(model, m.loader())
    assert steps(callback) == [0, 4, 8, 12, 16]
    for snapshot in callback.history:
        assert snapshot.scalars["input"] == pytest.approx(callback.history[0].scalars["input"], rel=1e-5)
    expected = functional.participation_ratio(model.net[:2](m.vectors()[0]).detach())
    assert callback.history[-1].scalars["net.1"]["participation_ratio"] == pytest.approx(float(expected), rel=1e-4)


class Items(IterableDataset):
    def __init__(self, x, y):
        self.x, self.y = x, y

    def __iter__(self):
        return zip(self.x, self.y, strict=True)


@pytest.mark.parametrize("is_stream", [False, True])
def test_a_fit_that_goes_on_with_other_data_is_measured_and_judged_on_those(is_stream):
    def task(first):
        labels = first + torch.arange(192) % 2
        x = torch.randn(192, 8, generator=torch.Generator().manual_seed(first)) / 3 + F.one_hot(labels, 8)
        return x, labels

    model, callback = m.Plain(perceptron(8, 40, 4)), monitor(dirpath="run")
    trainer = m.make_trainer(callback, max_epochs=4)
    trainer.fit(model, m.loader(Items(*task(0)) if is_stream else task(0)))
    trainer.save_checkpoint("first.ckpt")
    trainer.fit_loop.max_epochs = 16
    with pytest.warns(GeometryWarning, match="probe differs"):
        trainer.fit(model, data := m.loader(Items(*task(2)) if is_stream else task(2)))
    x, labels = task(2)
    accuracy = float((model(x).argmax(1) == labels).float().mean())
    assert callback.history[-1].output["accuracy"] == pytest.approx(accuracy) and accuracy > 0.9
    assert callback.findings == [] and load_run("run").history[0].colours[:2] == ["0", "1"]

    trainer.save_checkpoint("second.ckpt")
    m.make_trainer(resumed := monitor(dirpath="run"), max_epochs=17).fit(model, data, ckpt_path="second.ckpt")
    assert resumed.history[-1].probe == callback.history[-1].probe != callback.history[0].probe


@pytest.mark.parametrize(("mark", "ignored"), [(-100, -100), (255, 255), (-1, -1), (-100, None), (-1, None)])
def test_unlabelled_samples_are_no_class(mark, ignored):
    class Ignoring(m.Plain):
        def loss(self, batch):
            return F.cross_entropy(self(batch[0]), batch[1], ignore_index=ignored)

    net, (x, y), is_kept = m.settled(m.mlp()), m.vectors(), torch.arange(48) % 4 > 0
    model = net if ignored is None else Ignoring(net)
    tracker = Tracker(model, (x, y.where(is_kept, mark)))
    found, expected = tracker.measure(), Tracker(model, (x[is_kept], y[is_kept])).measure()
    assert_same_scalars(found, expected, 1e-4, but=["rms", "outlier_ratio", "dead_units"])  # These read all samples.
    assert found.samples == 36 and "3 classes; 12 unlabelled samples left out" in str(tracker)
    assert found.output == expected.output != {}


@pytest.mark.parametrize(("labels", "outputs"), [([-1, 1], 1), ([-1, 1], 2), ([-1, 0, 1], 3)])
def test_minus_one_is_a_class_where_the_head_has_room_for_it(labels, outputs):
    y = torch.tensor(labels)[torch.arange(48) % len(labels)]
    assert measure(m.mlp(outputs), (m.vectors()[0], y)).samples == 48


def test_an_output_that_hardly_varies_does_not_decide_r2():
    x = m.vectors(200)[0]
    edge = 1e-3 * F.one_hot(torch.tensor(0), 200)[:, None]
    net, targets = nn.Sequential(nn.Identity(), nn.Linear(8, 3)), torch.cat([x[:, :2], edge], 1)
    net[1].weight.data, net[1].bias.data = torch.eye(3, 8) * torch.tensor([[1], [1], [0.05]]), torch.zeros(3)
    found, alone = (measure(net, (x, each), layers="0") for each in (targets, targets[:, :2]))
    assert r2_score(targets, net(x).detach()) < -1000
    assert found.output["r2"] == pytest.approx(r2_score(targets, net(x).detach(), multioutput="variance_weighted"))
    for name in ("knn_r2", "linear_r2"):
        assert found.scalars["0"][name] == pytest.approx(alone.scalars["0"][name], abs=1e-5)


def test_a_regression_is_measured_with_deterministic_algorithms(device):
    net, x = m.settled(m.mlp(2)), m.vectors()[0]
    expected = measure(net, (x, x[:, :2] ** 2))
    torch.use_deterministic_algorithms(True)
    try:
        found = measure(net.to(device), (x, x[:, :2] ** 2))
    finally:
        torch.use_deterministic_algorithms(False)
    assert_same_scalars(found, expected, 1e-3)
    assert "linear_r2" in found.scalars["relu2"] and found.output == pytest.approx(expected.output, rel=1e-4)


def test_the_summary_gives_the_start_of_the_layer_that_it_names(monkeypatch):
    class Dying(m.Plain):
        def on_train_epoch_start(self):
            self.net[0].bias.data[: 30 * self.current_epoch] = -100

    model, said = Dying(perceptron(8, 40, 40, 3)), []
    model.net[2].bias.data[:16] = -100
    monkeypatch.setattr("lightning_geom.callbacks.loop.rank_zero_info", said.append)
    m.make_trainer(callback := GeometryMonitor(report=False)).fit(model, m.loader())
    start, end, layer = re.search(r"dead_units +(\S+) > (\S+) +at (\S+)", said[-1]).groups()
    assert (float(start), float(end), layer) == (0, 0.75, "net.1")
    assert callback.history[0].scalars["net.3"]["dead_units"] >= 0.4


def test_an_exception_in_a_test_stage_is_stored_as_the_runs_end():
    class Failing(m.Plain):
        def on_test_epoch_end(self):
            raise KeyError

    with pytest.raises(KeyError):
        m.make_trainer(monitor(dirpath="run")).test(Failing(), m.loader())
    assert load_run("run").status == "ended with KeyError"
