"""Nearest neighbours by class: leave-one-out accuracy and the boundary score."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_geom.functional._arithmetic import full_precision
from lightning_geom.functional._boundary import Classes, boundary_of_block
from lightning_geom.functional._cloud import PointCloud
from lightning_geom.functional._labels import Labels, label_codes

SCORE_NEIGHBOURS = 10


def neighbour_hits(cloud: PointCloud, classes: Classes) -> Tensor:
    """Per sample, the share of its nearest neighbours (several on a tie) in its class; NaN if it is alone."""
    hits = torch.full_like(cloud.norms, math.nan)
    if len(cloud) < 2 or not cloud.finite:
        return hits
    for own, block in cloud.blocks("euclidean"):
        same, _ = classes.masks(own)
        others = block.scatter(1, own[:, None], math.inf)
        row, column = (others == others.amin(1, keepdim=True)).nonzero(as_tuple=True)
        share = row[same[row, column]].bincount(minlength=len(own)).double() / row.bincount(minlength=len(own))
        hits[own] = share.masked_fill_(~same.any(1), math.nan)
    return hits


class Hardness(NamedTuple):
    """Per sample: its boundary points, and how deep among other classes it lies."""

    farthest_intra: Tensor
    farthest_intra_index: Tensor
    closest_inter: Tensor
    closest_inter_index: Tensor
    score: Tensor


def hardness(cloud: PointCloud, classes: Classes, index: Tensor, neighbours: int = SCORE_NEIGHBOURS) -> Hardness:
    """Boundary points and scores of the rows `index` (ascending), against all rows."""
    parts = []
    for own, block in cloud.blocks("euclidean", index):
        masks = classes.masks(own)
        means = []
        for mask in masks:
            nearest = torch.where(mask, block, math.inf).topk(min(neighbours, len(cloud)), largest=False).values
            means.append(nearest.masked_fill_(nearest.isinf(), math.nan).nanmean(1))
        parts.append((*boundary_of_block(block, *masks), means[0] / means[1]))
    return Hardness(*map(torch.cat, zip(*parts, strict=True)))


@full_precision()
def knn_accuracy(x: Tensor, labels: Labels) -> Tensor:
    """Leave-one-out accuracy of the Euclidean nearest neighbour.

    Tied neighbours share the vote, so a dead layer scores chance. Samples alone in their class are left out.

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

    >>> boundary_scores(torch.tensor([[0.0], [1.0], [5.0], [20.0]]), [0, 0, 1, 1], neighbours=1)
    tensor([0.2000, 0.2500, 3.7500, 0.7895])
    """
    if neighbours < 1:
        raise ValueError(f"`neighbours` must be at least 1, got {neighbours}.")
    cloud = PointCloud(x)
    classes = Classes(label_codes(labels, cloud.rows))
    index = torch.arange(len(cloud), device=cloud.rows.device)
    return hardness(cloud, classes, index, neighbours).score.to(cloud.rows.dtype)
