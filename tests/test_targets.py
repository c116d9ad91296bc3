"""Regression targets, partners and the label control."""

import math

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from lightning_geom import GeometryWarning, Tracker, functional, measure, metrics
from lightning_geom.reporting import figures
from tests import models as m
from tests import reference
from tests.contract import Setup, outcome
from tests.models import monitor
from tests.test_metrics import floats, sample


def test_the_functions_match_the_reference():
    x, other, labels = sample()
    found = {
        **functional.boundary_lift(x, labels, other),
        **functional.pair_alignment(x, other),
        **functional.unit_statistics(x),
        "mean_cosine": functional.mean_cosine(x),
        "knn_r2": functional.knn_r2(x, labels),
    }
    expected = reference.quantities(x, other, labels)
    assert len(found) == 16 and floats(found) == pytest.approx({n: expected[n] for n in found}, rel=1e-5, abs=1e-6)


def test_a_large_set_is_searched_in_blocks():
    x, other, _ = sample(2200)
    rows = reference.rows(x)
    assert functional.knn_r2(x, other[:, :2]) == pytest.approx(reference.knn_r2(rows, other[:, :2]), rel=1e-5)
    assert floats(functional.pair_alignment(x, other)) == pytest.approx(reference.partners(rows, reference.rows(other)))


def test_a_lift_is_1_where_classes_play_no_part():
    x, _, labels = sample(1000)
    unrelated, related = (functional.boundary_lift(x, each) for each in (torch.arange(1000) % 4, labels))
    for name in ("boundary_margin_lift", "closest_inter_lift", "farthest_intra_lift"):
        assert unrelated[name] == pytest.approx(1, abs=0.04)
    assert related["boundary_margin_lift"] > 1.4 and related["farthest_intra_lift"] < 0.95


def test_the_boundary_figures_show_the_control():
    snapshot = measure(m.mlp(), m.vectors())
    drawn = figures(snapshot)
    (margin,) = (axes for axes in drawn["depth_profiles"].axes if axes.get_title() == "boundary_margin")
    assert list(margin.lines[1].get_ydata()) == [row["boundary_margin_control"] for row in snapshot.scalars.values()]
    assert all(len(axes.lines) == 3 for axes in drawn["boundary_histograms"].axes)


def test_degenerate_cases():
    x, targets = torch.randn(30, 4), torch.randn(30)
    # With all rows tied, each is given the mean of the others.
    assert functional.knn_r2(torch.ones(30, 4), targets) == pytest.approx(1 - (30 / 29) ** 2)
    assert functional.knn_r2(x, torch.full((30,), 0.1)).isnan() and functional.knn_r2(x[:5], targets[:5]).isnan()
    holes = targets.where(torch.arange(30) >= 4, math.nan)
    assert functional.knn_r2(x, holes) == pytest.approx(reference.knn_r2(reference.rows(x[4:]), targets[4:]), rel=1e-5)
    assert functional.pair_alignment(x, torch.ones(30, 4))["retrieval_accuracy"] == pytest.approx(1 / 30)
    assert functional.mean_cosine(F.pad(x, (0, 0, 0, 3))) == pytest.approx(float(functional.mean_cosine(x)))
    x[0, 0] = math.inf
    undefined = [*functional.pair_alignment(x, x).values(), functional.mean_cosine(x), functional.knn_r2(x, targets)]
    assert all(value.isnan() for value in [*undefined, *functional.unit_statistics(x).values()])
    with pytest.raises(ValueError, match=r"one space.*\(30, 4\).*\(30, 3\).*projections"):
        metrics.PairAlignment().update(x, x[:, :3])
    with pytest.raises(ValueError, match="`targets` must be real numbers"):
        functional.knn_r2(x, ["a"] * 30)


class Regression(m.Plain):
    def loss(self, batch):
        x, weights, targets = batch
        return (weights * (self(x)[:, 0] - targets).square()).mean()


