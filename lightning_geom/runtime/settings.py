"""A run's settings as flat texts, by which a comparison says how runs differ."""

from collections.abc import Iterator, Mapping, Sequence
from enum import Enum
from itertools import islice
from numbers import Number
from typing import Any

from lightning_geom._credentials import public_settings
from lightning_geom.runtime.passes import Runtime

_MOST_SETTINGS = 500
_MOST_LEVELS = 5
_MOST_ITEMS = 32
_LONGEST_TEXT = 120
# Schedulers change `lr`, and keep the rate that was set under one of the other keys.
_RATE_KEYS = ("max_lr", "initial_lr", "lr")


def _text(value: Any, path: tuple[str, ...]) -> str | None:
    """Return a plain value or a short list of them as text. Anything else may be data, and gives None."""
    if isinstance(value, Number | str | Enum | None):
        return str(public_settings(value, path))[:_LONGEST_TEXT]
    is_short_list = isinstance(value, Sequence) and not isinstance(value, bytes) and len(value) <= _MOST_ITEMS
    if is_short_list and all(isinstance(item, Number | str) for item in value):
        return f"[{', '.join(map(str, public_settings(list(value), path)))}]"[:_LONGEST_TEXT]
    return None


def _entries(given: Mapping[Any, Any], path: tuple[str, ...]) -> Iterator[tuple[str, str | None]]:
    for key in given:
        if isinstance(given[key], Mapping) and len(path) < _MOST_LEVELS:
            yield from _entries(given[key], (*path, str(key)))
        else:
            yield ".".join((*path, str(key))), _text(given[key], (*path, str(key)))


def flat_settings(given: Mapping[Any, Any]) -> dict[str, str]:
    """Return the plain values of nested mappings as text, under dotted keys, with credentials hidden.

    Examples:
        >>> flat_settings({"optimizer": {"lr": 0.1, "betas": (0.9, 0.99)}, "teacher": object()})
        {'optimizer.lr': '0.1', 'optimizer.betas': '[0.9, 0.99]'}
    """
    return {key: text for key, text in islice(_entries(given, ()), _MOST_SETTINGS) if text is not None}


def _group_settings(group: Mapping[str, Any]) -> dict[str, str]:
    rate = next((group[key] for key in _RATE_KEYS if key in group), None)
    skipped = (*_RATE_KEYS, "min_lr", "params", "param_names")
    return flat_settings({"lr": rate} | {key: value for key, value in group.items() if key not in skipped})


def training_settings(runtime: Runtime) -> dict[str, str]:
    """Return the model's class, and each optimiser's class and options. Groups that differ give several values."""
    settings = {"model.class": type(runtime.model).__name__}
    for number, optimizer in enumerate(runtime.optimizers(), 1):
        prefix = "optimizer" if number == 1 else f"optimizer-{number}"
        settings[f"{prefix}.class"] = type(getattr(optimizer, "optimizer", optimizer)).__name__
        groups = [_group_settings(group) for group in optimizer.param_groups]
        for key in dict.fromkeys(key for group in groups for key in group):
            values = dict.fromkeys(group[key] for group in groups if key in group)
            settings[f"{prefix}.{key}"] = ", ".join(values)[:_LONGEST_TEXT]
    return settings
