"""Finding which samples a loader's sampler gives on all ranks, without advancing it, and a seeded order for them."""

import copy
import math
import pickle
from collections.abc import Hashable, Iterable, Iterator, Sequence, Sized
from contextlib import suppress
from itertools import islice
from typing import Any

import numpy as np
from torch.utils import data as torch_data

from lightning_geom.functional._arithmetic import seeded

_BLOCK = 4096
# Beyond this, a remainder of 32 random bits would favour low positions.
_SHORT_TOTAL = 2**32 // 20


def shuffled(total: int, seed: int) -> Iterator[int]:
    """Yield the order of `torch.randperm`, which stored runs rely on, by a shuffle that stores only its swaps."""
    generator = np.random.RandomState(seeded("probe", seed).initial_seed())
    swapped: dict[int, int] = {}
    for start in range(0, total, _BLOCK):
        if total < _SHORT_TOTAL:
            draws = generator.randint(2**32, size=_BLOCK, dtype=np.uint32).tolist()
        else:
            draws = generator.randint(2**63, size=_BLOCK, dtype=np.uint64).tolist()
        for position, draw in zip(range(start, total), draws, strict=False):
            other = position + draw % (total - position)
            yield swapped.get(other, other)
            swapped[other] = swapped.pop(position, position)


_WHOLE_SET = (torch_data.SequentialSampler, torch_data.RandomSampler, torch_data.WeightedRandomSampler)
# How many items are taken from a sampler that has no length, if the data set's is less.
_ENDLESS = 4096
# How many items beyond the data set's length show whether they are positions in it.
_LOOK_AHEAD = 16


def index_key(index: Any) -> Hashable:
    """Return a hashable stand-in for an index, whose `repr` is the same in every run.

    An index may be any object, such as a window of a map.
    """
    if isinstance(index, Hashable) and " at 0x" not in repr(index):
        with suppress(TypeError):  # A tuple may hold a list.
            hash(index)
            return index
    return pickle.dumps(index, protocol=4)


def _covers_its_data(sampler: Any) -> bool:
    shards_like_torch = getattr(type(sampler), "__iter__", None) is torch_data.DistributedSampler.__iter__
    return type(sampler) in _WHOLE_SET or shards_like_torch or type(sampler).__name__ == "UnrepeatedDistributedSampler"


def _is_position(item: Any, length: int) -> bool:
    """Return whether a sampler's item is a position in a data set of this length, or a batch of them."""
    plain = item.tolist() if hasattr(item, "tolist") else item
    return isinstance(plain, list) or (isinstance(plain, int) and plain < length)


def _one_epoch(sampler: Any, dataset: Any) -> Iterator[Any]:
    """Yield a sampler's items. Some never end, so no more positions are taken than the data set has."""
    items = iter(sampler)
    if isinstance(dataset, Sized):
        last = []
        for item in islice(items, len(dataset)):
            last = [item]
            yield item
        following = list(islice(items, _LOOK_AHEAD))
        if all(_is_position(item, len(dataset)) for item in (*last, *following)):
            return
        yield from following
    yield from items


def _on_every_rank(sampler: Any, dataset: Any, most: int) -> Iterator[Any]:
    sharded = next((s for s in (sampler, getattr(sampler, "sampler", None)) if hasattr(s, "num_replicas")), None)
    ranks = sharded.num_replicas if sharded is not None and hasattr(sharded, "rank") else 1
    for rank in range(ranks):
        # A copy keeps the epoch counter of the user's sampler still.
        private, private_sharded = copy.deepcopy((sampler, sharded), {id(dataset): dataset})
        if private_sharded is not None and ranks > 1:
            private_sharded.rank = rank
        yield from islice(_one_epoch(private, dataset), most)


def _items(sampler: Any, dataset: Any, most: int | None) -> Iterable[Any]:
    # Lightning shards a custom sampler by wrapping it as the data set of a distributed one.
    sampler = getattr(getattr(sampler, "dataset", None), "_sampler", sampler)
    if _covers_its_data(sampler):
        return range(len(getattr(sampler, "data_source", getattr(sampler, "dataset", dataset))))
    if isinstance(sampler, torch_data.SubsetRandomSampler):
        stride = math.ceil(len(sampler.indices) / most) if most else 1
        return sampler.indices[:: stride or 1]
    if type(sampler) is torch_data.BatchSampler:
        return _items(sampler.sampler, dataset, most)
    lengths = [
        len(dataset) if isinstance(dataset, Sized) else 0,
        len(sampler) if isinstance(sampler, Sized) else _ENDLESS,
    ]
    return _on_every_rank(sampler, dataset, min(max(lengths), most or max(lengths)))


def sampled_indices(sampler: Any, dataset: Any, most: int | None) -> tuple[Sequence[Any], int]:
    """Return the sampler's distinct indices, sorted if they can be, and the size of its largest batch or 0.

    Indices that must be listed stop near `most`.
    """
    items = _items(sampler, dataset, most)
    if isinstance(items, range):
        return items, 0
    indices: dict[Hashable, Any] = {}
    largest_batch = 0
    for item in items:
        plain = item.tolist() if hasattr(item, "tolist") else item
        if isinstance(plain, list):
            largest_batch = max(largest_batch, len(plain))
        for given in plain if isinstance(plain, list) else [plain]:
            index = given.tolist() if hasattr(given, "tolist") else given
            indices[index if type(index) is int else index_key(index)] = index
        if most is not None and len(indices) >= most:
            break
    try:
        return sorted(indices.values()), largest_batch
    except TypeError:
        return list(indices.values()), largest_batch
