"""The schedule, and that each snapshot shows the weights of its step."""

import copy
import logging
from collections import Counter
from datetime import timedelta

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch import nn

from lightning_geom import GeometryMonitor, init_gaussian, measure
from tests import models as m
from tests import reference
from tests.models import csv_rows, loader, make_trainer, monitor, steps, vectors
from tests.reference import assert_same_scalars

KEY = "geom_mean_width/net.relu2"
NO_START = ["cka_to_start"]  # `measure` has none.
WITHOUT_CKA = ["scale", "angle_ratio", "boundary_margin", "mean_width"]


class Copies(Callback):
    def on_train_start(self, trainer, model):
        self.nets = {0: copy.deepcopy(model.net)}

    def on_train_batch_end(self, trainer, model, *_):
        self.nets[trainer.global_step] = copy.deepcopy(model.net)


@pytest.mark.parametrize(
    ("options", "trainer", "expected"),
    [
        ({}, {}, [0, 4, 8, 12]),
        ({"every_n_epochs": 2}, {}, [0, 8, 12]),
        ({"every_n_steps": 5}, {}, [0, 5, 10, 12]),
        ({"every_n_steps": 6, "every_n_epochs": 1}, {}, [0, 4, 6, 8, 12]),
        ({"every_n_steps": 1}, {"accumulate_grad_batches": 2}, [0, 1, 2, 3, 4, 5, 6]),
        ({}, {"max_steps": 6}, [0, 4, 6]),
        ({}, {"limit_train_batches": 3}, [0, 3, 6, 9]),
    ],
)
def test_schedule(options, trainer, expected):
    callback = monitor(**options)
    make_trainer(callback, max_epochs=3, **trainer).fit(m.Plain(), loader())
    assert steps(callback) == expected
    assert sorted({int(row["step"]) for row in csv_rows(callback.dirpath)}) == expected


def test_the_step_jumps_with_two_optimisers():
    callback = monitor(every_n_steps=3)
    make_trainer(callback).fit(m.GAN(), loader())
    assert steps(callback) == [0, 4, 8, 12, 16]


@pytest.mark.parametrize("data", [loader, lambda: loader(m.Stream())])
def test_snapshots_show_the_weights_of_their_step(data):
    callback, copies = monitor(every_n_steps=1, metrics=WITHOUT_CKA), Copies()
    make_trainer(callback, copies).fit(m.Plain(), data())
    assert steps(callback) == list(range(9))
    for snapshot in callback.history:
        assert_same_scalars(snapshot, measure(m.Plain(copies.nets[snapshot.step]), vectors(), metrics=WITHOUT_CKA))


def test_step_zero_of_a_lazy_model_has_its_first_weights():
    def run(**options):
        torch.manual_seed(1)
        callback, model = monitor(), m.Plain(nn.Sequential(nn.LazyLinear(9), nn.LazyBatchNorm1d(), nn.ReLU()))
        model.configure_optimizers = lambda: torch.optim.SGD(model.parameters(), **options)
        make_trainer(callback).fit(model, loader())
        return callback.history[0], model

    first, _ = run(lr=0.5)
    _, unmoved = run(lr=0)
    unmoved.net[1].reset_running_stats()
    assert_same_scalars(first, measure(unmoved, loader()), but=NO_START)


def test_transfer_hooks_apply_without_augmenting():
    model, callback = m.Plain(), monitor()
    expected = measure(model, (2 * vectors()[0], vectors()[1]))
    make_trainer(callback).fit(model, m.Hooks())
    assert_same_scalars(callback.history[0], expected, but=NO_START)


def test_cka_and_the_random_baseline():
    model, callback, copies = m.FrozenNorm(), monitor(random_baseline=True), Copies()
    model.net[:2].requires_grad_(False)
    make_trainer(callback, copies).fit(model, loader())
    last, x = callback.history[-1].scalars, vectors()[0]
    assert last["net.relu1"]["cka_to_start"] == pytest.approx(1, abs=1e-6)
    first, final = (reference.rows(copies.nets[step].eval()[:6](x)) for step in (0, 8))
    assert last["net.relu2"]["cka_to_start"] == pytest.approx(reference.cka(first, final), abs=1e-5)
    assert last["net.relu2"]["cka_to_start"] < 0.99
    init_gaussian(model)
    expected = measure(m.Plain(model.net.train()), vectors()).scalars["net.relu2"]
    assert callback.baseline.scalars["net.relu2"]["angle_ratio"] == pytest.approx(expected["angle_ratio"])
    assert callback.baseline.scalars["net.relu2"]["cka_to_start"] < 0.99


def test_one_pass_for_each_measurement_and_none_between():
    model, rows = m.Plain(), Counter()

    @m.spy
    def count(module, args, _):
        if not module.training:
            rows[model.global_step] += len(args[0])

    model.net.fc1.register_forward_hook(count)
    make_trainer(monitor(), max_epochs=3).fit(model, loader())
    trials = rows.pop(0) - 2 * 48  # The start takes one more pass, for the new BatchNorm.
    assert rows == {4: 48, 8: 48, 12: 48} and 0 < trials <= 24


