"""A pass leaves nothing behind in the files, the variables and the trackers of the user's code."""

import csv
import gzip
import logging
import shutil
import sqlite3
import sys
import tempfile
import threading
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
import wandb
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.nn import functional as F
from torch.utils.tensorboard import SummaryWriter

from lightning_geom import GeometryMonitor, Tracker, measure
from tests import models as m
from tests.wandb_file import offline_runs

KEPT, CALLS = [], 0
GENERATOR = np.random.default_rng(0)


class Store:
    rows = Counter()


def keep(logits):
    global CALLS
    CALLS += 1
    KEPT.append(logits)
    Store.rows["all"] += len(logits)


def fit_with(effect, *callbacks):
    """Fit a model whose `validation_step` gives its predictions to `effect` before it computes its loss."""

    class Saving(m.Plain):
        def validation_step(self, batch, number):
            logits = self(batch[0])
            effect(logits, number)
            self.log("loss", F.cross_entropy(logits, batch[1]))

    torch.manual_seed(0)
    m.make_trainer(*callbacks).fit(Saving(), m.loader(), m.loader(m.vectors(36)))


def watched():
    return GeometryMonitor(report=False, strict=True, dirpath="geometry")


def append(logits, _):
    with open("out/all.txt", "a") as file:  # noqa: PTH123
        file.write(f"{logits.sum().item()}\n")


def overwrite_before_reading(logits, number):
    with Path(f"out/{number}.csv").open("w") as file:
        csv.writer(file).writerows(logits.tolist())


def compress(logits, _):
    with gzip.GzipFile("out/all.gz", "ab", mtime=0) as file:
        file.write(b"%d" % len(logits))


def insert(logits, _):
    rows = logits.tolist()
    with sqlite3.connect("out/all.db") as database:
        database.execute("create table if not exists logits (a, b, c)").executemany(
            "insert into logits values (?, ?, ?)", rows
        )


FILES = {
    "open": append,
    "truncating": overwrite_before_reading,
    "write_text": lambda logits, number: Path(f"out/{number}.txt").write_text(str(len(logits))),
    "torch.save": lambda logits, number: torch.save(logits.shape, f"out/{number}.pt"),
    "np.save": lambda logits, number: np.save(f"out/{number}", len(logits)),
    "gzip": compress,
    "compiled code": insert,
}


@pytest.mark.parametrize("name", FILES)
def test_files_are_those_of_a_run_without_it(name):
    found = []
    for callbacks in ([], [monitor := watched()]):
        Path("out").mkdir()
        fit_with(FILES[name], *callbacks)
        found.append({file.name: file.read_bytes() for file in Path("out").iterdir()})
        Path("out").rename(f"out-{len(found)}")
    assert found[0] == found[1] != {}
    assert [snapshot.step for snapshot in monitor.history if "accuracy" in snapshot.output] == [0, 4, 8]


def test_a_file_that_is_open_already_gets_no_row():
    lines = []
    for callbacks in ([], [watched()]):
        with Path("all.csv").open("w") as file:
            writer = csv.writer(file)
            fit_with(lambda logits, _: (print(len(logits), file=file), writer.writerow([1])), *callbacks)  # noqa: B023
        lines.append(Path("all.csv").read_text().split())
    assert lines[0] == lines[1] == ["12", "1"] * 8


def test_globals_class_variables_and_closures_are_those_of_a_run_without_it():
    found = []
    for callbacks in ([], [monitor := watched()]):
        count, before = 0, (len(KEPT), CALLS, Store.rows["all"])
        GENERATOR.bit_generator.state = np.random.default_rng(0).bit_generator.state

        def effect(logits, _):
            nonlocal count
            count += GENERATOR.random()
            keep(logits)

        fit_with(effect, *callbacks)
        found.append((count, len(KEPT) - before[0], CALLS - before[1], Store.rows["all"] - before[2]))
    assert found[0] == found[1] and found[0][1:] == (8, 8, 96)
    assert "of what the loss gets" in monitor._record().description


