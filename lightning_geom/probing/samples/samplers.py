"""Which samples of a data set a loader's sampler gives, on all ranks together, found without advancing it."""

import copy
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

from torch.utils import data as torch_data

_WHOLE_SET = (torch_data.SequentialSampler, torch_data.RandomSampler, torch_data.WeightedRandomSampler)


def _covers_its_data(sampler: Any) -> bool:
    shards_like_torch = getattr(type(sampler), "__iter__", None) is torch_data.DistributedSampler.__iter__
    return type(sampler) in _WHOLE_SET or shards_like_torch or type(sampler).__name__ == "UnrepeatedDistributedSampler"


def _on_every_rank(sampler: Any, dataset: Any, most: int) -> Iterator[Any]:
    sharded = next((s for s in (sampler, getattr(sampler, "sampler", None)) if hasattr(s, "num_replicas")), None)
    ranks = range(sharded.num_replicas) if sharded is not None and hasattr(sharded, "rank") else range(1)
    for rank in ranks:
        # A copy keeps its epoch counter still.
        private, private_sharded = copy.deepcopy((sampler, sharded), {id(dataset): dataset})
        if private_sharded is not None and len(ranks) > 1:
            private_sharded.rank = rank
        yield from islice(private, most)


def _items(sampler: Any, dataset: Any, most: int | None) -> Iterable[Any]:
    # Lightning shards a custom sampler by wrapping it as the data set of a distributed one.
    sampler = getattr(getattr(sampler, "dataset", None), "_sampler", sampler)
    if _covers_its_data(sampler):
        return range(len(getattr(sampler, "data_source", getattr(sampler, "dataset", dataset))))
    if isinstance(sampler, torch_data.SubsetRandomSampler):
        return sampler.indices[:: -(-len(sampler.indices) // most) or 1] if most else sampler.indices
    if type(sampler) is torch_data.BatchSampler:
        return _items(sampler.sampler, dataset, most)
    size = len(dataset) if hasattr(dataset, "__len__") else len(sampler)  # Some samplers never end.
    return _on_every_rank(sampler, dataset, min(size, most or size))


def sampled_indices(sampler: Any, dataset: Any, most: int | None) -> tuple[Sequence[Any], int]:
    """The indices in order, and the longest list of them that it gives. Those that must be listed stop near `most`."""
    items = _items(sampler, dataset, most)
    if isinstance(items, range):
        return items, 0
    indices: set[Any] = set()
    longest = 0
    for item in items:
        plain = item.tolist() if hasattr(item, "tolist") else item
        longest = max(longest, len(plain)) if isinstance(plain, list) else longest
        for index in plain if isinstance(plain, list) else [plain]:
            indices.add(index.tolist() if hasattr(index, "tolist") else index)
        if most is not None and len(indices) >= most:
            break
    return sorted(indices), longest
