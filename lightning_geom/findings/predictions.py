"""Rules on what the model predicts, beside what its labels and its features allow."""

import math
from itertools import accumulate, pairwise
from statistics import fmean

from lightning_geom._errors import counted
from lightning_geom.findings import requirements
from lightning_geom.findings.finding import (
    CAUSES_IN_THE_LAYERS,
    CAUSES_IN_THE_SET_UP,
    Evidence,
    Symptom,
    is_measured,
    rule,
)
from lightning_geom.findings.scores import (
    LEAST_SKILL,
    is_learnable,
    is_trivial,
    lead,
    linear_score,
    linear_skill,
    noise,
    own_skill,
    recent_losses,
    typical_change,
)
from lightning_geom.findings.targets import class_terms
from lightning_geom.measurement.readings import output_layer, ratio, skill
from lightning_geom.measurement.snapshot import BatchFacts, Snapshot
from lightning_geom.training.record import StepRecord, guess_loss, guess_name, mean_loss

# Predictions are judged late in a run that is no smoke test and no slow start, or after a long plateau.
_LEAST_STEPS, _SLOW_START_STEPS, _PLATEAU_STEPS = 100, 300, 500
# The next three are fractions of the way from a constant guess to a perfect score.
_SETBACK = 0.15
# A fit to the probe itself may beat a sound model, as when validation has other speakers. So a small gap counts only
# beside a further sign.
_MOST_GAP, _MOST_GAP_WITH_SIGN = 0.25, 0.08
_MANY_ROWS = 30
_HARDLY_MOVED = 0.05
_TINY_BATCH = 8
_FAR_AT_START, _FAR_AT_THE_END = 1000, 30
_LEAST_GAIN = 0.08

_MOST_MODE_GAP = 0.3
_MOST_NARROW_LOSS, _CLASSES_PER_UNIT = 0.15, 4


def _tiny_batch(run: Evidence) -> float | None:
    """Return the size of the training batches, if that is too small for the model's BatchNorm."""
    size = run.training.batches.get("batch_size", math.inf) if run.training else math.inf
    return size if size <= _TINY_BATCH and run.now.observations.get("batch_norm") else None


def _has_had_setback(run: Evidence) -> bool:
    """Return whether the model once lost much of the skill that it had gained in this run."""
    skills = [max(own_skill(each), 0) for each in run.history[1:] if each.predictions and not each.lagging]
    drops = [best - now for best, now in zip(accumulate(skills, max), skills, strict=True)]
    return max(drops, default=0) > max(_SETBACK, 2 * noise(run.now))


def _shortfall(run: Evidence, snapshot: Snapshot) -> str | None:
    """Return how the predictions of one snapshot fall short, if they do."""
    output, found = snapshot.output, snapshot.predictions
    name = "accuracy" if "accuracy" in output else "r2"
    own, linear = f"The model's {name} is {output[name]:.3g}", linear_score(snapshot)
    gap = linear_skill(snapshot) - max(own_skill(snapshot), 0)
    is_telling = gap > _MOST_GAP or (gap > _MOST_GAP_WITH_SIGN and bool(_tiny_batch(run) or _has_had_setback(run)))
    features_know = is_telling and gap > 2 * noise(snapshot)
    fit = f"a linear fit to its own features at {snapshot.features_layer} reaches {linear:.3g}"
    if is_trivial(snapshot):
        trivial = f"{own}, where a constant guess gets {output.get('trivial_accuracy', 0):.3g}"
        return f"{trivial}, though {fit}" if features_know else trivial
    if features_know:
        return f"{own}, though {fit}"
    missed = found.get("missed_rows", 0)
    is_common = missed >= max(_MANY_ROWS, found["rows"] / found.get("classes", 1) / 2)
    # Where much is guesswork, the best answer may well be never to name some class.
    if is_common and not found["has_positions"] and linear_skill(snapshot) > 0.5:
        return f"The model never predicts class {found['missed_class']:.0f}, which {missed:.0f} samples have"
    return None


