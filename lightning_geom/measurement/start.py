"""Each layer at the first measurement, in the smallest form that CKA can use."""

import math

import torch
from torch import Tensor

from lightning_geom.functional._cloud import PointCloud
from lightning_geom.functional._spectrum import GramOnly


def _upper(count: int, device: torch.device) -> Tensor:
    return torch.ones(count, count, dtype=torch.bool, device=device).triu_()


def pack_start(cloud: PointCloud) -> Tensor:
    """Centred rows (2-D) or the upper triangle of their Gram matrix (1-D), at unit scale, in host memory."""
    radius = float(cloud.radius) or 1.0
    if cloud.dense and 2 * cloud.rows.shape[1] > len(cloud):
        return (cloud.gram[_upper(len(cloud), cloud.rows.device)] / radius**2).to("cpu", torch.float32)
    return (cloud.centred / radius).to("cpu", torch.float32)


def unpack_start(packed: Tensor, device: torch.device) -> PointCloud | GramOnly:
    packed = packed.to(device)
    if packed.ndim == 2:
        return PointCloud(packed)
    count = math.isqrt(2 * len(packed))
    upper = packed.new_zeros(count, count).masked_scatter_(_upper(count, device), packed)
    return GramOnly(upper.add_(upper.triu(1).T).double())
