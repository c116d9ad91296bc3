"""The user's own step is what is measured, however it is spelt."""

import pytest
import torch
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.utilities import CombinedLoader
from torch import nn
from torch.nn import functional as F

from lightning_geom import GeometryWarning, Tracker, measure
from lightning_geom.functional import gaussian_mean_width, knn_accuracy
from tests import models as m
from tests.contract import Setup, both, check_contract, train_only
from tests.curves import csv_curves
from tests.models import loader, monitor
from tests.oracle import Truth
from tests.reference import assert_same_scalars
from tests.test_monitor import NO_START


def wide():
    x, y = m.vectors()
    x[10::10] *= 30
    return 5 * x + 10, y


class Annotated(m.Plain):
    def loss(self, batch):
        x: torch.Tensor = (batch[0] - 10) / 5
        return F.cross_entropy(self(x), batch[1])


class IntoBatch(m.Plain):
    def loss(self, batch):
        batch[0] = batch[0].tanh()
        return F.cross_entropy(self(batch[0]), batch[1])


class InPlace(m.Plain):
    def loss(self, batch):
        x = batch[0]
        x.sub_(10).div_(5)
        return F.cross_entropy(self(x), batch[1])


def run_on(model, x):
    return model(x.sin())


class FreeFunction(m.Plain):
    def loss(self, batch):
        return F.cross_entropy(run_on(self, batch[0]), batch[1])


class RareClamp(m.NoForward):
    def loss(self, batch):
        return F.cross_entropy(self.net(batch[0].clamp(-40, 40)), batch[1])


class ZeroOffset(m.NoForward):
    def __init__(self):
        super().__init__()
        self.embed, self.offset = nn.Linear(8, 8), nn.Parameter(torch.zeros(8))

    def loss(self, batch):
        return F.cross_entropy(self.net(self.embed(batch[0]) + 10 * self.offset), batch[1])


class DirectForward(m.Plain):
    def forward(self, x):
        return self.net(x / 7)

    def loss(self, batch):
        return F.cross_entropy(self.forward(batch[0]), batch[1])


class Backbone(m.Plain):
    """`forward` stops short of the head."""

    def __init__(self):
        super().__init__(m.mlp(12))
        self.head = nn.Linear(12, 3)

    def loss(self, batch):
        return F.cross_entropy(self.head(self(batch[0]).tanh()), batch[1])


class Silent(nn.Module):
    def forward(self, x):
        pass


class ReturnsNone(m.NoForward):
    def __init__(self):
        super().__init__()
        self.first, self.meter = nn.Sequential(nn.Linear(8, 8), nn.Tanh()), Silent()

    def loss(self, batch):
        self.meter(hidden := self.first(batch[0]))
        return F.cross_entropy(self.net(hidden), batch[1])


class Leaky(nn.ReLU):
    """It carries its output over to the next call, until it is reset."""

    charge = 0

    def forward(self, x):
        self.charge = super().forward(x + self.charge)
        return self.charge


class Resets(m.Plain):
    def __init__(self):
        super().__init__()
        self.net.relu1 = Leaky()

    def loss(self, batch):
        loss = super().loss(batch)
        self.net.relu1.charge = 0
        return loss


class Merging(nn.Linear):
    """Like a low-rank adapter, it folds a second weight into its own for evaluation."""

    def __init__(self):
        super().__init__(8, 40)
        self.extra, self.merged = nn.Parameter(torch.randn(40, 8)), False

    def train(self, mode=True):
        if self.merged == mode:
            self.weight.data += self.extra.data * (-1 if mode else 1)
            self.merged = not mode
        return super().train(mode)

    def forward(self, x):
        return super().forward(x) + (F.linear(x, self.extra) if self.training else 0)


def merging():
    model = m.Plain()
    model.net.fc1 = Merging()
    return model


class Slope(m.NoForward):
    """Its second network runs on a gradient of the first."""

    def __init__(self):
        super().__init__()
        self.field = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 1))

    def loss(self, batch):
        x = batch[0].requires_grad_()
        (slope,) = torch.autograd.grad(self.field(x).sum(), x, create_graph=True)
        return F.cross_entropy(self.net(slope), batch[1])


