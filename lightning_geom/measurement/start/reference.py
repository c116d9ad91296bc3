"""The reference of `cka_to_start`: each layer at the first measurement, in the smallest form that CKA can use."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lightning_geom.functional._arithmetic import full_precision
from lightning_geom.functional._cloud import DENSE_ROWS, PointCloud
from lightning_geom.functional._map import finished_map, map_sketch
from lightning_geom.functional._quantities import Geometry, Samples
from lightning_geom.functional._spectrum import GramOnly, rows_with
from lightning_geom.measurement.start.encryption import Encrypted, decrypt, encrypt
from lightning_geom.probing.samples.probe import Batching, Probe

_LEAST_SHRUNK = 2**17  # Entries.
_MOST_SQUARED_RADII = 64  # A sample's squared distance from the centroid, over the mean of those.


@dataclass
class CkaReference:
    """The packed layers, and their encrypted form for checkpoints. Only the first rank holds any.

    Attributes:
        layers: What `pack` gave, by layer. After a resume it is empty until `unlock`.
        key_drawn_as: How the probe was batched when the key was taken from it.
        old_key: Gives the key of an earlier release, while the reference is still encrypted with that.
        key: With None, the reference is left out of checkpoints.
    """

    layers: dict[str, Tensor] = field(default_factory=dict)
    encrypted: dict[str, Encrypted] = field(default_factory=dict)
    key_drawn_as: tuple[Batching, int] | None = None
    old_key: Callable[[Probe], bytes] | None = None
    key: bytes | None = None

    def unlock(self, stored_key: bytes | None, key: bytes | None) -> bool:
        """Decrypt what a checkpoint held with `stored_key`, and use `key` from now on. Return whether that worked."""
        opened = {name: decrypt(encrypted, stored_key) for name, encrypted in self.encrypted.items()}
        self.layers = {name: rows for name, rows in opened.items() if rows is not None} | self.layers
        if key != stored_key:
            self.encrypted = {}
        self.key = key
        self.old_key = None
        return all(rows is not None for rows in opened.values())

    def clear(self) -> None:
        self.layers = {}
        self.encrypted = {}

    def for_checkpoint(self) -> dict[str, Encrypted]:
        """Return the encrypted layers. Each is encrypted only once."""
        if self.key is not None:
            new = {name: rows for name, rows in self.layers.items() if name not in self.encrypted}
            self.encrypted |= {name: encrypt(rows, self.key) for name, rows in new.items()}
        return dict(self.encrypted)


@lru_cache(maxsize=1)
def _triangle(count: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return where each packed entry lies in the matrix, and where each entry of the matrix lies when packed."""
    row, column = torch.triu_indices(count, count, device=device)
    position = row.new_empty(count, count)
    position[row, column] = position[column, row] = torch.arange(len(row), device=device)
    return row * count + column, position


def reference_bytes(count: int, widths: list[int]) -> int:
    """Return the memory that the reference of layers with these widths takes, with its encrypted copy."""
    triangle = count * (count + 1) // 2
    entries = [count * width if count > DENSE_ROWS or 2 * width <= count else triangle for width in widths]
    index = 8 * (triangle + count**2) if triangle in entries else 0
    return 2 * 4 * sum(entries) + index


def pack(cloud: PointCloud) -> Tensor:
    """Return the centred rows (2-D), or the upper triangle of their Gram matrix (1-D), at unit scale."""
    radius = cloud.radius.where(cloud.radius != 0, 1)
    if cloud.is_narrow:
        return (cloud.centred / radius).float()
    return cloud.gram.take(_triangle(len(cloud), cloud.rows.device)[0]).div_(radius**2).float()


def shrunk(packed: Tensor) -> Tensor:
    """Return a large reference in half precision, unless a few samples hold much of its variance.

    CKA sums over all pairs, so the rounding errors average out. But it also takes away what single samples add to
    every pair, and next to an outlier little else would be left.
    """
    largest = packed.max() if packed.ndim == 1 else packed.square().sum(1).max()
    return packed.half() if packed.numel() >= _LEAST_SHRUNK and largest <= _MOST_SQUARED_RADII else packed


def row_count(packed: Tensor) -> int:
    return len(packed) if packed.ndim == 2 else math.isqrt(2 * len(packed))


def unpack(packed: Tensor, device: torch.device, dtype: torch.dtype | None = None) -> PointCloud | GramOnly:
    packed = packed.to(device, non_blocking=True).float()
    if packed.ndim == 2:
        cloud = PointCloud(packed, dtype=dtype)
        cloud.centred = packed.to(cloud.dtype)  # They were centred before they were stored.
        return cloud
    return GramOnly(packed.take(_triangle(row_count(packed), device)[1]))


@full_precision()
def reference_maps(layers: Mapping[str, Tensor], samples: Samples) -> dict[str, NDArray[np.float32]]:
    """Return the maps of the first measurement. A checkpoint holds none, but its reference gives them again."""
    maps = {}
    for name, packed in layers.items():
        if row_count(packed) == samples.count and packed.isfinite().all():
            reference = unpack(packed, samples.device)
            cloud = reference if isinstance(reference, PointCloud) else PointCloud(rows_with(reference.gram))
            maps[name] = finished_map(map_sketch(Geometry(cloud, samples)).cpu().numpy())
    return maps
