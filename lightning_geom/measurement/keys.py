"""The names under which scalars are logged."""

from collections.abc import Callable, Iterable

from lightning_geom._errors import Note, unknown
from lightning_geom.measurement.overview import OVERVIEW_PREFIX, overview
from lightning_geom.measurement.snapshot import Snapshot
from lightning_geom.metrics._registry import REGISTRY, Quantities

KEY_PREFIX = "geom_"
_NEEDS = {"targets": "float targets, which `label_fn` can give", "partner": "two layers as `pairs`"}
_GROUPS = ("default", "all", "overview")


def absent_quantities(metrics: list[Quantities], snapshot: Snapshot) -> list[Note]:
    """Of those that were asked for by name, and that need more than most data have."""
    given = {name for row in snapshot.scalars.values() for name in row}
    absent = [entry for entry in metrics if entry.is_named and not given & set(entry.names)]
    return [Note(f"{e.names[0]} is left out: it needs {_NEEDS[n]}") for e in absent for n in e.needs if n in _NEEDS]


class Keys:
    """The keys of one probe, and which of them loggers get."""

    def __init__(
        self, log: str | Iterable[str], metrics: list[Quantities], probe: str = "", rename: Callable[[str], str] = str
    ) -> None:
        """`rename` gives a layer's name in its keys."""
        self._rename = rename
        self._names, self._probe = [log] if isinstance(log, str) else list(log), probe
        measured = [name for entry in metrics for name in entry.names]
        self._unlogged = set(measured) - {name for entry in metrics for name in entry.logged}
        self._unchecked = [name for name in self._names if name not in (*_GROUPS, *measured)]
        for name in self._unchecked:
            if name in REGISTRY:
                raise ValueError(f"`log` names {name!r}, which is not measured. Add it to `metrics`.")
            if all(entry.is_registered for entry in metrics):
                raise ValueError(unknown("quantity", name, [*_GROUPS, *measured]))

    def missing(self, snapshot: Snapshot) -> str | None:
        """A complaint about a name in `log` that no metric of the user's turned out to give."""
        given = [name for row in snapshot.scalars.values() for name in row]
        return next((unknown("quantity in `log`", name, given) for name in self._unchecked if name not in given), None)

    @property
    def is_overview_only(self) -> bool:
        return self._names == ["overview"]

    def overview(self, snapshot: Snapshot, time_share: float | None, prefix: str = OVERVIEW_PREFIX) -> dict[str, float]:
        """With no `time_share`, the keys for watchers. Else those for loggers, if `log` asks for them."""
        if self._probe or (time_share is not None and not set(_GROUPS) & set(self._names)):
            return {}
        values = overview(snapshot) | ({} if time_share is None else {"time_share": time_share})
        return {prefix + name: value for name, value in values.items()}

    def _is_logged(self, quantity: str) -> bool:
        by_default = "default" in self._names and quantity not in self._unlogged
        return by_default or "all" in self._names or quantity in self._names

    def scalars(self, snapshot: Snapshot, logged_only: bool, prefix: str = KEY_PREFIX) -> dict[str, float]:
        return {
            prefix + "/".join(filter(None, (quantity, self._probe, self._rename(layer)))): value
            for layer, row in snapshot.scalars.items()
            for quantity, value in row.items()
            if not logged_only or self._is_logged(quantity)
        }
