"""A two-dimensional picture of a set of rows."""

from functools import lru_cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lightning_geom.functional._arithmetic import avoids_waits, seeded
from lightning_geom.functional._boundary import find_boundary
from lightning_geom.functional._cloud import PointCloud
from lightning_geom.functional._quantities import Geometry

MAP_POINTS = 1024
_DIRECTIONS = 16


def map_stride(count: int) -> int:
    return -(-count // MAP_POINTS)


@lru_cache(maxsize=4)
def _random_basis(count: int, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.randn(_DIRECTIONS, count, generator=seeded("map"), dtype=torch.float64, device="cpu").to(device)


def _boundary_marks(geometry: Geometry) -> Tensor:
    """Whether each row is some row's closest of another class."""
    cloud, classes = geometry.cloud, geometry.samples.classes
    if classes is None:
        return torch.zeros_like(cloud.norms)
    if isinstance(cloud, PointCloud) and not cloud.dense:
        partners = find_boundary(cloud, classes, "euclidean").closest_inter_index.clamp(min=0)
    else:
        ((own, block),) = cloud.blocks("euclidean")
        others = block + classes.penalties(own, block.dtype)[1]
        # NumPy is ten times as fast at this.
        partners = others.argmin(-1) if avoids_waits(others.device) else torch.from_numpy(others.numpy().argmin(-1))
    return torch.zeros_like(cloud.norms).scatter_(-1, partners, 1)


def map_sketch(geometry: Geometry) -> Tensor:
    """The device's part of a map: a random basis after two and after three products with the Gram matrix, and marks."""
    cloud, marks = geometry.cloud, _boundary_marks(geometry)
    if isinstance(cloud, PointCloud) and not cloud.dense:
        stride = map_stride(len(cloud))
        cloud, marks = PointCloud(cloud.rows[::stride]), marks[::stride]
    trace = cloud.spreads.sum(-1)[..., None, None]
    basis = _random_basis(len(cloud), trace.device)
    for _ in range(2):
        basis = cloud.times_gram(basis) / trace
    return torch.cat([basis, cloud.times_gram(basis) / trace, marks[..., None, :]], -2).mT


def finished_map(sketch: NDArray[np.float64]) -> NDArray[np.float32]:
    """For each row that is drawn: its first two principal coordinates, scaled to at most 1, and its mark.

    They are those of the Nystrom approximation of the Gram matrix, which is close enough for a picture.
    """
    basis, image, marks = np.split(np.nan_to_num(sketch, posinf=0, neginf=0), [_DIRECTIONS, 2 * _DIRECTIONS], 1)
    values, vectors = np.linalg.eigh(basis.T @ image)
    kept = values > 1e-13 * values[-1]
    factor = np.pad(image @ (vectors[:, kept] / np.sqrt(values[kept])), ((0, 0), (0, 2)))
    coordinates = factor @ np.linalg.eigh(factor.T @ factor)[1][:, [-1, -2]]
    # The signs are arbitrary, and this choice keeps them from flipping between measurements.
    coordinates *= np.where((coordinates**3).sum(0) < 0, -1, 1) / (abs(coordinates).max() or 1)
    return np.hstack([coordinates, marks])[:: map_stride(len(sketch))].astype(np.float32)
