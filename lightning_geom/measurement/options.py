"""The options that say what to measure, and the checks that all public functions make of their arguments."""

import inspect
from collections.abc import Callable, Iterable, Iterator, KeysView, Mapping, Sequence, ValuesView
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, TypeVar

from torch import nn
from typing_extensions import Self

from lightning_geom._errors import ProbeError, unknown
from lightning_geom.metrics._registry import Quantities
from lightning_geom.metrics._resolve import Metrics, resolve_metrics
from lightning_geom.probing.options import ReadingOptions
from lightning_geom.probing.reading.names import INPUT, OneLayer, check_selectors, is_input_name
from lightning_geom.probing.reading.pooling import POOLINGS
from lightning_geom.probing.reading.sketch import Sketch
from lightning_geom.probing.samples.class_names import ClassNames, check_class_names

F = TypeVar("F", bound=Callable[..., Any])

POINTS = ("samples", "tokens")


def with_options(declared: type[ReadingOptions]) -> Callable[[F], F]:
    """Show the fields of `declared` in place of a function's `**options`, to `help` and to command-line parsers."""
    internal = {each.name for each in fields(declared) if each.metadata.get("is_internal")}
    options = [p for p in inspect.signature(declared).parameters.values() if p.name not in internal]

    def decorate(function: F) -> F:
        own = inspect.signature(function)
        leading = [p for p in own.parameters.values() if p.kind is not p.VAR_KEYWORD]
        function.__signature__ = own.replace(parameters=leading + options)  # type: ignore[attr-defined]
        return function

    return decorate


def reject_unknown(function: Callable[..., Any], given: Mapping[str, Any]) -> None:
    """Raise `TypeError` for a keyword that `function` does not have, and name the nearest ones that it has."""
    known = [name for name, p in inspect.signature(function).parameters.items() if p.kind is p.KEYWORD_ONLY]
    for name in given:
        if name not in known:
            raise TypeError(unknown("option", name, known))


def check_count(name: str, value: Any, least: int, optional: bool = False) -> None:
    if optional and value is None:
        return
    if isinstance(value, bool) or not isinstance(value, int) or value < least:
        allowed = f"an integer of at least {least}" + (" or None" if optional else "")
        raise ValueError(f"`{name}` must be {allowed}, got {value!r}.")


def check_module(model: Any) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"`model` must be a `torch.nn.Module`, got {type(model).__name__}.")


def is_plain_name(name: object) -> bool:
    return isinstance(name, str) and not set(name) & set("*?")


def check_function(name: str, function: object, *arguments: str) -> None:
    if function is None:
        return
    if not callable(function):
        raise TypeError(f"`{name}` must be a function or None, got {function!r}.")
    try:
        with suppress(ValueError):  # Some built-in functions have no signature.
            inspect.signature(function).bind(*arguments)
    except TypeError:
        raise TypeError(f"`{name}` must take the arguments `({', '.join(arguments)})`.") from None


def _check_pairs(pairs: Any) -> None:
    names = list(pairs) if isinstance(pairs, Sequence) and not isinstance(pairs, str) else []
    if pairs is not None and (len(names) != 2 or names[0] == names[1] or not all(map(is_plain_name, names))):
        raise ValueError(
            f"`pairs` must be the names of two layers, such as ('image_tower', 'text_tower'), or ('encoder', "
            f"'encoder-2') for two views, got {pairs!r}."
        )


@dataclass(frozen=True, kw_only=True, eq=False)
class Options(ReadingOptions):
    """What to read, and what to compute from it. These are the options of `measure`."""

    metrics: Metrics = None
    reference: str = INPUT
    class_names: ClassNames = None

    @cached_property
    def quantities(self) -> list[Quantities]:
        """What `metrics` asks for."""
        return resolve_metrics(self.metrics)

    def __post_init__(self) -> None:
        self._keep_items("layers", "metrics", "pairs")
        _ = self.selectors, self.quantities  # They raise for what they cannot resolve.
        _check_pairs(self.pairs)
        check_count("max_features", self.max_features, 1, optional=True)
        check_count("seed", self.seed, 0)
        check_count("probe_size", self.probe_size, 2)
        if not isinstance(self.max_memory_gib, int | float) or not self.max_memory_gib > 0:
            raise ValueError(f"`max_memory_gib` must be a positive number, got {self.max_memory_gib!r}.")
        if self.pooling is not None and not callable(self.pooling) and self.pooling not in POOLINGS:
            raise ValueError(unknown("pooling", self.pooling, POOLINGS) + " A function also works.")
        if self.points not in POINTS:
            raise ValueError(unknown("value of `points`", self.points, POINTS))
        if self.points == "tokens" and self.pooling not in (None, "auto"):
            raise ValueError(
                'With `points="tokens"` nothing is pooled. Leave out `pooling`, or use `points="samples"`.'
            )
        check_class_names(self.class_names)
        check_function("forward_fn", self.forward_fn, "module", "batch")
        check_function("label_fn", self.label_fn, "batch")
        check_function("mask_fn", self.mask_fn, "batch")
        if not is_plain_name(self.reference):
            raise ValueError(f"`reference` must be 'input', 'previous' or one layer's name, got {self.reference!r}.")

    def _keep_items(self, *names: str) -> None:
        """Turn options that are given as generators or views into lists, since they are read more than once."""
        for name in names:
            if isinstance(value := getattr(self, name), Iterator | KeysView | ValuesView):
                object.__setattr__(self, name, list(value))

    @property
    def required_layer(self) -> str | None:
        return None if self.reference in (INPUT, "previous") else self.reference

    def needs(self, need: str) -> bool:
        """Return whether some quantity needs this, such as "units" or "start", the CKA reference."""
        return any(need in entry.needs for entry in self.quantities)

    def pass_sketch(self) -> Sketch | None:
        """Return the sketch to apply during the pass. If a quantity needs whole rows, they are sketched afterwards."""
        return None if self.needs("exact") else self.sketch()

    def for_further_probe(self, layers: Iterable[str], split: str | None) -> Self:
        """Return the options that measure other data at these layers. Data of no `split` may have other classes."""
        names = [name for name in layers if not is_input_name(name)] or [INPUT]
        return replace(self.at(map(OneLayer, names)), class_names=self.class_names if split else None)

    def check_model(self, model: nn.Module) -> None:
        """Raise if an option names a layer that `model` does not have."""
        check_selectors(model, [*(self.selectors or ()), *(self.pairs or ())])
        if self.required_layer is not None:
            try:
                check_selectors(model, [self.required_layer])
            except ProbeError as error:
                raise ProbeError(f"`reference` must be 'input', 'previous' or a layer. {error}") from None
