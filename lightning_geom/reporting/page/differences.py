"""How overlaid runs differ: in their settings, their score, and their geometry."""

import math
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import NamedTuple

from lightning_geom._errors import listed
from lightning_geom.measurement.readings import SCORES, ratio, value
from lightning_geom.measurement.snapshot import Snapshot
from lightning_geom.reporting.noise import WITH_KNOWN_NOISE, rounded, standard_error
from lightning_geom.storage.run import FINISHED, RUNNING, Run

# In standard errors of a difference. Layers need more than the score, since there are many of them to try.
_SCORE_GAP = 2
_LAYER_GAP = 3
_NO_SETTINGS = ("name", "resume")


class Reading(NamedTuple):
    value: float
    error: float

    def __str__(self) -> str:
        return rounded(self.value, self.error)

    @property
    def margin(self) -> str:
        """Two standard errors."""
        return rounded(2 * self.error, self.error)


def _reading(snapshot: Snapshot, layer: str | None, quantity: str) -> Reading:
    """Return a quantity at a layer, or the model's own score for None."""
    found = snapshot.output.get(quantity, math.nan) if layer is None else value(snapshot, layer, quantity)
    return Reading(found, standard_error(quantity, found, snapshot.samples))


def _gap(ours: Reading, theirs: Reading) -> float:
    """Return the difference in its standard errors, or 0 if either is undefined."""
    gap = ratio(abs(ours.value - theirs.value), math.hypot(ours.error, theirs.error))
    return 0.0 if math.isnan(gap) else gap


@dataclass(frozen=True)
class Difference:
    """A quantity whose last values differ by more than their noise.

    Attributes:
        layer: Where the runs part first. None if it is each run's own features.
        since: The step from which all common measurements differ, or None if the last common one does not.
        is_at_features: Only there does more class information mean a better network.
        layers: At how many layers it differs.
    """

    quantity: str
    layer: str | None
    ours: Reading
    theirs: Reading
    since: int | None
    is_at_features: bool
    layers: int = 1


@dataclass(frozen=True)
class Pairing:
    """One run against the one that all are compared with.

    Attributes:
        score_differs: Whether its score is worse by more than the noise.
        score_since: The step from which it is.
        differences: Those that begin first come first.
    """

    run: Run
    score_differs: bool
    score_since: int | None
    differences: list[Difference]


def _common_steps(ours: Run, theirs: Run) -> list[tuple[Snapshot, Snapshot]]:
    by_step = {snapshot.step: snapshot for snapshot in theirs.history}
    return [(snapshot, by_step[snapshot.step]) for snapshot in ours.history if snapshot.step in by_step]


def _apart_since(
    common: list[tuple[Snapshot, Snapshot]], quantity: str, layers: tuple[str | None, str | None], least_gap: float
) -> int | None:
    def is_apart(pair: tuple[Snapshot, Snapshot]) -> bool:
        return _gap(_reading(pair[0], layers[0], quantity), _reading(pair[1], layers[1], quantity)) > least_gap

    apart = list(takewhile(is_apart, reversed(common)))
    return apart[-1][0].step if apart else None


def _first_to_part(difference: Difference) -> float:
    return math.inf if difference.since is None else difference.since


def _pairing(run: Run, leader: Run, score: str) -> Pairing:
    ours, theirs, common = run.history[-1], leader.history[-1], _common_steps(run, leader)
    is_alike = list(ours.scalars) == list(theirs.scalars)  # Else equal names say nothing.
    pairs = [(name, name) for name in ours.scalars] if is_alike else [(ours.features_layer, theirs.features_layer)]
    differences = []
    for quantity in WITH_KNOWN_NOISE:
        found = []
        for pair in pairs:
            readings = _reading(ours, pair[0], quantity), _reading(theirs, pair[1], quantity)
            if _gap(*readings) > _LAYER_GAP:
                since = _apart_since(common, quantity, pair, _LAYER_GAP)
                layer = pair[0] if is_alike else None
                found.append(Difference(quantity, layer, *readings, since, pair[0] == ours.features_layer))
        if found:  # Of layers that part together, `min` gives the first.
            differences.append(replace(min(found, key=_first_to_part), layers=len(found)))
    depths = {name: depth for depth, name in enumerate([None, *ours.scalars])}
    differences.sort(key=lambda difference: (_first_to_part(difference), depths[difference.layer]))
    score_differs = _gap(_reading(ours, None, score), _reading(theirs, None, score)) > _SCORE_GAP
    return Pairing(run, score_differs, _apart_since(common, score, (None, None), _SCORE_GAP), differences)


