"""What a Hugging Face Trainer knows of its model, its data and its settings."""

import inspect
import math
from collections.abc import Callable
from copy import copy
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset
from transformers import Trainer

from lightning_geom._errors import ProbeError
from lightning_geom.measurement.options import Options
from lightning_geom.monitoring.loop import Passing
from lightning_geom.probing.data import ProbeData, given_data
from lightning_geom.runtime.passes import Caller, Runtime
from lightning_geom.runtime.ranks.sharding import uses_tensor_parallelism
from lightning_geom.runtime.settings import flat_settings, training_settings
from lightning_geom.runtime.state.effects import Inert
from lightning_geom.runtime.state.users_code import all_names, is_users_function
from lightning_geom.runtime.wrappers import loop_runtime

_WORDS = {"train": "the training data", "validation": "the evaluation data"}
# These name the run or its places, and say nothing of how it trains.
_NO_SETTINGS = ("output_dir", "logging_dir", "run_name", "resume_from_checkpoint")
# What the Trainer itself keeps, such as its data and its accelerator, is in use around a pass.
_TRAINERS_ATTRIBUTES = frozenset(
    name
    for member in vars(Trainer).values()
    if inspect.isfunction(member)
    for name in all_names(inspect.unwrap(member).__code__)
)


class _TrainerRuntime(Runtime):
    def __init__(self, trainer: Trainer, model: nn.Module, **others: Any) -> None:
        super().__init__(model, **others)
        self._trainer = trainer

    @property
    def _has_own_loss(self) -> bool:
        """Whether the user's subclass has a `compute_loss`, which may prepare the inputs."""
        return is_users_function(inspect.unwrap(type(self._trainer).compute_loss), self.own_packages)

    def _compute_loss(self, batch: Any) -> None:
        trainer: Any = copy(self._trainer)
        trainer.log = trainer.optimizer = trainer.lr_scheduler = Inert()
        # That of another library's subclass, as in TRL, also keeps metrics and talks to the other ranks.
        (type(trainer) if self._has_own_loss else Trainer).compute_loss(trainer, self.model, batch)

    def steps(self, split: str | None) -> list[Caller]:
        return [Caller(self._compute_loss, "compute_loss", is_step=True)]

    def held_by_steps(self) -> list[Any]:
        held = [self._trainer.compute_loss_func]
        if self._has_own_loss:
            own = {name: value for name, value in vars(self._trainer).items() if name not in _TRAINERS_ATTRIBUTES}
            held += [type(self._trainer), *own.values()]
        return held

    def optimizers(self) -> list[torch.optim.Optimizer]:
        return [] if self._trainer.optimizer is None else [self._trainer.optimizer]

    def last_step(self) -> float:
        return self._trainer.state.max_steps or math.nan


def _call_around(around: Callable[..., Any], trainer: Trainer, method: Any, *args: Any, **kwargs: Any) -> Any:
    return around(method.__get__(trainer) if inspect.isfunction(method) else method, *args, **kwargs)


def surround(trainer: Trainer, name: str, around: Callable[..., Any]) -> None:
    """Have calls of one of this Trainer's public methods go to `around`, which gets the method and its arguments."""
    earlier = vars(trainer).get(name)
    # The function and not the bound method, so that the Trainer can still be pickled, as Ray does.
    method = getattr(type(trainer), name) if earlier is None else partial(earlier)
    setattr(trainer, name, partial(_call_around, around, trainer, method))


def trial_name(trainer: Trainer) -> str:
    """Return the name of the folder in `output_dir` of the present trial of a search, or "" outside one."""
    folder = trainer._get_output_dir(getattr(trainer, "_trial", None))
    return "" if folder == trainer.args.output_dir else Path(folder).name


def check_trainer(trainer: Any) -> None:
    """Raise for a set-up in which a pass of ours could harm training."""
    if not isinstance(trainer, Trainer):
        raise TypeError("Give the Trainer itself, as in `trainer.add_callback(GeometryCallback(trainer))`.")
    model: Any = trainer.model
    if trainer.is_deepspeed_enabled or trainer.args.device.type == "xla" or uses_tensor_parallelism(model):
        raise ValueError(
            "GeometryCallback cannot run under DeepSpeed, XLA or tensor parallelism. Use `measure` on a checkpoint."
        )


def trainer_runtime(trainer: Trainer) -> Runtime:
    """Return the runtime of a Trainer that has wrapped its model. Under `DataParallel` one device measures."""
    wrapped: Any = trainer.model_wrapped
    is_parallel = isinstance(getattr(wrapped, "_orig_mod", wrapped), nn.DataParallel)
    return loop_runtime(wrapped.module if is_parallel else wrapped, partial(_TrainerRuntime, trainer))


def trainer_settings(trainer: Trainer, runtime: Runtime) -> dict[str, str]:
    """Return the training arguments, which mask their tokens, with the model's name and what trains of it."""
    arguments = {key: value for key, value in trainer.args.to_dict().items() if key not in _NO_SETTINGS}
    model = {
        "name": getattr(runtime.model, "name_or_path", None),
        "trainable_tensors": sum(weight.requires_grad for weight in runtime.model.parameters()),
    }
    # The arguments already hold the optimiser's options.
    classes = {key: text for key, text in training_settings(runtime).items() if key.endswith(".class")}
    return flat_settings(arguments | {"model": model}) | classes


def _loader(trainer: Trainer, dataset: Any) -> DataLoader[Any]:
    """Return a loader with the batches that the Trainer would give. Its own is sharded, and has random state."""
    collator = trainer._get_collator_with_removed_columns(trainer.data_collator, "probe")  # There is no public way.
    return DataLoader(dataset, trainer.args.per_device_eval_batch_size, collate_fn=collator)


def _split(trainer: Trainer, split: str, name: str) -> Any:
    dataset: Any = trainer.train_dataset if split == "train" else trainer.eval_dataset
    if isinstance(dataset, dict):
        dataset = next(iter(dataset.values()), None)
    if dataset is None:
        raise ProbeError(f"{name} is to come from {_WORDS[split]}, but this run has none. Pass the data themselves.")
    return dataset


def is_list_of_samples(given: Any) -> bool:
    return isinstance(given, list) and all(isinstance(item, dict) for item in given)


def probe_data(trainer: Trainer, runtime: Runtime, given: Any, name: str, options: Options) -> ProbeData | Passing:
    """Return the data of one probe. A data set is batched as the Trainer's are, and `name` is its argument."""
    split = given if isinstance(given, str) else None
    if given is None:
        split = "train" if trainer.eval_dataset is None else "validation"
    if split == "train" and isinstance(trainer.train_dataset, IterableDataset):
        return Passing(split, "the first training batches")  # Reading a stream could take samples from training.
    if split is not None:
        return given_data(_loader(trainer, _split(trainer, split, name)), options, runtime.ranks, _WORDS[split], split)
    is_dataset = isinstance(given, torch.utils.data.Dataset) or hasattr(given, "features") or is_list_of_samples(given)
    data = _loader(trainer, given) if is_dataset else given
    return given_data(data, options, runtime.ranks, name, batch_size=trainer.args.per_device_eval_batch_size)
