"""An exact search for each row's nearest neighbours, a tile at a time and shared by several processes."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_geom.functional._arithmetic import product_dtype
from lightning_geom.functional._shards import Shard

_KEYS = 65_536
_QUERIES = {"cpu": 256, "cuda": 1024}
_GROUP = 32


class Neighbours(NamedTuple):
    """For each sample, the nearest first. Where there are too few, the distance is infinite and the number 0."""

    distances: Tensor
    numbers: Tensor


def _smallest_columns(tile: Tensor, count: int) -> Tensor:
    """Return the columns of each row's `count` smallest values. Its width must be a multiple of `_GROUP`.

    They lie in the groups with the smallest minima, and a minimum is many times cheaper than a selection.
    """
    groups = tile.shape[1] // _GROUP
    best = tile.view(len(tile), _GROUP, groups).amin(1).topk(min(count, groups), largest=False).indices
    columns = (best[:, :, None] + groups * torch.arange(_GROUP, device=tile.device)).flatten(1)
    return columns.gather(1, tile.gather(1, columns).topk(count, largest=False).indices)


def nearest_neighbours(
    shard: Shard,
    rows: Tensor,
    originals: Tensor,
    count: int,
    advance: Callable[[int], object],
    is_asked: Tensor | None = None,
) -> Neighbours:
    """Return the neighbours of this process's `rows` among all, which should be about centred.

    `originals` gives each of all samples the number of the first one with the very same input. Only those are
    neighbours, and never of their own copies. `advance` gets the number of pairs that each tile has dealt with.
    `is_asked` limits the search to some of all samples, and leaves the others without neighbours.
    """
    device, own_originals = shard.device, originals[shard.numbers]
    dtype = product_dtype(rows[:0].to(device))
    distances = torch.full((len(rows), count), math.inf, device="cpu")
    numbers = torch.zeros((len(rows), count), dtype=torch.long, device="cpu")
    length = _QUERIES.get(device.type, 256)
    parts = shard.chunks(length) if is_asked is None else is_asked[shard.numbers].nonzero()[:, 0].split(length)
    for key_numbers, keys in shard.blocks(shard.numbers, rows, length=_KEYS):
        seen, is_original = len(keys), originals[key_numbers] == key_numbers
        key_numbers = key_numbers[is_original].to(device)
        keys = (keys if is_original.all() else keys[is_original]).to(device, dtype)
        width = _GROUP * math.ceil(max(len(keys), count + 1) / _GROUP)
        squares = torch.linalg.vector_norm(keys, dim=1).square_()
        buffer = keys.new_full((length, width), math.inf)
        for part in parts if len(keys) else ():
            queries = rows[part].to(device, dtype)
            tile = buffer[: len(queries)]
            # A row's own norm shifts all its distances alike, so ranking does without it.
            torch.addmm(squares, queries, keys.T, alpha=-2, out=tile[:, : len(keys)])
            columns = _smallest_columns(tile, count + 1)
            is_padding, columns = columns >= len(keys), columns.clamp(max=len(keys) - 1)
            # The product has lost the digits of small distances.
            found = torch.linalg.vector_norm(keys[columns].sub_(queries[:, None]), dim=2).float()
            found.masked_fill_(is_padding | (key_numbers[columns] == own_originals[part, None].to(device)), math.inf)
            best = torch.cat([distances[part], found.cpu()], 1).topk(count, largest=False)
            numbers[part] = torch.cat([numbers[part], key_numbers[columns].cpu()], 1).gather(1, best.indices)
            distances[part] = best.values
            advance(len(queries) * seen)
    return Neighbours(distances, numbers.masked_fill_(distances.isinf(), 0))
