"""How well a row's nearest neighbours predict a number."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from lightning_geom.functional._arithmetic import full_precision
from lightning_geom.functional._cloud import PointCloud
from lightning_geom.functional._labels import target_rows
from lightning_geom.functional._statistics import Results

NEIGHBOURS = 5


def _neighbour_weights(distances: Tensor, count: int) -> Tensor:
    """Each row sums to 1. Those tied for the last place share it, so that row order plays no part."""
    last = distances.topk(count, largest=False).values[:, -1:]
    nearer, tied = (distances < last).double(), (distances == last).double()
    return (nearer + tied * (count - nearer.sum(1, keepdim=True)) / tied.sum(1, keepdim=True)) / count


def regression_results(cloud: PointCloud, targets: Tensor) -> Results:
    known = targets.isfinite().all(1)
    count = int(known.sum())
    found = Results({"knn_r2": cloud.norms.new_tensor(math.nan)}, skipped={"knn_r2": len(cloud) - count})
    if count <= NEIGHBOURS or not cloud.finite:
        return found
    # Subtracting one row first makes a constant output exactly 0.
    targets = torch.where(known[:, None], targets - targets[known][0], 0)
    predicted = torch.empty_like(targets)
    for own, block in cloud.blocks("euclidean"):
        others = block.masked_fill(~known, math.inf).scatter_(1, own[:, None], math.inf)
        predicted[own] = _neighbour_weights(others, NEIGHBOURS) @ targets
    error, variance = (predicted - targets)[known].square().mean(0), targets[known].var(0, correction=0)
    found.scalars["knn_r2"] = (1 - error / variance)[variance > 0].mean()
    return found


@full_precision()
def knn_r2(x: Tensor, targets: Tensor | Sequence[float]) -> Tensor:
    """Leave-one-out R^2 of the mean target of the five nearest rows.

    `x` has shape (N, ...), and `targets` (N,) or (N, K). It is the mean over the outputs that are not constant. Rows
    with a NaN target are left out. Unrelated features give about -0.2, and fewer than six rows NaN.

    >>> line = torch.linspace(0, 1, 100)
    >>> round(float(knn_r2(line[:, None], 3 * line)), 2)
    1.0
    """
    cloud = PointCloud(x)
    return regression_results(cloud, target_rows(targets, cloud.rows, "targets")).scalars["knn_r2"].to(cloud.rows.dtype)
