import pickletools
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from torch import nn
from torch.utils._pytree import tree_leaves

from lightning_geom import GeometryWarning, Tracker, measure
from lightning_geom.measurement.state import State
from lightning_geom.reporting import load_run
from lightning_geom.storage.checkpoint import RunState, encode_state
from lightning_geom.storage.migrations import read_state
from tests import models as m
from tests import reference
from tests.models import csv_rows, loader, make_trainer, monitor, steps
from tests.reference import assert_same_scalars


def train(callback, epochs, data=loader, resume=None, logger=False):
    torch.manual_seed(0)
    model, saver = m.Plain(), ModelCheckpoint("saved", "{epoch}", save_top_k=-1, enable_version_counter=False)
    model.net.drop.p = 0  # Lightning does not restore generators.
    trainer = make_trainer(callback, saver, max_epochs=epochs, enable_checkpointing=True, logger=logger)
    trainer.fit(model, data(), ckpt_path=resume)
    return callback


@pytest.mark.parametrize("data", [loader, lambda: loader(m.Stream())])
@pytest.mark.parametrize("schedule", [{}, {"every_n_steps": 3}])
@pytest.mark.parametrize("new_folder", [False, True])
def test_a_resumed_run_equals_an_unbroken_one(new_folder, schedule, data):
    options = {"probe_size": 30, "random_baseline": True, **schedule}
    unbroken = train(monitor(dirpath="unbroken", **options), 4, data)
    # The stopped run gets further than the checkpoint that is resumed.
    stopped = train(monitor(**options), 3, data, logger=new_folder and CSVLogger("logs"))
    resumed = train(monitor(**options), 4, data, "saved/epoch=1.ckpt", new_folder and CSVLogger("logs"))
    assert (resumed.dirpath != stopped.dirpath) == new_folder
    assert csv_rows(resumed.dirpath) == csv_rows(unbroken.dirpath)
    assert steps(load_run(resumed.dirpath)) == steps(resumed) == steps(unbroken)
    assert_same_scalars(resumed.baseline, unbroken.baseline, 0)
    for a, b in zip(resumed.history, unbroken.history, strict=True):
        for ours, theirs in zip(*(s.histograms["net.relu2"]["angle_ratio"] for s in (a, b)), strict=True):
            np.testing.assert_allclose(ours, theirs, rtol=1e-12)


def test_the_checkpoint_names_nothing_of_this_package():
    train(monitor(random_baseline=True), 1, lambda: loader(m.Stream()))
    with zipfile.ZipFile("saved/epoch=0.ckpt") as archive:
        pickled = archive.read(next(name for name in archive.namelist() if name.endswith("data.pkl")))
    modules = {
        argument.split(".")[0].split()[0] for op, argument, _ in pickletools.genops(pickled) if op.name == "GLOBAL"
    }
    assert modules == {"torch", "collections"}
    assert torch.load("saved/epoch=0.ckpt", weights_only=True)["callbacks"]["GeometryMonitor"]["version"] == 4


@pytest.mark.slow
def test_the_state_stays_under_30_mb(tmp_path):
    net = nn.Sequential(nn.Linear(8, 520), *(nn.Tanh() for _ in range(20)))
    callback = monitor(metrics=["cka_to_start"])
    make_trainer(callback).validate(m.Plain(net), loader(m.vectors(1024), 256), verbose=False)
    state = callback.state_dict()
    assert len(state["sealed_start"]) == 17
    torch.save(state, tmp_path / "state.pt")
    long_run = encode_state(RunState({"": State(history=[measure(net, m.vectors(100))] * 300)}))
    assert (tmp_path / "state.pt").stat().st_size + len(long_run["history"]) < 30e6
    restored = read_state(long_run).probes[""].history
    assert len(restored) == 300 and restored[0].histograms and restored[-1].histograms and restored[5].scalars


@pytest.mark.parametrize(("outlier", "dtype"), [(1, "float16"), (30, "float32")])
@pytest.mark.parametrize("width", [256, 600], ids=["rows", "Gram matrix"])
def test_a_large_start_is_halved_where_cka_keeps_its_digits(width, outlier, dtype):
    net, x = nn.Sequential(nn.Linear(8, width), nn.ReLU()), m.vectors(520)[0]
    x[0] *= outlier
    first, start = Tracker(net, x, metrics="cka_to_start"), net(x).detach()
    first.measure()
    net[0].weight.data += torch.randn(width, 8) / 3
    resumed = Tracker(net, x, metrics="cka_to_start")
    resumed.load_state_dict(state := first.state_dict())
    found = [tracker.measure().scalars["1"]["cka_to_start"] for tracker in (first, resumed)]
    assert state["sealed_start"]["1"]["dtype"] == dtype and found[0] == found[1]
    assert found[0] == pytest.approx(reference.cka(reference.rows(start), reference.rows(net(x))), abs=1e-5)


