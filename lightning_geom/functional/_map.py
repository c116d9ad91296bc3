"""A two-dimensional picture of a set of rows."""

import torch
from torch import Tensor

from lightning_geom.functional._arithmetic import seeded
from lightning_geom.functional._cloud import PointCloud
from lightning_geom.functional._quantities import Geometry

MAP_POINTS = 1024
_DIRECTIONS, _ITERATIONS = 8, 6


def map_stride(count: int) -> int:
    return -(-count // MAP_POINTS)


def principal_coordinates(gram: Tensor) -> Tensor:
    """N x 2, along the two directions of most variance. A few rounds of subspace iteration are enough for a picture."""
    count = len(gram)
    scaled = (gram / gram.trace().clamp(min=torch.finfo(gram.dtype).tiny)).float().nan_to_num_(0, 0, 0)
    basis = torch.randn(count, min(count, _DIRECTIONS), generator=seeded("map"), device="cpu", dtype=torch.float32).to(
        gram.device
    )
    for _ in range(_ITERATIONS):
        basis = torch.linalg.qr(scaled @ basis).Q
    values, vectors = torch.linalg.eigh(basis.T @ scaled @ basis)
    coordinates = (basis @ vectors[:, [-1, -2]]) * values[[-1, -2]].clamp(min=0).sqrt()
    # The signs are arbitrary, and this choice keeps them from flipping between measurements.
    return coordinates * torch.where(coordinates.pow(3).sum(0) < 0, -1, 1)


def point_map(geometry: Geometry) -> Tensor:
    """For each mapped row: two coordinates of at most 1, and whether it is some row's closest of another class."""
    cloud, stride = geometry.cloud, map_stride(len(geometry.cloud))
    coordinates = principal_coordinates(cloud.gram if stride == 1 else PointCloud(cloud.rows[::stride]).gram)
    marks = torch.zeros(len(cloud) + 1, device=coordinates.device)  # Index -1, for none, marks the extra entry.
    if geometry.samples.classes is not None:
        marks[geometry.boundary("euclidean").closest_inter_index] = 1
    return torch.cat([coordinates / coordinates.abs().max().clamp(min=1e-30), marks[:-1:stride, None]], 1)
