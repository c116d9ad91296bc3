"""How much nearer two samples are than chance allows."""

import math

from torch import Tensor

NEIGHBOURS = 20
REFERENCE = 9  # The neighbour whose distance counts as ordinary.
# In a locally even cloud, a sample has a score above this with a chance of about 1 in 3 million.
THRESHOLD = 17.0


def local_dimension(distances: Tensor) -> float:
    """Return the maximum-likelihood dimension of the data, from the neighbours that come after any copies."""
    logarithms = (distances[:, -1:] / distances[:, 2:-1]).double().log()
    mean = float(logarithms[logarithms.isfinite().all(1)].mean())
    return 1 / mean if mean > 0 else math.nan


def closeness(dimension: float, ordinary: Tensor, distances: Tensor) -> Tensor:
    """Return how surprising `distances` are where the `ordinary` ones are usual, as a logarithm of the odds.

    It is finite, since only equal samples score infinity, and rounding can give others a distance of 0.
    """
    return dimension * (ordinary / distances).clamp(max=1e8).log()
