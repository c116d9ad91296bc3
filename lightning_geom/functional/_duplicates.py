"""Who is a copy of whom: equal samples, close pairs and groups, joined into sets of copies."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_geom.functional._closeness import NEIGHBOURS, REFERENCE, THRESHOLD, closeness, local_dimension
from lightning_geom.functional._groups import Groups, find_groups, linked, reduced
from lightning_geom.functional._nearest import Neighbours, nearest_neighbours
from lightning_geom.functional._shards import Shard

_CANDIDATES = 5
# With fewer samples than this share in groups, the groups hardly change what an ordinary distance is.
_FEW_GROUPED = 0.05


class Originals(NamedTuple):
    """For each sample, the first one that gives the model the very same input, and the first that equals it.

    The two differ where the model sees only a part of a sample, or where texts differ only in their spelling.
    """

    by_input: Tensor
    by_sample: Tensor

    def are_hidden(self) -> Tensor:
        """Return which samples give the same input as a sample that they do not equal."""
        return reduced(self.by_input, self.by_sample, "amin") != reduced(self.by_input, self.by_sample, "amax")


class Near(NamedTuple):
    """The `groups` of near copies, and each sample's `neighbours`. Where groups are common, each counts as one."""

    groups: Groups
    neighbours: Neighbours


def look_past_groups(
    shard: Shard, rows: Tensor, originals: Tensor, own: Neighbours, codes: Tensor
) -> tuple[Near, Neighbours]:
    """Find the groups of near copies and, if they are common, search again with each group as one sample.

    `own` are the neighbours of this process's samples. They are returned too, anew after a second search, which also
    scales `rows` in place.
    """
    neighbours = Neighbours(*map(shard.joined, own))
    groups = find_groups(shard, rows, originals, neighbours, codes)
    if (~groups.score.isnan()).double().mean() > _FEW_GROUPED:
        # A large group has short rows, which would be near to everything.
        lengths = torch.linalg.vector_norm(rows, dim=1, keepdim=True).clamp(min=1e-12)
        own = nearest_neighbours(shard, rows.div_(lengths), groups.leaders, NEIGHBOURS, lambda _: None)
        neighbours = Neighbours(*map(shard.joined, own))
    return Near(groups, neighbours), own


class Copies(NamedTuple):
    """For each sample, what it is a copy of.

    Attributes:
        group: The first of all samples that are its copies or copies of those, which may be the sample itself.
        partner: Another sample of that group, in an earlier split if there is one and else in its own. Else -1.
        score: Infinite if the partner equals it. Else the `closeness` of its group or of its nearest pair.
        nearest: The partner, or else the other sample of that pair, or -1.
    """

    is_duplicate: Tensor
    is_leak: Tensor
    group: Tensor
    partner: Tensor
    score: Tensor
    nearest: Tensor


def _partners(leaders: Tensor, splits: Tensor) -> tuple[Tensor, Tensor]:
    """Return the first member of each sample's set in an earlier split, and the first other one in its own, or -1."""
    count = len(leaders)
    samples = torch.arange(count, device="cpu")
    cells = (leaders * (int(splits[-1]) + 1) + splits).unique(return_inverse=True)[1]
    first = reduced(cells, samples, "amin")
    second = reduced(cells, samples.where(samples != first, count), "amin")
    mate = first.where(first != samples, second)
    return leaders.where(splits[leaders] < splits, -1), mate.where(mate < count, -1)


def _near_links(near: Near, is_hidden: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the two samples and the score of every link between near copies."""
    distances, numbers = near.neighbours
    scores = closeness(local_dimension(distances), distances[:, REFERENCE, None], distances[:, :_CANDIDATES])
    scores = scores.where(distances[:, -1:].isfinite(), math.nan)  # The set is too small to tell.
    samples = torch.arange(len(scores), device="cpu").repeat_interleave(_CANDIDATES + 1)
    others = torch.cat([numbers[:, :_CANDIDATES], near.groups.leaders[:, None]], 1).flatten()
    scores = torch.cat([scores, near.groups.score[:, None]], 1).flatten()
    # Each sample's nearest pair stays, to rank those that are not flagged.
    is_kept = scores > THRESHOLD
    is_kept[:: _CANDIDATES + 1] = ~scores[:: _CANDIDATES + 1].isnan()
    is_kept &= ~is_hidden[samples] & ~is_hidden[others]
    return samples[is_kept], others[is_kept], scores[is_kept]


def find_copies(originals: Originals, splits: Tensor, near: Near | None) -> Copies:
    """Return the copies among all samples, whose `splits` ascend. Without a search, only equal samples are found."""
    group = equal = originals.by_sample
    score = torch.full((len(equal),), math.nan, dtype=torch.float32, device="cpu")
    nearest = torch.full_like(equal, -1)
    if near is not None:
        first, second, scores = _near_links(near, originals.are_hidden())
        is_copy = scores > THRESHOLD
        group = linked(equal, first[is_copy], second[is_copy])
        score.scatter_reduce_(0, first, scores, "amax", include_self=False)
        nearest[first] = near.neighbours.numbers[first, 0]
        # A pair may be close as seen from one of its samples alone.
        of_second = torch.full_like(score, -math.inf).scatter_reduce_(0, second[is_copy], scores[is_copy], "amax")
        of_second = reduced(equal, of_second, "amax")
        score = score.fmax(of_second.where(of_second > THRESHOLD, math.nan))

    (source, mate), (equal_source, equal_mate) = _partners(group, splits), _partners(equal, splits)
    partner = torch.full_like(equal, -1)
    for better in (mate, equal_mate, source, equal_source):
        partner = better.where(better >= 0, partner)
    score[(partner >= 0) & (equal[partner] == equal)] = math.inf
    return Copies(mate >= 0, source >= 0, group, partner, score, partner.where(partner >= 0, nearest))
