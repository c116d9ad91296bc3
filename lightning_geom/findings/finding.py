"""A finding, what a rule sees, and the list of rules."""

from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from lightning_geom.measurement.readings import on_latest_probe
from lightning_geom.measurement.snapshot import Snapshot
from lightning_geom.training.record import StepRecord


@dataclass
class Finding:
    """A symptom of the user's run.

    Attributes:
        kind: Such as `"dead_units"`.
        layers: Those that showed it, in execution order. There are none if it is not a matter of layers.
        step: When it was first seen.
        resolved_step: When it was last gone, or None while it lasts.
        message: The symptom, its numbers, and what to check.
    """

    kind: str
    layers: list[str]
    step: int
    resolved_step: int | None
    message: str

    @property
    def title(self) -> str:
        """The kind, with the first layer if there is one."""
        return " at ".join([self.kind, *self.layers[:1]])

    def __str__(self) -> str:
        until = "" if self.resolved_step is None else f", gone at step {self.resolved_step}"
        return f"{self.title}, step {self.step}{until}: {self.message}"


class FindingError(Exception):
    """A run has a finding of a kind in `fail_on`, or could not be checked. Its files have been written."""


class Symptom(NamedTuple):
    """What a rule has seen.

    Attributes:
        addition: The part that has only just appeared, long after the rest, and so is a fault of its own.
        step: When it began, if that is known more exactly than when it was seen.
        unless: The kinds that explain this symptom, besides those that explain all of its rule's.
    """

    layers: list[str]
    message: str
    addition: "Symptom | None" = None
    step: int | None = None
    unless: tuple[str, ...] = ()


def _until(history: Sequence[Snapshot], step: int) -> Sequence[Snapshot]:
    return history[: bisect_right(history, step, key=lambda snapshot: snapshot.step)]


@dataclass(frozen=True)
class Evidence:
    """The records of a run up to one `step`, which need not be a measured one.

    Attributes:
        history: The main probe's snapshots. There are none of a model that could not be planned for.
        probes: Those of each further probe.
        training: The snapshot of the inputs of some training batches.
        steps: The record of the real steps.
        replay: The score of some training batches in evaluation mode, if there was cause to look.
        has_stopped: Whether measurements have failed since the last snapshot.
    """

    step: int
    history: Sequence[Snapshot] = ()
    probes: Mapping[str, Sequence[Snapshot]] = field(default_factory=dict)
    training: Snapshot | None = None
    steps: StepRecord = field(default_factory=StepRecord)
    replay: Snapshot | None = None
    has_stopped: bool = False

    def until(self, step: int) -> "Evidence":
        """Return what was known at `step` of the data of that time. Numbers on other samples show no change."""
        history = _until(self.history, step)
        own = on_latest_probe(history)
        first_step = own[0].step if len(own) < len(history) else 0
        is_current = self.training is not None and first_step <= self.training.step <= step
        probes = {name: on_latest_probe(_until(each, step)) for name, each in self.probes.items()}
        return replace(self, step=step, history=own, probes=probes, training=self.training if is_current else None)

    @property
    def start(self) -> Snapshot:
        return self.history[0]

    @property
    def now(self) -> Snapshot:
        return self.history[-1]

    def at(self, step: int) -> Snapshot:
        """Return the last snapshot up to `step`, or else the first."""
        return self.history[max(0, bisect_right(self.history, step, key=lambda snapshot: snapshot.step) - 1)]


Check = Callable[[Evidence], Symptom | None]
# It says what a run lacks for a check and how to provide that, or with "is for ..." that the check does not apply.
Requirement = Callable[[Evidence], str | None]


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
CAUSES_IN_THE_LAYERS = ("non_finite", "scale", "dead_units", "collapse", "not_learning", "bottleneck")
CAUSES_IN_THE_SET_UP = (
    *("input_scale", "data_mismatch", "target_scale", "labels_uninformative", "label_mismatch", "unshuffled"),
    *("wrong_loss_input", "mixed_samples", "dropout_in_eval", "overfitting", "bad_targets", "stale_gradients"),
    *("imbalance", "loss_outweighed", "train_eval_gap", "reads_padding"),
)


UNMEASURED = "needs a measurement, and the warnings say why there is none"


def is_measured(run: Evidence) -> str | None:
    if run.history and run.has_stopped:
        return f"needs measurements after step {run.now.step}, and the warnings say why there are none"
    return None if run.history else UNMEASURED


def rule(
    *explained_by: str,
    spreads: bool = False,
    needs: Sequence[Requirement] = (),
    is_by_layer: bool = False,
    is_withdrawn: bool = False,
    reads_snapshots: bool = True,
) -> Callable[[Check], Check]:
    """Register a function as the rule for the kind of finding that it is named after. See `Rule`.

    Its docstring begins "Look for", and the report shows the rest of that line.
    Unless it `reads_snapshots`, it also runs before the first measurement, and for a model that cannot be measured.
    """
    requirements = (is_measured, *needs) if reads_snapshots else tuple(needs)

    def register(check: Check) -> Check:
        RULES[check.__name__] = Rule(check, explained_by, spreads, requirements, is_by_layer, is_withdrawn)
        return check

    return register
