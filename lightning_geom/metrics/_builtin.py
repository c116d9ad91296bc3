"""The package's own quantities. Their order here is their order in every result."""

import math
from typing import Any

from torch import Tensor

from lightning_geom.functional._cosines import cosine_results, partner_results
from lightning_geom.functional._covering import greedy_cover
from lightning_geom.functional._neighbours import neighbour_hits, regression_results
from lightning_geom.functional._quantities import (
    CONTROLLED,
    LIFTS,
    angle_results,
    boundary_results,
    control_results,
    euclidean_results,
)
from lightning_geom.functional._ridge import linear_accuracy_results, linear_r2_results
from lightning_geom.functional._spectrum import cka, effective_dimension, effective_rank
from lightning_geom.functional._statistics import Results
from lightning_geom.functional._tessellation import hamming_results
from lightning_geom.functional._units import unit_quantities
from lightning_geom.functional._width import cloud_widths
from lightning_geom.metrics._registry import LayerView, costly, register_quantity, stacking

_SIDES = ("farthest_intra", "closest_inter")
_SPACES = ("euclidean", "angle")


def _pair_names(space: str) -> list[str]:
    return [f"{space}_{kind}{part}" for kind in ("ratio", "difference") for part in ("", "_intra", "_inter")]


def _reference(layer: LayerView) -> Any:
    return layer.reference and layer.reference._geometry


@stacking
@register_quantity(
    "scale",
    "euclidean_distortion",
    *_pair_names("euclidean"),
    needs=["reference"],
    logged=["scale", "euclidean_distortion"],
    axis_labels={"euclidean_distortion": "spread of log distance ratio"},
    default=True,
)
def euclidean_distortion(layer: LayerView) -> Results:
    return euclidean_results(layer._geometry, _reference(layer))


@stacking
@register_quantity(
    "angle_distortion",
    "angle_order",
    *_pair_names("angle"),
    needs=["reference"],
    logged=["angle_ratio", "angle_distortion"],
    axis_labels={"angle_ratio": "angle / reference angle"},
    default=True,
)
def angle_distortion(layer: LayerView) -> Results:
    return angle_results(layer._geometry, _reference(layer))


@stacking
@register_quantity(
    *(f"{side}_{space}{kind}" for side in _SIDES for space in _SPACES for kind in ("", "_ratio", "_difference")),
    "boundary_margin",
    needs=["labels"],
    logged=[
        *(f"{side}_{kind}" for side in _SIDES for kind in ("euclidean", "euclidean_ratio", "angle_ratio")),
        "boundary_margin",
    ],
    axis_labels={
        **{f"{side}_euclidean_ratio": "distance / reference distance" for side in _SIDES},
        "boundary_margin": "closest other / farthest same",
    },
    default=True,
)
def boundary_distances(layer: LayerView) -> Results:
    return boundary_results(layer._geometry, _reference(layer))


@register_quantity(
    "mean_width",
    "mean_width_stderr",
    "mean_width_normalized",
    logged=["mean_width", "mean_width_normalized"],
    axis_labels={"mean_width_normalized": "mean width / RMS radius"},
    default=True,
)
def gaussian_mean_width(layer: LayerView, num_directions: int = 256, seed: int | None = None) -> dict[str, Tensor]:
    geometry = layer._geometry
    return cloud_widths(geometry.cloud, num_directions, geometry.samples.seed if seed is None else seed)


@stacking
@register_quantity("participation_ratio", axis_labels={"participation_ratio": "effective dimensions"}, default=True)
def participation_ratio(layer: LayerView) -> Tensor:
    return effective_dimension(layer._geometry.cloud)


@stacking
@register_quantity(
    "knn_accuracy", needs=["labels"], axis_labels={"knn_accuracy": "nearest-neighbour accuracy"}, default=True
)
def knn_accuracy(layer: LayerView) -> Results:
    found, classes = Results(), layer._geometry.samples.classes
    if classes is not None:
        found.mean("knn_accuracy", neighbour_hits(layer._geometry.cloud, classes))
    return found


@stacking
@register_quantity(
    "cka_to_start", needs=["start"], axis_labels={"cka_to_start": "similarity to the start"}, default=True
)
def cka_to_start(layer: LayerView) -> Tensor:
    cloud = layer._geometry.cloud
    return cloud.radius * math.nan if layer._start is None else cka(cloud, layer._start)


@stacking
@register_quantity(
    *LIFTS,
    *(f"{name}_control" for name in CONTROLLED),
    needs=["labels"],
    logged=[f"{name}_control" for name in CONTROLLED],  # Loggers get these quantities, which say little without them.
    axis_labels={"boundary_margin_lift": "margin / margin with permuted labels"},
    default=True,
)
def boundary_lift(layer: LayerView) -> Results:
    return control_results(layer._geometry, _reference(layer))


@stacking
@register_quantity(
    "knn_r2", needs=["targets"], logged=[], axis_labels={"knn_r2": "R² of five neighbours"}, default=True
)
def knn_r2(layer: LayerView) -> Results:
    assert layer.targets is not None
    return regression_results(layer._geometry.cloud, layer.targets)


@register_quantity(
    "retrieval_accuracy",
    "pair_cosine",
    "modality_gap",
    needs=["partner"],
    logged=[],
    axis_labels={"retrieval_accuracy": "fraction that find their partner"},
    default=True,
)
def pair_alignment(layer: LayerView) -> Results:
    assert layer.partner is not None
    return partner_results(layer.partner._geometry.cloud, layer._geometry.cloud)


@register_quantity("mean_cosine", logged=[], axis_labels={"mean_cosine": "mean cosine of pairs"}, default=True)
def mean_cosine(layer: LayerView) -> Results:
    return cosine_results(layer._geometry.cloud)


@register_quantity(
    "rms",
    "outlier_ratio",
    "dead_units",
    needs=["units"],
    logged=[],
    axis_labels={"dead_units": "fraction of units"},
    default=True,
)
def unit_statistics(layer: LayerView) -> dict[str, Tensor]:
    assert layer._units is not None
    return unit_quantities(layer._units)


@costly
@register_quantity(
    "linear_accuracy",
    needs=["labels"],
    logged=[],
    axis_labels={"linear_accuracy": "accuracy of a linear fit"},
    default=True,
)
def linear_accuracy(layer: LayerView) -> Results:
    assert layer.labels is not None
    return linear_accuracy_results(layer._geometry.cloud, layer.labels)


@costly
@register_quantity(
    "linear_r2", needs=["targets"], logged=[], axis_labels={"linear_r2": "R² of a linear fit"}, default=True
)
def linear_r2(layer: LayerView) -> Results:
    assert layer.targets is not None
    return linear_r2_results(layer._geometry.cloud, layer.targets)


@register_quantity(
    "hamming_distortion", "cell_count", "cell_diameter", needs=["reference", "exact"], logged=["hamming_distortion"]
)
def hamming_distortion(layer: LayerView) -> Results:
    return hamming_results(layer._geometry.cloud.rows, _reference(layer))


@register_quantity("covering_number")
def covering_number(layer: LayerView, radius: float = 0.5) -> Tensor:
    cloud = layer._geometry.cloud
    return greedy_cover(cloud, radius * float(cloud.radius))


@register_quantity("rankme")
def rank_me(layer: LayerView) -> Tensor:
    return effective_rank(layer._geometry.cloud)
