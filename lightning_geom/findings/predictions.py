"""Rules on what the model predicts, beside what its labels and its features allow."""

import math
from itertools import accumulate
from statistics import median

from lightning_geom.findings import requirements
from lightning_geom.findings.finding import Evidence, Symptom, rule
from lightning_geom.measurement.readings import output_layer, ratio, skill, value
from lightning_geom.measurement.snapshot import BatchFacts, Snapshot

# Predictions are judged late in a run that is no smoke test and no slow start, or after a long plateau.
_LEAST_STEPS, _SLOW_START_STEPS, _LATE, _PLATEAU_STEPS = 100, 300, 0.75, 500
# These are fractions of the way from a constant guess to a perfect score.
_LEAST_SKILL, _KNOWN_SKILL, _SETBACK = 0.03, 0.15, 0.15
# A fit to the probe itself may beat a sound model, as when validation has other speakers. So a small gap counts only
# beside a further sign.
_MOST_GAP, _MOST_GAP_WITH_SIGN = 0.25, 0.08
_MANY_ROWS = 30
_HARDLY_MOVED = 0.05
_TINY_BATCH = 8
_FAR_AT_START, _FAR_AT_THE_END = 1000, 30
_LEAST_GAIN = 0.08

_ALL_CAUSES = (
    *("non_finite", "scale", "dead_units", "collapse", "not_learning", "input_scale", "data_mismatch", "target_scale"),
    *("labels_uninformative", "label_mismatch", "unshuffled", "wrong_loss_input", "mixed_samples", "dropout_in_eval"),
    "overfitting",
)


def _lead(score: float, trivial: float) -> float:
    return ratio(score - trivial, 1 - trivial)


def _own_skill(snapshot: Snapshot) -> float:
    """Return the model's lead over a constant guess. A loss with class weights gives up accuracy for rare classes."""
    output, found = snapshot.output, snapshot.predictions
    if "accuracy" not in output:
        return output.get("r2", math.nan)
    balanced = _lead(found["balanced_accuracy"], 1 / found["classes"])
    return max(_lead(output["accuracy"], output["trivial_accuracy"]), balanced)


def _linear_score(snapshot: Snapshot) -> float:
    """Return the score of the linear fit to the features, if it is for the labels that the model predicts."""
    name = "linear_accuracy" if "accuracy" in snapshot.output else "linear_r2"
    return value(snapshot, snapshot.features_layer, name) if snapshot.predictions.get("has_probe_labels") else math.nan


def _linear_skill(snapshot: Snapshot) -> float:
    return _lead(_linear_score(snapshot), snapshot.output.get("trivial_accuracy", 0))


def _noise(snapshot: Snapshot) -> float:
    """Return about two standard errors of a skill."""
    trivial = snapshot.output.get("trivial_accuracy", 0.5)
    return 2 * math.sqrt(ratio(trivial, (1 - trivial) * snapshot.predictions["rows"]))


def _is_learnable(run: Evidence) -> bool:
    """Return whether anything has shown that the task can be learned. Texts and images always have some structure."""
    if not run.now.predictions.get("has_probe_labels"):
        return bool(run.now.predictions.get("has_positions"))
    skills = [skill(snapshot, layer) for snapshot in (run.start, run.now) for layer in snapshot.scalars]
    by_neighbours = any(each.share > max(_KNOWN_SKILL, 5 * each.error) for each in skills)
    least = max(_KNOWN_SKILL, 2 * _noise(run.now))
    return by_neighbours or any(_linear_skill(each) > least for each in (run.start, run.now) if each.predictions)


def _is_trivial(snapshot: Snapshot) -> bool:
    return _own_skill(snapshot) < _LEAST_SKILL + _noise(snapshot)


def _tiny_batch(run: Evidence) -> float | None:
    """Return the size of the training batches, if that is too small for the model's BatchNorm."""
    size = run.training.batches.get("batch_size", math.inf) if run.training else math.inf
    return size if size <= _TINY_BATCH and run.now.observations.get("batch_norm") else None


