"""How much a quantity would vary between probes of one size, and what it would be by chance."""

import math
from collections import Counter

from lightning_geom.measurement.readings import MUTUAL_NEIGHBOURS, UNRELATED_R2
from lightning_geom.measurement.snapshot import Snapshot

# By accuracy, its variance over that of independent trials.
ACCURACIES = {"accuracy": 1.0, "linear_accuracy": 1.0, "knn_accuracy": MUTUAL_NEIGHBOURS, "retrieval_accuracy": 1.0}
_R2 = ("r2", "linear_r2", "knn_r2")
# Standard errors times the root of the probe's size, as they are and as a fraction of the value. They are round
# figures on the cautious side, which benchmarks/noise.py checks on disjoint probes.
_ABSOLUTE = {"mean_cosine": 0.5, "dead_units": 0.5, "cka_to_start": 1.0}
_RELATIVE = {
    "angle_ratio": 1.0,
    "rms": 1.0,
    "euclidean_distortion": 1.5,
    "mean_width_normalized": 1.5,
    "participation_ratio": 2.0,
    "boundary_margin_lift": 2.0,
}
WITH_KNOWN_NOISE = (*ACCURACIES, *_R2, *_RELATIVE, *_ABSOLUTE)


def standard_error(quantity: str, value: float, samples: int) -> float:
    """Return the standard error that the choice of samples gives a value, or NaN if that is not known."""
    if quantity in ACCURACIES:
        # Agresti and Coull's estimate, which is not 0 at an accuracy of 0 or 1.
        smoothed = (value * samples + 2) / (samples + 4)
        return math.sqrt(ACCURACIES[quantity] * abs(smoothed * (1 - smoothed)) / (samples + 4))
    root = math.sqrt(max(1, samples))
    if quantity in _R2:  # It is one less a ratio of two mean squares.
        return 2.5 * abs(1 - value) / root
    return _ABSOLUTE.get(quantity, _RELATIVE.get(quantity, math.nan) * abs(value)) / root


def rounded(value: float, error: float) -> str:
    """Return a value down to the first digit of its standard error, or with three digits if it has none.

    Examples:
        >>> rounded(0.75684, 0.0134), rounded(0.99121, 0.0032), rounded(1234.5, 77), rounded(0.75684, math.nan)
        ('0.76', '0.991', '1234', '0.757')
    """
    if math.isnan(value):
        return "n/a"
    if not (0 < error < math.inf and 1e-6 < abs(value) < 1e6):
        return f"{value:.3g}"
    return f"{value:.{max(0, -math.floor(math.log10(error)))}f}"


def chance_level(quantity: str, snapshot: Snapshot) -> float:
    """Return what a score would be without any knowledge of the labels, or NaN."""
    if quantity in _R2:
        return UNRELATED_R2 if quantity == "knn_r2" else 0.0
    if quantity == "accuracy":
        return snapshot.output.get("trivial_accuracy", math.nan)
    if quantity == "linear_accuracy" and snapshot.colours:  # A fit can always give the most common class.
        return max(Counter(snapshot.colours).values()) / len(snapshot.colours)
    if quantity == "retrieval_accuracy":
        return 1 / snapshot.samples
    return snapshot.chance if quantity == "knn_accuracy" else math.nan
