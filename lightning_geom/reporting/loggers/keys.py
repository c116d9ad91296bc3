"""The names under which scalars are logged."""

from collections.abc import Callable, Iterable

from lightning_geom._errors import unknown
from lightning_geom.measurement.readings import overview
from lightning_geom.measurement.snapshot import Snapshot
from lightning_geom.metrics._registry import REGISTRY, Quantities

KEY_PREFIX = "geom_"
_GROUPS = ("default", "all", "overview")


class Keys:
    """The keys of one probe, and which of them loggers get.

    Args:
        log: The argument of `GeometryMonitor`.
        probe: The name of a further probe. Only the main probe has an overview.
        rename: Gives a layer's name in its keys.
        suffix: What tells the overview's keys from those of another monitor, such as "-2".
    """

    def __init__(
        self,
        log: str | Iterable[str],
        metrics: list[Quantities],
        probe: str = "",
        rename: Callable[[str], str] = str,
        suffix: str = "",
    ) -> None:
        self._names = [log] if isinstance(log, str) else list(log)
        self.probe = probe
        self._rename = rename
        self._overview_prefix = f"geometry{suffix}_overview/"
        measured = [name for entry in metrics for name in entry.names]
        self._unlogged = set(measured) - {name for entry in metrics for name in entry.logged}
        # A user's metric shows its names only once it has run.
        self._unchecked = [name for name in self._names if name not in (*_GROUPS, *measured)]
        for name in self._unchecked:
            if name in REGISTRY:
                raise ValueError(f"`log` names {name!r}, which is not measured. Add it to `metrics`.")
            if all(entry.is_registered for entry in metrics):
                raise ValueError(unknown("quantity", name, [*_GROUPS, *measured]))

    def complaint(self, snapshot: Snapshot) -> str | None:
        """Return a message if `log` has a name that no metric of the user's turned out to give."""
        given = [name for row in snapshot.scalars.values() for name in row]
        return next((unknown("quantity in `log`", name, given) for name in self._unchecked if name not in given), None)

    @property
    def is_overview_only(self) -> bool:
        return self._names == ["overview"]

    def _is_logged(self, quantity: str) -> bool:
        by_default = "default" in self._names and quantity not in self._unlogged
        return by_default or "all" in self._names or quantity in self._names

    def _scalars(self, snapshot: Snapshot, prefix: str, is_wanted: Callable[[str], bool]) -> dict[str, float]:
        return {
            prefix + "/".join(filter(None, (quantity, self.probe, self._rename(layer)))): value
            for layer, row in snapshot.scalars.items()
            for quantity, value in row.items()
            if is_wanted(quantity)
        }

    def _overview(self, values: dict[str, float]) -> dict[str, float]:
        return {} if self.probe else {self._overview_prefix + name: value for name, value in values.items()}

    def logged_scalars(self, snapshot: Snapshot, prefix: str = KEY_PREFIX) -> dict[str, float]:
        """Return the quantities that `log` asks for, at each layer."""
        return self._scalars(snapshot, prefix, self._is_logged)

    def for_loggers(self, snapshot: Snapshot, time_fraction: float) -> dict[str, float]:
        """Return all that `log` asks for, with the overview."""
        if not set(_GROUPS) & set(self._names):
            return self.logged_scalars(snapshot)
        return self.logged_scalars(snapshot) | self._overview(overview(snapshot) | {"time_share": time_fraction})

    def for_callback_metrics(self, snapshot: Snapshot) -> dict[str, float]:
        return self._scalars(snapshot, KEY_PREFIX, lambda _: True) | self._overview(overview(snapshot))