def _has_had_setback(run: Evidence) -> bool:
    """Return whether the model once lost much of the skill that it had gained in this run."""
    skills = [max(_own_skill(each), 0) for each in run.history[1:] if each.predictions and not each.lagging]
    drops = [best - now for best, now in zip(accumulate(skills, max), skills, strict=True)]
    return max(drops, default=0) > max(_SETBACK, 2 * _noise(run.now))


def _shortfall(run: Evidence, snapshot: Snapshot) -> str | None:
    """Return how the predictions of one snapshot fall short, if they do."""
    output, found = snapshot.output, snapshot.predictions
    name = "accuracy" if "accuracy" in output else "r2"
    own, linear = f"The model's {name} is {output[name]:.3g}", _linear_score(snapshot)
    gap = _linear_skill(snapshot) - max(_own_skill(snapshot), 0)
    is_telling = gap > _MOST_GAP or (gap > _MOST_GAP_WITH_SIGN and bool(_tiny_batch(run) or _has_had_setback(run)))
    features_know = is_telling and gap > 2 * _noise(snapshot)
    fit = f"a linear fit to its own features at {snapshot.features_layer} reaches {linear:.3g}"
    if _is_trivial(snapshot):
        trivial = f"{own}, where a constant guess gets {output.get('trivial_accuracy', 0):.3g}"
        return f"{trivial}, though {fit}" if features_know else trivial
    if features_know:
        return f"{own}, though {fit}"
    missed = found.get("missed_rows", 0)
    is_common = missed >= max(_MANY_ROWS, found["rows"] / found.get("classes", 1) / 2)
    # Where much is guesswork, the best answer may well be never to name some class.
    if is_common and not found["has_positions"] and _linear_skill(snapshot) > 0.5:
        return f"The model never predicts class {found['missed_class']:.0f}, which {missed:.0f} samples have"
    return None


