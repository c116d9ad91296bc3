"""Where a run stands in each quantity of the overview: what to hold its last value against, and one sentence."""

import math
from typing import NamedTuple

from lightning_geom.findings.activations import DEAD_SHARE
from lightning_geom.findings.scores import recent_losses
from lightning_geom.measurement.readings import AT_THE_OUTPUT, on_latest_probe, overview, overview_layer, radius
from lightning_geom.measurement.snapshot import Snapshot
from lightning_geom.reporting.noise import ACCURACIES, Level, Reading, fixed_level, reading, standard_error
from lightning_geom.storage.run import Run
from lightning_geom.training.record import guess_name

# Each is completed by what the value is held against.
_SENTENCES = {
    "angle_ratio": "Angles between samples are {} times what they were at {reference}",
    "boundary_margin_lift": "The margin (distance to the closest sample of another class ÷ distance to the farthest of "
    "one's own) is {margin}, where 1 would be classes far apart. Permuted labels give {control}, so it is {} times "
    "chance",
    "mean_width_normalized": "Projected on a random direction, the samples span {} standard deviations",
    "accuracy": "The model is right on {} of the probe",
    "r2": "The model explains {} of the targets' variance",
    "training_accuracy": "In training, the model predicted {} of its targets",
    "training_loss": "The loss of the latest steps was {}",
    "linear_accuracy": "A linear fit to the features is right on {} of the probe",
    "linear_r2": "A linear fit to the features explains {} of the variance",
    "knn_accuracy": "The nearest neighbour has a sample's class in {} of cases",
    "knn_r2": "Neighbours explain {} of the variance",
    "participation_ratio": "Samples differ in about {} directions",
    "mean_cosine": "Two samples have a mean cosine of {}",
    "euclidean_distortion": "Beyond the layer's gain, a distance typically changes by {}",
    "cka_to_start": "Where 1 is unchanged, the likeness to the start is {}",
    "retrieval_accuracy": "A row's nearest in the other layer is its partner in {} of cases",
    "dead_units": "At the layer with the most, now {layer}, {} of the units give every sample the same value",
    "outlier_ratio": "At the most extreme layer, now {layer}, the largest activation is {} times the mean one",
}
# What a lower, an equal and a higher value mean. The fixed level of these is 1, which their sentence explains.
_COMPARISONS = {
    "angle_ratio": ("angles are narrower than", "angles are as wide as", "angles are wider than"),
    "boundary_margin_lift": (
        "classes stand out less than",
        "classes stand out as much as",
        "classes stand out more than",
    ),
}
# Where a quantity has no value, though its layer is finite and not constant.
_UNDEFINED = {
    "angle_ratio": "the samples all point one way in the reference, or too many are zero",
    "boundary_margin_lift": "too many samples coincide, are alone in their class, or all have one class",
    "euclidean_distortion": "the samples coincide in the reference",
    "cka_to_start": "no earlier measurement of these samples can be compared",
    "r2": "the targets do not vary, or the head gives NaN",
    **dict.fromkeys(("linear_r2", "knn_r2"), "the targets do not vary, or are too few"),
    **dict.fromkeys(("linear_accuracy", "knn_accuracy"), "too few samples share a class"),
    **dict.fromkeys(("accuracy", "training_loss"), "the model or its loss gives NaN"),
}


class Standing(NamedTuple):
    levels: list[Level]
    sentence: str


def _levels(run: Run, quantity: str) -> list[Level]:
    """Return the quantity's fixed level, and its value in the random network or else at the start."""
    last, first = run.history[-1], on_latest_probe(run.history)[0]
    levels = [fixed_level(quantity, last)]
    if quantity == "training_loss" and len(run.steps.terms) == len(run.steps.data_terms) == 1:
        levels.append(Level(recent_losses(run.steps)[1], f"for {guess_name(run.steps.terms[0])}"))
    if run.baseline is not None and quantity not in AT_THE_OUTPUT:
        levels.append(Level(overview(run.baseline).get(quantity, math.nan), "in a random network", False))
    elif first is not last and quantity != "cka_to_start":
        first = next((each for each in run.history if quantity in each.output), first)
        levels.append(Level(overview(first).get(quantity, math.nan), f"at step {first.step}", False))
    return [level for level in levels if math.isfinite(level.value)]


