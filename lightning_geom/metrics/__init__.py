"""torchmetrics metrics. All share `update(features, reference=None, labels=None, indices=None)`."""

from lightning_geom.metrics import _builtin  # noqa: F401  The classes look their quantities up.
from lightning_geom.metrics._classes import KNNR2, BoundaryDistances, BoundaryLift, KNNAccuracy
from lightning_geom.metrics._distortion import (
    AngleDistortion,
    CKAToStart,
    EuclideanDistortion,
    HammingDistortion,
    PairAlignment,
)
from lightning_geom.metrics._size import (
    CoveringNumber,
    GaussianMeanWidth,
    MeanCosine,
    ParticipationRatio,
    RankMe,
    UnitStatistics,
)

__all__ = [
    "KNNR2",
    "AngleDistortion",
    "BoundaryDistances",
    "BoundaryLift",
    "CKAToStart",
    "CoveringNumber",
    "EuclideanDistortion",
    "GaussianMeanWidth",
    "HammingDistortion",
    "KNNAccuracy",
    "MeanCosine",
    "PairAlignment",
    "ParticipationRatio",
    "RankMe",
    "UnitStatistics",
]
