"""Programs, checkpoints and stored runs of each release keep working. `release_*/` must never be regenerated."""

import gzip
import json
import shutil
from dataclasses import asdict
from pathlib import Path

import pytest
import torch

from lightning_geom import GeometryMonitor, Tracker
from lightning_geom.reporting import load_run, write_report
from tests import models as m
from tests import reference, released_runs, surface
from tests.models import csv_rows, monitor, steps
from tests.test_monitor import Copies

FIRST, SECOND, THIRD = (Path(__file__).parent / f"release_{number}" for number in (1, 2, 3))
PINS = [json.loads((release / "surface.json").read_text()) for release in (FIRST, SECOND, THIRD)]
each_release = pytest.mark.parametrize("pinned", PINS, ids=["e131016", "ce22875", "f4a7e47"])
each_later_release = pytest.mark.parametrize("pinned", PINS[1:], ids=["ce22875", "f4a7e47"])
each_later_folder = pytest.mark.parametrize("release", [SECOND, THIRD], ids=["ce22875", "f4a7e47"])


def assert_holds(found, pinned):
    lost = {name: [item for item in items if item not in found.get(name, ())] for name, items in pinned.items()}
    assert {name: items for name, items in lost.items() if items or name not in found} == {}


def assert_callable_as_before(found, pinned):
    assert_holds(found, pinned)
    for name, arguments in pinned.items():
        # An argument is listed with its place, and a member or command is one word.
        assert not [new for new in found[name] if new not in arguments and " " in new and "=" not in new], name


@each_release
def test_names_and_arguments(pinned):
    assert_callable_as_before(surface.names(), pinned["names"])


@each_later_release
def test_fields_and_methods(pinned):
    members = pinned["members"].copy()
    # `Run.of` took a private record, and so no program could call it.
    members["lightning_geom.reporting.Run"] = [name for name in members["lightning_geom.reporting.Run"] if name != "of"]
    assert_callable_as_before(surface.members(), members)


@each_later_release
def test_quantities_and_kinds_of_finding(pinned):
    assert_holds(surface.vocabulary(), pinned["vocabulary"])


@each_release
def test_config_names(pinned):
    assert_holds(surface.configs(), pinned["configs"])


@each_release
def test_logged_keys_and_files(pinned, tmp_path):
    assert_holds(surface.keys(tmp_path), pinned["keys"])


@each_later_release
def test_keys_of_further_probes_targets_and_pairs(pinned, tmp_path):
    assert_holds(surface.further_keys(tmp_path), pinned["further keys"])


@each_later_folder
def test_a_stored_run_opens_whole(release):
    run = load_run(release / "indexed")
    for part, folder in ((run, release / "indexed"), (run.probes["train"], release / "indexed/probes/train")):
        assert steps(part) == [0, 24, 48]
        stored = [value for snapshot in part.history for row in snapshot.scalars.values() for value in row.values()]
        assert stored == [float(row["value"]) for row in csv_rows(folder)]
    assert [(finding.kind, finding.layers) for finding in run.findings] == [("not_learning", ["net.fc1"])]
    assert run.training.samples == 48 and run.baseline.samples == 48 and len(run.hardest.samples) == 24
    assert run.history[0].maps["net.relu2"].shape == (48, 3) and "validation data" in run.description
    write_report(run, path="report.html")
    assert "not_learning" in Path("report.html").read_text()


def assert_contains(loaded, stored):
    """Every stored value must be there. Later releases may add fields."""
    if isinstance(stored, dict):
        for key, value in stored.items():
            assert_contains(loaded[key], value)
    elif isinstance(stored, list):
        for ours, theirs in zip(loaded, stored, strict=True):
            assert_contains(ours, theirs)
    else:
        assert loaded == stored


def test_settings_and_audits_open_whole():
    run = load_run(THIRD / "hugging_face")
    assert run.settings == json.loads((THIRD / "hugging_face/geometry/run.json").read_text())["settings"] | {
        "hub_token": "***"
    }
    assert steps(run) == [0, 4, 8, 12] and run.status == "finished"
    for folder in (THIRD / "audit", THIRD / "indexed"):
        stored = json.loads((folder / "audit.json").read_text())
        assert_contains({"format": 1, **asdict(load_run(folder).audit)}, stored)
        assert stored["labels"]
    write_report(THIRD / "audit", path="report.html")
    assert "<small>test 3</small>" in Path("report.html").read_text()


def test_a_hugging_face_checkpoint_resumes_as_that_release_went_on():
    from lightning_geom.huggingface import GeometryCallback

    trainer = released_runs.hugging_face_trainer("run")
    trainer.add_callback(callback := GeometryCallback(trainer, layers="bert.pooler", report=False, strict=True))
    trainer.train(resume_from_checkpoint=str(THIRD / "hugging_face/checkpoint-8"))
    stored = load_run(THIRD / "hugging_face").history
    assert [snapshot.scalars for snapshot in callback.history[:3]] == [snapshot.scalars for snapshot in stored[:3]]
    for layer, expected in stored[3].scalars.items():
        assert callback.history[3].scalars[layer] == pytest.approx(expected, rel=1e-2, abs=1e-3)


