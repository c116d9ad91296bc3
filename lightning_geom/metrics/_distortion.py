"""Metrics that compare a layer with a reference space."""

from lightning_geom.functional._quantities import angle_distortion, euclidean_distortion
from lightning_geom.functional._spectrum import cka
from lightning_geom.functional._statistics import Findings
from lightning_geom.functional._tessellation import hamming_findings
from lightning_geom.metrics._base import GeometryMetric, LayerView


def _pair_quantities(space: str) -> tuple[str, ...]:
    return tuple(f"{space}_{kind}{part}" for kind in ("ratio", "difference") for part in ("", "_intra", "_inter"))


class EuclideanDistortion(GeometryMetric):
    """`scale`, `euclidean_distortion`, `euclidean_ratio` and `euclidean_difference`. Needs `reference`.

    With labels, the last two also come as `_intra` and `_inter`. Past 2,048 rows, `seed` draws a sample of pairs.

    >>> import torch
    >>> x = torch.tensor([[0.0, 1.0], [2.0, 0.0], [3.0, 3.0]])
    >>> EuclideanDistortion()(3 * x, reference=x)["scale"]
    tensor(3.)
    """

    _needs = ("reference",)
    _quantities = ("scale", "euclidean_distortion", *_pair_quantities("euclidean"))

    def _evaluate(self, view: LayerView) -> Findings:
        assert view.reference is not None
        return euclidean_distortion(view.layer, view.reference)


class AngleDistortion(GeometryMetric):
    """`angle_distortion`, `angle_order`, `angle_ratio` and `angle_difference`. Needs `reference`.

    Labels and `seed` act as in `EuclideanDistortion`. Past 256 rows, `angle_order` reads a sample of pairs.
    """

    _needs = ("reference",)
    _quantities = ("angle_distortion", "angle_order", *_pair_quantities("angle"))

    def _evaluate(self, view: LayerView) -> Findings:
        assert view.reference is not None
        return angle_distortion(view.layer, view.reference)


class HammingDistortion(GeometryMetric):
    """`hamming_distortion`, `cell_count` and `cell_diameter` of the pattern `features > 0`. Needs `reference`."""

    _needs = ("reference",)
    _quantities = ("hamming_distortion", "cell_count", "cell_diameter")

    def _evaluate(self, view: LayerView) -> Findings:
        assert view.unsketched_reference is not None
        return hamming_findings(view.unsketched, view.unsketched_reference)


class CKAToStart(GeometryMetric):
    """`cka_to_start`. Needs `reference`: the same samples at the same layer, earlier in training."""

    _needs = ("reference",)
    _quantities = ("cka_to_start",)

    def _evaluate(self, view: LayerView) -> Findings:
        assert view.start is not None
        return Findings({"cka_to_start": cka(view.layer.cloud, view.start)})
