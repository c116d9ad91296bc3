"""Pins the private members of Lightning that `callbacks/internals.py` reads."""

from datetime import timedelta

from lightning.pytorch import Callback
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.utilities import CombinedLoader

from lightning_geom.callbacks import internals
from tests import models as m


def test_loop_members():
    seen = []

    class Reader(Callback):
        def on_train_start(self, trainer, module):
            assert trainer.val_dataloaders is None
            assert len(internals.evaluation_loaders(trainer).dataset) == 48
            assert isinstance(internals.before_transfer(module, next(iter(m.Hooks().val_dataloader()))), tuple)

        def on_train_batch_end(self, trainer, *_):
            seen.append(internals.logger_step(trainer, after_batch=True))

    options = {"accumulate_grad_batches": 3, "check_val_every_n_epoch": 2, "num_sanity_val_steps": 0}
    m.make_trainer(Reader(), **options).fit(m.Plain(), m.Hooks())
    assert seen == [0, 0, 1, 2, 2, 2, 3, 4]


def test_combined_loader_members():
    loaders = {"a": m.loader(), "b": [m.loader()]}
    assert internals.batch_joiner(CombinedLoader(loaders, "min_size"))([1, 2]) == {"a": 1, "b": [2]}
    assert internals.batch_joiner(CombinedLoader(loaders, "sequential")) is None


def test_checkpoint_and_launcher_members():
    savers = [
        ModelCheckpoint(),
        ModelCheckpoint(every_n_train_steps=2),
        ModelCheckpoint(train_time_interval=timedelta(1)),
    ]
    assert [internals.checks_by_batch(saver) for saver in savers] == [False, True, True]
    assert [internals.checks_this_batch(saver, m.make_trainer()) for saver in savers[1:]] == [True, False]
    spawned = [internals.is_spawned(m.make_trainer(strategy=name, devices=2)) for name in ("ddp", "ddp_spawn")]
    assert spawned == [False, True]
