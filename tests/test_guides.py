import importlib
from pathlib import Path

import pytest


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "docs" / "examples")
    return lambda name: importlib.import_module(name).main()


def test_collapse(example):
    healthy, collapsed = (
        [snapshot.scalars["encoder"]["participation_ratio"] for snapshot in monitor.history]
        for monitor in example("collapse").values()
    )
    assert healthy[0] == collapsed[0] > 5
    assert collapsed[-1] < 1.5 and min(healthy) > 4


def test_fine_tune(example):
    history = example("fine_tune").history
    assert [s.scalars["net.relu1"]["cka_to_start"] for s in history] == pytest.approx([1] * 6, abs=1e-6)
    assert history[-1].scalars["net.relu3"]["cka_to_start"] < 0.9


def test_choose_layer(example):
    scores = example("choose_layer")
    assert list(scores) == ["input", "relu1", "relu2", "relu3"]
    assert all(0.85 < accuracy < 1 for pair in scores.values() for accuracy in pair)


def test_wrong_labels(example):
    auroc = example("wrong_labels")
    assert auroc["score"] > 0.97 > auroc["farthest / closest"]