class OneSize(m.Plain):
    def forward(self, x):
        return self.net(x.view(10, 8))

    def loss(self, batch):
        return F.cross_entropy(self(batch[0]), batch[1])


class Domains(m.NoForward):
    def loss(self, batch):
        (x, y), (other, _) = batch["source"], batch["target"]
        return F.cross_entropy(self.net(x), y) + 0.01 * self.net(other).square().mean()


def domains():
    def combined():
        return CombinedLoader({"source": loader(), "target": loader(m.vectors(24, seed=1))}, "max_size_cycle")

    return combined(), combined()


SETUPS = {
    "forward called directly": Setup(DirectForward, truth=Truth({"input": lambda _, batch: batch[0]})),
    "head outside forward": Setup(
        Backbone, layers=("net.relu1", "net.relu2", "net.activation"), truth=Truth(activation=torch.tanh)
    ),
    "module that returns None": Setup(
        ReturnsNone, layers=("first.1", "net.relu1", "net.relu2"), truth=Truth(input="first.input")
    ),
    "state between batches": Setup(Resets),
    "train() override": Setup(merging, train_only(loader)),
    "gradient in the pass": Setup(
        Slope, train_only(loader), ("field.1", "net.relu1", "net.relu2"), truth=Truth(input="field.input")
    ),
    "one batch size": Setup(
        OneSize,
        train_only(lambda: loader(batch_size=10, drop_last=True)),
        truth=Truth(batches=lambda _: [m.vectors()], step=lambda model, batch: model.net(batch[0])),
    ),
    "combined loaders": Setup(
        Domains,
        domains,
        scans=False,
        truth=Truth(batches=lambda _: [m.vectors()], step=lambda model, batch: model.net(batch[0])),
    ),
    **{
        kind.__name__: Setup(kind, both(data=wide()))
        for kind in (Annotated, IntoBatch, InPlace, FreeFunction, RareClamp)
    },
    "zero offset": Setup(ZeroOffset, both(data=wide()), truth=Truth(input="embed.input"), findings=("input_scale",)),
}


@pytest.mark.parametrize("name", SETUPS)
def test_the_step_is_measured(name):
    check_contract(SETUPS[name])


class Denoiser(m.NoForward):
    def __init__(self):
        super().__init__()
        self.time = nn.Embedding(100, 8)

    def forward(self, x, time):
        return self.net(x + self.time(time))

    def loss(self, batch):
        time = torch.randint(100, (len(batch[0]),))
        return self(batch[0] / 2 + torch.randn_like(batch[0]) * time[:, None] / 100, time).square().mean()


def test_a_class_is_never_given_as_the_timestep_and_the_advice_works():
    model, data = m.settled(Denoiser()), (torch.randn(300, 8), torch.arange(300) % 10)
    with pytest.warns(GeometryWarning, match="draws random numbers that reach input.*`forward_fn`"):
        assert measure(model, data).scalars["net.relu2"]["knn_accuracy"] < 0.2
    advised = measure(model, data, forward_fn=lambda module, batch: module(batch[0], torch.full_like(batch[1], 7)))
    hidden = model.eval().net[:6](data[0] + model.time.weight[7])
    assert advised.scalars["net.relu2"]["knn_accuracy"] == pytest.approx(float(knn_accuracy(hidden, data[1])))


def test_labels_that_the_model_is_given_are_reported():
    class Conditional(nn.Module):
        def __init__(self):
            super().__init__()
            self.net, self.embed = m.mlp(), nn.Embedding(3, 8)

        def forward(self, x, y):
            return self.net(x + self.embed(y))

    with pytest.warns(GeometryWarning, match="given the labels.*from net.relu1 on"):
        measure(Conditional(), m.vectors())


class Augments(m.Plain):
    def loss(self, batch):
        return F.cross_entropy(self(batch[0] + torch.randn_like(batch[0])), batch[1])


class ScalesAndMixes(m.Plain):
    def loss(self, batch):
        return F.cross_entropy(self((batch[0] + batch[0].roll(1, 0)) / 50), batch[1])


def test_forward_replaces_an_augmenting_step_only_if_nothing_else_is_lost():
    net, data = m.mlp(), m.vectors()
    assert_same_scalars(measure(Augments(net), data), measure(m.Plain(net), data))
    with pytest.warns(GeometryWarning, match="at input.*depends on the other samples"):
        found = measure(ScalesAndMixes(net), data)
    assert found.scalars["input"]["mean_width"] < measure(net, data).scalars["input"]["mean_width"] / 20


