"""Metrics of how classes lie to each other."""

from lightning_geom.functional._neighbours import neighbour_hits
from lightning_geom.functional._quantities import boundary_distances
from lightning_geom.functional._statistics import Findings
from lightning_geom.metrics._base import GeometryMetric, LayerView


class BoundaryDistances(GeometryMetric):
    """`farthest_intra_*`, `closest_inter_*` and `boundary_margin`. Needs `labels`.

    With `reference` it also gives their ratios and differences. Every pair is searched, however many rows.
    """

    _needs = ("labels",)
    _quantities = (
        *(
            f"{side}_{space}{kind}"
            for side in ("farthest_intra", "closest_inter")
            for space in ("euclidean", "angle")
            for kind in ("", "_ratio", "_difference")
        ),
        "boundary_margin",
    )

    def _evaluate(self, view: LayerView) -> Findings:
        return boundary_distances(view.layer, view.reference)


class KNNAccuracy(GeometryMetric):
    """`knn_accuracy`, as `functional.knn_accuracy` defines it. Needs `labels`."""

    _needs = ("labels",)
    _quantities = ("knn_accuracy",)

    def _evaluate(self, view: LayerView) -> Findings:
        assert view.layer.samples.classes is not None
        found = Findings()
        found.mean("knn_accuracy", neighbour_hits(view.layer.cloud, view.layer.samples.classes))
        return found
