"""The mathematics: tensors in, tensors out, on the tensors' own device. Nothing here is differentiable."""

from lightning_geom.functional._audit import confused_classes, label_errors, near_duplicates
from lightning_geom.functional._boundary import BoundaryPoints, boundary_points
from lightning_geom.functional._cloud import pairwise_angles, pairwise_distances
from lightning_geom.functional._cosines import mean_cosine, pair_alignment
from lightning_geom.functional._covering import covering_number
from lightning_geom.functional._distortion import (
    angle_distortion,
    boundary_distances,
    boundary_lift,
    euclidean_distortion,
)
from lightning_geom.functional._neighbours import boundary_scores, knn_accuracy, knn_r2
from lightning_geom.functional._recovery import recover_input
from lightning_geom.functional._spectrum import linear_cka, participation_ratio, rankme
from lightning_geom.functional._tessellation import hamming_distortion, tessellation_cells
from lightning_geom.functional._units import unit_statistics
from lightning_geom.functional._width import gaussian_mean_width

__all__ = [
    "BoundaryPoints",
    "angle_distortion",
    "boundary_distances",
    "boundary_lift",
    "boundary_points",
    "boundary_scores",
    "confused_classes",
    "covering_number",
    "euclidean_distortion",
    "gaussian_mean_width",
    "hamming_distortion",
    "knn_accuracy",
    "knn_r2",
    "label_errors",
    "linear_cka",
    "mean_cosine",
    "near_duplicates",
    "pair_alignment",
    "pairwise_angles",
    "pairwise_distances",
    "participation_ratio",
    "rankme",
    "recover_input",
    "tessellation_cells",
    "unit_statistics",
]