def test_a_step_that_fails_is_not_replaced_in_silence():
    class NeedsData(m.Plain):
        def loss(self, batch):
            return F.cross_entropy(self(batch[0] - self.trainer.datamodule.mean), batch[1])

    model, (x, y) = NeedsData(), m.vectors()
    with pytest.warns(
        GeometryWarning, match=r"validation_step failed.*datamodule.*forward\(batch\[0\]\).*`forward_fn`"
    ):
        measure(model, (x, y))
    advised = measure(model, (x, y), forward_fn=lambda module, batch: module(batch[0] - 3))
    assert_same_scalars(advised, measure(m.Plain(model.net), (x - 3, y)))
    assert_same_scalars(measure(model, x), measure(m.Plain(model.net), x))


@pytest.mark.filterwarnings("error::lightning_geom.GeometryWarning")
def test_a_step_that_stands_in_for_a_failed_one_warns_if_it_changes_the_input():
    class Collects(m.Plain):
        def validation_step(self, batch, batch_idx):
            self.made_by_a_hook.append(self(batch[0]))

    class Masks(Collects):
        def training_step(self, batch, batch_idx):
            return self.loss((batch[0] * (torch.arange(8) > 2), batch[1]))

    net, data = m.mlp(), m.vectors()
    expected = measure(m.Plain(net), data)
    assert_same_scalars(measure(Collects(net), data), expected)
    with pytest.warns(GeometryWarning, match="validation_step failed.*made_by_a_hook.*training_step.*`forward_fn`"):
        measure(Masks(net), data)
    assert_same_scalars(measure(Masks(net), data, forward_fn=lambda module, batch: module(batch[0])), expected)


def test_of_augmented_views_the_unchanged_one_is_measured():
    class Flips(m.Plain):
        def loss(self, batch):
            return F.cross_entropy(self(batch[0].flip(1)) + self(batch[0]), batch[1])

    net, data = m.settled(m.mlp()), m.vectors()
    tracker = Tracker(Flips(net), data)
    assert_same_scalars(tracker.measure(), Tracker(m.Plain(net), data).measure())
    assert "one of its 2 views" in str(tracker)


def test_each_split_runs_its_own_step():
    class Differs(m.Plain):
        def training_step(self, batch, batch_idx):
            return self.loss((batch[0] / 9, batch[1]))

    callback, (x, _) = monitor(extra_probes={"train": "train"}), m.vectors()
    m.make_trainer(callback, max_epochs=1).fit(Differs(), loader(), loader())
    widths = [run.history[0].scalars["input"]["mean_width"] for run in (callback, callback.probes["train"])]
    assert widths == pytest.approx([float(gaussian_mean_width(x)), float(gaussian_mean_width(x / 9))], rel=1e-5)


def test_a_step_never_reaches_the_logger_or_what_follows_its_loss(tmp_path):
    class Chatty(m.Plain):
        def training_step(self, batch, batch_idx):
            self.logger.log_metrics({"size": len(batch[0])})
            loss = self.loss(batch)
            with (tmp_path / "losses").open("a") as file:
                print(float(loss.detach()), file=file)
            return loss

    logger = CSVLogger(".")
    m.make_trainer(monitor(), logger=logger).fit(Chatty(), loader())
    assert len((tmp_path / "losses").read_text().splitlines()) == 8
    assert list(csv_curves(logger)["size"].values()) == [12] * len(csv_curves(logger)["size"])


def test_measure_runs_the_modules_transfer_hooks():
    class Hooked(m.Plain):
        on_before_batch_transfer = m.Hooks.on_before_batch_transfer
        on_after_batch_transfer = m.Hooks.on_after_batch_transfer

    model, callback, data = Hooked(), monitor(), loader(collate_fn=m.collate_as(dict))
    alone = measure(model, data)
    assert_same_scalars(alone, measure(m.Plain(model.net), (2 * m.vectors()[0], m.vectors()[1])))
    m.make_trainer(callback).fit(model, data)
    assert_same_scalars(alone, callback.history[0], but=NO_START)