def _is_improving(run: Evidence) -> bool:
    halfway = run.at((run.start.step + run.now.step) // 2)
    return bool(halfway.predictions) and _own_skill(run.now) > max(_own_skill(halfway), 0) + _LEAST_SKILL


def _is_late(run: Evidence) -> bool:
    steps = run.now.step - run.start.step
    if steps >= (_SLOW_START_STEPS if _is_improving(run) else _LEAST_STEPS) and run.now.progress >= _LATE:
        return True
    before = run.at(run.now.step - max(_PLATEAU_STEPS, steps // 2))
    if steps < _PLATEAU_STEPS or not before.predictions:
        return False
    return _own_skill(run.now) < _own_skill(before) + _LEAST_SKILL and _shortfall(run, before) is not None


def _can_judge_predictions(run: Evidence) -> str | None:
    if not run.now.predictions:
        return "needs the model's own score, and the start message says why there is none"
    if run.now.lagging:
        return "needs BatchNorm statistics that have caught up with training"
    if lacking := requirements.enough_rows(run) or requirements.steps(_LEAST_STEPS)(run):
        return lacking
    if math.isnan(_own_skill(run.now)):
        return "needs a score that is not NaN"
    if _shortfall(run, run.now) is None:
        return None
    if not _is_learnable(run):
        return "the score is trivial, but no layer predicts the labels either, so the task may be hard"
    return None if _is_late(run) else "the score is still poor, but the run may be too young to tell"


def _training_state(run: Evidence) -> str:
    """Return how far the weights have moved and the learning rate, with the advice that follows from them."""
    changes = [row["change"] for row in run.now.weights.values() if 0 < row["change"] < math.inf]
    change = median(changes) if changes else math.nan
    facts = [f"the weights have typically moved by {change:.2g} of their norm"] if changes else []
    facts += [f"the learning rate is {run.now.learning_rate:.3g}"] if run.now.learning_rate >= 0 else []
    state = f"{', and '.join(facts).capitalize()}. " if facts else ""
    if (batch_size := _tiny_batch(run)) is not None:
        return f"{state}BatchNorm trains on batches of {batch_size:.0f}: use larger ones, or GroupNorm."
    if change < _HARDLY_MOVED:
        return f"{state}That is very little: raise the learning rate, or check its schedule."
    if _is_improving(run) and not _has_had_setback(run):
        return f"{state}The score is still rising: train longer, or raise the learning rate of the last layers."
    return f"{state}Check that the learning rate is not too high, that gradients are cleared, and the loss and labels."


@rule(*_ALL_CAUSES, needs=[_can_judge_predictions])
def poor_predictions(run: Evidence) -> Symptom | None:
    shortfall = _shortfall(run, run.now)
    return None if shortfall is None else Symptom([output_layer(run.now)], f"{shortfall}. {_training_state(run)}")


def _is_regression(run: Evidence) -> str | None:
    return None if "target_size" in run.now.predictions else "is for steps whose loss is that of a regression"


def _target_excess(snapshot: Snapshot) -> float:
    """Return how many times larger the targets are than the outputs. Small outputs reach a size of 1 at once."""
    found = snapshot.predictions
    return found.get("target_size", math.nan) / max(found.get("output_size", math.nan), 1)


@rule("input_scale", needs=[_is_regression])
def target_scale(run: Evidence) -> Symptom | None:
    is_far = _target_excess(run.start) >= _FAR_AT_START or (
        _target_excess(run.now) >= _FAR_AT_THE_END and _is_late(run)
    )
    if not is_far or not _own_skill(run.now) < 0.5:
        return None
    found = run.now.predictions
    return Symptom(
        [output_layer(run.now)],
        f"The targets have a size of {found['target_size']:.3g}, and the outputs of {found['output_size']:.3g}. "
        "Training will spend its steps on growing the weights. Standardise the targets, and scale predictions back.",
    )


def _is_gain(renumbered: float, plain: float, rows: float) -> bool:
    return renumbered - plain > max(_LEAST_GAIN, 4 * math.sqrt((renumbered + plain) / rows))


def _mismatch_of_neighbours(found: BatchFacts) -> str | None:
    renumbered, plain = found["renumbered_accuracy"], found["held_out_accuracy"]
    # Held-out classes also resemble some training class, but less than its own samples do.
    are_same_classes = renumbered > 0.75 * found["own_accuracy"] and found["distance_ratio"] < 1.2
    if not are_same_classes or not _is_gain(renumbered, plain, found["held_out"]):
        return None
    text = (
        f"The nearest training sample has a validation sample's label in {plain:.0%} of cases, and in {renumbered:.0%} "
        "once the classes are renumbered"
    )
    if "train_label" in found:
        text += f": training's class {found['train_label']:.0f} is validation's {found['held_out_label']:.0f}"
    return text


def _mismatch_of_predictions(run: Evidence) -> str | None:
    found = run.now.predictions
    if "renumbered_accuracy" not in found or run.now.step - run.start.step < _LEAST_STEPS:
        return None
    renumbered, plain = found["renumbered_accuracy"], found["balanced_accuracy"]
    # A head that has not learned yet also sorts well separated classes, under any numbers.
    has_learned = not run.now.weights.get(output_layer(run.now), {}).get("change", math.nan) < 4 * _HARDLY_MOVED
    is_as_good_as_features = renumbered > 0.8 * _linear_score(run.now)
    if not has_learned or not is_as_good_as_features or not _is_gain(renumbered, plain, found["rows"]):
        return None
    return f"The model's validation accuracy is {plain:.0%}, and {renumbered:.0%} once the classes are renumbered"


@rule(
    "unshuffled",
    "labels_uninformative",
    "data_mismatch",
    needs=[requirements.validation_data, requirements.classes, requirements.training_batches],
)
def label_mismatch(run: Evidence) -> Symptom | None:
    assert run.training is not None
    found = run.training.batches
    text = None
    if "renumbered_accuracy" in found:
        text = _mismatch_of_neighbours(found)
        if text is None and _is_gain(found["held_out_accuracy"], 1 / found.get("classes", 1), found["held_out"]):
            if found["held_out_accuracy"] > 0.9 * found["own_accuracy"]:  # The inputs show that the labels agree.
                return None
    if (text := text or _mismatch_of_predictions(run)) is None:
        return None
    return Symptom(["input"], f"{text}. Build the mapping from names to numbers once, and use it for both splits.")
