"""Programs and checkpoints of the first release keep working. `release_1/` must never be regenerated."""

import json
from pathlib import Path

import pytest
import torch

from tests import models as m
from tests import surface
from tests.reference import assert_same_scalars
from tests.test_monitor import monitor, steps

RELEASE = Path(__file__).parent / "release_1"
PINNED = json.loads((RELEASE / "surface.json").read_text())


def assert_holds(found, pinned):
    lost = {name: [item for item in items if item not in found.get(name, ())] for name, items in pinned.items()}
    assert {name: items for name, items in lost.items() if items or name not in found} == {}


def test_names_and_arguments():
    found = surface.names()
    assert_holds(found, PINNED["names"])
    for name, arguments in PINNED["names"].items():
        required = [new for new in found[name] if new not in arguments and "=" not in new]
        assert name == "commands" or not required, name


def test_config_names():
    assert_holds(surface.configs(), PINNED["configs"])


def test_logged_keys_and_files(tmp_path):
    assert_holds(surface.keys(tmp_path), PINNED["keys"])


@pytest.mark.filterwarnings("ignore:Dead layer")  # Some of these networks start with zeros.
@pytest.mark.parametrize("name", PINNED["layers"])
def test_automatic_layers(name):
    found, pinned = surface.automatic_layers(name), PINNED["layers"][name]
    assert [layer for layer in found["layers"] if layer in pinned["layers"]] == pinned["layers"]
    assert found["features"] == pinned["features"]


@pytest.mark.parametrize("name", ["indexed", "stream"])
def test_a_checkpoint_resumes_as_if_unbroken(name, monkeypatch):
    def train(resume):
        torch.manual_seed(0)
        callback, model = monitor(probe_size=30, dirpath=f"run-{bool(resume)}"), m.Plain()
        model.net.drop.p = 0
        data = m.loader(m.Stream() if name == "stream" else None)
        m.make_trainer(callback, max_epochs=3).fit(model, data, ckpt_path=resume)
        return callback

    resumed = train(RELEASE / f"{name}.ckpt")
    # The start in that checkpoint was measured with BatchNorm's statistics at 0 and 1.
    monkeypatch.setattr("lightning_geom.measurement.tracker.fresh_layers", lambda *_: [])
    unbroken = train(None)
    assert steps(resumed) == [0, 4, 8, 12]
    for ours, theirs in zip(resumed.history, unbroken.history, strict=True):
        theirs.scalars = {layer: {q: theirs.scalars[layer][q] for q in row} for layer, row in ours.scalars.items()}
        assert_same_scalars(ours, theirs, 1e-4)
