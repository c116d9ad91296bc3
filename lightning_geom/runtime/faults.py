"""Turning each kind of problem into one warning, or into an error where that is asked for."""

import re
import warnings
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import Literal

from lightning_geom._credentials import public_url
from lightning_geom._errors import GeometryWarning, Note, ProbeError, describe, is_out_of_memory, release_frames
from lightning_geom.runtime.ranks.group import Ranks

Raises = Literal["all", "errors", "nothing"]

_LESS_MEMORY = "A smaller `probe_size` or `max_features`, or fewer `layers`, need less."


class Faults:
    """Reports problems. Only the first rank warns, and only once of each kind.

    Args:
        owner: What each warning begins with.
        raises: "all" when strict, "errors" for exceptions alone, and "nothing" where training must go on.
        advice: What the warning of a fault ends with.

    Attributes:
        warnings: Their texts so far, for the report.
        reported_kinds: The kinds of finding that are reported, and so take the place of the warnings that they cover.
    """

    def __init__(self, owner: str = "", raises: Raises = "errors", advice: str = "") -> None:
        self.owner = owner
        self._raises = raises
        self._advice = advice
        self._parent: Faults | None = None
        self._is_rank_zero = True
        self._warned: set[str] = set()
        self.warnings: list[str] = []
        self.reported_kinds: Collection[str] = ()

    @classmethod
    def of_callback(cls, owner: str, is_strict: bool) -> "Faults":
        return cls(owner, "all" if is_strict else "nothing", "Training goes on; `strict=True` raises instead.")

    def _child(self, owner: str, raises: Raises) -> "Faults":
        child = Faults(owner, raises, self._advice)
        child._parent = self
        child.warnings = self.warnings
        child.reported_kinds = self.reported_kinds
        return child

    def for_probe(self, name: str) -> "Faults":
        """Return the same policy for a further probe. Its warnings name it, and join ours."""
        return self._child(f"{self.owner}, probe {name!r}".removeprefix(", "), self._raises)

    def for_outputs(self) -> "Faults":
        """Return the policy for files and loggers. A full disk must not end the user's loop, unless that is strict."""
        return self._child(self.owner, "nothing") if self._raises == "errors" else self

    @property
    def is_rank_zero(self) -> bool:
        return self._is_rank_zero if self._parent is None else self._parent.is_rank_zero

    @is_rank_zero.setter
    def is_rank_zero(self, value: bool) -> None:
        self._is_rank_zero = value

    @property
    def raises_errors(self) -> bool:
        return self._raises != "nothing"

    def forget(self) -> None:
        """Start a new run, in which each kind is warned of again."""
        self._warned.clear()
        self.warnings.clear()

    def _warn(self, what: str, cause: str = "", advice: str = "") -> None:
        kind = what.partition(":")[0] + re.sub(r"[\d.]+", "", cause)[:40]
        if not self.is_rank_zero or kind in self._warned:
            return
        self._warned.add(kind)
        text = public_url(": ".join(filter(None, (self.owner, what, cause)))).rstrip(".")
        self.warnings.append(f"{text}.")
        try:
            warnings.warn(f"{text}. {advice}".strip(), GeometryWarning, stacklevel=3)
        except GeometryWarning:  # Under `-W error`, the advice that training goes on would be false.
            raise GeometryWarning(f"{text}.") from None

    def report(self, what: str, error: Exception | None = None) -> None:
        """Raise or warn that something which was asked for could not be done."""
        if self._raises == "all" or (self.raises_errors and error is not None):
            raise error or ProbeError(what)
        if error is None:
            self._warn(what, advice=self._advice)
        else:
            self._warn(
                what, describe(error), f"{_LESS_MEMORY} {self._advice}" if is_out_of_memory(error) else self._advice
            )

    def note(self, notes: Iterable[Note]) -> None:
        for note in notes:
            if note.covered_by in self.reported_kinds:
                continue
            if note.is_fault:
                self.report(note.text)
            else:
                self._warn(note.text)

    @contextmanager
    def tolerating(self, action: str) -> Iterator[None]:
        """Report an exception inside as the failure of `action`, such as "Measuring"."""
        try:
            yield
        except GeometryWarning:  # The user's filter has made it an error.
            raise
        except Exception as error:
            self.report(f"{action} failed", error)
            release_frames(error)

    @contextmanager
    def on_all_ranks(self, ranks: Ranks, action: str) -> Iterator[None]:
        """Tolerate work that all ranks do, and that fails on all if it fails on one."""
        with self.tolerating(action), ranks.together():
            yield


def warn_of_failed_rule(faults: Faults, kind: str, error: Exception) -> None:
    faults.note([Note(f"The check for {kind} failed ({describe(error)})")])
