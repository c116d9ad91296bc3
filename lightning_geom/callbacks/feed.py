"""Getting a probe's data out of a Trainer without iterating its loaders."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from lightning.fabric.utilities.data import sized_len
from lightning.pytorch import Trainer
from torch.utils.data import DataLoader

from lightning_geom._errors import ProbeError
from lightning_geom.callbacks import internals
from lightning_geom.callbacks.runtime import TrainerRuntime
from lightning_geom.measurement.options import Options
from lightning_geom.probing.data import ProbeData, copied_data, given_data
from lightning_geom.probing.samples.batches import Batch, copy_passing
from lightning_geom.probing.samples.sources import Combined, check_data, is_iterable_only
from lightning_geom.probing.state.randomness import kept_randomness

# By the Trainer's stage, the splits that a probe may come from, the best first.
_SPLITS = {"fit": ["validation", "train"], "validate": ["validation"], "test": ["test"]}
_WORDS = {"train": "training", "validation": "validation", "test": "test"}


def check_probe(probe: Any, name: str) -> None:
    """Raise if `probe` is neither data nor the name of a Trainer's split."""
    if not isinstance(probe, str):
        check_data(probe, name)
    elif probe not in ("train", "validation"):
        raise ValueError(f"{name} must be 'train', 'validation', a batch, a Dataset or a DataLoader, got {probe!r}.")


def flat_loaders(loaders: Any) -> list[Any]:
    """Return the loaders in a list, a dictionary or a `CombinedLoader`."""
    loaders = getattr(loaders, "iterables", loaders)
    if isinstance(loaders, Mapping):
        loaders = list(loaders.values())
    if isinstance(loaders, list | tuple):
        return [loader for part in loaders for loader in flat_loaders(part)]
    return [] if loaders is None else [loaders]


def is_indexable(loader: Any) -> bool:
    return isinstance(loader, DataLoader) and not is_iterable_only(loader) and sized_len(loader.dataset) != 0


def _loaders(trainer: Trainer, split: str) -> Any:
    if split == "train":
        return trainer.train_dataloader
    stage = trainer.state.fn or "fit"
    is_evaluated = split in _SPLITS[stage] and (stage != "fit" or trainer.enable_validation)
    return internals.evaluation_loaders(trainer) if is_evaluated else None


def users_batch_size(trainer: Trainer, split: str | None = None) -> int | None:
    """Return the batch size of a split's first loader, if it states one. By default, that of the present stage."""
    loaders = flat_loaders(_loaders(trainer, split or _SPLITS[trainer.state.fn or "fit"][-1]))
    if not loaders:
        return None
    owners = (loaders[0], getattr(loaders[0], "batch_sampler", None), getattr(loaders[0], "sampler", None))
    sizes = (getattr(owner, "batch_size", None) for owner in owners)
    return next((size for size in sizes if isinstance(size, int)), None)


def validation_loader(trainer: Trainer) -> Any:
    """Return the Trainer's first validation loader, if it can be indexed and is not over the training data."""
    loaders = flat_loaders(_loaders(trainer, "validation"))[:1]
    if not loaders or not is_indexable(loaders[0]) or trainer.overfit_batches:  # type: ignore[attr-defined]
        return None
    is_training_set = any(
        getattr(each, "dataset", None) is loaders[0].dataset for each in flat_loaders(trainer.train_dataloader)
    )
    return None if is_training_set and validates_on_training_data(trainer) else loaders[0]


def validates_on_training_data(trainer: Trainer) -> bool:
    """Return whether the first loaders of training and validation seem to have one and the same data."""
    loaders = [loader for split in ("train", "validation") for loader in flat_loaders(_loaders(trainer, split))[:1]]
    sizes = {tuple(sized_len(getattr(loader, part, None)) for part in ("dataset", "sampler")) for loader in loaders}
    is_sized = all(isinstance(loader, DataLoader) and sized_len(loader.dataset) for loader in loaders)
    return bool(trainer.overfit_batches) or (is_sized and len(sizes) == 1)  # type: ignore[attr-defined]


def data_sets(trainer: Trainer) -> list[Any]:
    """Return the objects that the training batches come from."""
    return [getattr(loader, "dataset", loader) for loader in flat_loaders(trainer.train_dataloader)]


