"""The contract of the adapters: the same faults give the same findings in every framework."""

import inspect
import math
from dataclasses import replace
from functools import partial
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

pytestmark = pytest.mark.filterwarnings("ignore:.*(NaN or infinite activations|Dead layer|looks like padding)")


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


def rare(seed, count):
    x = blobs(seed, 4 * count)[0][:, 4:].repeat(1, 2)
    return x, (x[:, 0] + blobs(seed + 2, 4 * count)[0][:, 7] * 3 > 4).long()


def shifted_images(seed, count):
    """Each has its own brightness, which BatchNorm removes from a batch of one, and not with running statistics."""
    noise = torch.randn(count, 1, 17, generator=torch.Generator().manual_seed(seed))
    masks = (noise[..., 1:] > 0).float()
    return (masks + 5 * noise[..., :1]).view(count, 1, 4, 4), masks.view(count, 1, 4, 4)


def many_classes(seed, count):
    return blobs(seed, 2 * count, classes=8)


def sentences(seed, count):
    ids = torch.randint(1, 4, (count, 12), generator=torch.Generator().manual_seed(seed))
    lengths, labels = 2 + torch.arange(count) % 3 + torch.arange(count) // 16 % 8, torch.arange(count) % 4
    return (ids + 3 * labels[:, None]) * (torch.arange(12) < lengths[:, None]), labels


def trimmed(samples):
    ids, labels = torch.utils.data.default_collate(samples)
    return ids[:, : (ids > 0).sum(1).max()], labels


def averaging_words():
    return nn.Sequential(nn.Embedding(13, 8), nn.Tanh(), Applies(lambda x: x.mean(1)), nn.Linear(8, 4))


def splits(make):
    return {"train": make(0, 256), "validation": make(1, 128)}


BY_CLASS = blobs()[1].argsort()
ONCE, LONG = {"steps": 8}, {"steps": 200, "every": 200}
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
    "poor_predictions": Job(
        loss=lambda out, y: F.mse_loss(out, out.detach().flip(1)) + 0 * F.cross_entropy(out, y), steps=512, every=512
    ),
    "learning_rate": Job(lr=1e-7, steps=512, every=512),
    "bad_targets": Job(
        lambda: perceptron(outputs=1),
        lambda out, y: F.binary_cross_entropy_with_logits(out[:, 0], 255.0 * (y > 1)),
        steps=24,
        every=24,
    ),
    "stale_gradients": Job(clears=False, steps=24, every=24),
    "imbalance": Job(lambda: perceptron(outputs=2), **splits(rare), batch_size=128, **LONG),
    "loss_outweighed": Job(loss=lambda out, y: F.cross_entropy(out, y) + 1e3 * out.square().mean(), **LONG),
    "train_eval_gap": Job(
        lambda: nn.Sequential(nn.Conv2d(1, 4, 1), nn.BatchNorm2d(4), nn.ReLU(), nn.Conv2d(4, 1, 1)),
        F.binary_cross_entropy_with_logits,
        **splits(shifted_images),
        batch_size=1,
        lr=0.03,
        options={"ignore": "input_scale"},
        **LONG,
    ),
    "bottleneck": Job(lambda: perceptron(nn.Sigmoid(), nn.Linear(1, 8), outputs=1), **splits(many_classes), **LONG),
    "reads_padding": Job(averaging_words, **splits(sentences), collate=trimmed, **ONCE),
    "target_scale": Job(lambda: perceptron(outputs=1), F.mse_loss, **splits(regression), **ONCE),
    "wrong_loss_input": Job(lambda: perceptron(nn.Softmax(1)), **ONCE),
    "mixed_samples": Job(with_inside(lambda x: x - x.mean(0)), **ONCE),
    "sees_future": Job(ReadsBothWays, **splits(texts), **ONCE),
    "dropout_in_eval": Job(with_inside(F.dropout), **ONCE),
}
SLOW = [kind for kind, job in FAULTS.items() if job.steps > 100]
# A plain loop shows neither its batches nor its length.
WITHOUT_EVIDENCE = {
    "unshuffled": "only a Trainer shows",
    **dict.fromkeys(("imbalance", "loss_outweighed", "train_eval_gap", "bottleneck"), "whose length is known"),
}


def test_every_kind_has_a_fault():
    assert set(FAULTS) == set(RULES)


@pytest.mark.parametrize("framework", FRAMEWORKS)
@pytest.mark.parametrize("kind", [pytest.param(k, marks=[pytest.mark.slow] if k in SLOW else []) for k in FAULTS])
def test_a_fault_is_named(kind, framework):
    monitor = FRAMEWORKS[framework](FAULTS[kind])
    if framework not in TRAINERS and kind in WITHOUT_EVIDENCE:
        assert monitor.findings == [] and WITHOUT_EVIDENCE[kind] in monitor._record().checks[kind]
    else:
        assert [finding.kind for finding in monitor.findings] == [kind]


def test_a_sound_job_passes_the_same_checks():
    runs = {name: run(Job())._record() for name, run in FRAMEWORKS.items()}
    passed = {name: {kind for kind, reason in run.checks.items() if not reason} for name, run in runs.items()}
    assert not any(run.findings for run in runs.values()) and len(passed["Lightning"]) >= 14
    for name in TRAINERS:
        assert passed[name] == passed["plain loop"] - {"overfitting"} | {"unshuffled"}


@pytest.mark.slow
@pytest.mark.parametrize("framework", TRAINERS)
def test_a_schedule_that_is_too_long_is_named(framework):
    job = Job(scheduler=partial(torch.optim.lr_scheduler.OneCycleLR, max_lr=0.1, total_steps=20_000), **LONG)
    (finding,) = TRAINERS[framework](job).findings
    assert "The schedule is 20000 steps long and the run 200" in finding.message


@pytest.mark.parametrize("framework", TRAINERS)
def test_validating_on_the_training_data_is_no_leak_and_no_passed_check(framework):
    run = TRAINERS[framework](Job(validation=blobs(), **ONCE))._record()
    assert run.findings == [] and "not the training data" in run.checks["leak"]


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
