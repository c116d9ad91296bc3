"""Metrics of how the rows lie with regard to their classes or targets."""

from typing import Any

from torch import Tensor

from lightning_geom.functional._labels import target_rows
from lightning_geom.functional._quantities import Samples
from lightning_geom.metrics._base import GeometryMetric
from lightning_geom.metrics._registry import REGISTRY


class BoundaryDistances(GeometryMetric):
    """The quantities of `functional.boundary_distances`. Needs `labels`, and `reference` for the ratios."""

    _registered = REGISTRY["boundary_margin"]


class KNNAccuracy(GeometryMetric):
    """`knn_accuracy`, as `functional.knn_accuracy` defines it. Needs `labels`."""

    _registered = REGISTRY["knn_accuracy"]


class BoundaryLift(GeometryMetric):
    """The quantities of `functional.boundary_lift`. Needs `labels`, and `reference` for the ratios' controls."""

    _registered = REGISTRY["boundary_margin_lift"]


class KNNR2(GeometryMetric):
    """`knn_r2`, as `functional.knn_r2` defines it. Needs the targets as `labels`."""

    _registered = REGISTRY["knn_r2"]

    def __init__(self, *, seed: int = 0, **kwargs: Any) -> None:
        super().__init__(seed=seed, **kwargs)
        # An old MetricCollection shares all states between metrics whose state names and first state are equal.
        self.add_state("keeps_targets_apart", default=[], dist_reduce_fx="cat")

    def _encoded(self, labels: Any, rows: Tensor) -> Tensor:
        return target_rows(labels, rows, "labels")

    def _samples(self, rows: dict[str, Tensor]) -> Samples:
        return Samples(len(rows["features"]), None, rows["features"].device, self.seed, targets=rows["labels"])
