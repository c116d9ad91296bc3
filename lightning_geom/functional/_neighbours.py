"""Nearest neighbours: how well they predict a class or a number, and the boundary score."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_geom.functional._arithmetic import full_precision, row_norms
from lightning_geom.functional._boundary import Classes, search_coordinates
from lightning_geom.functional._cloud import CANCELLATION, Cloud, PointCloud
from lightning_geom.functional._labels import Labels, label_codes, target_rows
from lightning_geom.functional._predictions import r2
from lightning_geom.functional._statistics import Results
from lightning_geom.functional._tiles import search_neighbours, smallest

SCORE_NEIGHBOURS = 10


def neighbour_hits(cloud: Cloud, classes: Classes) -> Tensor:
    """Per sample, the share of its nearest neighbours (several on a tie) in its class; NaN if it is alone."""
    if len(cloud) < 2:
        return torch.full_like(cloud.norms, math.nan)
    hits = []
    for own, block in cloud.blocks("euclidean"):
        same, _ = classes.penalties(own, block.dtype)
        others = block.scatter(-1, own[:, None].expand(*block.shape[:-1], 1), math.inf)
        nearest = others.eq_(others.amin(-1, keepdim=True))
        votes = nearest.sum(-1).double()
        # Only a vote from the same class is left at 1.
        right = nearest.sub_(same).clamp_(min=0).sum(-1)
        hits.append((right / votes).masked_fill_(same.amin(-1).isinf(), math.nan))
    return torch.cat(hits, -1)


def chance_accuracy(classes: list[Any]) -> float:
    """The mean of `neighbour_hits` for neighbours that are picked at random."""
    sizes = [size for size in Counter(classes).values() if size > 1]
    return sum(size * (size - 1) for size in sizes) / (sum(sizes) * (len(classes) - 1)) if sizes else math.nan


class Hardness(NamedTuple):
    """Per sample: its boundary points, and how deep among other classes it lies."""

    farthest_intra: Tensor
    farthest_intra_index: Tensor
    closest_inter: Tensor
    closest_inter_index: Tensor
    score: Tensor


def _exact_partners(block: Tensor, same: Tensor, other: Tensor, count: int) -> Tensor:
    """The columns of `search_neighbours`, from exact distances."""
    searches = ((-block, same, 1), (block, same, count), (block, other, count))
    return torch.cat([smallest(torch.where(mask, values, math.inf), number) for values, mask, number in searches], 1)


def _partner_distances(cloud: PointCloud, own: Tensor, partners: Tensor) -> Tensor:
    distances = cloud.between(own.repeat_interleave(partners.shape[1]), partners.flatten().clamp(min=0), "euclidean")
    return distances.view_as(partners).masked_fill_(partners < 0, math.nan)


def hardness(cloud: PointCloud, classes: Classes, index: Tensor, neighbours: int = SCORE_NEIGHBOURS) -> Hardness:
    """Boundary points and scores of the rows `index`, against all rows."""
    partners = index.new_full((len(cloud), 1 + 2 * neighbours), -1)
    distances = torch.full_like(partners, math.nan, dtype=torch.float64)
    if len(index) and cloud.finite:
        order = classes.codes.argsort(stable=True)
        centred = search_coordinates(cloud, order, "euclidean", cloud.dtype)
        spreads = row_norms(centred).square_()
        doubtful = torch.zeros_like(order, dtype=torch.bool)
        for part, found in search_neighbours(
            centred, classes.codes[order], order.argsort()[index].sort().values, neighbours
        ):
            own = order[part]
            partners[own] = torch.where(found < 0, -1, order[found])
            distances[own] = _partner_distances(cloud, own, partners[own])
            # A wrong pick is off by rounding, which matters only if the last one picked is itself that close.
            last = [0, neighbours, 2 * neighbours]
            floor = CANCELLATION[cloud.dtype] / 16 * (spreads[part, None] + spreads[found[:, last]])
            doubtful[own] = (distances[own][:, last].square() < floor).any(1)
        del centred
        for own, block in cloud.blocks("euclidean", doubtful.nonzero().flatten()) if doubtful.any() else ():
            partners[own] = _exact_partners(block, *classes.masks(own), neighbours)
            distances[own] = _partner_distances(cloud, own, partners[own])
    partners, distances = partners[index], distances[index]
    intra, inter = distances[:, 1:].split(neighbours, 1)
    column = inter.nan_to_num(math.inf).argmin(1, keepdim=True)
    return Hardness(
        distances[:, 0],
        partners[:, 0],
        inter.gather(1, column)[:, 0],
        partners.gather(1, column + 1 + neighbours)[:, 0],
        intra.nanmean(1) / inter.nanmean(1),
    )


@full_precision()
def knn_accuracy(x: Tensor, labels: Labels) -> Tensor:
    """Leave-one-out accuracy of the Euclidean nearest neighbour.

    Tied neighbours share the vote, so a dead layer scores chance. Samples alone in their class are left out.

    Examples:
        >>> knn_accuracy(torch.tensor([[0.0], [1.0], [5.0], [20.0]]), [0, 0, 1, 1])
        tensor(0.7500)
    """
    cloud = PointCloud(x)
    return neighbour_hits(cloud, Classes(label_codes(labels, cloud.rows))).nanmean().to(cloud.rows.dtype)


@full_precision()
def boundary_scores(x: Tensor, labels: Labels, neighbours: int = SCORE_NEIGHBOURS) -> Tensor:
    """Mean distance to the nearest same-class rows over that to the nearest other-class rows.

    One value per row; above 1, a row lies among other classes. Fewer than `neighbours` are used where
    no more exist, and the score is NaN where there are none.

    Examples:
        >>> boundary_scores(torch.tensor([[0.0], [1.0], [5.0], [20.0]]), [0, 0, 1, 1], neighbours=1)
        tensor([0.2000, 0.2500, 3.7500, 0.7895])
    """
    if neighbours < 1:
        raise ValueError(f"`neighbours` must be at least 1, got {neighbours}.")
    cloud = PointCloud(x)
    classes = Classes(label_codes(labels, cloud.rows))
    index = torch.arange(len(cloud), device=cloud.rows.device)
    return hardness(cloud, classes, index, neighbours).score.to(cloud.rows.dtype)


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