def test_it_says_once_what_it_chose(caplog):
    logging.getLogger("lightning.pytorch").addHandler(caplog.handler)
    try:
        make_trainer(monitor()).fit(m.NoForward(), loader(), loader(vectors(30)))
    finally:
        logging.getLogger("lightning.pytorch").removeHandler(caplog.handler)
    (message,) = {id(r): r.getMessage() for r in caplog.records if "GeometryMonitor" in r.getMessage()}.values()
    for part in (
        "30 samples from the validation data",
        "validation_step, which runs net",
        "net.relu1, net.relu2",
        "3 classes",
    ):
        assert part in message


@pytest.mark.parametrize(
    ("options", "trainer"),
    [
        ({}, {}),
        ({}, {"val_check_interval": 3}),
        ({"every_n_train_steps": 3}, {}),
        ({"train_time_interval": timedelta(microseconds=1)}, {}),
    ],
)
def test_checkpoints_see_fresh_values(options, trainer):
    callback, copies = monitor(every_n_epochs=100), Copies()
    saver = ModelCheckpoint("saved", "{step}", monitor=KEY, save_top_k=-1, **options)
    make_trainer(saver, callback, copies, enable_checkpointing=True, **trainer).fit(m.Plain(), loader(), loader())
    assert len(saver.best_k_models) >= 2
    for path, score in saver.best_k_models.items():
        net = copies.nets[torch.load(path, weights_only=True)["global_step"]]
        assert float(score) == pytest.approx(measure(net, vectors()).scalars["relu2"]["mean_width"], rel=1e-6)


def test_early_stopping_sees_fresh_values():
    callback, stopper = monitor(every_n_steps=1000), EarlyStopping(KEY, min_delta=1e9, patience=2)
    make_trainer(stopper, callback, max_epochs=10).fit(m.Plain(), loader(), loader())
    assert steps(callback) == [0, 4, 8, 12]
    assert float(stopper.best_score) == pytest.approx(callback.history[1].scalars["net.relu2"]["mean_width"])


def test_two_monitors_keep_apart():
    first, second = monitor(layers="net.relu1"), monitor(layers="net.relu2", probe=vectors(20))
    trainer = make_trainer(first, second)
    trainer.fit(m.Plain(), loader())
    assert (first.dirpath.name, second.dirpath.name) == ("geometry", "geometry-2")
    for callback, layer, key in [
        (first, "input", "input"),
        (second, "input", "monitor-2/input"),
        (second, *["net.relu2"] * 2),
    ]:
        expected = callback.history[-1].scalars[layer]["mean_width"]
        assert float(trainer.callback_metrics[f"geom_mean_width/{key}"]) == pytest.approx(expected)


def test_a_new_run_keeps_the_files_of_the_last(tmp_path):
    callback = monitor(dirpath=tmp_path / "out")
    for epochs in (2, 1):
        make_trainer(callback, max_epochs=epochs).fit(m.Plain(), loader())
    assert steps(callback) == [0, 4]
    assert {row["step"] for row in csv_rows(tmp_path / "out/previous-1")} == {"0", "4", "8"}


@pytest.mark.parametrize("data", [loader, lambda: loader(m.Stream())])
@pytest.mark.parametrize("stage", ["validate", "test"])
def test_evaluating_alone_measures_once(stage, data):
    model, callback = m.Plain(), monitor()
    getattr(make_trainer(callback), stage)(model, data(), verbose=False)
    (snapshot,) = callback.history
    assert_same_scalars(snapshot, measure(model, vectors()), but=NO_START)


def test_testing_an_earlier_checkpoint_keeps_the_history():
    callback, saver = monitor(), ModelCheckpoint("saved", "{epoch}", save_top_k=-1)
    trainer = make_trainer(callback, saver, enable_checkpointing=True)
    trainer.fit(m.Plain(), loader())
    trainer.test(dataloaders=loader(), ckpt_path="saved/epoch=0.ckpt", verbose=False)
    assert steps(callback) == [0, 4, 8]


def test_mistakes_are_raised_before_training():
    trainer = make_trainer(GeometryMonitor(layers=["relu1"]))
    with pytest.raises(ValueError, match=r"The nearest are: net\.relu1"):
        trainer.fit(m.Plain(), loader())
    assert trainer.global_step == 0
    for options, message in [
        ({"log": ["angle_ration"]}, "angle_ratio"),
        ({"log": ["rankme"]}, "Add it to `metrics`"),
        ({"every_n_step": 3}, "every_n_steps"),
        ({"every_n_steps": 0}, "at least 1"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            GeometryMonitor(**options)


def test_other_strategies_are_refused_by_name():
    class DeepSpeedStrategy(SingleDeviceStrategy):
        pass

    with pytest.raises(ValueError, match="cannot run under DeepSpeedStrategy"):
        make_trainer(GeometryMonitor(), strategy=DeepSpeedStrategy()).fit(m.Plain(), loader())


def test_lightning_cli_gives_layers_as_class_paths(monkeypatch):
    pytest.importorskip("jsonargparse")
    monkeypatch.setattr("sys.argv", ["train"])
    callback = {
        "class_path": "lightning_geom.GeometryMonitor",
        "init_args": {"layers": ["torch.nn.Linear"], "report": False},
    }
    settings = {"callbacks": [callback], "accelerator": "cpu", "max_epochs": 1, "logger": False}
    cli = LightningCLI(m.Plain, args={"trainer": settings}, run=False, auto_configure_optimizers=False)
    cli.trainer.fit(cli.model, loader())
    assert list(cli.trainer.callbacks[0].history[0].scalars) == ["input", "net.fc1", "net.fc2", "net.head"]
