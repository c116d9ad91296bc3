"""How overlaid runs differ: in their settings, their score, and their geometry."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from lightning_geom._errors import listed
from lightning_geom.measurement.readings import SCORES, inputs, is_training_probe, on_latest_probe, ratio
from lightning_geom.reporting.noise import WITH_KNOWN_NOISE, Reading, reading
from lightning_geom.storage.run import FINISHED, RUNNING, Run

# In standard errors of a difference. Layers need more than the score, since there are many of them to try.
_SCORE_GAP = 2
_LAYER_GAP = 3
_NO_SETTINGS = ("name", "resume")
# At the input, these tell data sets apart, and hardly move with the size of the probe.
_OF_THE_DATA = ("rms", "mean_cosine", "participation_ratio", "knn_accuracy", "knn_r2")


def _gap(ours: Reading, theirs: Reading) -> float:
    """Return the difference in its standard errors, or 0 if either is undefined."""
    gap = ratio(abs(ours.value - theirs.value), math.hypot(ours.error, theirs.error))
    return 0.0 if math.isnan(gap) else gap


class Moment(NamedTuple):
    """The values of two runs at one step."""

    step: int
    ours: Reading
    theirs: Reading


@dataclass(frozen=True)
class Difference:
    """A quantity that differs by more than its noise, at some common step or at the runs' ends.

    Attributes:
        layer: Where the runs part first. None if it is each run's own features.
        first: The first common step at which it does, if there is one.
        ours: The last value.
        is_at_features: Only there does more class information mean a better network.
        layers: At how many layers it differs.
    """

    quantity: str
    layer: str | None
    first: Moment | None
    ours: Reading
    theirs: Reading
    is_at_features: bool
    layers: int = 1


@dataclass(frozen=True)
class Pairing:
    """One run against the one that all are compared with.

    Attributes:
        score_differs: Whether its last score is worse by more than the noise.
        score_apart: The common steps at which the scores differ so.
        differences: Those that begin first come first.
    """

    run: Run
    score_differs: bool
    score_apart: list[Moment]
    differences: list[Difference]

    @property
    def widest(self) -> Moment:
        return max(self.score_apart, key=lambda moment: abs(moment.ours.value - moment.theirs.value))


def _moments_apart(
    ours: Run, theirs: Run, quantity: str, layers: tuple[str | None, str | None], least_gap: float
) -> Iterator[Moment]:
    by_step = {snapshot.step: snapshot for snapshot in theirs.history}
    for own in (snapshot for snapshot in ours.history if snapshot.step in by_step):
        moment = Moment(own.step, reading(own, layers[0], quantity), reading(by_step[own.step], layers[1], quantity))
        if _gap(moment.ours, moment.theirs) > least_gap:
            yield moment


def _first_to_part(difference: Difference) -> float:
    return math.inf if difference.first is None else difference.first.step


def _differences(run: Run, other: Run, quantities: Iterable[str]) -> list[Difference]:
    ours, theirs = run.history[-1], other.history[-1]
    is_alike = list(ours.scalars) == list(theirs.scalars)  # Else equal names say nothing.
    pairs = [(name, name) for name in ours.scalars] if is_alike else [(ours.features_layer, theirs.features_layer)]
    differences = []
    for quantity in quantities:
        found = []
        for pair in (pair for pair in pairs if quantity in ours.scalars.get(pair[0], ())):
            ends = reading(ours, pair[0], quantity), reading(theirs, pair[1], quantity)
            first = next(_moments_apart(run, other, quantity, pair, _LAYER_GAP), None)
            if first is not None or _gap(*ends) > _LAYER_GAP:
                layer = pair[0] if is_alike else None
                found.append(Difference(quantity, layer, first, *ends, pair[0] == ours.features_layer))
        if found:  # Of layers that part together, `min` gives the first.
            differences.append(replace(min(found, key=_first_to_part), layers=len(found)))
    depths = {name: depth for depth, name in enumerate([None, *ours.scalars])}
    return sorted(differences, key=lambda difference: (_first_to_part(difference), depths[difference.layer]))


def _pairing(run: Run, leader: Run, score: str) -> Pairing:
    score_differs = _gap(*(reading(each.history[-1], None, score) for each in (run, leader))) > _SCORE_GAP
    apart = list(_moments_apart(run, leader, score, (None, None), _SCORE_GAP))
    return Pairing(run, score_differs, apart, _differences(run, leader, WITH_KNOWN_NOISE))


def _have_same_data(first: Run, second: Run) -> bool:
    """Return whether two probes are the same samples, or look like two draws from the same data."""
    ours, theirs = (on_latest_probe(run.history)[0] for run in (first, second))
    if ours.probe and ours.probe == theirs.probe:
        return True
    pairs = list(zip(inputs(ours), inputs(theirs), strict=False))
    widths = [(ours.widths.get(a), theirs.widths.get(b)) for a, b in pairs]
    gaps = [_gap(reading(ours, a, name), reading(theirs, b, name)) for a, b in pairs for name in _OF_THE_DATA]
    return all(a == b for a, b in widths if a and b) and all(gap <= _LAYER_GAP for gap in gaps)


def _probe_sentence(run: Run, name: str, probe: Run) -> str:
    own, other = probe.history[-1], run.history[-1]
    held_out = f"the {other.split} data" if other.split else "the main probe"
    scores = [
        (score, reading(own, None, score), reading(other, None, score)) for score in SCORES if score in own.output
    ]
    ending = "".join(
        f" The model's {score} is {a} against {b}, {'beyond' if _gap(a, b) > _SCORE_GAP else 'within'} the noise."
        for score, a, b in scores
    )
    if own.samples != other.samples:
        sizes = f"The training probe {name!r} has {own.samples} {own.points} and {held_out} {other.samples}"
        return f"{sizes}. Size alone moves most quantities, so their layers are not compared.{ending}"
    both = f"With {own.samples} {own.points} each, the training probe {name!r} and {held_out}"
    # Of the other quantities, some always differ a little between samples that were trained on and others.
    found = [each for each in _differences(probe, run, ("knn_accuracy", "knn_r2")) if each.first is not None]
    if not found or (first := found[0].first) is None:
        return f"{both} are sorted by their labels equally well at every layer.{ending}"
    values = f"{found[0].quantity} is {first.ours} against {first.theirs}"
    return f"{both} first part at {found[0].layer or 'the features'}, by step {first.step}, where {values}.{ending}"


def probe_sentences(run: Run) -> list[str]:
    """Return, for each probe of training data, a sentence on where it parts from the main probe."""
    probes = {name: probe for name, probe in run.probes.items() if probe.history and run.history}
    return [
        _probe_sentence(run, name, probe)
        for name, probe in probes.items()
        if is_training_probe(name, probe.history[0].split)
    ]


def _differing_settings(runs: list[Run]) -> list[str]:
    """Return the settings whose values differ, those that every run has first."""
    known = [run.settings for run in runs if run.settings]
    keys = dict.fromkeys(key for settings in known for key in settings if key not in _NO_SETTINGS)
    differing = [key for key in keys if len({settings.get(key) for settings in known}) > 1]
    # A job's data and model say more than where it logs to.
    return sorted(
        differing,
        key=lambda key: (
            key.startswith("logger."),
            any(key not in each for each in known),
            not key.startswith("data."),
        ),
    )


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
    if len(runs) > 1 and (unrecorded := [run.name for run in runs if not run.settings]):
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
        compared: The largest group of runs on the same data. Only those are ranked and set against each other.
        leader: The one of them with the best score, or else the first.
        equals: The others that have just its score.
    """

    runs: list[Run]
    settings: list[str]
    score: str
    scores: dict[str, Reading]
    compared: list[Run]
    leader: Run
    equals: list[Run]
    pairings: list[Pairing]
    caveats: list[str]


def overlay(runs: list[Run]) -> Overlay | None:
    """Compare the runs on the same data with their best. Return None if fewer than two have measurements."""
    runs = [run for run in runs if run.history]
    if len(runs) < 2:
        return None
    score = next((name for name in SCORES for run in runs if name in run.history[-1].output), "")
    readings = {run.name: reading(run.history[-1], None, score) for run in runs}
    scores = {name: reading for name, reading in readings.items() if not math.isnan(reading.value)}
    compared = max(([other for other in runs if _have_same_data(run, other)] for run in runs), key=len)
    leader = max(compared, key=lambda run: scores[run.name].value if run.name in scores else -math.inf)
    others = [run for run in compared if run is not leader]
    equals = [run for run in others if run.name in scores and scores[run.name].value == scores[leader.name].value]
    pairings = [_pairing(run, leader, score) for run in others]
    return Overlay(
        runs, _differing_settings(runs), score, scores, compared, leader, equals, pairings, _caveats(compared)
    )
