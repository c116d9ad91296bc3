"""Results survive other jobs, moved files, interrupts and remote folders."""

import errno
import multiprocessing
import os
import shutil
import signal
from pathlib import Path

import fsspec
import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger

from lightning_geom import BoundaryScan, GeometryMonitor, GeometryWarning, Tracker
from lightning_geom.reporting import load_run, write_report
from tests import models as m
from tests.models import csv_rows, loader, make_trainer, monitor, steps, vectors
from tests.test_tracker import assert_same_history


class After(Callback):
    def __init__(self, epoch, action):
        self.epoch, self.action = epoch, action

    def on_train_epoch_end(self, trainer, module):
        if trainer.current_epoch == self.epoch:
            self.action()


def assert_stored(run, folder):
    assert_same_history(load_run(folder), run)
    expected = [value for s in run.history for row in s.scalars.values() for value in row.values()]
    assert [float(row["value"]) for row in csv_rows(Path(folder))] == expected


def test_a_second_live_job_gets_a_folder_of_its_own():
    def other_job():
        callback = monitor()
        with pytest.warns(GeometryWarning, match="Another job is writing"):
            make_trainer(callback).fit(m.Plain(), loader(vectors(24)))
        assert callback.dirpath.name == "geometry-job2"
        assert_stored(callback, callback.dirpath)

    process, callback = multiprocessing.get_context("fork").Process(target=other_job), monitor()
    make_trainer(callback, After(0, lambda: (process.start(), process.join(60)))).fit(m.Plain(), loader())
    assert process.exitcode == 0
    assert_stored(callback, "geometry")


def test_a_run_whose_folder_is_taken_moves_on():
    first, second = (Tracker(m.mlp(), vectors(), dirpath="geometry", report=False) for _ in range(2))
    first.measure(0)
    second.measure(0)
    with pytest.warns(GeometryWarning, match="Another run took"):
        first.measure(1)
    second.measure(1)
    assert first.dirpath != second.dirpath
    for tracker in (first, second):
        assert_stored(tracker, tracker.dirpath)


@pytest.mark.parametrize("moved", ["scalars.csv", "snapshots", "run.json", "baseline.json", ""])
def test_what_is_moved_away_is_written_anew(moved):
    callback = monitor(random_baseline=True)
    make_trainer(callback, After(0, lambda: shutil.move(Path("geometry", moved), "away"))).fit(m.Plain(), loader())
    assert_stored(callback, "geometry")
    assert load_run("geometry").baseline is not None


class SavesOnException(ModelCheckpoint):
    def on_exception(self, trainer, module, exception):
        self.had_report = Path("geometry/report.html").exists()
        trainer.save_checkpoint("last.ckpt")


def test_an_interrupted_measurement_is_taken_on_resuming():
    model, handler = m.Plain(), signal.getsignal(signal.SIGINT)

    def interrupt(module, _):
        if not module.training and model.global_step == 8:
            raise KeyboardInterrupt

    with model.net.register_forward_pre_hook(interrupt), pytest.raises(SystemExit):
        make_trainer(monitor(every_n_steps=4), SavesOnException(), max_epochs=4, enable_checkpointing=True).fit(
            model, loader()
        )
    signal.signal(signal.SIGINT, handler)
    make_trainer(callback := monitor(every_n_steps=4), max_epochs=9, max_steps=16).fit(
        m.Plain(), loader(), ckpt_path="last.ckpt"
    )
    assert steps(callback) == [0, 4, 8, 12, 16]
    assert_stored(callback, "geometry")


def test_on_sigterm_the_checkpoint_comes_before_the_report():
    saver, kill = SavesOnException(), After(0, lambda: os.kill(os.getpid(), signal.SIGTERM))
    trainer = make_trainer(GeometryMonitor(metrics="mean_width"), kill, saver, enable_checkpointing=True)
    with pytest.raises(SystemExit):
        trainer.fit(m.Plain(), loader())
    assert not saver.had_report and Path("geometry/report.html").exists()


