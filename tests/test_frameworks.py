"""The contract of the adapters: the same faults give the same findings in every framework."""

import inspect
import math
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from lightning_geom import GeometryMonitor, GeometryWarning, Tracker, measure
from lightning_geom.findings.finding import RULES, Rule, Symptom
from lightning_geom.huggingface import GeometryCallback
from lightning_geom.probing.batching import BatchingSearch
from lightning_geom.reporting import load_run
from tests.frameworks import FRAMEWORKS, TRAINERS, Job, perceptron
from tests.models import blobs

pytestmark = pytest.mark.filterwarnings("ignore:.*(NaN or infinite activations|Dead layer)")


class Applies(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def harmed(harm):
    def build():
        net = perceptron()
        harm(net[2].requires_grad_(False))
        return net

    return build


def with_inside(function):
    return lambda: perceptron().insert(2, Applies(function))


def changed(data, x=lambda x: x, y=lambda y: y):
    return x(data[0]), y(data[1])


def noisy(seed, count):
    x, y = blobs(seed, count)
    return x - 3 * F.one_hot(y, 8), y


def other_task(seed, count):
    x, _ = blobs(seed, count)
    return x, (x[:, 7] > 0).long()


def regression(seed, count):
    x, _ = blobs(seed, count)
    return x, 1e5 * (10 + x[:, :1] + x[:, 1:2])


def texts(seed, count):
    ids = torch.randint(12, (count, 9), generator=torch.Generator().manual_seed(seed))
    return ids[:, :-1], ids[:, 1:]


class ReadsBothWays(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(12, 8), nn.Linear(16, 12)
        self.rnn = nn.GRU(8, 8, batch_first=True, bidirectional=True)

    def forward(self, ids):
        return self.head(self.rnn(self.embedding(ids))[0]).transpose(1, 2)


def splits(make):
    return {"train": make(0, 256), "validation": make(1, 128)}


BY_CLASS = blobs()[1].argsort()
ONCE = {"steps": 8}
FAULTS = {
    "non_finite": Job(harmed(lambda layer: layer.weight[0].fill_(math.nan)), **ONCE),
    "scale": Job(harmed(lambda layer: layer.weight.mul_(1e7)), **ONCE),
    "dead_units": Job(harmed(lambda layer: layer.bias[3:].sub_(1000)), **ONCE),
    "collapse": Job(
        harmed(lambda layer: (layer.weight.zero_(), layer.bias.fill_(1))), options={"ignore": "dead_units"}
    ),
    "not_learning": Job(trained=lambda net: net[2:].parameters()),
    "input_scale": Job(**splits(lambda *given: changed(blobs(*given), lambda x: 100 * x)), **ONCE),
    "data_mismatch": Job(validation=changed(blobs(1, 128), lambda x: x + 2), **ONCE),
    "labels_uninformative": Job(train=changed(blobs(), y=lambda y: y[blobs(5)[0][:, 7].argsort()]), **ONCE),
    "unshuffled": Job(train=(blobs()[0][BY_CLASS], blobs()[1][BY_CLASS]), shuffles=False, **ONCE),
    "leak": Job(validation=changed(blobs(), lambda x: x[:128], lambda y: y[:128]), **ONCE),
    "label_mismatch": Job(validation=changed(blobs(1, 128), y=lambda y: (y + 1) % 4), **ONCE),
    "overfitting": Job(
        train=noisy(0, 96),
        validation=noisy(1, 128),
        lr=0.02,
        steps=150,
        every=150,
        options={"extra_probes": {"train": "train"}},
    ),
    "forgetting": Job(**splits(other_task), lr=0.03, steps=160, every=160, options={"extra_probes": {"old": blobs(2)}}),
    "poor_predictions": Job(lr=1e-7, steps=512, every=512),
    "target_scale": Job(lambda: perceptron(outputs=1), F.mse_loss, **splits(regression), **ONCE),
    "wrong_loss_input": Job(lambda: perceptron(nn.Softmax(1)), **ONCE),
    "mixed_samples": Job(with_inside(lambda x: x - x.mean(0)), **ONCE),
    "sees_future": Job(ReadsBothWays, **splits(texts), **ONCE),
    "dropout_in_eval": Job(with_inside(F.dropout), **ONCE),
}
SLOW = ("overfitting", "forgetting", "poor_predictions")
# A plain loop shows no batch, and so not their order.
WITHOUT_EVIDENCE = {("plain loop", "unshuffled")}


def test_every_kind_has_a_fault():
    assert set(FAULTS) == set(RULES)


@pytest.mark.parametrize("framework", FRAMEWORKS)
@pytest.mark.parametrize("kind", [pytest.param(k, marks=[pytest.mark.slow] if k in SLOW else []) for k in FAULTS])
def test_a_fault_is_named(kind, framework):
    monitor = FRAMEWORKS[framework](FAULTS[kind])
    if (framework, kind) in WITHOUT_EVIDENCE:
        assert monitor.findings == [] and "only a Trainer shows" in monitor._record().checks[kind]
    else:
        assert [finding.kind for finding in monitor.findings] == [kind]


def test_a_sound_job_passes_the_same_checks():
    runs = {name: run(Job())._record() for name, run in FRAMEWORKS.items()}
    passed = {name: {kind for kind, reason in run.checks.items() if not reason} for name, run in runs.items()}
    assert not any(run.findings for run in runs.values()) and len(passed["Lightning"]) >= 14
    for name in TRAINERS:
        assert passed[name] == passed["plain loop"] - {"overfitting"} | {"unshuffled"}


@pytest.mark.parametrize("framework", TRAINERS)
def test_stop_on_ends_training(framework):
    job = replace(FAULTS["leak"], steps=40, options={"stop_on": ["leak"]})
    assert TRAINERS[framework](job).history[-1].step == 8


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_an_unknown_layer_is_refused_before_training(framework):
    with pytest.raises(ValueError, match="Unknown layer 'nope'"):
        FRAMEWORKS[framework](Job(options={"layers": "nope"}))


@pytest.mark.parametrize("framework", TRAINERS)
def test_a_model_that_cannot_be_planned_for_is_retried_alike_and_still_gets_findings(framework, monkeypatch):
    def refuse(*_):
        attempts.append(1)
        raise ValueError("no plan")

    def late(run):
        return Symptom([], "It is late.") if run.step >= 5 else None

    attempts = []
    monkeypatch.setattr(BatchingSearch, "plan", refuse)
    monkeypatch.setitem(RULES, "late", Rule(late, (), False))
    with pytest.warns(GeometryWarning, match="Measuring failed.*no plan"):
        monitor = TRAINERS[framework](Job(every=1, options={"report": True}))
    assert len(attempts) == 4, "at the first, the second, the eighth and the last measurement"
    run = load_run(monitor.dirpath)
    assert run.history == [] and list(map(str, run.findings)) == ["late, step 5: It is late."]
    assert run.checks["scale"].startswith("needs a measurement")
    assert "<b>late</b> at\nstep 5. It is late." in Path(monitor.dirpath, "report.html").read_text()


def test_a_tracker_raises_each_time_and_measures_once_it_can():
    net = perceptron()
    tracker = Tracker(net, blobs(), forward_fn=lambda model, batch: model(batch[0] * model.factor))
    for _ in range(3):
        with pytest.raises(AttributeError, match="factor"):
            tracker.measure(5)
    net.factor = 1
    assert tracker.measure(5).step == 5


def test_options_have_one_default_everywhere():
    def options(function):
        return {
            name: p.default for name, p in inspect.signature(function).parameters.items() if p.kind is p.KEYWORD_ONLY
        }

    assert options(GeometryMonitor) == options(GeometryCallback) and "looks_for_mistakes" not in options(measure)
    assert options(measure).items() < options(Tracker).items() < options(GeometryMonitor).items()
