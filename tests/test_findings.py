"""Each kind of finding on a real Trainer, beside runs that only look like it."""

import logging
import math
import re
import shutil
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from lightning_geom import GeometryMonitor, GeometryWarning, Tracker
from lightning_geom.findings.finding import RULES, Rule
from lightning_geom.reporting import load_run
from tests import models as m
from tests.contract import Setup, outcome
from tests.models import blobs, monitor

FORMAT_1 = Path(__file__).parent / "format_1"
pytestmark = pytest.mark.filterwarnings("ignore:.*(NaN or infinite activations|Dead layer)")


class Model(m.Plain):
    """`harm` is called with the network before step 12."""

    def __init__(self, harm=None, lr=0.02):
        hidden = (nn.Linear(8, 40), nn.ReLU(), nn.Linear(40, 40), nn.ReLU(), nn.Linear(40, 40), nn.ReLU())
        super().__init__(nn.Sequential(*hidden, nn.Linear(40, 4)))
        self.harm, self.lr, self.groups = harm, lr, None

    def on_train_batch_start(self, *_):
        if self.harm and self.global_step == 12:
            with torch.no_grad():
                self.harm(self.net)

    def configure_optimizers(self):
        return torch.optim.Adam(self.groups or self.parameters(), self.lr)


def fit(model, train=None, validation=None, epochs=4, resume=None, **options):
    callback = GeometryMonitor(**{"report": False} | options)
    trainer = m.make_trainer(callback, max_epochs=epochs)
    trainer.fit(
        model, m.loader(train or blobs(), 32, shuffle=True), m.loader(validation or blobs(1), 32), ckpt_path=resume
    )
    return callback


def found(callback):
    return [(finding.kind, finding.layers[0], finding.step) for finding in callback.findings]


def kill(net):
    net[2].bias[3:] -= 1000


@pytest.mark.parametrize(
    ("harm", "kind", "numbers"),
    [
        (lambda net: net[2].weight[0].fill_(math.nan), "non_finite", "was NaN or infinite"),
        (kill, "dead_units", r"9\d% of the units"),
        (lambda net: net[2].weight.mul_(1e7), "scale", r"e\+0\d times those at the input"),
    ],
)
def test_a_fault_gives_one_finding_at_the_first_layer_that_shows_it(harm, kind, numbers):
    callback = fit(Model(harm, lr=1e-3))
    (finding,) = callback.findings
    # NaN shows in the very step, and has reached every weight by the next measurement.
    place = ("net.1", 13) if kind == "non_finite" else ("net.3", 16)
    assert found(callback) == [(kind, *place)] and finding.resolved_step is None
    assert re.search(numbers, finding.message) and "Check" in finding.message


class Collapses(Model):
    def loss(self, batch):
        features = self.net[:5](batch[0])
        return -F.cosine_similarity(features, features.roll(1, 0)).mean()


def test_collapse():
    kinds = [finding.kind for finding in fit(Collapses(lr=3e-3), epochs=30, every_n_epochs=15, layers="net.4").findings]
    assert kinds == ["collapse"]


def test_a_head_with_two_classes_needs_one_direction():
    train, validation = ((x + 4 * F.one_hot(y, 8), y) for x, y in (blobs(seed, classes=2) for seed in (0, 1)))
    callback = fit(Model(), (train[0] - 3.5, train[1]), (validation[0] - 3.5, validation[1]), epochs=10)
    assert callback.history[-1].scalars["net.5"]["participation_ratio"] < 1.2 and callback.findings == []


def test_weights_that_never_move():
    model = Model(lr=1e-3)
    model.groups = [weight for name, weight in model.named_parameters() if not name.startswith("net.2")]
    assert found(fit(model)) == [("not_learning", "net.2", 16)]
    model = Model(lr=1e-3)
    model.net[4].register_forward_pre_hook(lambda _, args: args[0].detach())
    assert fit(model).findings[0].layers == ["net.0", "net.2"]


def test_a_run_in_which_nothing_moves():
    model = Model()
    model.groups = list(Model().parameters())
    (finding,) = fit(model).findings
    assert (finding.kind, finding.step, len(finding.layers)) == (
        "not_learning",
        32,
        4,
    ) and "nor have any" in finding.message


@pytest.mark.slow
def test_a_short_plateau_and_targets_far_from_0_are_no_collapse():
    class Regresses(Model):
        def loss(self, batch):
            return F.mse_loss(self(batch[0])[:, 0], batch[1])

    assert fit(Collapses(lr=3e-3), epochs=10, layers="net.4").findings == []
    train, validation = ((x / 20, 150 + x[:, 0] + x[:, 1]) for x, _ in (blobs(0), blobs(1)))
    callback = fit(Regresses(lr=3e-3), train, validation, epochs=30, every_n_epochs=15)
    assert callback.history[-1].scalars["net.5"]["mean_cosine"] > 0.9995
    assert callback.history[-1].output["r2"] < 0, "it has only just reached the targets' mean"
    assert callback.findings == [] and "too young to tell" in callback._record().checks["poor_predictions"]