def test_what_a_hook_collects_has_no_probe_rows():
    net, rows = m.mlp(), []
    net.relu1.register_forward_hook(lambda module, args, output: rows.append(output))
    measure(net, m.vectors())
    assert rows == []
    net(m.vectors()[0])
    assert len(rows) == 1


def test_trackers_that_the_step_calls_itself_get_no_probe_value(tmp_path):
    writer = SummaryWriter("board")

    def effect(logits, _):
        writer.add_scalar("size", len(logits))
        wandb.log({"size": len(logits) * wandb.config["factor"]})

    wandb.init(dir=tmp_path, config={"factor": 2})
    try:
        fit_with(effect, monitor := watched())
    finally:
        wandb.finish()
        writer.close()
    assert [event.value for event in EventAccumulator("board").Reload().Scalars("size")] == [12] * 8
    assert [row["size"] for row in offline_runs(tmp_path)[0].history] == [24] * 8 and len(monitor.history) == 3


def test_other_threads_imports_and_a_librarys_own_files_still_write(tmp_path, monkeypatch):
    Path("imported_late.py").write_text("import logging\nlogging.FileHandler('on_import.log').close()")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", False)

    def effect(*_):
        import imported_late  # noqa: F401

        other = threading.Thread(target=Path("by_thread.txt").write_text, args=["x"])
        other.start()
        other.join()
        with tempfile.NamedTemporaryFile("w+") as scratch:  # As a compiler does.
            scratch.write("code")
            scratch.flush()
            assert Path(scratch.name).read_text() == "code"

    net = m.mlp()
    net.register_forward_pre_hook(effect)
    measure(net, m.vectors())
    assert Path("by_thread.txt").read_text() == "x" and list(Path("__pycache__").iterdir())
    logging.FileHandler("afterwards.log").close()
    assert Path("afterwards.log").exists()


class Decorated(nn.Sequential):
    @torch.autocast("cpu", torch.bfloat16)
    def forward(self, x):
        return super().forward(x)


@pytest.mark.parametrize("kind", [nn.Sequential, Decorated])
def test_inside_an_autocast_block_its_cache_is_neither_read_nor_changed(kind):
    net, (x, y) = kind(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 3)), m.vectors()
    with torch.autocast("cpu", torch.bfloat16, cache_enabled=False):
        (expected := Tracker(nn.Sequential(*net), (x, y), random_baseline=True)).measure()
    with torch.autocast("cpu", torch.bfloat16):
        before = net(x)
        (tracker := Tracker(net, (x, y), random_baseline=True)).measure()
        net[0].weight.data += 1  # The block's own cache does not see this.
        assert net(x).equal(before) and net(x).requires_grad
    assert tracker.baseline.scalars["3"]["rms"] == expected.baseline.scalars["3"]["rms"]
    assert tracker.history[0].scalars["3"]["rms"] == expected.history[0].scalars["3"]["rms"]


def replace_by_unlinking(logits, number):
    Path(f"out/{number}.pt").unlink(missing_ok=True)
    torch.save(logits, f"out/{number}.pt")


def replace_the_folder(logits, number):
    shutil.rmtree(f"out/{number}", ignore_errors=True)
    Path(f"out/{number}").mkdir()
    torch.save(logits, f"out/{number}/logits.pt")


def rotate(logits, number):
    if Path(f"out/{number}.pt").exists():
        shutil.move(f"out/{number}.pt", f"out/{number}.old")
    torch.save(logits, "out/partial")
    Path("out/partial").replace(f"out/{number}.pt")


@pytest.mark.parametrize("effect", [replace_by_unlinking, replace_the_folder, rotate])
def test_a_pass_deletes_and_moves_no_file(effect):
    class Saving(m.Plain):
        def validation_step(self, batch, number):
            effect(self(batch[0]), number)
            return self.loss(batch)

    def files():
        return {path: path.read_bytes() for path in Path("out").rglob("*") if path.is_file()}

    Path("out").mkdir()
    model, data = Saving(), m.loader()
    m.make_trainer().validate(model, data, verbose=False)
    before = files()
    snapshot = measure(model, data, forward_fn=lambda net, batch: net.validation_step(batch, 0))
    assert snapshot.scalars and files() == before != {}
