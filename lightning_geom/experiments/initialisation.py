"""The `init` group: each function sets a network's weights in place."""

import argparse
import logging
import pathlib
from collections.abc import Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import torchvision
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch import Tensor, nn

from lightning_geom import init_gaussian
from lightning_geom._errors import unknown

log = logging.getLogger(__name__)

_WEIGHT_KEYS = ("state_dict", "model_state_dict", "model", "model_state", "net", "network", "weights", "module")
# Hyperparameters are often saved as these. Building one runs no code of the file's choosing.
_HARMLESS: list[Any] = [
    argparse.Namespace,
    SimpleNamespace,
    pathlib.PurePosixPath,
    pathlib.PureWindowsPath,
    type(Path()),
]


def weighted_layers(model: nn.Module) -> dict[str, Any]:
    return {name: module for name, module in model.named_modules() if isinstance(module, nn.Linear | nn.Conv2d)}


def he(model: nn.Module) -> None:
    for layer in weighted_layers(model).values():
        nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")
        if layer.bias is not None:
            nn.init.zeros_(layer.bias)


def keep(model: nn.Module) -> None:
    """The weights stay as the model built them."""


def random_features(model: nn.Module, frozen: int | None, gain: float, seed: int) -> None:
    """The first `frozen` weighted layers are Gaussian and never trained; the rest start as `he`."""
    layers = list(weighted_layers(model).values())
    frozen = len(layers) - 1 if frozen is None else frozen
    if not 0 <= frozen < len(layers):
        raise ValueError(f"`frozen` must be from 0 to {len(layers) - 1}, so that the head trains; got {frozen}.")
    he(model)
    fixed = nn.ModuleList(layers[:frozen]).requires_grad_(False)
    init_gaussian(fixed, gain, seed)


def _load(model: nn.Module, state: Mapping[str, Tensor], origin: object) -> None:
    own = model.state_dict()
    problems = {
        "missing": [key for key in own if key not in state and not key.endswith("num_batches_tracked")],
        "unexpected": [key for key in state if key not in own],
        "of another shape": [
            f"{key} {tuple(state[key].shape)} for {tuple(own[key].shape)}"
            for key in own
            if key in state and state[key].shape != own[key].shape
        ],
    }
    listed = [
        f"{kind}: {', '.join(keys[:6])}" + (f" and {len(keys) - 6} more" if len(keys) > 6 else "")
        for kind, keys in problems.items()
        if keys
    ]
    if listed:
        raise ValueError(
            f"{origin} does not fit this model. Keys {'; '.join(listed)}. "
            "Choose the `model` and `data` it was made for."
        )
    model.load_state_dict(state, strict=False)


def _numpy_scalars() -> list[Any]:
    """What it takes to load a NumPy number, such as a best accuracy, under the names of NumPy 1 and 2."""
    scalar = np.float64().__reduce__()[0]
    kinds = [type(np.dtype(name)) for name in ("float32", "float64", "int32", "int64", "bool")]
    return [*((scalar, f"numpy.{core}.multiarray.scalar") for core in ("core", "_core")), np.dtype, *kinds]


def read_checkpoint(path: str, advice: str = "Save it with torch.save(model.state_dict(), ...).") -> Any:
    file = Path(path).expanduser()
    if not file.is_file():
        raise ValueError(f"There is no checkpoint file at {file.absolute()}.")
    try:
        if file.suffix == ".safetensors":
            return load_file(file)
        with torch.serialization.safe_globals([*_HARMLESS, *_numpy_scalars()]):
            return torch.load(file, map_location="cpu", weights_only=True)
    except Exception as error:
        raise ValueError(
            f"{file} is damaged, or holds more than tensors and plain values ({type(error).__name__}). {advice}"
        ) from error


def _is_state_dict(value: Any) -> bool:
    return isinstance(value, Mapping) and len(value) > 0 and all(isinstance(v, Tensor) for v in value.values())


def _is_copy(prefix: str) -> bool:
    return "ema" in prefix or "teacher" in prefix


def checkpoint(model: nn.Module, path: str | None) -> None:
    if path is None:
        raise ValueError("init=checkpoint needs a file: add init.path=FILE.")
    content = read_checkpoint(path)
    nested = [content[key] for key in _WEIGHT_KEYS if key in content] if isinstance(content, Mapping) else []
    state = next(filter(_is_state_dict, [*nested, content]), None)
    if state is None:
        keys = list(content)[:6] if isinstance(content, Mapping) else type(content).__name__
        raise ValueError(f"{path} is neither a Lightning checkpoint nor a state dict: it holds {keys}.")
    state = {key.replace("_orig_mod.", ""): value for key, value in state.items()}
    # A network saved from inside a wrapper has one prefix on every key, such as `model.`.
    own = next(iter(model.state_dict()))
    prefix = min((key.removesuffix(own) for key in state if f".{key}".endswith(f".{own}")), key=_is_copy, default="")
    if beside := [key for key in state if not key.startswith(prefix)]:
        log.info("Loading %s* from %s. Left out: %s", prefix, path, ", ".join(beside[:6]))
    _load(model, {key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)}, path)


def _published(architecture: str, weights: str) -> dict[str, Tensor]:
    named = {} if "/" in weights else torchvision.models.get_model_weights(architecture).__members__
    if named and weights not in named:
        raise ValueError(unknown("weights", weights, named) + " A Hugging Face repository also works.")
    try:
        if named:
            return dict(named[weights].get_state_dict(check_hash=True))
        return load_file(hf_hub_download(weights, "model.safetensors"))
    except Exception as error:
        raise ValueError(
            f"Could not download {weights} ({str(error).splitlines()[0]}). "
            "Fetch the weights elsewhere, and use init=checkpoint init.path=FILE."
        ) from error


def pretrained(model: nn.Module, architecture: str, weights: str | None) -> None:
    if weights is None:
        raise ValueError(f"{architecture} has no published weights. Use model=resnet18 or vgg19, or init=checkpoint.")
    he(model)
    state, own = _published(architecture, weights), model.state_dict()
    first, *_, head = weighted_layers(model)
    if f"{first}.weight" in state and own[f"{first}.weight"].shape[1] == 1:
        # A grey image is a colour image with equal channels.
        state[f"{first}.weight"] = state[f"{first}.weight"].sum(1, keepdim=True)
    if f"{head}.bias" in state and state[f"{head}.bias"].shape != own[f"{head}.bias"].shape:
        log.info("The data has other classes than %s, so the head is new and untrained.", weights)
        state |= {key: own[key] for key in (f"{head}.weight", f"{head}.bias")}
    _load(model, state, weights)