def test_another_probe_is_reported():
    train(monitor(), 1)
    with pytest.warns(GeometryWarning, match="probe differs"):
        resumed = train(monitor(strict=False), 2, lambda: loader(m.vectors(seed=4)), "saved/epoch=0.ckpt")
    assert resumed.history[-1].scalars["net.relu2"]["cka_to_start"] == pytest.approx(1)


def test_a_newer_state_does_not_stop_training():
    train(monitor(), 1)
    checkpoint = torch.load("saved/epoch=0.ckpt", weights_only=True)
    checkpoint["callbacks"]["GeometryMonitor"] = {"version": 99, "other keys": []}
    torch.save(checkpoint, "newer.ckpt")
    with pytest.warns(GeometryWarning, match="version is 99.*Upgrade"):
        assert steps(train(monitor(strict=False), 2, resume="newer.ckpt")) == [4, 8]


@pytest.mark.parametrize("count", [12, 48])  # The start is a Gram matrix, or rows.
@pytest.mark.parametrize("stream", [False, True])
def test_a_checkpoint_holds_no_sample(stream, count):
    train(monitor(), 1, lambda: loader(m.Stream(count=count) if stream else m.vectors(count), 6))
    state = torch.load("saved/epoch=0.ckpt", weights_only=True)["callbacks"]["GeometryMonitor"]
    others = {key: value for key, value in state.items() if key != "first_weights"}
    assert set(state["first_weights"]) == {"net.fc1", "net.fc2", "net.head"}
    assert {leaf.dtype for leaf in tree_leaves(others) if isinstance(leaf, torch.Tensor)} == {torch.uint8}
    # The top bytes of float32 numbers of about unit size take a handful of values. These take any.
    top_bytes = state["sealed_start"]["input"]["data"][3::4]
    assert len(top_bytes.unique()) > min(150, 0.6 * len(top_bytes))
    nearly = m.vectors(count)
    nearly[0][-1, -1] += 1e-3
    tracker = Tracker(m.Plain(), loader(nearly, 6))
    tracker.load_state_dict(state)
    with pytest.warns(GeometryWarning, match="probe differs"):
        tracker.measure()
    assert Path("geometry/probe.pt").exists() == stream


def test_the_checkpoint_alone_continues_the_start_at_another_batch_size():
    first = train(monitor(), 1)
    shutil.rmtree(first.dirpath)
    resumed = train(monitor(), 2, lambda: loader(batch_size=8), "saved/epoch=0.ckpt")
    assert resumed.history[-1].scalars["net.relu2"]["cka_to_start"] < 0.99


@pytest.mark.parametrize("version", [2, 3, 4])
def test_a_stored_state_still_opens(version):
    """Each fixture was written when its version was new. It must never be regenerated."""
    saved, model = torch.load(Path(__file__).parent / f"format_{version}/state.pt", weights_only=True), m.Plain()
    model.load_state_dict(saved["weights"])
    data = torch.arange(384.0).view(48, 8) * 37 % 101 / 32, torch.arange(48) % 3
    for state in (saved["monitor"], saved["monitor"]["probes"]["train"]):
        tracker = Tracker(model, loader(data), layers="net.relu2")
        tracker.load_state_dict(state)
        assert steps(tracker) == [0, 4] and tracker.history[1].scalars["net.relu2"]["cka_to_start"] < 0.99
        now, stored = tracker.measure(), tracker.history[1]
        later = {name for row in now.scalars.values() for name in row} - set(stored.scalars["net.relu2"])
        assert_same_scalars(now, stored, 1e-4, but=later)


def fit_and_resume_early(data, **options):
    for resume in (None, "saved/step=2.ckpt"):
        saver = ModelCheckpoint("saved", "{step}", every_n_train_steps=2, save_top_k=-1, enable_version_counter=False)
        trainer = make_trainer(callback := monitor(**options), saver, max_epochs=2, enable_checkpointing=True)
        trainer.fit(m.Plain(m.mlp(4)), *data, ckpt_path=resume)
    return callback


def test_a_resume_before_the_check_of_the_training_data_makes_it():
    x, y = m.blobs(1, 128)
    resumed = fit_and_resume_early([loader(m.blobs(), 32, shuffle=True), loader((x, (y + 1) % 4))])
    assert "label_mismatch" in [finding.kind for finding in resumed.findings]


def test_a_resume_before_a_streams_probe_was_complete_says_that_the_start_is_lost():
    with pytest.warns(GeometryWarning, match="start anew, since the checkpoint was saved before the first"):
        assert steps(fit_and_resume_early([loader(m.Stream())]))[0] == 2
