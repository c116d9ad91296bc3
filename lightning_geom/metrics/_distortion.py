"""Metrics that compare a layer with a reference space."""

from lightning_geom.metrics._base import GeometryMetric
from lightning_geom.metrics._registry import REGISTRY


class EuclideanDistortion(GeometryMetric):
    """The quantities of `functional.euclidean_distortion`. Needs `reference`.

    >>> import torch
    >>> x = torch.tensor([[0.0, 1.0], [2.0, 0.0], [3.0, 3.0]])
    >>> EuclideanDistortion()(3 * x, reference=x)["scale"]
    tensor(3.)
    """

    _registered = REGISTRY["euclidean_distortion"]


class AngleDistortion(GeometryMetric):
    """The quantities of `functional.angle_distortion`. Needs `reference`."""

    _registered = REGISTRY["angle_distortion"]


class HammingDistortion(GeometryMetric):
    """`hamming_distortion`, `cell_count` and `cell_diameter` of the pattern `features > 0`. Needs `reference`."""

    _registered = REGISTRY["hamming_distortion"]


class CKAToStart(GeometryMetric):
    """`cka_to_start`. Needs `reference`: the same samples at the same layer, earlier in training."""

    _registered = REGISTRY["cka_to_start"]
