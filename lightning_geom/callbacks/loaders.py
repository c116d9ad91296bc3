"""Getting a probe's data out of a Trainer without iterating its loaders."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from lightning.fabric.utilities.data import sized_len
from lightning.pytorch import Trainer
from torch.utils.data import DataLoader

from lightning_geom._errors import ProbeError
from lightning_geom.callbacks import internals
from lightning_geom.callbacks.runtime import TrainerRuntime
from lightning_geom.measurement.options import Options
from lightning_geom.monitoring.loop import Passing
from lightning_geom.probing.data import ProbeData, given_data
from lightning_geom.probing.samples.sources import Combined, is_iterable_only
from lightning_geom.runtime.state.randomness import kept_randomness

# By the Trainer's stage, the splits that a probe may come from, the best first.
_SPLITS = {"fit": ["validation", "train"], "validate": ["validation"], "test": ["test"]}
_WORDS = {"train": "training", "validation": "validation", "test": "test"}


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


def split_loaders(trainer: Trainer, split: str) -> Any:
    if split == "train":
        return trainer.train_dataloader
    stage = trainer.state.fn or "fit"
    is_evaluated = split in _SPLITS[stage] and (stage != "fit" or trainer.enable_validation)
    return internals.evaluation_loaders(trainer) if is_evaluated else None


def users_batch_size(trainer: Trainer, split: str | None = None) -> int | None:
    """Return the batch size of a split's first loader, if it states one. By default, that of the present stage."""
    loaders = flat_loaders(split_loaders(trainer, split or _SPLITS[trainer.state.fn or "fit"][-1]))
    if not loaders:
        return None
    owners = (loaders[0], getattr(loaders[0], "batch_sampler", None), getattr(loaders[0], "sampler", None))
    sizes = (getattr(owner, "batch_size", None) for owner in owners)
    return next((size for size in sizes if isinstance(size, int)), None)


def validation_loader(trainer: Trainer) -> Any:
    """Return the Trainer's first validation loader, if it can be indexed and is not over the training data."""
    loaders = flat_loaders(split_loaders(trainer, "validation"))[:1]
    if not loaders or not is_indexable(loaders[0]) or trainer.overfit_batches:  # type: ignore[attr-defined]
        return None
    is_training_set = any(
        getattr(each, "dataset", None) is loaders[0].dataset for each in flat_loaders(trainer.train_dataloader)
    )
    return None if is_training_set and validates_on_training_data(trainer) else loaders[0]


def validates_on_training_data(trainer: Trainer) -> bool:
    """Return whether the first loaders of training and validation seem to have one and the same data."""
    loaders = [
        loader for split in ("train", "validation") for loader in flat_loaders(split_loaders(trainer, split))[:1]
    ]
    sizes = {tuple(sized_len(getattr(loader, part, None)) for part in ("dataset", "sampler")) for loader in loaders}
    is_sized = all(isinstance(loader, DataLoader) and sized_len(loader.dataset) for loader in loaders)
    return bool(trainer.overfit_batches) or (is_sized and len(sizes) == 1)  # type: ignore[attr-defined]


def data_sets(trainer: Trainer) -> list[Any]:
    """Return the objects that the training batches come from."""
    return [getattr(loader, "dataset", loader) for loader in flat_loaders(trainer.train_dataloader)]


def _indexable_data(runtime: TrainerRuntime, split: str, options: Options) -> ProbeData | None:
    """Return the Trainer's data of that split, if they can be read by index."""
    loaders = split_loaders(runtime.trainer, split)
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


def _trainers_data(runtime: TrainerRuntime, splits: list[str], argument: str, options: Options) -> ProbeData | Passing:
    with kept_randomness(runtime.device):  # The user's `val_dataloader` may run.
        found = next(filter(None, (_indexable_data(runtime, split, options) for split in splits)), None)
        loaders = flat_loaders(split_loaders(runtime.trainer, splits[-1]))
    # Only the first rank draws, so its choice holds. Another's part of the validation data may be empty.
    chosen = runtime.ranks.broadcast(None if found is None else (found.origin, found.split))
    if chosen is not None:
        if found is not None and runtime.ranks.rank == 0:
            return found
        return replace(given_data(None, options, runtime.ranks, *chosen), largest_batch=None)
    word = _WORDS[splits[-1]]
    if not loaders:
        raise ProbeError(
            f"{argument} is to come from the {word} data, but this run has none. Pass the data themselves."
        )
    return Passing(splits[-1], f"the first {word} batches" + (" of the first loader" if len(loaders) > 1 else ""))


def probe_data(runtime: TrainerRuntime, given: Any, argument: str, options: Options) -> ProbeData | Passing:
    """Return the data of one probe, as `Loop.data` does."""
    trainer = runtime.trainer
    if is_iterable_only(given) and any(given is loader for loader in flat_loaders(trainer.train_dataloader)):
        given = None if argument == "`probe`" else "train"  # Reading it here would take batches from training.
    if given is None or isinstance(given, str):
        return _trainers_data(runtime, [given] if given else _SPLITS[trainer.state.fn or "fit"], argument, options)
    return given_data(given, options, runtime.ranks, argument, batch_size=users_batch_size(trainer))