def test_lagging_batch_norm_statistics_are_no_finding(caplog):
    model = Model(lr=1e-4)
    for place in (5, 3, 1):
        model.net[place - 1].weight.data /= 100
        model.net.insert(place, nn.BatchNorm1d(40, momentum=0.01))
    caplog.set_level(logging.INFO)
    callback = fit(model)
    assert callback.history[-1].scalars["net.8"]["scale"] < 1e-4 and callback.findings == []
    assert callback.history[0].lagging == [] and "From net.2 on, BatchNorm's running statistics" in caplog.text


def test_nan_in_the_training_data():
    x, y = blobs()
    x[5, 0] = math.nan
    (finding,) = fit(Model(), (x, y)).findings
    assert finding.layers == ["input"] and "The batch of this step held NaN" in finding.message


def test_frozen_paused_and_unused_weights_are_no_finding():
    class Unused(Model):
        def forward(self, x):
            return self.pooler(x), self.net(x)

        def loss(self, batch):
            return F.cross_entropy(self(batch[0])[1], batch[1])

    model = Unused(lr=1e-3)
    model.pooler = nn.Linear(8, 8)
    model.net[0].requires_grad_(False)
    model.groups = [{"params": model.net[2].parameters(), "lr": 0.0}, {"params": model.net[4:].parameters()}]
    assert fit(model).findings == []


def scaled(factor, offset=0.0, seed=0):
    x, y = blobs(seed)
    return x * factor + offset, y


@pytest.mark.parametrize(("factor", "offset"), [(100, 0), (1e-3, 0), (1e-3, -0.4)])
def test_input_scale(factor, offset):
    callback = fit(Model(), scaled(factor, offset), scaled(factor, offset, seed=1))
    assert found(callback) == [("input_scale", "net.0", 8)]
    assert (
        f"standard deviation {float(scaled(factor, seed=1)[0].std(correction=0)):.3g}" in callback.findings[0].message
    )


def test_a_model_that_normalises_first_may_get_anything():
    model = Model()
    model.net.insert(0, nn.BatchNorm1d(8))
    assert fit(model, scaled(100), scaled(100, seed=1)).findings == []


@pytest.mark.parametrize(("factor", "offset"), [(255, 0), (0.4, 0), (1, 2)])
def test_data_mismatch(factor, offset):
    assert found(fit(Model(lr=1e-3), validation=scaled(factor, offset, 1))) == [("data_mismatch", "input", 8)]


def test_labels_uninformative_unless_the_task_is_hard():
    def shuffled(seed):
        return blobs(seed)[0], blobs(seed)[1][torch.randperm(256)]

    assert found(fit(Model(lr=1e-3), shuffled(0))) == [("labels_uninformative", "input", 8)]
    assert fit(Model(lr=1e-3), shuffled(0), shuffled(1)).findings == []


@pytest.mark.slow
def test_overfitting_needs_a_training_probe():
    def noisy(seed):
        return blobs(seed)[0] * torch.tensor([0.3] * 4 + [1] * 4) + blobs(seed + 2)[0][
            torch.randperm(256)
        ] / 2, blobs()[1]

    options = {"epochs": 100, "every_n_epochs": 50}
    (finding,) = fit(Model(), noisy(0), noisy(1), extra_probes={"seen": "train"}, **options).findings
    assert finding.kind == "overfitting" and "knn_accuracy" in finding.message
    assert fit(Model(), extra_probes={"seen": "train"}).findings == []


def test_forgetting():
    def other_task(seed):
        return blobs(seed)[0], (blobs(seed)[0][:, 7] > 0).long()

    callback = fit(Model(), other_task(0), other_task(1), 20, extra_probes={"source": blobs(2)}, every_n_epochs=10)
    assert [f.kind for f in callback.findings] == ["forgetting"] and "'source'" in callback.findings[0].message


def test_a_finding_is_said_once_resolves_and_is_no_error(caplog):
    net = Model().net
    tracker, steps = Tracker(net.requires_grad_(False), blobs()), iter(range(0, 100, 10))
    for shift in (0, -1000, 0, 1000, -1000):
        net[2].bias.data[3:] += shift
        with caplog.at_level(logging.WARNING, "lightning_geom"):
            tracker.measure(next(steps))
        if shift == 1000:
            assert tracker.findings[0].resolved_step == 30 and "gone at step 30" in str(tracker.findings[0])
    assert [(f.kind, f.step, f.resolved_step) for f in tracker.findings] == [("dead_units", 10, None)]
    assert len(caplog.records) == 1 and "dead_units at 3, step 10" in caplog.text
    assert found(fit(Model(kill, lr=1e-3), strict=True)) == [("dead_units", "net.3", 16)]


