"""The few curves that say how a run is going, under keys that hold no layer's name."""

import math

from lightning_geom.findings.readings import layers, value
from lightning_geom.measurement.snapshot import Snapshot

OVERVIEW_PREFIX = "geometry_overview/"
SCORES = ("accuracy", "r2")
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
    if quantity in SCORES:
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
    for quantity in (*SCORES, *_AT_THE_FEATURES, *AT_THEIR_LARGEST):
        layer = overview_layer(snapshot, quantity)
        row = snapshot.output if layer is None else snapshot.scalars.get(layer, {})
        if quantity in row:
            found[quantity] = row[quantity]
    return found