def _differing_settings(runs: list[Run]) -> list[str]:
    """Return the settings whose values differ, those that every run has first."""
    known = [run.settings for run in runs if run.settings]
    keys = dict.fromkeys(key for settings in known for key in settings if key not in _NO_SETTINGS)
    differing = [key for key in keys if len({settings.get(key) for settings in known}) > 1]
    return sorted(differing, key=lambda key: any(key not in settings for settings in known))


def _caveats(runs: list[Run]) -> list[str]:
    """Return what makes the runs' numbers less comparable than they look."""
    last = [run.history[-1] for run in runs]
    caveats = []
    if len({(snapshot.samples, snapshot.points) for snapshot in last}) > 1:
        sizes = ", ".join(dict.fromkeys(f"{snapshot.samples} {snapshot.points}" for snapshot in last))
        caveats.append(f"The probes differ in size ({sizes}), and most quantities change with that.")
    elif len({snapshot.probe for snapshot in last if snapshot.probe}) > 1:
        caveats.append("The probes are other samples, or are prepared in other ways.")
    if len({snapshot.step for snapshot in last}) > 1:
        caveats.append("The runs end at different steps, and their last measurements are compared.")
    if len({tuple(snapshot.scalars) for snapshot in last}) > 1:
        caveats.append("Runs with other layers are compared only at the features that their heads read.")
    measured = [{name for row in snapshot.scalars.values() for name in row} for snapshot in last]
    if partial := sorted(set.union(*measured) - set.intersection(*measured)):
        caveats.append(f"Only some runs have {listed(partial)}.")
    if unrecorded := [run.name for run in runs if not run.settings]:
        caveats.append(f"No settings are stored for {listed(unrecorded)}.")
    return caveats


def trouble(run: Run) -> str:
    """Return a sentence if the run did not come to its end, and else ""."""
    if run.status in ("", FINISHED):
        return ""
    step = f" It was last measured at step {run.history[-1].step}." if run.history else ""
    return f"{run.name} {'is still running, or was killed' if run.status == RUNNING else run.status}.{step}"


@dataclass(frozen=True)
class Overlay:
    """What the top of a page with several runs says.

    Attributes:
        score: "accuracy" or "r2", or "" if no run has one.
        scores: By run, that score at its last measurement.
        leader: The run with the best score, or else the first.
    """

    runs: list[Run]
    settings: list[str]
    score: str
    scores: dict[str, Reading]
    leader: Run
    pairings: list[Pairing]
    caveats: list[str]


def overlay(runs: list[Run]) -> Overlay | None:
    """Compare each run that has measurements with the best. Return None if there are fewer than two."""
    runs = [run for run in runs if run.history]
    if len(runs) < 2:
        return None
    score = next((name for name in SCORES for run in runs if name in run.history[-1].output), "")
    readings = {run.name: _reading(run.history[-1], None, score) for run in runs}
    scores = {name: reading for name, reading in readings.items() if not math.isnan(reading.value)}
    leader = max(runs, key=lambda run: scores[run.name].value if run.name in scores else -math.inf)
    pairings = [_pairing(run, leader, score) for run in runs if run is not leader]
    return Overlay(runs, _differing_settings(runs), score, scores, leader, pairings, _caveats(runs))
