"""Groups of near copies, such as the frames of a clip, whose members are each other's only near neighbours.

A pair is judged against the tenth neighbour, which in such a group is one more copy. So sets that hang together and
lie apart from the rest are proposed, and are then judged as a pair is, against what lies outside them.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_geom.functional._closeness import NEIGHBOURS, REFERENCE, THRESHOLD, closeness, local_dimension
from lightning_geom.functional._nearest import Neighbours, nearest_neighbours
from lightning_geom.functional._shards import Shard

_LEAST_MEMBERS = 3
# The longest and the shortest links that are tried, over the distance of two unrelated samples.
_LONGEST, _SHORTEST = 0.7, 1e-3
_STEP = 0.87
# A set lies apart if no member has several outsiders within this multiple of the set's longest link.
_GAP, _OUTSIDERS = 1.3, 5
# A set with more than this share of the samples may be a class or a source of data, whose links are short too.
_LARGE_SHARE = 0.05
_MOST_OF_A_CLASS = 2 / 3
_DIMENSION_SAMPLES = 512
_CHUNK_ROWS = 16_384


def linked(leaders: Tensor, first: Tensor, second: Tensor) -> Tensor:
    """Return each sample's leader, the first member of its set, after the sets of these pairs are joined."""
    while (is_apart := leaders[first] != leaders[second]).any():
        first, second = first[is_apart], second[is_apart]
        ours, theirs = leaders[first], leaders[second]
        leaders = leaders.scatter_reduce(0, ours.maximum(theirs), ours.minimum(theirs), "amin")
        while not (shortened := leaders[leaders]).equal(leaders):
            leaders = shortened
    return leaders


def reduced(leaders: Tensor, values: Tensor, how: str) -> Tensor:
    """Return, for each sample, the "amin", "amax" or "sum" of the values in its set."""
    return torch.zeros_like(values).scatter_reduce_(0, leaders, values, how, include_self=False)[leaders]


class Groups(NamedTuple):
    """For each sample: the first member of its group or else its original, and the group's `closeness` or NaN.

    `tight_classes` are as close together as groups are. Whether they are copies, geometry cannot tell.
    """

    leaders: Tensor
    score: Tensor
    tight_classes: list[int]


class _Proposals(NamedTuple):
    """The members of some sets, each with its set's leader and the longest link that the set needs."""

    members: Tensor
    leaders: Tensor
    longest: Tensor
    are_large: bool


def _parts(count: int) -> list[slice]:
    return [slice(start, start + _CHUNK_ROWS) for start in range(0, count, _CHUNK_ROWS)]


def _lie_apart(neighbours: Neighbours, leaders: Tensor, longest: Tensor) -> Tensor:
    outsiders = [
        (
            (leaders[neighbours.numbers[part]] != leaders[part, None])
            & (neighbours.distances[part] < _GAP * longest[part, None])
        ).sum(1)
        for part in _parts(len(leaders))
    ]
    return reduced(leaders, torch.cat(outsiders), "amax") < _OUTSIDERS


def _proposals(neighbours: Neighbours, originals: Tensor, unrelated: float) -> Iterator[_Proposals]:
    """Yield the sets that lie apart, as ever longer links join the samples. This is single-linkage clustering."""
    is_original = (originals == torch.arange(len(originals), device="cpu")).long()
    leaders, longest = originals, torch.zeros(len(originals), dtype=torch.float32, device="cpu")
    for step in reversed(range(math.ceil(math.log(_SHORTEST / _LONGEST, _STEP)))):
        length, before = unrelated * _LONGEST * _STEP**step, leaders
        for part in _parts(len(leaders)):
            distances, numbers = neighbours.distances[part], neighbours.numbers[part]
            rows, columns = ((distances <= length) & (before[numbers] != before[part, None])).nonzero(as_tuple=True)
            leaders = linked(leaders, rows + part.start, numbers[rows, columns])
            longest[part].scatter_reduce_(0, rows, distances[rows, columns], "amax")
        if leaders.equal(before):
            continue
        longest = reduced(leaders, longest, "amax")
        sizes = reduced(leaders, is_original, "sum")
        is_proposed = (sizes >= _LEAST_MEMBERS) & _lie_apart(neighbours, leaders, longest)
        for are_large in (False, True):
            members = (is_proposed & ((sizes > _LARGE_SHARE * is_original.sum()) == are_large)).nonzero()[:, 0]
            yield _Proposals(members, leaders[members], longest[members], are_large)