@pytest.mark.parametrize("given", [False, True])
def test_a_remote_folder(given, tmp_path):
    root = f"memory://{tmp_path.name}"
    options = {"dirpath": f"{root}/here"} if given else {}
    for _ in range(2):
        callback = GeometryMonitor(strict=True, metrics="mean_width", random_baseline=True, report=given, **options)
        trainer = make_trainer(callback, BoundaryScan(strict=True, report=False, **options), logger=CSVLogger(root))
        trainer.fit(m.Plain(), loader())
    assert callback.dirpath == (f"{root}/here" if given else f"{root}/lightning_logs/version_1/geometry")
    run = load_run(callback.dirpath)
    assert_same_history(run, callback)
    assert run.baseline is not None and run.hardest is not None and not list(Path().iterdir())
    with fsspec.open(f"{callback.dirpath}/scalars.csv") as file:
        assert len(file.readlines()) == 1 + 3 * 3 * 3
    if given:
        assert steps(load_run(f"{root}/here/previous-1")) == [0, 4, 8]
        write_report(callback.dirpath, path=f"{root}/again.html")
        assert all(fsspec.filesystem("memory").exists(f"{root}/{page}") for page in ("here/report.html", "again.html"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layers": "net.relu1"}, "curves of net.relu2 end"),
        ({"layers": ["net.relu*", "net.fc1"]}, "curves of net.fc1 begin, with this step as their start"),
        ({"metrics": ["default", "rankme"]}, "curves of rankme begin"),
        ({"reference": "previous"}, "`reference` was 'input' and is 'previous', so the ratios"),
        ({"max_features": 9}, "`max_features` was 8191 and is 9"),
        ({"pooling": torch.tanh}, "`pooling` was 'auto' and is a function"),
    ],
)
def test_a_resume_with_other_options_says_what_changes(options, message):
    trainer = make_trainer(monitor(), max_epochs=1)
    trainer.fit(m.Plain(), loader())
    trainer.save_checkpoint("first.ckpt")
    with pytest.warns(GeometryWarning, match=f"At step 8, .*{message}") as caught:
        make_trainer(monitor(**options), max_epochs=3).fit(m.Plain(), loader(), ckpt_path="first.ckpt")
    assert sum(warning.category is GeometryWarning for warning in caught) == 1


@pytest.mark.parametrize("stage", ["test", "validate"])
def test_a_new_monitor_that_evaluates_joins_the_training_curves(stage):
    class Configured(m.Plain):
        def configure_callbacks(self):
            return GeometryMonitor(strict=True, metrics="mean_width")

    model, trainer = Configured(), make_trainer(logger=CSVLogger("logs"))
    trainer.fit(model, loader())
    folder = Path(trainer.logger.log_dir, "geometry")
    before = csv_rows(folder)
    getattr(trainer, stage)(model, loader(vectors(30)), verbose=False)
    run, name = load_run(folder), f"{stage}-stage"
    assert csv_rows(folder) == before and steps(run) == [0, 4, 8]
    assert [(snapshot.step, snapshot.samples) for snapshot in run.probes[name].history] == [(8, 30)]
    assert f"geom_mean_width/{name}/net.relu2" in Path(trainer.logger.log_dir, "metrics.csv").read_text()
    assert name in (folder / "report.html").read_text()


@pytest.mark.parametrize("schedule", [{"every_n_steps": 100}, {"every_n_epochs": 5}, {"budget": 0.001}])
@pytest.mark.parametrize(("limit", "last"), [({"max_epochs": 2}, (8, 1)), ({"max_steps": 6}, (6, 1))])
def test_extending_a_run_keeps_its_last_measurement(schedule, limit, last):
    saver = ModelCheckpoint("saved", save_last=True, every_n_train_steps=2 if "max_steps" in limit else None)
    make_trainer(first := monitor(**schedule), saver, enable_checkpointing=True, **limit).fit(m.Plain(), loader())
    make_trainer(second := monitor(**schedule), max_epochs=3).fit(m.Plain(), loader(), ckpt_path="saved/last.ckpt")
    (again,) = [snapshot for snapshot in second.history if (snapshot.step, snapshot.epoch) == last]
    assert again.scalars == first.history[-1].scalars
    assert_stored(second, "geometry")


def test_a_run_that_is_rewound_and_then_taken_up_again_stores_one_branch():
    def fit(epochs, resume, save):
        trainer = make_trainer(callback := monitor(), max_epochs=epochs)
        trainer.fit(m.Plain(), loader(shuffle=True), ckpt_path=resume)
        trainer.save_checkpoint(save)
        return callback

    fit(1, None, "early")
    fit(3, "early", "late")
    abandoned = fit(3, "early", "tried")
    assert_stored(fit(4, "late", "end"), "geometry")
    assert [snapshot.scalars for snapshot in load_run("geometry/previous-2").history] == [
        snapshot.scalars for snapshot in abandoned.history[2:]
    ]


@pytest.mark.parametrize("code", [errno.ENOLCK, errno.ENOSYS, errno.EACCES])
def test_a_file_system_without_locks_is_written_to_all_the_same(code, monkeypatch):
    def refuse(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr("fcntl.flock", refuse)
    Path("geometry").mkdir()
    Path("geometry/.lock").write_text("left by a job that was killed")
    make_trainer(callback := monitor()).fit(m.Plain(), loader())
    assert_stored(callback, "geometry")
    assert [path.name for path in Path().iterdir()] == ["geometry"]


def test_further_probes_follow_the_layers_of_a_resumed_run():
    options = {"extra_probes": {"other": vectors(30)}}
    trainer = make_trainer(monitor(layers="net.relu1", **options), max_epochs=1)
    trainer.fit(m.Plain(), loader())
    trainer.save_checkpoint("first.ckpt")
    with pytest.warns(GeometryWarning, match="other options"):
        make_trainer(callback := monitor(layers="net.relu2", **options)).fit(
            m.Plain(), loader(), ckpt_path="first.ckpt"
        )
    assert list(callback.probes["other"].history[-1].scalars) == ["input", "net.relu2"]
