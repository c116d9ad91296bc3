"""How much a quantity would vary between probes of one size, and what it is to be held against."""

import math
from collections import Counter
from statistics import NormalDist
from typing import NamedTuple

from lightning_geom.functional._quantities import LIFTS
from lightning_geom.measurement.readings import MUTUAL_NEIGHBOURS, UNRELATED_R2, value
from lightning_geom.measurement.snapshot import Snapshot

# By accuracy, its variance over that of independent trials.
ACCURACIES = {"accuracy": 1.0, "linear_accuracy": 1.0, "knn_accuracy": MUTUAL_NEIGHBOURS, "retrieval_accuracy": 1.0}
R_SQUARED = ("r2", "linear_r2", "knn_r2")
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
WITH_KNOWN_NOISE = (*ACCURACIES, *R_SQUARED, *_RELATIVE, *_ABSOLUTE)


def standard_error(quantity: str, number: float, samples: int) -> float:
    """Return the standard error that the choice of samples gives a value, or NaN if that is not known."""
    if quantity in ACCURACIES:
        # Agresti and Coull's estimate, which is not 0 at an accuracy of 0 or 1.
        smoothed = (number * samples + 2) / (samples + 4)
        return math.sqrt(ACCURACIES[quantity] * abs(smoothed * (1 - smoothed)) / (samples + 4))
    root = math.sqrt(max(1, samples))
    if quantity in R_SQUARED:  # It is one less a ratio of two mean squares.
        return 2.5 * abs(1 - number) / root
    return _ABSOLUTE.get(quantity, _RELATIVE.get(quantity, math.nan) * abs(number)) / root


def rounded(number: float, error: float) -> str:
    """Return a value down to the first digit of its standard error, or with three digits if it has none.

    Examples:
        >>> rounded(0.75684, 0.0134), rounded(0.99121, 0.0032), rounded(1234.5, 77), rounded(0.75684, math.nan)
        ('0.76', '0.991', '1234', '0.757')
    """
    if math.isnan(number):
        return "n/a"
    if not (0 < error < math.inf and 1e-6 < abs(number) < 1e6):
        return f"{number:.0f}" if 1000 <= abs(number) < 1e6 else f"{number:.3g}"
    return f"{number:.{max(0, -math.floor(math.log10(error)))}f}"


class Reading(NamedTuple):
    """A value with its standard error, which prints with the digits that this allows."""

    value: float
    error: float

    def __str__(self) -> str:
        return rounded(self.value, self.error)

    @property
    def margin(self) -> str:
        """Two standard errors."""
        return rounded(2 * self.error, self.error)


def reading(snapshot: Snapshot, layer: str | None, quantity: str) -> Reading:
    """Return a quantity at a layer, or the model's own score for None."""
    found = snapshot.output.get(quantity, math.nan) if layer is None else value(snapshot, layer, quantity)
    return Reading(found, standard_error(quantity, found, snapshot.samples))


class Level(NamedTuple):
    """A value to hold a quantity against. Its `label` follows it in a sentence. A measured one is not fixed."""

    value: float
    label: str
    is_fixed: bool = True


def _chance(quantity: str, snapshot: Snapshot) -> float:
    if quantity in R_SQUARED:
        return UNRELATED_R2 if quantity == "knn_r2" else 0.0
    if quantity == "accuracy":
        return snapshot.output.get("trivial_accuracy", math.nan)
    if quantity == "linear_accuracy" and snapshot.colours:  # A fit can always give the most common class.
        return max(Counter(snapshot.colours).values()) / len(snapshot.colours)
    if quantity == "retrieval_accuracy":
        return 1 / snapshot.samples
    return snapshot.chance if quantity == "knn_accuracy" else math.nan


def fixed_level(quantity: str, snapshot: Snapshot) -> Level:
    """Return what a quantity is held against at any layer, such as chance. It may be NaN."""
    if quantity in LIFTS:
        return Level(1, "with permuted labels")
    if quantity == "angle_ratio":
        return Level(1, "for no change")
    if quantity == "mean_width_normalized" and (count := snapshot.samples) > 1:
        # In many dimensions, that of noise is twice the expected largest of as many normal numbers (Blom).
        width = 2 * NormalDist().inv_cdf((count - 0.375) / (count + 0.25))
        return Level(width, f"for {count} points of Gaussian noise")
    is_of_neighbours = quantity in ("knn_accuracy", "knn_r2", "retrieval_accuracy")
    return Level(_chance(quantity, snapshot), "by chance" if is_of_neighbours else "for a constant guess")
