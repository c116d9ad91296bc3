"""A checkpoint gives no sample away, whatever the batches are made of, and still continues `cka_to_start`."""

import pickle
import pickletools
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader

from lightning_geom import BoundaryScan, GeometryMonitor, GeometryWarning, Tracker
from lightning_geom.reporting import load_run
from tests import models as m
from tests.models import loader, make_trainer, monitor, steps, vectors
from tests.released_runs import Configured


class Slotted:
    __slots__ = ("rows",)

    def __init__(self, rows):
        self.rows = rows


# How a list of rows becomes a batch's input, and how the model's transfer hook turns that into a tensor.
KINDS = {
    "NumPy": (np.stack, torch.from_numpy),
    "lists": (lambda rows: [row.tolist() for row in rows], torch.tensor),
    "PIL": (
        lambda rows: [Image.fromarray(row[None]) for row in rows],
        lambda images: torch.tensor(np.concatenate(images)),
    ),
    "sparse": (lambda rows: torch.tensor(np.stack(rows)).to_sparse(), torch.Tensor.to_dense),
    "texts": (
        lambda rows: [" ".join(map(repr, row.tolist())) + " end" for row in rows],
        lambda texts: torch.tensor([list(map(float, text.split()[:-1])) for text in texts]),
    ),
    "bytes": (
        lambda rows: [row.tobytes() for row in rows],
        lambda rows: torch.tensor(np.stack([np.frombuffer(row, np.float32) for row in rows])),
    ),
    "slots": (lambda rows: Slotted(np.stack(rows)), lambda held: torch.from_numpy(held.rows)),
    "ragged": (lambda rows: torch.tensor(np.stack(rows)).repeat(1, 1 + int(rows[0][0] > 0)), lambda x: x[:, :8]),
}


def model_and_data(kind, x):
    collate, convert = KINDS[kind]

    class Model(m.Plain):
        def on_before_batch_transfer(self, batch, _):
            return convert(batch[0]), batch[1]

    def batch_of(indices):
        return collate([x[index].numpy() for index in indices]), vectors()[1][indices]

    torch.manual_seed(0)
    return Model(), DataLoader(range(48), 12, collate_fn=batch_of)


@pytest.mark.parametrize("kind", KINDS)
def test_the_key_depends_on_the_last_entry_of_the_last_sample(kind):
    x = vectors()[0]
    first = Tracker(*model_and_data(kind, x))
    first.measure()
    model, data = model_and_data(kind, x)
    model.net.fc2.weight.data.neg_()
    same = Tracker(model, data)
    same.load_state_dict(first.state_dict())
    assert same.measure().scalars["net.relu2"]["cka_to_start"] < 0.99

    x[-1, -1] += 1e-3
    other = Tracker(*model_and_data(kind, x))
    other.load_state_dict(first.state_dict())
    with pytest.warns(GeometryWarning, match="probe differs"):
        other.measure()


@pytest.mark.parametrize("name", [lambda k: k, lambda k: f"images/{k}.png"])
def test_batches_that_only_name_their_samples_leave_the_reference_out(name):
    files = {name(k): row for k, row in enumerate(vectors()[0])}

    def load_and_run(net, batch):
        keys = batch[0].tolist() if isinstance(batch[0], torch.Tensor) else batch[0]
        net(torch.stack([files[key] for key in keys]))

    data = loader(list(zip(files, vectors()[1], strict=True)))
    tracker = Tracker(m.mlp(), data, forward_fn=load_and_run, label_fn=lambda batch: batch[1])
    with pytest.warns(GeometryWarning, match="left out of checkpoints"):
        tracker.measure()
    state = tracker.state_dict()
    assert state["sealed_start"] == state["start"] == {}
    assert tracker.measure().scalars["relu2"]["cka_to_start"] == pytest.approx(1)