def _why_undefined(last: Snapshot, layer: str | None, quantity: str) -> str:
    """Return the cause that the snapshot shows, or else the cases in which the quantity is not defined."""
    row = last.scalars.get(layer or last.features_layer, {})
    if layer is not None and radius(last, layer) == 0:
        return f"There is no value, since every sample has the same output at {layer}."
    if not math.isfinite(row.get("rms", 0)):
        return "There is no value, since the model gives NaN."
    if not {"rms", "mean_width"} <= row.keys():  # Then neither cause is ruled out.
        return 'There is no value. If no warning says why, add "default" to the metrics, which shows the cause.'
    return f"There is no value, since {_UNDEFINED[quantity]}." if quantity in _UNDEFINED else "There is no value."


def _width_meaning(now: Reading, levels: list[Level]) -> str:
    """Return what a mean width shows. A Gaussian cloud has about the same in any number of dimensions."""
    excess = next((now.value - each.value for each in levels if each.is_fixed), math.nan)
    if excess < -2 * now.error:
        return " So they form a simpler set than noise does, such as a few clusters or a line."
    if excess > 2 * now.error:
        return " So some samples lie far out, which hides any clusters from this number."
    return (
        f" The gap to noise is within what another probe could change (±{now.margin}), so this layer shows no sign "
        "of clusters (lower) or outliers (higher)."
    )


def _angles_by_class(last: Snapshot, layer: str | None) -> str:
    within, between = (reading(last, layer, f"angle_ratio_{pairs}").value for pairs in ("intra", "inter"))
    if math.isnan(within + between):
        return ""
    return f" Within a class the ratio is {within:#.2g}, and between classes {between:#.2g}."


def _meaning(quantity: str, now: Reading, levels: list[Level]) -> str:
    """Return what follows from the value, where something does."""
    if quantity == "mean_width_normalized":
        return _width_meaning(now, levels)
    if quantity == "outlier_ratio":
        return " Healthy networks can have hundreds, which makes them hard to quantise."
    if quantity == "dead_units":
        return " That is a fault." if now.value >= DEAD_SHARE else f" From {DEAD_SHARE:.0%} on, it would be a fault."
    if quantity not in _COMPARISONS or (other := next((each for each in levels if not each.is_fixed), None)) is None:
        return ""
    lower, equal, higher = _COMPARISONS[quantity]
    words = equal if abs(now.value - other.value) <= 2 * now.error else lower if now.value < other.value else higher
    return f" So {words} {other.label}."


def _shown(quantity: str, found: Reading) -> str:
    is_share = quantity in (*ACCURACIES, "training_accuracy", "dead_units", "euclidean_distortion")
    found = found._replace(error=min(found.error, abs(found.value) / 10))  # With one digit, unequal values read alike.
    return f"{Reading(100 * found.value, 100 * found.error)}%" if is_share else str(found)


def _standing(run: Run, quantity: str) -> Standing:
    last, levels = run.history[-1], _levels(run, quantity)
    layer = overview_layer(last, quantity)
    if math.isnan((now := reading(last, layer, quantity)).value):
        return Standing(levels, _why_undefined(last, layer, quantity))
    if quantity == "dead_units" and now.value == 0:  # Then no layer has the most.
        return Standing(levels, "No measured layer has a unit that gives every sample the same value.")
    reference = last.references.get(layer or "", "input")
    reference = "the input" if reference == "input" else reference
    margin, control = (f"{reading(last, layer, f'boundary_margin{end}').value:#.2g}" for end in ("", "_control"))
    sentence = _SENTENCES[quantity].format(
        _shown(quantity, now), layer=layer, reference=reference, margin=margin, control=control
    )
    said = [level for level in levels if not (quantity in _COMPARISONS and level.is_fixed)]
    values = (Reading(each.value, standard_error(quantity, each.value, last.samples)) for each in said)
    if against := " and ".join(f"{_shown(quantity, v)} {each.label}" for v, each in zip(values, said, strict=True)):
        sentence += f", against {against}"
    by_class = _angles_by_class(last, layer) if quantity == "angle_ratio" else ""
    return Standing(levels, f"{sentence}.{_meaning(quantity, now, levels)}{by_class}")


def standings(run: Run) -> dict[str, Standing]:
    """Return the standing of a measured run in each quantity of its overview."""
    return {quantity: _standing(run, quantity) for quantity in overview(run.history[-1])}
