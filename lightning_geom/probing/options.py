"""The options that say what to read of a model."""

import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from torch import nn
from typing_extensions import Self

from lightning_geom._errors import ProbeError
from lightning_geom.probing.reading.masks import MaskFn
from lightning_geom.probing.reading.names import OneLayer, Selector, SpreadLayers
from lightning_geom.probing.reading.pooling import Pooling
from lightning_geom.probing.reading.sketch import Sketch
from lightning_geom.probing.samples.labels import LabelFn

ForwardFn = Callable[[Any, Any], Any]
Layers = str | type[nn.Module] | Iterable[str | type[nn.Module]] | None

PROBE_SIZE = 1024
MAX_FEATURES = 8191
MAX_MEMORY_GIB = 4.0


def _class_at(path: Any) -> type[nn.Module] | None:
    """Return the class that a string such as "torch.nn.ReLU" names. A config file cannot give it otherwise."""
    if not isinstance(path, str):
        return None
    module, _, name = path.rpartition(".")
    found = getattr(sys.modules.get(module), name, None)
    return found if isinstance(found, type) and issubclass(found, nn.Module) else None


def _selectors(layers: Layers) -> list[Selector] | None:
    if layers is None or layers == "auto":
        return None
    given = [layers] if isinstance(layers, str | type | nn.Module) else list(layers)
    if not given:
        raise ValueError("`layers` is empty. Name at least one layer, or pass None for the automatic choice.")
    for item in given:
        if not isinstance(item, str | OneLayer | SpreadLayers) and not (
            isinstance(item, type) and issubclass(item, nn.Module)
        ):
            raise TypeError(f"`layers` takes module names, globs and module classes, got a {type(item).__name__}.")
    return [_class_at(item) or item for item in given]


@dataclass(frozen=True, kw_only=True, eq=False)
class ReadingOptions:
    """The options as users give them. `GeometryMonitor` documents them.

    `looks_for_mistakes` is ours: whether to run the further trials that findings on the model and its loss need.
    """

    layers: Layers = None
    probe_size: int = PROBE_SIZE
    forward_fn: ForwardFn | None = None
    label_fn: LabelFn | None = None
    mask_fn: MaskFn | None = None
    pooling: Pooling = None
    points: str = "samples"
    pairs: Sequence[str] | None = None
    max_features: int | None = MAX_FEATURES
    max_memory_gib: float = MAX_MEMORY_GIB
    seed: int = 0
    looks_for_mistakes: bool = field(default=True, metadata={"is_internal": True})

    @cached_property
    def selectors(self) -> list[Selector] | None:
        """What `layers` asks for, or None for the automatic choice."""
        return _selectors(self.layers)

    def at(self, selectors: Iterable[Selector]) -> Self:
        """Return the same options for other layers."""
        return replace(self, layers=list(selectors))  # type: ignore[arg-type]

    @property
    def required_layer(self) -> str | None:
        """A layer that is read besides `layers`, and without which nothing can be measured."""
        return None

    @property
    def max_bytes(self) -> float:
        return self.max_memory_gib * 2**30

    def sketch(self) -> Sketch | None:
        return None if self.max_features is None else Sketch(self.max_features, self.seed)

    def check_memory(self, needed_bytes: int, remedy: str) -> None:
        """Raise `ProbeError` above the limit. `remedy` completes "Lower it with"."""
        if needed_bytes > self.max_bytes:
            raise ProbeError(
                f"Measuring would need {needed_bytes / 2**30:.3g} GiB, above the limit of {self.max_memory_gib:g} GiB. "
                f"Lower it with {remedy}, or raise `max_memory_gib`."
            )
