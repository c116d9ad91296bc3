"""Closed forms and bounds from Giryes, Sapiro and Bronstein (arXiv:1504.08291), with its errors corrected."""

from lightning_geom.theory._bounds import (
    covering_growth,
    dudley_width,
    gmm_width,
    log_training_set_size,
    recovery_error,
    sample_width_limit,
    sparse_width,
    sudakov_log_covering,
    units_for_distances,
    units_for_hamming,
)
from lightning_geom.theory._relu import (
    hamming_share,
    psi,
    relu_angle,
    relu_squared_distance,
    relu_squared_distance_bounds,
)

__all__ = [
    "covering_growth",
    "dudley_width",
    "gmm_width",
    "hamming_share",
    "log_training_set_size",
    "psi",
    "recovery_error",
    "relu_angle",
    "relu_squared_distance",
    "relu_squared_distance_bounds",
    "sample_width_limit",
    "sparse_width",
    "sudakov_log_covering",
    "units_for_distances",
    "units_for_hamming",
]
