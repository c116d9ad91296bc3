"""Rules on the data that reach the network."""

from lightning_geom.findings.finding import Evidence, Symptom, rule
from lightning_geom.findings.readings import inputs, ratio, skill

_MOST_RMS, _LEAST_ENTRY = 20, 0.02
_MOST_FACTOR, _MOST_OFFSET = 1.7, 0.75
_ENOUGH_SAMPLES = 64


@rule("data_mismatch")
def input_scale(run: Evidence) -> Symptom | None:
    # If the training data turn out to be fine, the fault is the difference between the two.
    if run.start.split == "validation" and run.training is None and len(run.history) == 1:
        return None
    for layer, found in run.start.entrances.items():
        rms = (found["mean"] ** 2 + found["std"] ** 2) ** 0.5
        is_faint = found["largest"] - abs(found["mean"]) < _LEAST_ENTRY and 0 < found["std"] < _LEAST_ENTRY / 2
        if rms > _MOST_RMS or is_faint:
            return Symptom(
                [layer],
                f"The first weights get inputs with mean {found['mean']:.3g} and standard deviation "
                f"{found['std']:.3g}, up to {found['largest']:.3g}. "
                "Check that they are scaled to about 1, and only once.",
            )
    return None


def _differ(ours: dict[str, float], theirs: dict[str, float]) -> bool:
    if abs(ours["mean"] - theirs["mean"]) > _MOST_OFFSET * max(ours["std"], theirs["std"]):
        return True
    narrow, wide = sorted((ours, theirs), key=lambda moments: moments["std"])
    # A few outliers move the standard deviation alone.
    return ratio(wide["std"], narrow["std"]) > _MOST_FACTOR and ratio(wide["bulk"], narrow["bulk"]) > _MOST_FACTOR


@rule()
def data_mismatch(run: Evidence) -> Symptom | None:
    if run.training is None or min(run.training.samples, run.start.samples) < _ENOUGH_SAMPLES:
        return None
    for layer, train in run.training.inputs.items():
        if (validation := run.start.inputs.get(layer)) is not None and _differ(train, validation):
            return Symptom(
                [layer],
                f"Training inputs have mean {train['mean']:.3g} and standard deviation {train['std']:.3g}, and "
                f"validation inputs {validation['mean']:.3g} and {validation['std']:.3g}. Check that both are "
                "normalised in the same way.",
            )
    return None


@rule()
def labels_uninformative(run: Evidence) -> Symptom | None:
    if run.training is None or run.training.samples < _ENOUGH_SAMPLES:
        return None
    skills = {layer: (skill(run.training, layer), skill(run.start, layer)) for layer in inputs(run.training)}
    if any(train.share > 2.5 * train.error for train, _ in skills.values()):
        return None
    for layer, (train, validation) in skills.items():
        if validation.share > 6 * max(train.error, validation.error) and train.share < validation.share / 4:
            return Symptom(
                [layer],
                f"Neighbouring inputs share their labels in the validation data ({validation.text}), but no more than "
                f"by chance in {run.training.samples} training samples ({train.text}). Check that inputs and labels "
                "are shuffled, filtered and indexed together.",
            )
    return None
