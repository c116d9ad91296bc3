"""Each fault gives one warning, leaves training as it was, and raises when strict."""

import errno
import math
import multiprocessing
import os
import signal
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from torch import nn

from lightning_geom import GeometryMonitor, GeometryWarning
from lightning_geom.reporting import load_run
from tests import models as m
from tests.contract import Setup, outcome, train_only
from tests.models import csv_rows, loader, make_trainer, monitor, steps
from tests.test_measure import MeanNorm
from tests.test_monitor import KEY


class InProbe(nn.ReLU):
    """Misbehaves in evaluation mode only."""

    def __init__(self, fault):
        super().__init__()
        self.fault = fault

    def forward(self, x):
        return super().forward(x) if self.training else self.fault(x)


def out_of_memory(x):
    torch.rand(1)
    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2 GiB")


def faulty(fault):
    def make():
        model = m.Plain()
        model.net.relu2 = InProbe(fault)
        return model

    return make


class BrokenMetric(MeanNorm):
    def compute(self):
        raise KeyError("oops")


class BrokenLogger(CSVLogger):
    def log_metrics(self, metrics, step=None):
        if any(key.startswith("geom") for key in metrics):
            raise ConnectionError("server gone")


def blocked_folder():
    Path("file").touch()
    return {"dirpath": "file/geometry", "report": True}


FAULTS = {
    "NaN": ({"model": faulty(lambda x: x * math.nan)}, dict, "NaN or infinite.*net.relu2", 3),
    "infinite": ({"model": faulty(lambda x: x / 0)}, dict, "NaN or infinite.*net.relu2", 3),
    "dead": ({"model": faulty(lambda x: x * 0)}, dict, "Dead layer.*net.relu2", 3),
    "memory": ({"model": faulty(out_of_memory)}, dict, "out of memory", 0),
    "memory limit": ({}, lambda: {"max_memory_gib": 1e-6}, "max_memory_gib", 0),
    "metric": ({}, lambda: {"metrics": ["default", BrokenMetric()]}, "oops", 3),
    "forward_fn": ({}, lambda: {"forward_fn": lambda module, batch: 1 / 0}, "division by zero", 0),
    "logger": ({"trainer": {"logger": lambda: BrokenLogger(".")}}, dict, "server gone", 3),
    "folder": ({}, blocked_folder, "Not a directory", 3),
}


@pytest.mark.parametrize("name", FAULTS)
def test_fault(name):
    changes, options, message, snapshots = FAULTS[name]
    setup, callback = Setup(data=train_only(loader), **changes), monitor(strict=False, **options())
    with pytest.warns(GeometryWarning, match=message) as caught:
        _, state = outcome(setup, [callback])
    assert sum(warning.category is GeometryWarning for warning in caught) == 1
    assert state == outcome(setup, [])[1]
    assert len(callback.history) == snapshots
    for snapshot in callback.history:
        assert math.isfinite(snapshot.scalars["net.relu1"]["angle_ratio"])
        assert math.isnan(snapshot.scalars["net.relu2"]["angle_ratio"]) == (name in ("NaN", "infinite", "dead"))
    with pytest.raises(Exception, match=message):
        outcome(setup, [monitor(**options())])


@pytest.mark.slow
def test_a_failed_measurement_does_not_trip_those_who_watch():
    stopper, saver = EarlyStopping(KEY, patience=5), ModelCheckpoint("saved", monitor=KEY)
    trainer = make_trainer(monitor(strict=False), stopper, saver, max_epochs=3, enable_checkpointing=True)
    with pytest.warns(GeometryWarning, match="out of memory"):
        trainer.fit(faulty(out_of_memory)(), loader())
    assert trainer.global_step == 12


def half_write_then(monkeypatch, when, then):
    """Appends stop halfway while `when()` holds."""
    real = Path.open

    class File:
        def __init__(self, file):
            self.file = file

        def __enter__(self):
            return self

        def __exit__(self, *_):
            self.file.close()

        def write(self, data):
            self.file.write(data[: len(data) // 2])
            self.file.flush()
            then()

    def opened(path, mode="r", *args, **kwargs):
        file = real(path, mode, *args, **kwargs)
        return File(file) if when(path, mode) else file

    monkeypatch.setattr(Path, "open", opened)


def test_a_full_disk_loses_nothing_once_there_is_room(monkeypatch):
    def full():
        raise OSError(errno.ENOSPC, "No space left on device")

    callback = monitor(strict=False)
    trainer = make_trainer(callback, max_epochs=3)
    half_write_then(monkeypatch, lambda _, mode: mode == "ab" and trainer.global_step in (4, 8), full)
    with pytest.warns(GeometryWarning, match="No space left") as caught:
        trainer.fit(m.Plain(), loader())
    assert sum(warning.category is GeometryWarning for warning in caught) == 1
    expected = [value for s in callback.history for row in s.scalars.values() for value in row.values()]
    assert [float(row["value"]) for row in csv_rows(callback.dirpath)] == expected


@pytest.mark.parametrize("victim", ["scalars.csv", ".json."])
def test_a_kill_in_mid_write_leaves_earlier_results(victim, monkeypatch, tmp_path):
    def run():
        trainer = make_trainer(monitor(dirpath=tmp_path / "out"))
        half_write_then(
            monkeypatch,
            lambda path, mode: victim in path.name and mode != "r" and trainer.global_step == 8,
            lambda: os.kill(os.getpid(), signal.SIGKILL),
        )
        trainer.fit(m.Plain(), loader())

    process = multiprocessing.get_context("fork").Process(target=run)
    process.start()
    process.join(60)
    assert process.exitcode == -signal.SIGKILL
    run = load_run(tmp_path / "out")
    assert steps(run)[:2] == [0, 4]
    expected = [value for s in run.history[:2] for row in s.scalars.values() for value in row.values()]
    assert [float(row["value"]) for row in csv_rows(tmp_path / "out")[: len(expected)]] == expected


def test_an_interrupted_run_has_a_report():
    class Interrupt(Callback):
        def on_train_epoch_end(self, trainer, module):
            raise KeyboardInterrupt

    callback, handler = GeometryMonitor(metrics=["mean_width"]), signal.getsignal(signal.SIGINT)
    with pytest.raises(SystemExit):
        make_trainer(callback, Interrupt()).fit(m.Plain(), loader())
    signal.signal(signal.SIGINT, handler)
    assert "up to step 4" in (callback.dirpath / "report.html").read_text()