@each_later_folder
@pytest.mark.parametrize("name", released_runs.FITS)
def test_a_checkpoint_resumes_as_its_release_went_on(name, release):
    shutil.copytree(release / name, "geometry")
    data, options = released_runs.FITS[name]()
    callback = GeometryMonitor(**released_runs.OPTIONS, **options)
    m.make_trainer(callback, max_epochs=3).fit(released_runs.Forgetful(), *data, ckpt_path=release / f"{name}.ckpt")
    assert (
        steps(callback) == steps(load_run("geometry")) == [0, 24, 48, 72] and not Path("geometry/previous-1").exists()
    )
    assert [finding.kind for finding in callback.findings] == ["not_learning"]
    assert all(steps(probe) == steps(callback) for probe in callback.probes.values())
    for layer, expected in json.loads((release / "third_epoch.json").read_text())[name].items():
        found = {quantity: callback.history[-1].scalars[layer][quantity] for quantity in expected}
        assert found == pytest.approx(expected, rel=1e-3, abs=1e-4)


@each_later_folder
@pytest.mark.parametrize("batch_size", [12, 5])
def test_a_trackers_state_continues(batch_size, release):
    saved, model = torch.load(release / "tracker.pt", weights_only=True), m.Transformer()
    model.load_state_dict(saved["weights"])
    tracker = Tracker(model, released_runs.padded_texts(batch_size), layers="net.layers.1")
    tracker.load_state_dict(saved["tracker"])
    stored, now = tracker.history[-1].scalars["net.layers.1"], tracker.measure().scalars["net.layers.1"]
    assert steps(tracker) == [0, 10, 11] and stored["cka_to_start"] < 0.99
    assert {quantity: now[quantity] for quantity in stored} == pytest.approx(stored, rel=1e-4, abs=1e-5)


@pytest.mark.parametrize("name", ["indexed", "stream"])
def test_a_checkpoint_of_the_first_release_resumes_as_if_unbroken(name):
    def data():
        return m.loader(m.Stream() if name == "stream" else None)

    def train(resume):
        torch.manual_seed(0)
        callback, copies, model = monitor(probe_size=30, dirpath=f"run-{bool(resume)}"), Copies(), m.Plain()
        model.net.drop.p = 0
        m.make_trainer(callback, copies, max_epochs=3).fit(model, data(), ckpt_path=resume)
        return callback, copies.nets

    state = torch.load(FIRST / f"{name}.ckpt", weights_only=True)["callbacks"]["GeometryMonitor"]
    stored = [json.loads(line)["scalars"] for line in gzip.decompress(state["history"].numpy().tobytes()).splitlines()]
    (resumed, nets), (unbroken, _) = train(FIRST / f"{name}.ckpt"), train(None)
    assert steps(resumed) == steps(unbroken) == [0, 4, 8, 12]
    for run in (resumed, load_run(resumed.dirpath)):
        assert [snapshot.scalars for snapshot in run.history[:2]] == stored

    # The stored start had BatchNorm's statistics at 0 and 1, where a new run estimates them. So only step 0 differs,
    # and what is compared with it.
    for layer, row in stored[1].items():
        expected = {quantity: value for quantity, value in row.items() if quantity != "cka_to_start"}
        found = {quantity: unbroken.history[1].scalars[layer][quantity] for quantity in expected}
        assert found == pytest.approx(expected, rel=1e-4, abs=1e-4), layer

    x = Tracker(m.Plain(), data(), probe_size=30).capture()["input"]
    assert reference.cka_to_stored_start(reference.rows(x), state["start"]["input"]) == pytest.approx(1), "same probe"
    for ours, theirs in zip(resumed.history[2:], unbroken.history[2:], strict=True):
        reference.assert_same_scalars(ours, theirs, 1e-4, but=["cka_to_start"])
        for layer, depth in (("input", 0), ("net.relu1", 3), ("net.relu2", 6)):
            rows = reference.rows(nets[ours.step].eval()[:depth](x))
            expected = reference.cka_to_stored_start(rows, state["start"][layer])
            assert ours.scalars[layer]["cka_to_start"] == pytest.approx(expected, abs=1e-5), layer
        # Otherwise a start that was measured anew would pass too.
        assert ours.scalars["net.relu2"]["cka_to_start"] != pytest.approx(
            theirs.scalars["net.relu2"]["cka_to_start"], abs=1e-3
        )


@each_later_folder
def test_callbacks_that_were_pickled_as_hyperparameters_carry_on(release):
    model = released_runs.Configured.load_from_checkpoint(release / "hyperparameters.ckpt", weights_only=False)
    if release == THIRD:
        assert steps(model.callbacks[0])[:2] == [0, 2]
    trainer = m.make_trainer()
    trainer.fit(
        model, m.loader(released_runs.samples()), ckpt_path=release / "hyperparameters.ckpt", weights_only=False
    )
    callback, scan = model.callbacks
    assert steps(callback) == steps(callback.probes["other"]) == [0, 2, 4, 6, 8]
    assert list(callback.history[-1].scalars) == ["input", "net.relu1"]
    assert (
        callback.history[-1].scalars["net.relu1"]["cka_to_start"] < 1
        and load_run(scan.dirpath).hardest.layer == "net.fc2"
    )
