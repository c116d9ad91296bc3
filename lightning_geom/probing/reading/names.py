"""Naming layers, and matching a user's selection against those names."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

import torch
from torch import nn

from lightning_geom._errors import ProbeError, unknown

INPUT = "input"
ACTIVATION = "activation"  # After a module's name, it means an activation that follows as a function.

_WRAPPER_PARTS = {"_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"}


@dataclass(frozen=True)
class OneLayer:
    """Selects the one layer that has this name in a snapshot, where a plain name selects every call of a module.

    With no name, it selects the features that the head reads.
    """

    name: str | None = None


@dataclass(frozen=True)
class SpreadLayers:
    """Selects about `count` of the automatic layers, evenly through the depth and ending at the features."""

    count: int


Selector = str | type[nn.Module] | OneLayer | SpreadLayers


def has_weights(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None


def layer_modules(model: nn.Module) -> dict[str, nn.Module]:
    """Return the modules that can be hooked, by their path without the parts that compiling or sharding adds.

    The model itself is `""`. Of a wrapper and the module inside it, the inner one is kept.
    """
    modules = {}
    for path, module in model.named_modules():
        parts = path.split(".")
        # TorchScript refuses hooks, and a parametrisation computes weights and not activations.
        if not isinstance(module, torch.jit.ScriptModule) and "parametrizations" not in parts:
            modules[".".join(part for part in parts if part not in _WRAPPER_PARTS)] = module
    return modules


def call_name(module_name: str, nth: int) -> str:
    """Return the layer name of a module's `nth` call, counted from 0: `relu`, `relu-2` and so on."""
    # The model itself, and a module that is called `input`, need another name.
    name = {"": "output", INPUT: "input.output"}.get(module_name, module_name)
    return name if nth == 0 else f"{name}-{nth + 1}"


def input_name(number: int) -> str:
    return INPUT if number == 0 else f"{INPUT}-{number + 1}"


def is_input_name(name: object) -> bool:
    return isinstance(name, str) and re.fullmatch(rf"{INPUT}(-\d+)?", name) is not None


def matches(selector: str | type[nn.Module], name: str, module: nn.Module) -> bool:
    if isinstance(selector, str):
        return name == selector or fnmatchcase(name, selector)
    return isinstance(module, selector)


def _check_name(name: str, modules: dict[str, nn.Module]) -> None:
    call = re.sub(r"(-\d+)?(\.input)?$", "", name)
    spellings = {name, call, re.sub(rf"(^|\.){ACTIVATION}_*$", "", call) or "output"}
    is_known = any(matches(spelling, *entry) for spelling in spellings for entry in modules.items())
    if not is_known and not is_input_name(name):
        raise ProbeError(unknown("layer", name, modules) + " Names are those of `named_modules()`.")


def check_selectors(model: nn.Module, selectors: Sequence[Selector]) -> None:
    """Raise `ProbeError` for a name or a class that matches no module."""
    modules = {call_name(name, 0): module for name, module in layer_modules(model).items()}
    for selector in selectors:
        wanted = selector.name if isinstance(selector, OneLayer) else selector
        if isinstance(wanted, str):
            _check_name(wanted, modules)
        elif isinstance(wanted, type) and not any(isinstance(module, wanted) for module in modules.values()):
            classes = (type(module).__name__ for module in modules.values())
            raise ProbeError(unknown("layer class", wanted.__name__, classes))
