"""The built-in metrics and quantities by name."""

import re
from collections.abc import Iterable

from torchmetrics import Metric

from lightning_geom import metrics
from lightning_geom._errors import unknown
from lightning_geom.metrics._base import GeometryMetric

_DEFAULT: tuple[type[GeometryMetric], ...] = (
    metrics.EuclideanDistortion,
    metrics.AngleDistortion,
    metrics.BoundaryDistances,
    metrics.GaussianMeanWidth,
    metrics.ParticipationRatio,
    metrics.KNNAccuracy,
    metrics.CKAToStart,
)
_ON_REQUEST: tuple[type[GeometryMetric], ...] = (metrics.HammingDistortion, metrics.CoveringNumber, metrics.RankMe)

STARRED = (
    "scale",
    "euclidean_distortion",
    "angle_ratio",
    "angle_distortion",
    "farthest_intra_euclidean",
    "closest_inter_euclidean",
    "farthest_intra_euclidean_ratio",
    "closest_inter_euclidean_ratio",
    "farthest_intra_angle_ratio",
    "closest_inter_angle_ratio",
    "boundary_margin",
    "mean_width",
    "mean_width_normalized",
    "participation_ratio",
    "knn_accuracy",
    "cka_to_start",
)
QUANTITIES = {quantity: kind for kind in _DEFAULT + _ON_REQUEST for quantity in kind._quantities}
# Whoever asks for these wants to see them.
REQUESTED = tuple(kind._quantities[0] for kind in _ON_REQUEST)


def snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", name).lower()


_NAMES = {name: kind for kind in _DEFAULT + _ON_REQUEST for name in (snake_case(kind.__name__), kind.__name__)}


def is_builtin(metric: Metric) -> bool:
    """A subclass may have changed `update` or `compute`, so it runs as a user's metric."""
    return type(metric) in _DEFAULT + _ON_REQUEST


def resolve_metrics(requested: Iterable[str | Metric], seed: int) -> list[Metric]:
    """Instances for metric names, quantity names and `"default"`. A given instance replaces a named one."""
    named: dict[type, Metric] = {}
    given: list[Metric] = []
    for item in requested:
        if isinstance(item, Metric):
            given.append(item)
        elif not isinstance(item, str):
            raise TypeError(f"`metrics` takes names and `torchmetrics.Metric` instances, got {item!r}.")
        elif item == "default":
            named |= {kind: kind(seed=seed) for kind in _DEFAULT}
        elif (kind := (QUANTITIES | _NAMES).get(item)) is not None:
            named[kind] = kind(seed=seed)
        else:
            raise ValueError(unknown("metric or quantity", item, ["default", *_NAMES, *QUANTITIES]))
    builtin = [type(metric) for metric in given if is_builtin(metric)]
    if len(set(builtin)) < len(builtin):
        raise ValueError("`metrics` holds one built-in metric twice, so their names would clash. Use two monitors.")
    return [metric for kind, metric in named.items() if kind not in builtin] + given
