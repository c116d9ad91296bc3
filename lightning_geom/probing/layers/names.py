"""Layer names, and matching a user's selection against them."""

import re
from collections.abc import Sequence
from fnmatch import fnmatchcase

import torch
from torch import nn

from lightning_geom._errors import ProbeError, unknown

Selector = str | type[nn.Module]
INPUT = "input"

_WRAPPER_PARTS = {"_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"}


def clean_name(path: str) -> str:
    return ".".join(part for part in path.split(".") if part not in _WRAPPER_PARTS)


def has_weights(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None


def hookable_modules(model: nn.Module) -> dict[str, nn.Module]:
    """Modules by path, without those that refuse hooks or that compute weights and not activations."""
    return {
        path: module
        for path, module in model.named_modules()
        if not isinstance(module, torch.jit.ScriptModule) and "parametrizations" not in path.split(".")
    }


def layer_modules(model: nn.Module) -> dict[str, nn.Module]:
    """Modules by layer name. Of a wrapper and what it wraps, the inner one is kept. The model itself is ``""``."""
    return {clean_name(path): module for path, module in hookable_modules(model).items()}


def call_name(module_name: str, nth: int) -> str:
    # The model itself, and a module that is called `input`, need another name.
    name = {"": "output", INPUT: "input.output"}.get(module_name, module_name)
    return name if nth == 0 else f"{name}-{nth + 1}"


def input_name(number: int) -> str:
    return INPUT if number == 0 else f"{INPUT}-{number + 1}"


def is_input_name(name: object) -> bool:
    return isinstance(name, str) and re.fullmatch(rf"{INPUT}(-\d+)?", name) is not None


def matches(selector: Selector, name: str, module: nn.Module) -> bool:
    if isinstance(selector, str):
        return name == selector or fnmatchcase(name, selector)
    return isinstance(module, selector)


def check_selectors(model: nn.Module, selectors: Sequence[Selector]) -> None:
    """Refuse names and classes that match no module."""
    modules = {call_name(name, 0): module for name, module in layer_modules(model).items()}
    for selector in selectors:
        if not isinstance(selector, str):
            if not any(isinstance(module, selector) for module in modules.values()):
                raise ProbeError(
                    unknown("layer class", selector.__name__, (type(m).__name__ for m in modules.values()))
                )
            continue
        spellings = {selector, re.sub(r"(-\d+)?(\.input)?$", "", selector)}
        if not is_input_name(selector) and not any(matches(s, *entry) for s in spellings for entry in modules.items()):
            raise ProbeError(unknown("layer", selector, modules) + " Names are those of `named_modules()`.")
