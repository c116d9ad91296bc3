"""Checks of the `study` options, made before any work starts."""

import math
from collections.abc import Collection
from typing import Any

from lightning_geom._errors import unknown
from lightning_geom.experiments.errors import UsageError


def _is_count(value: Any, least: int) -> bool:
    return isinstance(value, int) and not isinstance(value, bool) and value >= least


def check_counts(least: int = 1, /, **options: Any) -> None:
    for name, value in options.items():
        if not _is_count(value, least):
            raise UsageError(f"study.{name} must be an integer of at least {least}, got {value!r}.")


def check_series(length: int = 2, least: int = 1, /, **options: Any) -> None:
    for name, values in options.items():
        counts = isinstance(values, list) and all(_is_count(value, least) for value in values)
        if not counts or len(values) < length or values != sorted(set(values)):
            raise UsageError(
                f"study.{name} must be a rising list of {length} or more integers from {least} up, got {values!r}."
            )


def check_positive(**options: Any) -> None:
    for name, value in options.items():
        if not isinstance(value, int | float) or not 0 < value < math.inf:
            raise UsageError(f"study.{name} must be a positive number, got {value!r}.")


def check_layer(layer: str | None, layers: Collection[str]) -> None:
    if layer is not None and layer not in layers:
        raise UsageError(f"study.layer: {unknown('layer', str(layer), layers)} Use null for what the head reads.")
