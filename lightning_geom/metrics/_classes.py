"""Metrics of how classes lie to each other."""

from lightning_geom.metrics._base import GeometryMetric
from lightning_geom.metrics._registry import REGISTRY


class BoundaryDistances(GeometryMetric):
    """The quantities of `functional.boundary_distances`. Needs `labels`, and `reference` for the ratios."""

    _registered = REGISTRY["boundary_margin"]


class KNNAccuracy(GeometryMetric):
    """`knn_accuracy`, as `functional.knn_accuracy` defines it. Needs `labels`."""

    _registered = REGISTRY["knn_accuracy"]
