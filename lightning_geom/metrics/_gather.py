"""Gathering metric state from ranks that hold different numbers of rows, or none."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


def gather_uneven(tensor: Tensor, group: Any = None) -> list[Tensor]:
    """A `dist_sync_fn`. The stock one aborts the process when an empty rank's shape or dtype differs."""
    layouts: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(layouts, (tuple(tensor.shape), tensor.dtype), group=group)
    device = torch.device("cuda", torch.cuda.current_device()) if dist.get_backend(group) == "nccl" else tensor.device
    parts = []
    for rank, (shape, dtype) in enumerate(layouts):
        if shape[0] == 0:
            continue
        own = rank == dist.get_rank(group)
        part = tensor.to(device).contiguous() if own else torch.empty(shape, dtype=dtype, device=device)
        dist.broadcast(part, group=group, group_src=rank)
        parts.append(part.to(tensor.device))
    return parts or [tensor]