def _indexable_data(runtime: TrainerRuntime, split: str, options: Options) -> ProbeData | None:
    """Return the Trainer's data of that split, if they can be read by index."""
    loaders = _loaders(runtime.trainer, split)
    flat = flat_loaders(loaders)
    if not flat or not is_indexable(flat[0]):
        return None
    if len(flat) == 1:
        return given_data(flat[0], options, runtime.ranks, f"the {_WORDS[split]} data", split)
    if split == "train":  # These reach the step as one batch, of which a copy is the most faithful probe.
        return None
    join = internals.batch_joiner(loaders)
    # The user's own functions get the first loader's batch alone.
    is_for_step = options.forward_fn is None and options.label_fn is None
    data = Combined(flat, join) if join is not None and is_for_step and all(map(is_indexable, flat)) else flat[0]
    return given_data(data, options, runtime.ranks, f"the first {_WORDS[split]} loader", split)


class Feed:
    """The data of one probe: data that can be indexed, or else copies of the first batches that the Trainer loads.

    Args:
        given: The user's data, the name of a split, or None for the best split.
        name: What messages call the argument.
        restored: The batches that an earlier run copied. They are the probe again, however few they are.

    Attributes:
        is_collecting: Whether batches are still being copied, so that measurements must wait.
    """

    def __init__(
        self, runtime: TrainerRuntime, given: Any, name: str, options: Options, restored: Sequence[Batch]
    ) -> None:
        self._runtime = runtime
        self._options = options
        self._copies = list(restored)
        self._has_enough = False
        self._batch_size: int | None = None
        self.is_collecting = False
        trainer = runtime.trainer
        if is_iterable_only(given) and any(given is loader for loader in flat_loaders(trainer.train_dataloader)):
            given = None if name == "`probe`" else "train"  # Reading it here would take batches from training.
        if given is None or isinstance(given, str):
            self.data = self._trainers_data([given] if given else _SPLITS[trainer.state.fn or "fit"], name)
        else:
            self.data = given_data(given, options, runtime.ranks, name, batch_size=users_batch_size(trainer))

    def _trainers_data(self, splits: list[str], name: str) -> ProbeData:
        runtime = self._runtime
        with kept_randomness(runtime.device):  # The user's `val_dataloader` may run.
            found = next(filter(None, (_indexable_data(runtime, split, self._options) for split in splits)), None)
            loaders = flat_loaders(_loaders(runtime.trainer, splits[-1]))
            self._batch_size = users_batch_size(runtime.trainer, splits[-1])
        # Only the first rank draws, so its choice holds. Another's part of the validation data may be empty.
        chosen = runtime.ranks.broadcast(None if found is None else (found.origin, found.split))
        if chosen is not None:
            if found is not None and runtime.ranks.rank == 0:
                return found
            return replace(given_data(None, self._options, runtime.ranks, *chosen), largest_batch=None)
        word = _WORDS[splits[-1]]
        if not loaders:
            raise ProbeError(
                f"{name} is to come from the {word} data, but this run has none. Pass the data themselves."
            )
        origin = f"the first {word} batches" + (" of the first loader" if len(loaders) > 1 else "")
        self.is_collecting = runtime.ranks.broadcast(not self._copies)
        return copied_data(self._copies, self._options.probe_size, runtime.ranks, origin, splits[-1])

    def offer(self, batch: Any, split: str) -> None:
        """Copy a batch that is on its way to the model. Ranks may get different numbers of them, so none is asked."""
        if not self.is_collecting or split != self.data.split or self._runtime.ranks.rank != 0 or self._has_enough:
            return
        self._has_enough = True  # Also if this fails.
        self._copies.append(copy_passing(batch, self._copies, self._batch_size, self._runtime.device))
        if (held := sum(copy.bytes for copy in self._copies)) > self._options.max_bytes:
            self._copies.clear()
            self._options.check_memory(held, "a smaller `probe_size`")
        self._has_enough = sum(copy.count for copy in self._copies) >= self._options.probe_size

    def stop_if_complete(self) -> None:
        """Stop collecting if the first rank has enough. Call at a point that all ranks reach."""
        if self.is_collecting and self._runtime.ranks.first_number(self._has_enough):
            self.is_collecting = False

    def stop(self, split: str | None = None) -> None:
        """Make do with the batches so far, if they are of that split or no split is given."""
        if split in (None, self.data.split):
            self.is_collecting = False
