"""A finding, what a rule sees, and the list of rules."""

from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from lightning_geom.findings.readings import on_latest_probe

if TYPE_CHECKING:
    from lightning_geom.measurement.snapshot import Snapshot


@dataclass
class Finding:
    """A symptom of the user's run.

    Attributes:
        kind: Such as `"dead_units"`.
        layers: Those that showed it, in execution order.
        step: When it was first seen.
        resolved_step: When it was last gone, or None while it lasts.
        message: The symptom, its numbers, and what to check.
    """

    kind: str
    layers: list[str]
    step: int
    resolved_step: int | None
    message: str

    def __str__(self) -> str:
        until = "" if self.resolved_step is None else f", gone at step {self.resolved_step}"
        return f"{self.kind} at {self.layers[0]}, step {self.step}{until}: {self.message}"


class Symptom(NamedTuple):
    """`addition` is the part that has only just appeared, long after the rest, and so is a fault of its own."""

    layers: list[str]
    message: str
    addition: "Symptom | None" = None


@dataclass(frozen=True)
class Evidence:
    """A run up to one moment: the main probe's snapshots, each further probe's, and that of some training batches."""

    history: Sequence["Snapshot"]
    probes: Mapping[str, Sequence["Snapshot"]] = field(default_factory=dict)
    training: "Snapshot | None" = None

    @classmethod
    def comparable(
        cls, history: Sequence["Snapshot"], probes: Mapping[str, Sequence["Snapshot"]], training: "Snapshot | None"
    ) -> "Evidence":
        """Return the part of a run that is of its present data. Numbers on other samples say nothing of a change."""
        own = on_latest_probe(history)
        is_stale = training is not None and len(own) < len(history) and training.step < own[0].step
        return cls(own, {name: on_latest_probe(each) for name, each in probes.items()}, None if is_stale else training)

    @property
    def start(self) -> "Snapshot":
        return self.history[0]

    @property
    def now(self) -> "Snapshot":
        return self.history[-1]

    def at(self, step: int) -> "Snapshot":
        """The last snapshot up to `step`, or else the first."""
        return self.history[max(0, bisect_right(self.history, step, key=lambda snapshot: snapshot.step) - 1)]


Check = Callable[[Evidence], Symptom | None]
Requirement = Callable[[Evidence], str | None]  # It says what a run lacks for a check, and how to provide that.


class Rule(NamedTuple):
    """How one kind of finding is checked.

    Attributes:
        explained_by: The kinds that cause this symptom, which is then no news.
        spreads: Whether it passes on to later layers, where it may look like another kind.
        needs: Unless all are met, `check` is not called.
        is_by_layer: Whether a finding ends when its first layer recovers, and not only when all have.
        is_withdrawn: Whether a finding that ends was no fault after all.
    """

    check: Check
    explained_by: tuple[str, ...]
    spreads: bool
    needs: tuple[Requirement, ...] = ()
    is_by_layer: bool = False
    is_withdrawn: bool = False

    def obstacle(self, run: Evidence) -> str | None:
        return next(filter(None, (requirement(run) for requirement in self.needs)), None)


RULES: dict[str, Rule] = {}


def rule(
    *explained_by: str,
    spreads: bool = False,
    needs: Sequence[Requirement] = (),
    is_by_layer: bool = False,
    is_withdrawn: bool = False,
) -> Callable[[Check], Check]:
    """Register a function as the rule for the kind of finding that it is named after. See `Rule`."""

    def register(check: Check) -> Check:
        RULES[check.__name__] = Rule(check, explained_by, spreads, tuple(needs), is_by_layer, is_withdrawn)
        return check

    return register
