"""Rules on what the layers put out."""

import math

from lightning_geom.findings.finding import Evidence, Symptom, rule
from lightning_geom.findings.readings import gain, inputs, layers, radius, ratio, skill, value

_INPUT_FAULTS = ("input_scale", "data_mismatch")
# With fewer rows, rare units look dead and the dimension is mostly noise.
_ENOUGH_ROWS = 32
# Some networks start with zeros on purpose, and need a few updates.
_FIRST_STEPS = 5

_DEAD_SHARE = 0.8
_LEAST_GAIN, _MOST_GAIN, _MOST_CHANGE = 1e-4, 1e4, 300
_ONE_DIRECTION, _CONE = 1.3, 0.995


def _has_trained(run: Evidence) -> bool:
    return run.now.step - run.start.step >= _FIRST_STEPS


@rule(spreads=True)
def non_finite(run: Evidence) -> Symptom | None:
    rows = run.now.scalars.items()
    found = [layer for layer, row in rows if any(math.isnan(row.get(name, 0)) for name in ("rms", "mean_width"))]
    if not found:
        return None
    if found[0] in inputs(run.now):
        return Symptom(
            found, "NaN or infinity is already in the input. Check the data, and any division in preparing them."
        )
    return Symptom(
        found,
        f"The output holds NaN or infinity, as do {len(found) - 1} later layers. Check this layer and those since the "
        "last measured one for a division, root or logarithm, and check the learning rate and 16-bit overflow.",
    )


def _scale_symptom(run: Evidence, layer: str) -> str | None:
    now, change = gain(run.now, layer), ratio(radius(run.now, layer), radius(run.start, layer))
    if now > _MOST_GAIN or (0 < now < _LEAST_GAIN and (_has_trained(run) or len(run.history) > 1)):
        return f"Distances between samples are {now:.2g} times those at the input"
    # Growing from a small start, or shrinking from a large one, is what training should do.
    if (change > _MOST_CHANGE and now > _MOST_CHANGE) or (0 < change < 1 / _MOST_CHANGE and now < 1 / _MOST_CHANGE):
        return f"Distances between samples are {change:.2g} times what they were at step {run.start.step}"
    return None


@rule(*_INPUT_FAULTS, spreads=True)
def scale(run: Evidence) -> Symptom | None:
    found = {layer: text for layer in layers(run.now) if (text := _scale_symptom(run, layer))}
    if not found:
        return None
    advice = "Check the initialisation, the learning rate, weight decay, and whether a normalisation is missing."
    return Symptom(list(found), f"{next(iter(found.values()))}. {advice}")


@rule(*_INPUT_FAULTS, spreads=True)
def dead_units(run: Evidence) -> Symptom | None:
    found = [layer for layer in layers(run.now) if value(run.now, layer, "dead_units") >= _DEAD_SHARE]
    if not found or not _has_trained(run) or run.now.samples < _ENOUGH_ROWS:
        return None
    now, start = (value(snapshot, found[0], "dead_units") for snapshot in (run.now, run.start))
    return Symptom(
        found,
        f"{now:.0%} of the units give the same value for every sample, against {start:.0%} at step {run.start.step}. "
        "Check the learning rate, and the biases and weights that lead into this layer.",
    )


def _serves_the_task(run: Evidence, layer: str) -> bool:
    """A head with one or two outputs needs one direction, and training then discards the others."""
    now, start = skill(run.now, layer), skill(run.start, layer)
    return now.share > 4 * now.error and now.share > start.share - 2 * now.error


def _collapse_symptom(run: Evidence, layer: str) -> str | None:
    if radius(run.now, layer) == 0:
        return "Every sample gives the same output"
    if _serves_the_task(run, layer):
        return None
    cosine, first_cosine = (value(snapshot, layer, "mean_cosine") for snapshot in (run.now, run.start))
    if cosine > _CONE and 1 - cosine < (1 - first_cosine) / 10:
        return (
            f"All samples point one way: mean_cosine is {cosine:.4f}, from {first_cosine:.3f} at step {run.start.step}"
        )
    size, first_size = (value(snapshot, layer, "participation_ratio") for snapshot in (run.now, run.start))
    if size < _ONE_DIRECTION and first_size > 2 * size:
        numbers = f"participation_ratio is {size:.2f}, from {first_size:.1f} at step {run.start.step}"
        return f"Samples differ in one direction only: {numbers}"
    return None


@rule(*_INPUT_FAULTS, "labels_uninformative", spreads=True)
def collapse(run: Evidence) -> Symptom | None:
    if not _has_trained(run) or run.now.samples < _ENOUGH_ROWS:
        return None
    found = {layer: text for layer in layers(run.now) if (text := _collapse_symptom(run, layer))}
    if not found:
        return None
    advice = "Check the learning rate, and whether a constant output satisfies the loss, as without a stop-gradient."
    return Symptom(list(found), f"{next(iter(found.values()))}. {advice}")
