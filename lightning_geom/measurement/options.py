"""The arguments that `measure` and the callbacks share, checked once."""

import inspect
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from torch import nn
from torchmetrics import Metric, MetricCollection

from lightning_geom._errors import ProbeError, unknown
from lightning_geom.measurement.catalogue import resolve_metrics
from lightning_geom.probing.calling import ForwardFn
from lightning_geom.probing.labels import LabelFn
from lightning_geom.probing.names import INPUT, Selector, check_selectors
from lightning_geom.probing.pooling import POOLINGS, Pooling
from lightning_geom.probing.sketch import Sketch

Layers = Selector | Iterable[Selector] | None
Metrics = str | Metric | Iterable[str | Metric] | None

PROBE_SIZE = 1024
MAX_FEATURES = 8191
MAX_MEMORY_GIB = 4.0


def reject_unknown(function: Callable[..., Any], given: dict[str, Any]) -> None:
    known = [name for name, p in inspect.signature(function).parameters.items() if p.kind is p.KEYWORD_ONLY]
    for name in given:
        raise TypeError(unknown("option", name, known))


def check_count(name: str, value: Any, least: int, optional: bool = False) -> None:
    if not (optional and value is None) and (isinstance(value, bool) or not isinstance(value, int) or value < least):
        raise ValueError(f"`{name}` must be an integer of at least {least}{' or None' * optional}, got {value!r}.")


def _selectors(layers: Layers) -> list[Selector] | None:
    if layers is None or layers == "auto":
        return None
    found = [layers] if isinstance(layers, str | type | nn.Module) else list(layers)
    for item in found:
        if not isinstance(item, str) and not (isinstance(item, type) and issubclass(item, nn.Module)):
            raise TypeError(f"`layers` takes module names, globs and module classes, got a {type(item).__name__}.")
    if not found:
        raise ValueError("`layers` is empty. Name at least one layer, or pass None for the automatic choice.")
    return found


@dataclass(kw_only=True)
class PassOptions:
    """How to get rows out of a model."""

    layers: Any
    forward_fn: ForwardFn | None
    label_fn: LabelFn | None
    pooling: Pooling
    max_features: int | None
    max_memory_gib: float
    seed: int

    def __post_init__(self) -> None:
        self.layers = _selectors(self.layers)
        check_count("max_features", self.max_features, 1, optional=True)
        check_count("seed", self.seed, 0)
        if not isinstance(self.max_memory_gib, int | float) or not self.max_memory_gib > 0:
            raise ValueError(f"`max_memory_gib` must be a positive number, got {self.max_memory_gib!r}.")
        if self.pooling is not None and not callable(self.pooling) and self.pooling not in POOLINGS:
            raise ValueError(unknown("pooling", self.pooling, POOLINGS) + " A function also works.")
        for name in ("forward_fn", "label_fn"):
            if (value := getattr(self, name)) is not None and not callable(value):
                raise TypeError(f"`{name}` must be a function or None, got {value!r}.")

    def sketch(self) -> Sketch | None:
        return None if self.max_features is None else Sketch(self.max_features, self.seed)

    def check_model(self, model: nn.Module) -> None:
        check_selectors(model, self.layers or ())

    def check_memory(self, need: int, options: str) -> None:
        if need > self.max_memory_gib * 2**30:
            raise ProbeError(
                f"Measuring would need {need / 2**30:.3g} GiB, above the limit of {self.max_memory_gib:g} GiB. "
                f"Lower it with {options}, or raise `max_memory_gib`."
            )


@dataclass(kw_only=True)
class Options(PassOptions):
    """What to measure on those rows."""

    metrics: Any
    probe_size: int
    reference: str

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("probe_size", self.probe_size, 2)
        if not isinstance(self.reference, str) or set(self.reference) & set("*?"):
            raise ValueError(f"`reference` must be 'input', 'previous' or one layer's name, got {self.reference!r}.")
        requested = "default" if self.metrics is None else self.metrics
        if isinstance(requested, MetricCollection):
            requested = requested.values()
        self.metrics = resolve_metrics([requested] if isinstance(requested, str | Metric) else requested, self.seed)
        if not self.metrics:
            raise ValueError("`metrics` is empty. Name at least one metric, or pass None for the default ones.")

    @property
    def reference_layer(self) -> str | None:
        return None if self.reference in (INPUT, "previous") else self.reference

    def check_model(self, model: nn.Module) -> None:
        super().check_model(model)
        if self.reference_layer is not None:
            try:
                check_selectors(model, [self.reference_layer])
            except ProbeError as error:
                raise ProbeError(f"`reference` must be 'input', 'previous' or a layer. {error}") from None
