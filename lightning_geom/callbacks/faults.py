"""Turning failures into one warning each, so that training goes on."""

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from lightning.pytorch import Trainer

from lightning_geom._errors import GeometryWarning, ProbeError, describe
from lightning_geom.callbacks.runtime import TrainerRuntime


class Faults:
    def __init__(self, owner: str, strict: bool) -> None:
        self._owner, self._strict = owner, strict
        self.speaks = True  # False on all ranks but the first.
        self.warned: set[str] = set()

    def report(self, what: str, error: Exception | None = None) -> None:
        """Warn once for each kind of fault, or raise if strict."""
        if self._strict:
            raise error or ProbeError(what)
        cause = "" if error is None else describe(error)
        kind = what.partition(":")[0] + re.sub(r"[\d.]+", "", cause)[:40]
        if self.speaks and kind not in self.warned:
            self.warned.add(kind)
            text = ": ".join(filter(None, (self._owner, what, cause))).rstrip(".")
            warnings.warn(f"{text}. Training goes on; `strict=True` raises instead.", GeometryWarning, stacklevel=2)

    @contextmanager
    def tolerating(self, action: str) -> Iterator[None]:
        """For work that one rank does alone."""
        try:
            yield
        except Exception as error:
            self.report(f"{action} failed", error)

    @contextmanager
    def on_all_ranks(self, trainer: Trainer, action: str) -> Iterator[TrainerRuntime]:
        runtime = TrainerRuntime(trainer)
        with self.tolerating(action), runtime.together():
            yield runtime
