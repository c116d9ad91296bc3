"""The accelerator's path, taken on a CPU: the same numbers, few operations, and hardly a wait."""

import numpy as np
import pytest
import torch
from torch import nn

from benchmarks.counting import counted
from lightning_geom import Tracker, functional, measure
from lightning_geom.runtime.batches import Batch
from tests import models as m
from tests import reference
from tests.test_functional import HARD
from tests.test_targets import Towers, two_views

STACKS = "LIGHTNING_GEOM_STACK_LAYERS"


def deep(layers, width=256):
    net = nn.Sequential(*(part for _ in range(layers) for part in (nn.Linear(width, width), nn.ReLU())))
    for linear in net[::2]:
        nn.init.kaiming_normal_(linear.weight)
    return net


@pytest.mark.slow
def test_operations_and_waits(monkeypatch):
    monkeypatch.setenv(STACKS, "1")
    # The counts are those of the benchmark's 1,024 samples, whose stacks are slow on a CPU.
    data, counts = (torch.randn(128, 256), torch.randint(10, (128,))), {}
    for layers in (16, 32):
        tracker = Tracker(net := deep(layers), data, layers=nn.ReLU)
        tracker.measure()
        for parameter in net.parameters():
            parameter.data *= 1.01
        assert len(tracker.measure().scalars) == 1 + layers
        counts[layers] = counted(tracker.measure)
    assert 500 < counts[16].operations <= 4200
    assert 0 < counts[16].waits.total() <= 20 and counts[16].waits == counts[32].waits
    monkeypatch.delenv(STACKS)
    assert counted(tracker.measure).waits.total() > 1000, "the count sees waits where there are some"


def test_batch_norm_adds_no_waits_for_each_layer(monkeypatch):
    monkeypatch.setenv(STACKS, "1")
    waits = []
    for layers in (5, 10):
        parts = (part for _ in range(layers) for part in (nn.Linear(64, 64), nn.BatchNorm1d(64), nn.ReLU()))
        tracker = Tracker(net := nn.Sequential(*parts), x := torch.randn(50, 64))
        net(x)
        tracker.measure()
        waits.append(counted(tracker.measure).waits)
    assert waits[0] == waits[1] and 0 < waits[0].total() <= 20


def assert_same(first, second):
    reference.assert_same_scalars(first, second, 2e-5)
    assert first.skipped == second.skipped and list(first.maps) == list(second.maps)
    for layer, table in first.histograms.items():
        assert list(table) == list(second.histograms[layer])
        for name, (counts, edges) in table.items():
            assert abs(counts - second.histograms[layer][name].counts).sum() <= 6, (layer, name)
            np.testing.assert_allclose(edges, second.histograms[layer][name].edges, rtol=1e-4, atol=1e-4)
    for part in ("angle_maps", "maps"):
        for layer, rows in getattr(first, part).items():
            np.testing.assert_allclose(rows, getattr(second, part)[layer], atol=5e-3)


def with_a_zero_row():
    net, (x, y) = (
        nn.Sequential(nn.Linear(8, 40, bias=False), nn.Tanh(), nn.Linear(40, 9, bias=False), nn.Tanh()),
        m.vectors(),
    )
    x[3], y[0] = 0, 9
    return net, (x, y), {}


def with_nan():
    net = deep(3, 40)
    net[4].weight.data[0, 0] = torch.nan
    return net, (torch.randn(60, 40), torch.arange(60) % 3), {}


CASES = {
    "classes": lambda: (deep(11, 60), (torch.randn(90, 60), torch.arange(90) % 4), {}),
    "no labels": lambda: (deep(2, 60), torch.randn(50, 60), {"reference": "previous"}),
    "targets": lambda: (deep(2, 60), (x := torch.randn(50, 60), x[:, :2].where(x[:, :1] < 1, torch.nan)), {}),
    "against a layer": lambda: (deep(3, 60), (torch.randn(50, 60), torch.arange(50) % 3), {"reference": "3"}),
    "sketched and exact": lambda: (
        deep(2, 60),
        torch.randn(50, 60),
        {"max_features": 31, "metrics": ["default", "cell_count"]},
    ),
    "partners": lambda: (Towers(), two_views(), {"pairs": ("net", "other")}),
    "a zero row": with_a_zero_row,
    "NaN": with_nan,
}


@pytest.mark.filterwarnings("ignore:NaN or infinite")
@pytest.mark.parametrize("case", CASES)
def test_both_paths_give_the_same_snapshots(case, monkeypatch):
    histories = []
    for stacks in "01":
        monkeypatch.setenv(STACKS, stacks)
        torch.manual_seed(0)
        net, data, options = CASES[case]()
        tracker = Tracker(net, data, **options)
        tracker.measure()
        next(net.parameters()).data[:, :3] *= 2
        histories.append([*tracker.history, tracker.measure()])
    for first, second in zip(*histories, strict=True):
        assert_same(first, second)


@pytest.mark.parametrize("stacks", ["0", "1"])
@pytest.mark.parametrize("kind", [kind for kind in HARD if kind not in ("half", "bfloat16", "integers")])
def test_both_paths_match_the_reference_on_hard_rows(kind, stacks, monkeypatch):
    class Gives(nn.Module):
        def forward(self, x):
            return x[:, 8:]

    monkeypatch.setenv(STACKS, stacks)
    rows, (x, labels) = HARD[kind](80, 200), m.vectors(80)
    joined = torch.cat([x, rows], 1)
    found = measure(nn.Sequential(Gives()), (joined, labels), layers="0").scalars["0"]
    expected = reference.quantities(rows, joined, labels)
    names = [f"{side}_{space}" for side in ("closest_inter", "farthest_intra") for space in ("euclidean", "angle")]
    names += ["participation_ratio", "scale", "euclidean_ratio", "angle_ratio"]
    assert {name: found[name] for name in names} == pytest.approx({name: expected[name] for name in names}, 1e-5, 1e-30)


@pytest.mark.parametrize("metric", ["euclidean", "angle"])
def test_both_paths_find_the_same_partners_in_a_large_set(metric, monkeypatch):
    x, labels = torch.randn(3500, 12), torch.randint(3, (3500,))
    expected = functional.boundary_points(x, labels, metric)
    monkeypatch.setenv(STACKS, "1")
    torch.testing.assert_close(functional.boundary_points(x, labels, metric), expected, atol=0, rtol=0)


def test_a_batch_that_shares_host_memory_holds_the_same_samples():
    x, y = m.vectors()
    for stored in (Batch((x, y), 48), Batch((x, y), 3, [4, 5, 6], 48), Batch((x, y), 2, [4, 9], 48)):
        shared = stored.load(share_host_memory=True)
        torch.testing.assert_close(shared, stored.load())
        assert (shared[0].untyped_storage().data_ptr() == x.data_ptr()) == (stored.rows != [4, 9])
