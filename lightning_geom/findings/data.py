"""Rules on the data that reach the network."""

import math

from lightning_geom._errors import counted
from lightning_geom.findings import requirements
from lightning_geom.findings.finding import CAUSES_IN_THE_LAYERS, CAUSES_IN_THE_SET_UP, Evidence, Symptom, rule
from lightning_geom.findings.scores import is_learnable, is_trivial, recent_losses
from lightning_geom.measurement.readings import inputs, ratio, skill
from lightning_geom.measurement.snapshot import BatchFacts, Moments, Snapshot

_MOST_RMS, _LEAST_ENTRY = 20, 0.02
_MOST_FACTOR, _MOST_OFFSET = 1.7, 0.75
# A normalisation after the first weights makes up for values such as decibels. Bytes reach further, and do harm
# only where its statistics come from other data.
_MOST_NORMALISED, _MOST_NEGATIVE_NORMALISED, _BYTES = 200, 400, 256
# Classes are out of order if a shuffle would change the class this often, and this many times as often as they do.
_LEAST_CHANGES, _FEWER_CHANGES = 20, 3
_SERIES_STEP_RATIO = 0.7
_LEAST_COPIES = 5
_LEAST_CONFLICTS, _MOSTLY = 20, 0.9
_EXACT_RESIDUAL = 1e-8
_FITTED = 0.85  # Of the loss of a constant guess.
_MORE_COPIED = 10
_IN_STEP = "Check that inputs and labels are shuffled, filtered and indexed together."

_BOTH_SPLITS = (requirements.validation_data, requirements.training_batches)


def badly_scaled_entrance(start: Snapshot) -> str | None:
    """Return the first module with weights that gets inputs far from a size of 1."""
    for layer, found in start.entrances.items():
        rms = (found["mean"] ** 2 + found["std"] ** 2) ** 0.5
        is_faint = found["largest"] - abs(found["mean"]) < _LEAST_ENTRY and 0 < found["std"] < _LEAST_ENTRY / 2
        limit = _MOST_NORMALISED if start.observations.get("batch_norm", {}).get("is_trained") else _BYTES
        limit = _MOST_NEGATIVE_NORMALISED if found["mean"] < 0 else limit
        is_normalised = layer in start.observations.get("normalised", {}) and found["largest"] < limit
        if is_faint or (rms > _MOST_RMS and not is_normalised):
            return layer
    return None


def _has_raw_inputs(run: Evidence) -> str | None:
    return None if run.start.inputs else "is for inputs that are numbers, and not token ids"


@rule("data_mismatch", needs=[_has_raw_inputs])
def input_scale(run: Evidence) -> Symptom | None:
    """Look for inputs that are far too large or too small."""
    # If the training data turn out to be fine, the fault is the difference between the two.
    if run.start.split == "validation" and run.training is None and len(run.history) == 1:
        return None
    if (layer := badly_scaled_entrance(run.start)) is None:
        return None
    found = run.start.entrances[layer]
    return Symptom(
        [layer],
        f"The first weights get inputs with mean {found['mean']:.3g} and standard deviation {found['std']:.3g}, up to "
        f"{found['largest']:.3g}. Check that they are scaled to about 1, and only once.",
    )


def _differ(ours: Moments, theirs: Moments) -> bool:
    if abs(ours["mean"] - theirs["mean"]) > _MOST_OFFSET * max(ours["std"], theirs["std"]):
        return True
    narrow, wide = sorted((ours, theirs), key=lambda moments: moments["std"])
    # A few outliers move the standard deviation alone.
    return ratio(wide["std"], narrow["std"]) > _MOST_FACTOR and ratio(wide["bulk"], narrow["bulk"]) > _MOST_FACTOR


@rule("unshuffled", needs=[*_BOTH_SPLITS, _has_raw_inputs])
def data_mismatch(run: Evidence) -> Symptom | None:
    """Look for training and validation inputs that are scaled differently."""
    assert run.training is not None
    for layer, train in run.training.inputs.items():
        if (validation := run.start.inputs.get(layer)) is not None and _differ(train, validation):
            return Symptom(
                [layer],
                f"Training inputs have mean {train['mean']:.3g} and standard deviation {train['std']:.3g}, and "
                f"validation inputs {validation['mean']:.3g} and {validation['std']:.3g}. Check that both are "
                "normalised in the same way.",
            )
    return None


def _conflicting_copies(run: Evidence) -> Symptom | None:
    """Inputs that take few values recur under any labels, but then most samples have many copies."""
    found = run.training.batches if run.training else {}
    twins, conflicts = found.get("twins", 0), found.get("conflicting_twins", 0)
    if run.training is None or conflicts < max(_LEAST_CONFLICTS, _MOSTLY * twins) or found["distinct"] < 0.5:
        return None
    return Symptom(
        ["input"],
        f"{twins:.0f} of {run.training.samples} training samples have an exact copy, and for {conflicts:.0f} of them "
        "it has another label. Check that each class reads its own files.",
    )


def _can_judge_labels(run: Evidence) -> str | None:
    needs = (*_BOTH_SPLITS, requirements.labels, requirements.quantities("knn_accuracy", "knn_r2"))
    return None if _conflicting_copies(run) else next(filter(None, (need(run) for need in needs)), None)