def _spread(shard: Shard, rows: Tensor, is_member: Tensor) -> float:
    """Return the root of the mean squared distance between two members."""

    def sums(part: slice) -> Tensor:
        own = rows[part][is_member[shard.numbers[part]]].double()
        return torch.cat([own.sum(0), own.square().sum()[None]])

    means = shard.total(sums) / is_member.sum()
    return float((2 * (means[-1] - means[:-1].square().sum())).clamp(min=0).sqrt())


def _scores(shard: Shard, rows: Tensor, units: Tensor, proposed: _Proposals) -> Tensor:
    """Return the `closeness` of each member's set, where the samples with one of the `units` count as one."""
    distinct = units.unique()
    if len(distinct) <= NEIGHBOURS:
        return torch.full_like(proposed.longest, math.nan)
    ordinary = distinct[:: -(-len(distinct) // _DIMENSION_SAMPLES)]
    is_asked = torch.zeros_like(units, dtype=torch.bool).index_fill_(0, torch.cat([ordinary, proposed.members]), True)
    distances = shard.joined(nearest_neighbours(shard, rows, units, NEIGHBOURS, lambda _: None, is_asked).distances)
    outside = reduced(units, distances[:, REFERENCE], "amin")[proposed.members]
    inside = proposed.longest.clone()
    for leader in proposed.leaders.unique().tolist() if proposed.are_large else ():
        inside[proposed.leaders == leader] = _spread(shard, rows, units == leader)
    return closeness(local_dimension(distances[ordinary]), outside, inside).where(outside > _GAP * inside, math.nan)


def _held_classes(proposed: _Proposals, codes: Tensor) -> Tensor:
    """Return, for each member, a class of which its set holds most samples, or -1."""
    own, sizes = codes[proposed.members] + 1, (codes + 1).bincount()
    _, cells, counts = (proposed.leaders * len(sizes) + own).unique(return_inverse=True, return_counts=True)
    held = own * (counts[cells] > _MOST_OF_A_CLASS * sizes[own]) - 1
    return reduced(proposed.leaders.unique(return_inverse=True)[1], held, "amax")


def find_groups(shard: Shard, rows: Tensor, originals: Tensor, neighbours: Neighbours, codes: Tensor) -> Groups:
    """Return the groups among all samples. Every process must call it.

    Args:
        rows: This process's, from `joined_whitened`.
        originals: As for `nearest_neighbours`.
        neighbours: Those of all samples.
        codes: Each one's class from 0, or -1.
    """
    squares = shard.total(lambda part: rows[part].double().square().sum())
    leaders, score = originals.clone(), torch.full((len(originals),), math.nan, dtype=torch.float32, device="cpu")
    refused = torch.full_like(score, math.inf)  # The longest link of the set in which a sample was last judged.
    tight_classes: set[int] = set()
    levels = list(_proposals(neighbours, originals, math.sqrt(2 * squares / shard.count)))
    while levels:  # The largest sets come first, since a clip may hold frames that are closer still.
        level, units = levels.pop(), originals.clone()
        # Other sets count as one sample each until they are judged, lest their members pass for ordinary neighbours.
        for each in [*(lower for lower in levels if not lower.are_large), level]:
            units[each.members] = each.leaders
        is_new = score[level.members].isnan() & (level.longest < refused[level.members])
        new = _Proposals(level.members[is_new], level.leaders[is_new], level.longest[is_new], level.are_large)
        if len(new.members):
            scores = _scores(shard, rows, units.where(score.isnan(), leaders), new)
            refused[new.members] = new.longest.where(~scores.isnan(), math.inf)
            held = _held_classes(new, codes)
            tight_classes |= set(held[scores > THRESHOLD].tolist()) - {-1}
            is_group = (scores > THRESHOLD) & (held < 0)
            leaders[new.members[is_group]], score[new.members[is_group]] = new.leaders[is_group], scores[is_group]
    return Groups(leaders, score, sorted(tight_classes))