def test_ignore():
    assert fit(Model(kill, lr=1e-3), ignore=["dead_units"]).findings == []
    with pytest.raises(ValueError, match=r"`ignore` 'dead'\. The nearest are: dead_units"):
        GeometryMonitor(ignore="dead")
    with pytest.raises(TypeError, match="`ignore` must list kinds"):
        GeometryMonitor(ignore=True)
    hidden = fit(
        Model(lambda net: net[2].bias.sub_(1e6), lr=1e-3), scaled(100), scaled(100, seed=1), ignore="input_scale"
    )
    assert found(hidden) == [("dead_units", "net.3", 16)]


def test_findings_survive_a_resume_and_are_stored(caplog):
    def model():
        made = Model(lr=1e-3)
        made.groups = list(made.net[2:].parameters())
        return made

    shifted = scaled(1, 2, 1)
    first = fit(halted := model(), validation=shifted, epochs=1, dirpath="first")
    halted.trainer.save_checkpoint("halfway.ckpt")
    assert torch.load("halfway.ckpt", weights_only=True) and found(first) == [("data_mismatch", "input", 8)]
    caplog.clear()
    resumed = fit(model(), validation=shifted, resume="halfway.ckpt", dirpath="second")
    assert found(resumed) == [("data_mismatch", "input", 8), ("not_learning", "net.0", 16)]
    assert "found data_mismatch" not in caplog.text and load_run("second").findings == resumed.findings
    Path("second/findings.json").unlink()
    assert load_run("second").findings == resumed.findings
    for layer, rows in first.history[0].maps.items():
        assert load_run("second").history[0].maps[layer][:, :2] == pytest.approx(rows[:, :2], abs=0.01)


def test_a_stored_run_of_the_released_format_gets_findings():
    assert load_run(FORMAT_1).findings == []
    file = Path(shutil.copytree(FORMAT_1, "run")) / "snapshots/000000004.json"
    width = load_run(FORMAT_1).history[1].scalars["net.relu2"]["mean_width"]
    file.write_text(file.read_text().replace(repr(width), repr(width * 1e8)))
    assert [(f.kind, f.layers, f.step) for f in load_run("run").findings] == [("scale", ["net.relu2"], 4)]


def test_a_rule_that_fails_does_not_stop_the_others(monkeypatch):
    monkeypatch.setitem(RULES, "non_finite", Rule(lambda run: 1 / 0, (), True))
    with pytest.warns(GeometryWarning, match="The check for non_finite failed.*ZeroDivisionError"):
        callback = fit(Model(kill, lr=1e-3), strict=True)
    assert found(callback) == [("dead_units", "net.3", 16)]
    assert "non_finite failed" in load_run(callback.dirpath).warnings[0]


def test_the_look_at_the_training_data_reads_no_sample_and_runs_no_training_step():
    reads, steps = [], []
    count_step = m.spy(steps.append)

    class Counted(torch.utils.data.TensorDataset):
        def __getitem__(self, index):
            reads.append(index)
            return super().__getitem__(index)

    class Counts(Model):
        def training_step(self, *arguments):
            count_step(1)
            return super().training_step(*arguments)

    setup, callback = (
        Setup(Counts, lambda: (m.loader(Counted(*blobs()), 32, shuffle=True), m.loader(blobs(1)))),
        monitor(),
    )
    state = outcome(setup, [callback])[1]
    assert (len(reads), len(steps)) == (512, 16) and state == outcome(setup, [])[1]
    training = load_run(callback.dirpath).training
    assert training.samples == 256 and training.inputs["input"]["mean"] == pytest.approx(float(blobs()[0].mean()))


def test_the_closing_summary(caplog):
    class OtherBatches(Model):
        def training_step(self, batch, _):
            return self.loss(batch[::-1])

    caplog.set_level(logging.INFO)
    callback = fit(OtherBatches(kill, lr=1e-3), blobs()[::-1], report=True)
    (text,) = (message for message in caplog.messages if message.startswith("Overview at step 0 > 32, of net.5"))
    verdict = caplog.messages[caplog.messages.index(text) - 1]
    assert f"to {callback.history[-1].output['accuracy']:.3g}," in verdict and verdict.endswith("Found: dead_units.")
    accuracy = callback.history[-1].scalars["net.5"]["knn_accuracy"]
    assert f"> {accuracy:.3g}" in text and "- dead_units at net.3, step 16" in text and "Measuring took" in text
    assert "training data were not compared" in text and text.endswith(str(callback.dirpath / "report.html"))
