"""Building the model and the data from their configs, which may name the user's own classes."""

import inspect
from collections.abc import Iterable
from typing import Any

from hydra.utils import get_object, instantiate
from lightning.pytorch import LightningDataModule
from omegaconf import DictConfig, OmegaConf, open_dict
from torch import Tensor, nn

from lightning_geom.experiments.datamodule import Data
from lightning_geom.experiments.errors import UsageError

# What a model's config tells the application, with the values for a config that leaves them out.
_MODEL_FACTS = {
    "input_size": None,
    "normalize": "mean_image",
    "default_data": "digits",
    "epochs": 10,
    "lr": 0.01,
    "layers": None,
}
_MLP_OPTIONS = ("widths", "activation", "layer_scale", "bias")
_DATA_OPTIONS = ("root", "download", "batch_size", "num_workers", "mirror", "limit", "random_labels")


def short_name(node: DictConfig) -> str:
    return str(node._target_.rpartition(".")[2] if node.get("name", "auto") == "auto" else node.name)


def complete(config: DictConfig) -> None:
    if "_target_" not in config.model:
        raise UsageError("model: its config needs a `_target_`, the class or function that builds it.")
    with open_dict(config):
        is_swapped = config.model.get("name") == "mlp" and not config.model._target_.startswith(__package__)
        if is_swapped or "name" not in config.model:
            config.model.name = config.model._target_.rpartition(".")[2]
        for name, value in _MODEL_FACTS.items():
            if name not in config.model:
                config.model[name] = value


def _arguments(node: DictConfig) -> set[str]:
    try:
        target = get_object(node._target_)
    except ImportError as error:
        raise ValueError(f"Cannot import {node._target_}. Install it, or run from the folder that holds it.") from error
    parameters = inspect.signature(target).parameters
    # A function that takes any keyword is built like the application's own.
    takes_any = inspect.isfunction(target) and any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    return {*parameters, *(("shape", "classes", *_MLP_OPTIONS) if takes_any else ())}


def _build(node: DictConfig, ours: Iterable[str], **more: Any) -> Any:
    """Keys that the application's configs bring along are passed only to a target that names them, and two never."""
    options: Any = OmegaConf.to_container(node, resolve=True)
    unused = {"name", "layers", *(set(ours) - _arguments(node))}
    return instantiate({k: v for k, v in options.items() if k not in unused}, _convert_="all", **more)


def datamodule(node: DictConfig) -> LightningDataModule:
    data = _build(node, _DATA_OPTIONS)
    if not isinstance(data, LightningDataModule):
        raise TypeError(f"{node._target_} must build a LightningDataModule, but gave a {type(data).__name__}.")
    return data


def _facts_of(data: LightningDataModule, name: str) -> Any:
    """The `shape` of a sample, or the number of `classes`."""
    if isinstance(data, Data):
        return getattr(data, name)
    data.prepare_data()
    data.setup("fit")
    loader = data.train_dataloader()
    found: Any
    if name == "shape":
        batch = next(iter(loader))
        found = tuple(batch[0].shape[1:]) if isinstance(batch, list | tuple) and isinstance(batch[0], Tensor) else None
    else:
        found = getattr(data, "num_classes", None) or len(getattr(getattr(loader, "dataset", None), "classes", ()))
    if not found:
        raise ValueError(f"The model needs `{name}`, which {type(data).__name__} does not show. Add +model.{name}=...")
    return found


def network(node: DictConfig, data: LightningDataModule) -> nn.Module:
    needed = [name for name in ("shape", "classes") if name in _arguments(node) and name not in node]
    is_ours = node._target_.startswith(__package__)
    ours = [*_MODEL_FACTS, "pretrained", *(() if is_ours else _MLP_OPTIONS)]
    built = _build(node, ours, **{name: _facts_of(data, name) for name in needed})
    if not isinstance(built, nn.Module):
        raise TypeError(f"{node._target_} must build a module, but gave a {type(built).__name__}.")
    return built