def _is_improving(run: Evidence) -> bool:
    halfway = run.at((run.start.step + run.now.step) // 2)
    # With many classes the loss falls long before the accuracy rises.
    losses = [block["loss"] for block in run.steps.blocks if block["step"] >= halfway.step]
    if len(losses) > 3 and max(losses[-2:]) < min(losses[:2]) - LEAST_SKILL * abs(losses[0]):
        return True
    return bool(halfway.predictions) and own_skill(run.now) > max(own_skill(halfway), 0) + LEAST_SKILL


def _is_late(run: Evidence) -> bool:
    steps = run.now.step - run.start.step
    if steps >= (_SLOW_START_STEPS if _is_improving(run) else _LEAST_STEPS) and run.now.progress >= requirements.LATE:
        return True
    before = run.at(run.now.step - max(_PLATEAU_STEPS, steps // 2))
    if steps < _PLATEAU_STEPS or not before.predictions:
        return False
    return own_skill(run.now) < own_skill(before) + LEAST_SKILL and _shortfall(run, before) is not None


def _can_judge_predictions(run: Evidence) -> str | None:
    if not run.now.predictions:
        return "needs the model's own score, and the start message says why there is none"
    if run.now.lagging:
        return "needs BatchNorm statistics that have caught up with training"
    if lacking := requirements.enough_rows(run) or requirements.steps(_LEAST_STEPS)(run):
        return lacking
    if math.isnan(own_skill(run.now)):
        return "needs a score that is not NaN"
    if _shortfall(run, run.now) is None:
        return None
    has_had_time = run.now.predictions.get("has_probe_labels") and run.now.step - run.start.step >= _SLOW_START_STEPS
    if not is_learnable(run) and not has_had_time:
        return "the score is trivial, but no layer predicts the labels either, so the task may be hard"
    return None if _is_late(run) else "the score is still poor, but the run may be too young to tell"


def _training_state(run: Evidence) -> str:
    """Return how far the weights have moved, and the learning rate."""
    change, rate = typical_change(run.now), run.now.learning_rate
    facts = [f"the weights have typically moved by {change:.2g} of their norm"] if change > 0 else []
    facts += [f"the learning rate is {rate:.3g}"] if rate >= 0 else []
    return f" {', and '.join(facts).capitalize()}." if facts else ""


def unmoved_failure(run: Evidence) -> str | None:
    """Return how a run has failed while its weights hardly moved, if it has."""
    if _can_judge_predictions(run) or not typical_change(run.now) < _HARDLY_MOVED or not is_learnable(run):
        return None
    shortfall = _shortfall(run, run.now)
    return shortfall and f"{shortfall}.{_training_state(run)} That is very little: raise the learning rate."


def _is_judged_by_loss(run: Evidence) -> bool:
    """Return whether a model without a score has a loss that can be set against that of a constant guess."""
    terms = run.steps.terms
    is_plain = bool(terms) and all(term["name"] and not term["is_weighted"] for term in terms)
    return not (run.history and run.now.predictions) and is_plain and run.steps.optimizers == 1


def _can_judge_the_model(run: Evidence) -> str | None:
    if _is_judged_by_loss(run):
        return requirements.watched_steps(run) or requirements.late_steps(run)
    return is_measured(run) or _can_judge_predictions(run)


def _poor_loss(record: StepRecord) -> Symptom | None:
    if not all(mean_loss(t["recent"]) > (1 - LEAST_SKILL) * guess_loss(t, t["recent"]) > 0 for t in record.terms):
        return None
    loss, guess = recent_losses(record)
    term = record.terms[0]
    numbers = f"{term['name']} is {loss:.3g} in the recent steps, where {guess_name(term)} gets {guess:.3g}"
    return Symptom([], f"The model's {numbers}. No check has found a cause.")


@rule(
    *CAUSES_IN_THE_LAYERS, *CAUSES_IN_THE_SET_UP, "learning_rate", needs=[_can_judge_the_model], reads_snapshots=False
)
def poor_predictions(run: Evidence) -> Symptom | None:
    """Look for a run that has failed, where no other check says why."""
    if _is_judged_by_loss(run):
        return _poor_loss(run.steps)
    if (shortfall := _shortfall(run, run.now)) is None:
        return None
    facts = _training_state(run)
    if run.now.predictions.get("has_probe_labels") and not is_learnable(run):
        facts += " Neither the inputs' neighbours nor any layer predict the labels much better than chance."
    if (batch_size := _tiny_batch(run)) is not None:
        facts += f" BatchNorm trains on batches of {batch_size:.0f}."
    if _is_improving(run) and not _has_had_setback(run) and not is_trivial(run.now):
        facts += " It is still improving."
    return Symptom([output_layer(run.now)], f"{shortfall}.{facts} No check has found a cause.")


def _balanced_skill(snapshot: Snapshot) -> float:
    found = snapshot.predictions
    if "balanced_accuracy" in found:
        return lead(found["balanced_accuracy"], 1 / found["classes"])
    return snapshot.output.get("r2", math.nan)


def _skill_in_training(record: StepRecord) -> float:
    """Return what `_balanced_skill` gives, for the recent real steps."""
    for term in class_terms(record)[:1]:
        recalls = [
            hits / size for hits, size in zip(term["recent"]["hits"], term["recent"]["sizes"], strict=True) if size
        ]
        return lead(fmean(recalls), 1 / len(recalls))
    is_squared_error = [term["name"] for term in record.data_terms[:1]] == ["mse_loss"]
    return 1 - ratio(*recent_losses(record)) if is_squared_error else math.nan


def _trails_training(snapshot: Snapshot, record: StepRecord) -> bool:
    """Return whether a score in evaluation mode is far below that of the recent real steps."""
    training = _skill_in_training(record)
    return training > _MOST_MODE_GAP and training - _balanced_skill(snapshot) > _MOST_MODE_GAP


def wants_replay(now: Snapshot, last_replay: Snapshot | None, record: StepRecord) -> bool:
    """Return whether to score training samples in evaluation mode, as the probe does far worse than late steps."""
    if last_replay is not None:
        # One that showed no gap points to overfitting, which lasts.
        if last_replay.step >= now.step or not (record.has_ended or _trails_training(last_replay, record)):
            return False
    return requirements.is_late(record) and bool(now.observations.get("batch_norm")) and _trails_training(now, record)


def _can_compare_modes(run: Evidence) -> str | None:
    if not run.now.observations.get("batch_norm"):
        return "is for models with BatchNorm"
    if lacking := requirements.loss_with_target(run) or requirements.late_steps(run):
        return lacking
    if math.isnan(_skill_in_training(run.steps)) or not run.now.predictions:
        return "needs the model's own score, of a few classes or of mse_loss"
    is_replayed = run.replay is not None and run.replay.step == run.now.step
    return None if is_replayed or not _trails_training(run.now, run.steps) else "needs the first training batches"


@rule("non_finite", "data_mismatch", "dropout_in_eval", "unshuffled", needs=[_can_compare_modes], is_withdrawn=True)
def train_eval_gap(run: Evidence) -> Symptom | None:
    """Look for a model that does much worse in evaluation mode, on the same data."""
    if run.replay is None or run.replay.step != run.now.step or not _trails_training(run.replay, run.steps):
        return None
    batch_size = _tiny_batch(run)
    advice = f"It trains on batches of {batch_size or 0:.0f}: use larger ones, or GroupNorm."
    return Symptom(
        [run.now.observations["batch_norm"]["layer"]],
        f"Training samples get {_skill_in_training(run.steps):.0%} of the way from a guess to a perfect score in "
        f"training, and {max(_balanced_skill(run.replay), 0):.0%} in evaluation mode, where BatchNorm uses its running "
        f"statistics. {advice if batch_size else 'Check its momentum, and that each batch is a fair sample.'}",
    )


def _has_many_classes(run: Evidence) -> str | None:
    return (
        None if run.now.predictions.get("classes", 0) >= _CLASSES_PER_UNIT else "is for classifiers of several classes"
    )


@rule(
    *("non_finite", "wrong_loss_input", "bad_targets"),
    needs=[_has_many_classes, requirements.quantities("knn_accuracy"), requirements.late_steps],
    is_withdrawn=True,
)
def bottleneck(run: Evidence) -> Symptom | None:
    """Look for a layer that is too narrow to keep the classes apart."""
    now, classes = run.now, run.now.predictions["classes"]
    if now.step < requirements.LATE * run.steps.step or not own_skill(now) < 0.5:
        return None
    for earlier, layer in pairwise(now.scalars):
        before, after = skill(now, earlier), skill(now, layer)
        is_narrow = now.widths.get(layer, math.inf) * _CLASSES_PER_UNIT <= classes and now.widths[layer] <= 2
        if is_narrow and before.share - after.share > max(_MOST_NARROW_LOSS, 4 * before.error):
            return Symptom(
                [layer],
                f"The {classes:.0f} classes are lost here, from {before.text} at {earlier} to {after.text}, and the "
                f"layer has only {counted(now.widths[layer], 'unit')}. Widen it, or remove it.",
            )
    return None


def _is_regression(run: Evidence) -> str | None:
    return None if "target_size" in run.now.predictions else "is for steps whose loss is that of a regression"


def _target_excess(snapshot: Snapshot) -> float:
    """Return how many times larger the targets are than the outputs. Small outputs reach a size of 1 at once."""
    found = snapshot.predictions
    return found.get("target_size", math.nan) / max(found.get("output_size", math.nan), 1)


@rule("input_scale", needs=[_is_regression])
def target_scale(run: Evidence) -> Symptom | None:
    """Look for regression targets that are far larger than the outputs."""
    is_far = _target_excess(run.start) >= _FAR_AT_START or (
        _target_excess(run.now) >= _FAR_AT_THE_END and _is_late(run)
    )
    if not is_far or not own_skill(run.now) < 0.5:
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
    is_as_good_as_features = renumbered > 0.8 * linear_score(run.now)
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
    """Look for classes that the splits number in different ways."""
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
