"""The `init` group: each function sets a network's weights in place."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import torchvision
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch import Tensor, nn

from lightning_geom import init_gaussian
from lightning_geom._errors import unknown

log = logging.getLogger(__name__)


def weighted_layers(model: nn.Module) -> dict[str, Any]:
    return {name: module for name, module in model.named_modules() if isinstance(module, nn.Linear | nn.Conv2d)}


def he(model: nn.Module) -> None:
    for layer in weighted_layers(model).values():
        nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")
        if layer.bias is not None:
            nn.init.zeros_(layer.bias)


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
        f"{kind}: {', '.join(keys[:6])}" + f" and {len(keys) - 6} more" * (len(keys) > 6)
        for kind, keys in problems.items()
        if keys
    ]
    if listed:
        raise ValueError(
            f"{origin} does not fit this model. Keys {'; '.join(listed)}. "
            "Choose the `model` and `data` it was made for."
        )
    model.load_state_dict(state, strict=False)


def read_checkpoint(path: str) -> Any:
    file = Path(path).expanduser()
    if not file.is_file():
        raise ValueError(f"There is no checkpoint file at {file.absolute()}.")
    try:
        return torch.load(file, map_location="cpu", weights_only=True)
    except Exception as error:
        raise ValueError(
            f"{file} is damaged, or holds more than tensors and plain values ({type(error).__name__}). "
            "Save it with torch.save(model.state_dict(), ...)."
        ) from error


def checkpoint(model: nn.Module, path: str | None) -> None:
    if path is None:
        raise ValueError("init=checkpoint needs a file: add init.path=FILE.")
    content = read_checkpoint(path)
    state = content.get("state_dict", content) if isinstance(content, Mapping) else None
    if not state or not all(isinstance(value, Tensor) for value in state.values()):
        keys = list(state)[:6] if state else type(content).__name__
        raise ValueError(f"{path} is neither a Lightning checkpoint nor a state dict: it holds {keys}.")
    # A network saved from inside a wrapper has one prefix on every key, such as `model.`.
    own = next(iter(model.state_dict()))
    prefix = next((key.removesuffix(own) for key in state if f".{key}".endswith(f".{own}")), "")
    _load(model, {key.removeprefix(prefix): value for key, value in state.items()}, path)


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
