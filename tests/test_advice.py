"""What the docs and the report say about reading each quantity, against a healthy and a broken run on the digits."""

import pytest
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional as F

from lightning_geom import Tracker, functional


def train(loss, gain=1.0, epochs=30):
    """The features' quantities at the start and at the end, and their rows at the end."""
    torch.manual_seed(0)
    x, y = (torch.tensor(part) for part in load_digits(return_X_y=True))
    x = (x.float() - x.mean(0).float()) / 8
    net = nn.Sequential(*(part for width in (64, 128, 128) for part in (nn.Linear(width, 128), nn.ReLU())))
    for layer in net[::2]:
        layer.weight.data *= gain
    head, tracker = nn.Linear(128, 10), Tracker(net, (x[1200:], y[1200:]), layers="5")
    optimizer = torch.optim.Adam([*net.parameters(), *head.parameters()], 1e-3)
    tracker.measure()
    for rows in torch.arange(1200).split(100) * epochs:
        optimizer.zero_grad()
        loss(head, net(x[rows]), y[rows], rows).backward()
        optimizer.step()
    return tracker.history[0].scalars["5"], tracker.measure().scalars["5"], tracker.capture()["5"], y[1200:]


@pytest.fixture(scope="module")
def runs():
    noise = torch.randint(10, (1200,), generator=torch.Generator().manual_seed(0))
    return {
        "healthy": train(lambda head, features, y, _: F.cross_entropy(head(features), y)),
        "random labels": train(lambda head, features, _, rows: F.cross_entropy(head(features), noise[rows])),
        "collapse": train(lambda head, features, *_: -F.cosine_similarity(features, features.roll(1, 0)).mean()),
        "exploding": train(None, gain=20, epochs=0),
    }


def change(runs, quantity):
    return {name: end[quantity] / start[quantity] for name, (start, end, *_) in runs.items()}


def test_a_collapse_shows_in_dimension_and_cosine_and_not_in_the_width(runs):
    healthy, collapsed = runs["healthy"][1], runs["collapse"][1]
    assert collapsed["participation_ratio"] < 1.2 < 3 < healthy["participation_ratio"]
    assert collapsed["mean_cosine"] > 0.99 > 0.8 > healthy["mean_cosine"]
    assert collapsed["angle_ratio"] < 0.05 < 0.4 < healthy["angle_ratio"]
    assert collapsed["mean_width_normalized"] > healthy["mean_width_normalized"]


def test_classes_show_in_the_lifts_and_not_in_the_raw_boundary(runs):
    lift, margin = change(runs, "boundary_margin_lift"), change(runs, "boundary_margin")
    assert lift["healthy"] > 2 and lift["random labels"] < 1 and lift["collapse"] < 1
    assert margin["healthy"] < 1.1 and change(runs, "closest_inter_euclidean_ratio")["healthy"] < 1
    assert change(runs, "closest_inter_lift")["healthy"] > 1.5 > 1 > change(runs, "closest_inter_lift")["random labels"]
    assert change(runs, "farthest_intra_lift")["healthy"] < 0.7 < change(runs, "farthest_intra_lift")["random labels"]


def test_classes_draw_together_when_intra_falls_below_inter(runs):
    for space in ("euclidean", "angle"):
        gaps = {name: end[f"{space}_ratio_intra"] / end[f"{space}_ratio_inter"] for name, (_, end, *_) in runs.items()}
        assert gaps.pop("healthy") < 0.7 and min(gaps.values()) > 1


def test_change_and_distortion_do_not_tell_good_from_bad(runs):
    for name in ("healthy", "random labels", "collapse"):
        assert runs[name][1]["cka_to_start"] < 0.7 and change(runs, "euclidean_distortion")[name] > 1.4


def test_the_gain_moves_the_raw_quantities_alone(runs):
    usual, exploding = runs["healthy"][0], runs["exploding"][0]
    assert all(exploding[name] > 1000 * usual[name] for name in ("scale", "rms", "mean_width"))
    for name in ("mean_width_normalized", "boundary_margin_lift", "euclidean_ratio", "knn_accuracy"):
        assert exploding[name] == pytest.approx(usual[name], rel=0.05)


def test_a_score_above_1_is_common_among_right_labels(runs):
    share = {name: (functional.boundary_scores(*run[2:]) > 1).float().mean() for name, run in runs.items()}
    assert 0.02 < share["healthy"] < 0.2 < share["random labels"]
