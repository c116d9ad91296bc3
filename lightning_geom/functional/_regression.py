"""How well a row's nearest neighbours predict a number."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from lightning_geom.functional._arithmetic import full_precision
from lightning_geom.functional._cloud import Cloud, PointCloud
from lightning_geom.functional._labels import target_rows
from lightning_geom.functional._predictions import r2
from lightning_geom.functional._statistics import Results

NEIGHBOURS = 5


def _neighbour_weights(distances: Tensor, count: int) -> Tensor:
    """Each row sums to 1. Those tied for the last place share it, so that row order plays no part."""
    last = distances.topk(count, largest=False).values[..., -1:]
    nearer, tied = (distances < last).double(), (distances == last).double()
    return nearer.addcmul_(tied, (count - nearer.sum(-1, keepdim=True)) / tied.sum(-1, keepdim=True)).div_(count)


def regression_results(cloud: Cloud, targets: Tensor) -> Results:
    known = targets.isfinite().all(1, keepdim=True)
    count = known.sum()
    found = Results({"knn_r2": torch.full_like(cloud.radius, math.nan)}, skipped={"knn_r2": len(cloud) - count})
    if len(cloud) <= NEIGHBOURS:
        return found
    # The neighbours' weights sum to 1 only up to rounding, which a large offset would amplify.
    targets = (targets - targets.index_select(0, known.byte().argmax(0))).where(known, 0)
    predicted = []
    for own, block in cloud.blocks("euclidean"):
        others = block.masked_fill(~known.T, math.inf).scatter_(-1, own[:, None].expand(*block.shape[:-1], 1), math.inf)
        predicted.append(_neighbour_weights(others, NEIGHBOURS) @ targets)
    score = r2(torch.cat(predicted, -2), targets.where(known, math.nan))
    found.scalars["knn_r2"] = score.where(count > NEIGHBOURS, math.nan)
    return found


@full_precision()
def knn_r2(x: Tensor, targets: Tensor | Sequence[float]) -> Tensor:
    """Leave-one-out R^2 of the mean target of the five nearest rows.

    `x` has shape (N, ...), and `targets` (N,) or (N, K). Several outputs count by their variance. Rows with a NaN
    target are left out. Unrelated features give about -0.2, and fewer than six rows NaN.

    Examples:
        >>> line = torch.linspace(0, 1, 100)
        >>> round(float(knn_r2(line[:, None], 3 * line)), 2)
        1.0
    """
    cloud = PointCloud(x)
    return regression_results(cloud, target_rows(targets, cloud.rows, "targets")).scalars["knn_r2"].to(cloud.rows.dtype)
