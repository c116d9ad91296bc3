"""The default schedule depends on the length of the run alone."""

import math

import pytest
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from torch import nn

from lightning_geom.monitoring.loop import Progress
from lightning_geom.monitoring.options import MonitorOptions
from lightning_geom.monitoring.schedule import Schedule
from lightning_geom.runtime.devices import Clock
from lightning_geom.runtime.passes import Runtime
from lightning_geom.storage.checkpoint import RunState
from tests import models as m
from tests.frameworks import TRAINERS, Job
from tests.models import monitor, steps

SPARSE_EPOCHS = [*range(1, 21), 26, 34, 45, 59, 77]


class SizedLoop:
    def __init__(self, epoch_steps, batch_size):
        self.runtime = Runtime(nn.Identity())
        self.epoch_steps, self.update_samples = lambda: epoch_steps, lambda: batch_size


def due_steps(epochs, epoch_steps, batch_size=50, is_sized=True, **options):
    loop = SizedLoop(epoch_steps if is_sized else math.inf, batch_size)
    schedule = Schedule(MonitorOptions(**options), loop, RunState({}), 0, Clock())
    all_steps = range(1, epochs * epoch_steps + 1)
    return [s for s in all_steps if schedule.is_due(Progress(s, (s - 1) // epoch_steps, s), s % epoch_steps == 0)]


def test_up_to_20_epochs_of_up_to_200_steps_are_measured_at_their_ends():
    assert due_steps(20, 200) == list(range(200, 4001, 200))


@pytest.mark.parametrize(
    ("epoch_steps", "early"),
    [(201, [25, 75]), (500, [62, 186]), (2000, [100, 300, 900]), (12_000, [100, 300, 900, 2700, 8100])],
)
def test_a_long_first_epoch_is_also_measured_at_growing_distances(epoch_steps, early):
    assert due_steps(2, epoch_steps) == [*early, epoch_steps, 2 * epoch_steps]


def test_so_is_one_whose_length_is_not_known():
    assert due_steps(3, 400, is_sized=False) == [100, 300, 400, 800, 1200]


def test_many_short_epochs_are_measured_at_growing_distances():
    assert due_steps(100, 30) == [30 * epoch for epoch in SPARSE_EPOCHS]


@pytest.mark.parametrize(
    "given", [{"batch_size": 683}, {"batch_size": math.inf}, {"probe_size": 75}, {"every_n_epochs": 1}]
)
def test_epochs_of_20_probes_or_of_unknown_size_are_all_measured(given):
    assert due_steps(100, 30, **given) == list(range(30, 3001, 30))


@pytest.mark.parametrize("framework", TRAINERS)
@pytest.mark.parametrize(
    ("samples", "last", "expected"),
    [(7200, 210, [0, 26, 78, 210]), (32, 30, [0, *SPARSE_EPOCHS[:21], 30])],
    ids=["part of a long epoch", "short epochs"],
)
def test_both_trainers_follow_it(framework, samples, last, expected):
    options = {"every_n_steps": None, "metrics": "rms", "probe_size": 16}
    assert steps(TRAINERS[framework](Job(train=m.blobs(0, samples), steps=last, options=options))) == expected


def test_a_watched_key_is_measured_for_each_check():
    callback, stopper = monitor(metrics="rms"), EarlyStopping("geom_rms/net.relu2", patience=100)
    m.make_trainer(callback, stopper, max_epochs=23).fit(m.Plain(), m.loader(batch_size=48))
    assert steps(callback) == list(range(24))


def test_a_resume_inside_the_first_epoch_goes_on_with_the_same_steps():
    def fit(resume=None):
        callback = monitor(metrics="rms", probe_size=16)
        saver = ModelCheckpoint("saved", "{step}", every_n_train_steps=40, save_top_k=-1, enable_version_counter=False)
        trainer = m.make_trainer(callback, saver, max_epochs=1, enable_checkpointing=True)
        trainer.fit(m.Plain(), m.loader(m.vectors(480), 2), ckpt_path=resume)
        return steps(callback)

    assert fit() == fit("saved/step=40.ckpt") == [0, 30, 90, 240]
