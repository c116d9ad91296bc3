"""torchmetrics metrics. All share `update(features, reference=None, labels=None, indices=None)`."""

from lightning_geom.metrics import _builtin  # noqa: F401  The classes look their quantities up.
from lightning_geom.metrics._classes import BoundaryDistances, KNNAccuracy
from lightning_geom.metrics._distortion import AngleDistortion, CKAToStart, EuclideanDistortion, HammingDistortion
from lightning_geom.metrics._size import CoveringNumber, GaussianMeanWidth, ParticipationRatio, RankMe

__all__ = [
    "AngleDistortion",
    "BoundaryDistances",
    "CKAToStart",
    "CoveringNumber",
    "EuclideanDistortion",
    "GaussianMeanWidth",
    "HammingDistortion",
    "KNNAccuracy",
    "ParticipationRatio",
    "RankMe",
]
