"""The package's own error and warning, and the wording that messages share."""

import difflib
from collections.abc import Iterable


class ProbeError(ValueError):
    """The model or the data cannot be measured as asked. The message names the argument that helps."""


class GeometryWarning(UserWarning):
    """A measurement failed or is incomplete. Training is not affected."""


def unknown(kind: str, name: object, known: Iterable[str]) -> str:
    """Say that `name` is no known `kind`, and list the nearest ones."""
    nearest = difflib.get_close_matches(str(name), list(dict.fromkeys(known)), n=6, cutoff=0)
    return f"Unknown {kind} {name!r}. The nearest are: {', '.join(nearest) or 'none'}."


def describe(error: BaseException) -> str:
    return str(error) if isinstance(error, ProbeError) else f"{type(error).__name__}: {error}"
