"""The numbers that rules and reports read from a snapshot. Each is NaN where it was not measured."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from lightning_geom.functional._audit import confused_classes
from lightning_geom.measurement.snapshot import Snapshot

# What five neighbours that know nothing of the target score.
UNRELATED_R2 = -0.2
# Neighbours are often mutual, and then right or wrong together. That raises the variance of their accuracy so much.
MUTUAL_NEIGHBOURS = 1.5
_HARDEST = 12
_CONFUSED_PAIRS = 5
_ROWS_OF_A_PAIR = 4


def value(snapshot: Snapshot, layer: str, quantity: str) -> float:
    return (snapshot.scalars.get(layer) or snapshot.output_geometry.get(layer, {})).get(quantity, math.nan)


def on_latest_probe(history: Sequence[Snapshot]) -> Sequence[Snapshot]:
    """Return the snapshots since the probe last changed, as it does when a fit goes on with other data."""
    others = (k for k in reversed(range(len(history))) if history[k].probe not in ("", history[-1].probe))
    return history[next(others, -1) + 1 :]


def ratio(numerator: float, denominator: float) -> float:
    return numerator / denominator if denominator else math.nan


def inputs(snapshot: Snapshot) -> list[str]:
    return [layer for layer in snapshot.scalars if layer.partition("-")[0] == "input"]


def layers(snapshot: Snapshot) -> list[str]:
    return [layer for layer in snapshot.scalars if layer.partition("-")[0] != "input"]


def input_of(snapshot: Snapshot, layer: str) -> str:
    for _ in snapshot.references:
        layer = snapshot.references.get(layer, layer)
    return layer if layer in inputs(snapshot) else "input"


def radius(snapshot: Snapshot, layer: str) -> float:
    """The RMS distance to the centroid, which unlike `scale` does not depend on the reference."""
    width = value(snapshot, layer, "mean_width")
    return 0.0 if width == 0 else ratio(width, value(snapshot, layer, "mean_width_normalized"))


def gain(snapshot: Snapshot, layer: str) -> float:
    return ratio(radius(snapshot, layer), radius(snapshot, input_of(snapshot, layer)))


def has_constant_input(snapshot: Snapshot, layer: str) -> bool:
    """Return whether a layer lies behind one of several inputs that is the same in every sample, such as a clock."""
    constant = [name for name in inputs(snapshot) if radius(snapshot, name) == 0]
    return input_of(snapshot, layer) in constant and len(constant) < len(inputs(snapshot))


def output_layer(snapshot: Snapshot) -> str:
    """Return the name under which findings on the model's predictions go."""
    return snapshot.observations.get("output", {}).get("layer", snapshot.features_layer)


class Skill(NamedTuple):
    """How well neighbours predict the labels or targets: `share` is 0 by chance and 1 at best."""

    share: float
    error: float  # Its standard error by chance.
    text: str


def skill(snapshot: Snapshot, layer: str) -> Skill:
    row, count = snapshot.scalars.get(layer, {}), max(1, snapshot.samples)
    if "knn_r2" in row:
        return Skill(
            (row["knn_r2"] - UNRELATED_R2) / (1 - UNRELATED_R2), 1 / math.sqrt(count), f"knn_r2 {row['knn_r2']:.2f}"
        )
    accuracy, chance = row.get("knn_accuracy", math.nan), snapshot.chance
    error = math.sqrt(MUTUAL_NEIGHBOURS * ratio(chance, count * (1 - chance)))
    return Skill(ratio(accuracy - chance, 1 - chance), error, f"knn_accuracy {accuracy:.2f}")


def _worst_first(snapshot: Snapshot) -> list[int]:
    margins = snapshot.by_sample.get("margins", [])
    return sorted((row for row, margin in enumerate(margins) if not math.isnan(margin)), key=margins.__getitem__)


def hardest_rows(snapshot: Snapshot) -> list[int]:
    """Return the rows of the map whose predictions are the furthest off, the worst first."""
    return _worst_first(snapshot)[:_HARDEST]


def confused_rows(snapshot: Snapshot) -> dict[tuple[str, str], list[int]]:
    """Return the pairs of classes that are mixed up most, each with the rows of its worst mistakes."""
    if not (predicted := snapshot.by_sample.get("predicted")):
        return {}
    given, rows = snapshot.colours, _worst_first(snapshot)
    return {
        (a, b): [row for row in rows if {given[row], predicted[row]} == {a, b}][:_ROWS_OF_A_PAIR]
        for a, b, _ in confused_classes(given, predicted)[:_CONFUSED_PAIRS]
    }


def is_training_probe(name: str, split: str = "") -> bool:
    """Return whether a further probe holds training data. Its name decides unless it is of a Trainer's `split`."""
    return split == "train" if split else name.startswith("train")


OVERVIEW_PREFIX = "geometry_overview/"
SCORES = ("accuracy", "r2")
AT_THE_OUTPUT = (*SCORES, "training_accuracy", "training_loss")
_AT_THE_FEATURES = (
    "linear_accuracy",
    "linear_r2",
    "knn_accuracy",
    "knn_r2",
    "boundary_margin_lift",
    "participation_ratio",
    "mean_cosine",
    "angle_ratio",
    "euclidean_distortion",
    "mean_width_normalized",
    "cka_to_start",
)
AT_THEIR_LARGEST = ("retrieval_accuracy", "dead_units", "outlier_ratio")


def overview_layer(snapshot: Snapshot, quantity: str) -> str | None:
    """Return the layer at which the overview reads a quantity, or None for the model's own score."""
    if quantity in AT_THE_OUTPUT:
        return None
    if quantity not in AT_THEIR_LARGEST:
        return snapshot.features_layer
    values = {
        layer: value(snapshot, layer, quantity) for layer in layers(snapshot) if quantity in snapshot.scalars[layer]
    }
    return max(values, key=lambda layer: -math.inf if math.isnan(values[layer]) else values[layer], default="")


def overview(snapshot: Snapshot) -> dict[str, float]:
    """Return the model's score, some quantities at the features, and others at the layer where they are largest."""
    found = {}
    for quantity in (*AT_THE_OUTPUT, *_AT_THE_FEATURES, *AT_THEIR_LARGEST):
        layer = overview_layer(snapshot, quantity)
        row = snapshot.output if layer is None else snapshot.scalars.get(layer, {})
        if quantity in row:
            found[quantity] = row[quantity]
    return found