@pytest.mark.parametrize("dtype", [torch.float32, torch.long])
def test_the_target_is_what_the_loss_subtracts(dtype):
    x = m.vectors()[0]
    targets = (3 * x[:, 0]).to(dtype)
    tracker = Tracker(Regression(), m.loader((x, torch.rand(48), targets), 7))
    found = tracker.measure().scalars["net.relu2"]
    assert found["knn_r2"] == pytest.approx(reference.knn_r2(reference.rows(tracker.capture()["net.relu2"]), targets))
    assert "knn_accuracy" not in found and "batch[2], a number to predict" in str(tracker)


def test_targets_of_a_plain_module():
    net, (x, y) = m.mlp(), m.vectors()
    expected = reference.knn_r2(reference.rows(x), x[:, :2] ** 2)
    assert measure(net, (x, x[:, :2] ** 2)).scalars["input"]["knn_r2"] == pytest.approx(expected)
    named = measure(net, (x, y), label_fn=lambda batch: batch[0][:, :2] ** 2)
    assert named.scalars["input"]["knn_r2"] == pytest.approx(expected)
    assert "knn_r2" not in measure(net, (x, y, torch.rand(48))).scalars["input"]


class Towers(m.NoForward):
    def __init__(self):
        super().__init__(nn.Sequential(nn.Linear(8, 20), nn.Tanh(), nn.Linear(20, 6)))
        self.other = nn.Sequential(nn.Linear(5, 12), nn.Tanh(), nn.Linear(12, 6))

    def partners(self, batch):
        return self.net(batch[0]), self.other(batch[1][:, :5])

    def loss(self, batch):
        first, second = self.partners(batch)
        return F.cross_entropy(first @ second.T, torch.arange(len(first), device=first.device))


class Siamese(Towers):
    def __init__(self):
        super().__init__()
        del self.other

    def partners(self, batch):
        return self.net(batch[0]), self.net(batch[1])


def two_views():
    return m.vectors()[0], m.vectors()[0] + m.vectors(seed=1)[0] / 3


@pytest.mark.parametrize(("kind", "pairs"), [(Towers, ("net", "other")), (Siamese, ["net", "net-2"])])
def test_partners(kind, pairs):
    setup, callback = Setup(kind, lambda: (m.loader(two_views(), 7),)), monitor(pairs=pairs)
    model, state = outcome(setup, [callback])
    assert state == outcome(setup, [])[1]
    first, second = map(reference.rows, model.partners(two_views()))
    scalars, expected = callback.history[-1].scalars, reference.partners(second, first)
    assert {name: scalars[pairs[1]][name] for name in expected} == pytest.approx(expected, rel=1e-5)
    assert [layer for layer, row in scalars.items() if "pair_cosine" in row] == [pairs[1]]
    assert not any("knn_r2" in row for row in scalars.values()), "a second view is no target"


def test_bad_pairs():
    with pytest.warns(GeometryWarning, match="net.1 has 20 and other has 6. Name the layers after the projections"):
        snapshot = measure(Towers(), two_views(), pairs=("net.1", "other"))
    assert np.isfinite(snapshot.scalars["other"]["scale"]) and "pair_cosine" not in snapshot.scalars["other"]
    with pytest.warns(GeometryWarning, match="net-3 did not run"):
        measure(Siamese(), two_views(), pairs=("net", "net-3"))
    with pytest.raises(ValueError, match="Unknown layer 'others'"):
        measure(Towers(), two_views(), pairs=("net", "others"))
    for pairs in ("net", ("net",), ("net", "net"), ("net", "o*")):
        with pytest.raises(ValueError, match="`pairs` must be the names of two layers"):
            measure(Towers(), two_views(), pairs=pairs)


@pytest.mark.parametrize(("name", "advice"), [("knn_r2", "`label_fn`"), ("retrieval_accuracy", "`pairs`")])
def test_a_quantity_that_was_asked_for_says_what_it_lacks(name, advice):
    with pytest.warns(GeometryWarning, match=f"{name} is left out.*{advice}"):
        measure(m.mlp(), m.vectors(), metrics=[name])