@pytest.mark.parametrize("given", [False, True])
def test_a_callback_among_the_hyperparameters_stores_no_sample(given):
    callbacks = [monitor(probe=vectors()), BoundaryScan(data=vectors(), report=False)] if given else [monitor()]
    trainer = make_trainer(max_epochs=1)
    trainer.fit(Configured(callbacks), loader(m.Stream()))
    trainer.save_checkpoint("model.ckpt")
    stored, starts = Path("model.ckpt").read_bytes(), callbacks[0]._results.main.state.cka.layers
    rows = [*vectors()[0], *starts["input"], *torch.from_numpy(callbacks[0].history[0].maps["input"])]
    assert not any(row.numpy().tobytes() in stored for row in rows)

    model = Configured.load_from_checkpoint("model.ckpt", weights_only=False)
    assert steps(model.callbacks[0]) == [0, 4]
    if given:
        with pytest.raises(ValueError, match="Pass a new callback"):
            make_trainer().fit(model, loader())


def test_nor_does_a_logger_get_one_with_the_hyperparameters():
    class Logged(m.Plain):
        def __init__(self, callback):
            super().__init__()
            self.save_hyperparameters()

    logger, data = CSVLogger("logs"), vectors()
    make_trainer(callback := monitor(probe=data), logger=logger, max_epochs=1).fit(Logged(callback), loader())
    logged = yaml.unsafe_load(Path(logger.log_dir, "hparams.yaml").read_text())["callback"]
    assert steps(callback) == [0, 4]
    with pytest.raises(ValueError, match="Pass a new callback"):
        make_trainer(logged).fit(m.Plain(), loader())


def test_a_callback_that_is_pickled_for_another_machine_keeps_its_probe():
    callback = pickle.loads(pickle.dumps(monitor(probe=vectors(30))))
    make_trainer(callback).fit(m.Plain(), loader())
    assert callback.history[-1].samples == 30


class Tagged(GeometryMonitor):
    def __init__(self, tag):
        super().__init__(layers=nn.ReLU, every_n_steps=3, report=False)
        self.tag = tag


def test_a_pickled_callback_is_its_arguments_and_names_nothing_private():
    make_trainer(*(callbacks := [Tagged("mine"), BoundaryScan(layer="net.fc2", report=False)])).fit(m.Plain(), loader())
    pickled = pickle.dumps(callbacks, protocol=2)
    names = {argument for op, argument, _ in pickletools.genops(pickled) if op.name == "GLOBAL"}
    assert {name for name in names if "lightning_geom" in name} == {"lightning_geom.callbacks.scan BoundaryScan"}
    copied, scan = pickle.loads(pickled)
    assert copied.tag == "mine" and steps(copied) == [0, 3, 6, 8]
    make_trainer(copied, scan, max_epochs=1).fit(m.Plain(), loader())
    assert steps(copied) == [0, 3, 4] and load_run(scan.dirpath).hardest.layer == "net.fc2"


def test_a_first_release_start_survives_a_checkpoint_before_the_next_measurement():
    old = Path(__file__).parent / "release_1/indexed.ckpt"
    saver = ModelCheckpoint("saved", "{step}", every_n_train_steps=1, save_top_k=-1)
    trainer = make_trainer(monitor(probe_size=30), saver, max_epochs=3, enable_checkpointing=True)
    trainer.fit(m.Plain(), loader(), ckpt_path=old)
    make_trainer(callback := monitor(probe_size=30), max_epochs=3).fit(
        m.Plain(), loader(), ckpt_path="saved/step=5.ckpt"
    )
    start = torch.load(old, weights_only=True)["callbacks"]["GeometryMonitor"]["start"]
    assert (
        all(torch.equal(callback._results.main.state.cka.layers[name], rows) for name, rows in start.items()) and start
    )


def test_a_trackers_old_state_is_encrypted_when_it_is_saved_again():
    old = torch.load(Path(__file__).parent / "release_1/indexed.ckpt", weights_only=True)["callbacks"]
    tracker = Tracker(m.Plain(), loader(), probe_size=30)
    tracker.load_state_dict(old["GeometryMonitor"])
    state = tracker.state_dict()
    assert state["start"] == {} and list(state["sealed_start"]) == list(old["GeometryMonitor"]["start"])


def test_dropping_cka_at_a_resume_drops_the_reference_and_does_not_blame_the_probe():
    first = Tracker(m.Plain(), loader())
    first.measure()
    later = Tracker(m.Plain(), loader(), metrics="knn_accuracy")
    later.load_state_dict(first.state_dict())
    with pytest.warns(GeometryWarning) as caught:
        later.measure()
    assert ["other options" in str(warning.message) for warning in caught] == [True]
    assert later.state_dict()["sealed_start"] == {}
