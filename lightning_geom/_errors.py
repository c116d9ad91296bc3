"""The package's own error and warning, and the wording that messages share."""

import difflib
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from lightning_geom._credentials import public_text

_LISTED = 12


class ProbeError(ValueError):
    """The model or the data cannot be measured as asked. The message names the argument that helps."""


class NeedsSingleSamples(ProbeError):
    """Planning failed for a cause that batches of one sample avoid: the model sorts its batch, or lacks memory."""


class OtherCalls(ProbeError):
    """A pass did not call the model's modules as the trials did."""


class GeometryWarning(UserWarning):
    """A measurement failed, is incomplete, or depends on more than the samples. Training goes on.

    The manual's page of warnings has each with its fix.
    """


class Note(NamedTuple):
    """Something to warn of. A fault is what `strict=True` raises: what was asked for could not be done.

    Where the kind of finding `covered_by` is reported, that takes the warning's place.
    """

    text: str
    is_fault: bool = False
    covered_by: str = ""


def unknown(kind: str, name: object, known: Iterable[str]) -> str:
    """Say that `name` is no known `kind`, with the spellings that are near it, or else with what there is."""
    choices, given = list(dict.fromkeys(known)), str(name)
    similar = difflib.get_close_matches(given, choices, n=6)
    containing = [choice for choice in choices if len(given) > 2 and given in choice]
    if nearest := list(dict.fromkeys(similar + containing))[:6]:
        return f"Unknown {kind} {name!r}. The nearest are: {', '.join(nearest)}."
    more = f" and {len(choices) - _LISTED} more" if len(choices) > _LISTED else ""
    return f"Unknown {kind} {name!r}. There are: {', '.join(choices[:_LISTED]) or 'none'}{more}."


def listed(names: Sequence[str], most: int = 3) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}" + ("" if number == 1 else "s")


def describe(error: BaseException) -> str:
    """Return an error's text for a message. Messages are stored and logged, and others' errors may quote a token."""
    return str(error) if isinstance(error, ProbeError) else f"{type(error).__name__}: {public_text(str(error))}"


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether an allocation failed. Only CUDA's own allocator has an exception type for that."""
    if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
        return True
    return any(words in str(error) for words in ("out of memory", "can't allocate memory", "ALLOC_FAILED"))


def first_line(error: BaseException) -> str:
    return describe(error).partition("\n")[0]


@contextmanager
def attempt(on_failure: Callable[[str], object] = str) -> Iterator[None]:
    """Go on after any error inside, and give its first line to `on_failure`. The user's code may raise anything.

    Lack of memory is still raised, since the measurement is then repeated in smaller batches.
    """
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error):
            raise
        on_failure(first_line(error))


def release_frames(error: BaseException | None) -> None:
    """Drop the local variables that a traceback keeps alive, which include every tensor of a failed pass."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        traceback.clear_frames(error.__traceback__)
        error = error.__cause__ or error.__context__
