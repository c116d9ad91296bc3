"""Getting the probe out of a Trainer without iterating its loaders."""

from collections.abc import Mapping
from typing import Any

from lightning.fabric.utilities.data import sized_len
from lightning.pytorch import Trainer
from torch.utils.data import DataLoader

from lightning_geom.callbacks import internals
from lightning_geom.callbacks.runtime import TrainerRuntime
from lightning_geom.measurement.options import Options
from lightning_geom.probing.batches import count_samples, host_copy
from lightning_geom.probing.probe import Probe, deal, draw_probe
from lightning_geom.probing.randomness import kept_randomness
from lightning_geom.probing.sources import Batch, is_stream


def flat_loaders(loaders: Any) -> list[Any]:
    loaders = getattr(loaders, "iterables", loaders)  # A `CombinedLoader`.
    if isinstance(loaders, Mapping):
        loaders = list(loaders.values())
    if isinstance(loaders, list | tuple):
        return [loader for part in loaders for loader in flat_loaders(part)]
    return [] if loaders is None else [loaders]


def is_indexable(loader: Any) -> bool:
    return isinstance(loader, DataLoader) and not is_stream(loader)


def _trainer_data(trainer: Trainer, stage: str) -> tuple[Any, str]:
    """A loader to index, or None if batches must be copied as they pass, and what to call it."""
    if stage != "fit":
        choices = {"test": trainer.test_dataloaders} if stage == "test" else {"validation": trainer.val_dataloaders}
    else:
        choices = {"validation": internals.validation_loaders(trainer)} if trainer.enable_validation else {}
        choices["training"] = trainer.train_dataloader
    for name, loaders in choices.items():
        flat = flat_loaders(loaders)
        # Several training loaders reach the step as one combined batch, which no single one of them gives.
        if (
            flat
            and is_indexable(flat[0])
            and sized_len(flat[0].dataset) != 0
            and (len(flat) == 1 or name != "training")
        ):
            return flat[0], f"the {'first ' * (len(flat) > 1)}{name} {'loader' if len(flat) > 1 else 'data'}"
    return None, f"the first {name} batches{' of the first loader' * (len(flat) > 1)}"


class Feed:
    """The source of one run's probe. The first rank reads the samples and deals them out."""

    def __init__(self, runtime: TrainerRuntime, stage: str, given: Any, options: Options, copied: list[Batch]) -> None:
        self.options, self.copied = options, copied
        trainer = runtime.trainer
        consumed = any(given is loader for loader in flat_loaders(trainer.train_dataloader)) and is_stream(given)
        if given is None or consumed:
            with kept_randomness(runtime.device):  # The user's `val_dataloader` may run.
                self.data, self.origin = _trainer_data(trainer, stage)
        else:
            self.data, self.origin = given, "`probe`"
        # A restored copy is the probe, however short it is.
        self.collecting = runtime.broadcast(self.data is None and not copied)
        self.is_copied = runtime.broadcast(self.data is None)

    def offer(self, batch: Any, runtime: TrainerRuntime) -> None:
        """Copy a batch that is on its way to the model."""
        self.collecting = False
        if runtime.rank == 0:
            self.copied.append(Batch(host_copy(batch), count_samples(batch)))
        self.collecting = runtime.broadcast(sum(batch.count for batch in self.copied) < self.options.probe_size)

    def probe(self, runtime: TrainerRuntime) -> Probe:
        options, probe = self.options, None
        if runtime.rank == 0:
            if self.is_copied:
                probe = Probe.of(self.copied, options.probe_size, self.origin)
            else:
                probe = draw_probe(self.data, options.probe_size, options.seed, options.label_fn, self.origin)
        return deal(probe, runtime)
