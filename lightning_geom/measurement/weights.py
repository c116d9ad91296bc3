"""The norm of each module's weights, and how far they have moved, from a fixed sample of their entries."""

import math
from collections import defaultdict
from collections.abc import Mapping
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lightning_geom.measurement.layers.results import fetch
from lightning_geom.probing.reading.names import layer_modules
from lightning_geom.runtime.passes import Runtime
from lightning_geom.runtime.ranks.sharding import Shard

SAMPLED_ENTRIES = 2048  # Of each matrix.
_GOLDEN_RATIO = (math.sqrt(5) - 1) / 2
_CHUNK = 1 << 22

_Key = tuple[str, str]  # A module's name and its parameter's.


class ModuleWeights(NamedTuple):
    """A module's matrices. Each entry of `sample` is weighted so that its norm estimates `norm`."""

    norm: float
    sample: NDArray[np.float32]


class Sampled(NamedTuple):
    """`zeroed` are the modules with a weight, also a vector of them, that is all zeros."""

    modules: dict[str, ModuleWeights]
    zeroed: list[str]


def _sampled_positions(total: int, device: torch.device) -> Tensor:
    """Return positions that are spread over all rows and columns, which an even stride would not be."""
    stride = max(1, round(total * _GOLDEN_RATIO))
    while total and math.gcd(stride, total) > 1:
        stride += 1
    return torch.arange(0, min(total, SAMPLED_ENTRIES) * stride, stride, device=device) % max(total, 1)


def _norm(entries: Tensor) -> Tensor:
    """Return the norm as a vector of one entry. A long sum would lose digits, and a narrower type is widened first."""
    if len(entries) > _CHUNK:
        entries = torch.cat([_norm(chunk) for chunk in entries.split(_CHUNK)])
    return torch.linalg.vector_norm(entries.float(), dim=0, keepdim=True)


def _sampled_entries(shard: Shard, positions: Tensor) -> Tensor:
    """Return the entries at these positions of the whole, with 0 for those of other ranks."""
    entries = shard.entries
    if len(entries) == math.prod(shard.shape):
        return entries[positions].float()
    positions = positions - shard.offset
    is_own = (positions >= 0) & (positions < len(entries))
    padded = entries if len(entries) else entries.new_zeros(1)
    return padded[positions.where(is_own, 0)].float().where(is_own, 0)


def _whole_summaries(runtime: Runtime, shards: Mapping[_Key, Shard]) -> dict[_Key, NDArray[np.float64]]:
    """Return, for each parameter, its sum of squares and then its sampled entries. It waits for the device once."""
    positions = cache(_sampled_positions)
    pieces = []
    for shard in shards.values():
        sampled = math.prod(shard.shape) if len(shard.shape) > 1 else 0
        pieces += [_norm(shard.entries), _sampled_entries(shard, positions(sampled, shard.entries.device))]
    fetched = fetch(pieces)
    own = {
        (key, shard.offset, len(shard.entries)): np.concatenate([norm.astype(float) ** 2, entries])
        for (key, shard), norm, entries in zip(shards.items(), fetched[::2], fetched[1::2], strict=True)
    }
    by_rank = runtime.ranks.gather(own) if runtime.sharded else [runtime.ranks.broadcast(own)]
    whole: dict[_Key, Any] = {}
    # Replicas of a shard have the same key, and so count once.
    for (key, _, _), summary in {key: summary for found in by_rank for key, summary in found.items()}.items():
        whole[key] = whole.get(key, 0) + summary
    return whole


def sample_weights(runtime: Runtime, with_vectors: bool) -> Sampled:
    """Return the same on every rank, however the weights are sharded. `zeroed` is complete only `with_vectors`."""
    modules = {name or "self": module for name, module in layer_modules(runtime.model).items()}
    shards = {
        (name, shard.name): shard
        for name, own in runtime.own_shards(modules, least_axes=1 if with_vectors else 2).items()
        for shard in own
        if "bias" not in shard.name and 0 not in shard.shape
    }
    summaries = _whole_summaries(runtime, shards)
    matrices: dict[str, list[tuple[float, NDArray[np.float64]]]] = defaultdict(list)
    for key, shard in shards.items():
        squares, sample = summaries[key][0], summaries[key][1:]
        if len(sample):
            matrices[key[0]].append((squares, sample * math.sqrt(math.prod(shard.shape) / len(sample))))
    found = {
        name: ModuleWeights(
            math.sqrt(sum(squares for squares, _ in parts)),
            np.concatenate([sample for _, sample in parts], dtype=np.float32),
        )
        for name, parts in matrices.items()
    }
    return Sampled(found, list(dict.fromkeys(name for (name, _), summary in summaries.items() if summary[0] == 0)))


def _change(now: ModuleWeights, first: ModuleWeights | None) -> float:
    if first is None or first.sample.shape != now.sample.shape:
        return math.nan
    with np.errstate(invalid="ignore"):
        distance = float(np.linalg.norm(now.sample.astype(float) - first.sample))
    if first.norm == 0:
        return math.inf if now.norm > 0 else now.norm
    return math.nan if math.isnan(distance) else distance / first.norm


def norms_and_changes(
    now: Mapping[str, ModuleWeights], first: Mapping[str, ModuleWeights]
) -> dict[str, dict[str, float]]:
    """Return `Snapshot.weights`. The change is NaN for a module that `first` lacks."""
    return {
        name: {
            "norm": math.nan if math.isnan(weights.norm) else weights.norm,
            "change": _change(weights, first.get(name)),
        }
        for name, weights in now.items()
    }