def _memorised_labels(run: Evidence) -> Symptom | None:
    """Return the symptom of labels that are astray in both splits. That they are learned shows that training works."""
    loss, guess = recent_losses(run.steps)
    if requirements.late_steps(run) or not run.now.predictions.get("has_probe_labels") or not loss < _FITTED * guess:
        return None
    neighbours = [skill(run.start, layer) for layer in inputs(run.start)]
    if not is_trivial(run.now) or is_learnable(run) or not all(each.share < 3 * each.error for each in neighbours):
        return None
    return Symptom(
        inputs(run.start)[:1],
        f"The model fits its training targets, with a loss of {loss:.3g} where a constant guess gets {guess:.3g}. Yet "
        "neither it, nor any layer, nor the inputs' neighbours predict the validation labels better than chance. "
        f"{_IN_STEP} If they are, the inputs may not hold the answer.",
        unless=tuple({*CAUSES_IN_THE_SET_UP, *CAUSES_IN_THE_LAYERS} - {"labels_uninformative", "overfitting"}),
    )


@rule("unshuffled", needs=[_can_judge_labels])
def labels_uninformative(run: Evidence) -> Symptom | None:
    """Look for labels that have come apart from their inputs in one split."""
    assert run.training is not None
    if conflict := _conflicting_copies(run):
        return conflict
    skills = {layer: (skill(run.training, layer), skill(run.start, layer)) for layer in inputs(run.training)}
    splits = (run.training, "training"), (run.start, "validation")
    # Copies among the training samples, as after oversampling, make any labels look informative there.
    has_copies = run.training.batches.get("distinct", 0) < _MOSTLY
    for astray, sound in ((0, 1),) if has_copies else ((0, 1), (1, 0)):
        if any(pair[astray].share > 2.5 * pair[astray].error for pair in skills.values()):
            continue
        for layer, pair in skills.items():
            if pair[sound].share > 6 * max(each.error for each in pair) and pair[astray].share < pair[sound].share / 4:
                return Symptom(
                    [layer],
                    f"Neighbouring inputs share their labels in the {splits[sound][1]} data ({pair[sound].text}), "
                    f"but no more than by chance in {splits[astray][0].samples} {splits[astray][1]} samples "
                    f"({pair[astray].text}). {_IN_STEP}",
                )
    return _memorised_labels(run)


def _has_label_order(run: Evidence) -> str | None:
    if run.training and "batch_size" not in run.training.batches:
        return "needs the order of the training batches, which only a Trainer shows"
    return None if run.training and "runs" in run.training.batches else "needs one class for each training sample"


@rule(needs=[requirements.classes, requirements.training_batches, _has_label_order])
def unshuffled(run: Evidence) -> Symptom | None:
    """Look for training samples that come class by class."""
    assert run.training is not None
    found, samples = run.training.batches, run.training.samples
    runs = int(found["runs"])
    shuffled_changes = samples * (1 - run.start.chance)
    if runs > found["classes"] or shuffled_changes < max(_LEAST_CHANGES, _FEWER_CHANGES * (runs - 1)):
        return None
    # A sampler that draws a few classes for each batch gives short runs, in no order.
    has_long_runs = samples / runs > found["batch_size"] or (bool(found["is_sorted"]) and runs > 6)
    if not has_long_runs or found["step_ratio"] < _SERIES_STEP_RATIO:
        return None
    order = "all have one class" if runs == 1 else f"come class by class, in {counted(runs, 'block')}"
    return Symptom(
        ["input"],
        f"The first {samples} training samples {order}, so the model keeps unlearning the other classes. "
        "Pass shuffle=True to the training DataLoader, or shuffle the files of a stream.",
    )


def _is_oversampled(found: BatchFacts) -> bool:
    """Return whether many different samples of one class are copies, and hardly any of another.

    Oversampling before the split also repeats samples within each split, as chance would, but not in all classes.
    """
    most, least = found.get("most_copied_share", 0), found.get("least_copied_share", 0)
    is_telling = most * found.get("least_copied_rows", 0) >= _MORE_COPIED
    return is_telling and found["most_copied_originals"] >= _MORE_COPIED and most > _MORE_COPIED * least


def _has_searched_other_data(run: Evidence) -> bool:
    """Return whether validation samples were sought in training, and are not simply the training samples again."""
    if run.training is None or "copies" not in (found := run.training.batches):
        return False
    return not found["copies"] == found["held_out"] == run.training.samples


def _copies_in_training(run: Evidence) -> Symptom | None:
    if run.training is None or not _has_searched_other_data(run):
        return None
    found = run.training.batches
    copies, held_out = int(found["copies"]), int(found["held_out"])
    # Inputs that take few values recur by chance, also within each split.
    expected = found["repeats"] * held_out
    are_many = copies >= max(_LEAST_COPIES, 3 * expected + 3 * math.sqrt(expected))
    if not (are_many or _is_oversampled(found)):
        return None
    return Symptom(
        ["input"],
        f"{copies} of {held_out} validation samples also occur among the first {run.training.samples} training "
        "samples, so validation scores are too good. Split the data before any oversampling or augmentation, and "
        "remove duplicates.",
    )


def _target_among_inputs(run: Evidence) -> Symptom | None:
    for layer, found in run.start.inputs.items():
        if found.get("target_residual", 1) < _EXACT_RESIDUAL:
            return Symptom(
                [layer],
                f"Column {found['target_column']:.0f} of the input is the target itself, at most rescaled, in all "
                f"{run.start.samples} samples. Drop it from the features.",
            )
    return None


def _can_find_leaks(run: Evidence) -> str | None:
    """Without held-out data only the columns can be checked, which is no reason to call the check passed."""
    if _target_among_inputs(run) or _has_searched_other_data(run):
        return None
    lacking = requirements.validation_data(run) or requirements.training_batches(run)
    if lacking is None and run.start.points == "tokens":
        return "needs samples as points, and not tokens"
    return lacking or "needs validation data that are not the training data, as a set of the same size may be"


@rule(needs=[_can_find_leaks])
def leak(run: Evidence) -> Symptom | None:
    """Look for a target among the inputs, or validation samples in the training data."""
    return _target_among_inputs(run) or _copies_in_training(run)
