"""Finding the model inside the wrappers of a user's own training loop."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.nn.parallel import DistributedDataParallel

from lightning_geom.runtime.lightning_module import ModuleRuntime, is_lightning_module
from lightning_geom.runtime.passes import Runtime
from lightning_geom.runtime.ranks.group import Ranks
from lightning_geom.runtime.ranks.sharding import is_sharded, process_group


def _compiled_from(model: nn.Module) -> nn.Module:
    return getattr(model, "_orig_mod", model)


def local_runtime(model: nn.Module) -> Runtime:
    """Return a runtime for work that this process does alone."""
    return (ModuleRuntime if is_lightning_module(_compiled_from(model)) else Runtime)(model)


def loop_runtime(model: nn.Module, plain: Callable[..., Runtime] = Runtime) -> Runtime:
    """Return a runtime whose ranks share the work if the model is wrapped for that. One rank may measure a bare one.

    `plain` builds the runtime of a model that is no LightningModule.
    """
    precision: Callable[[], AbstractContextManager[Any]] | None = None
    if type(model).__name__ == "_FabricModule":
        fabric: Any = model
        model = fabric._forward_module
        precision = fabric._strategy.precision.forward_context
    wrapper = inner = _compiled_from(model)
    if isinstance(wrapper, DistributedDataParallel | FullyShardedDataParallel):
        inner = _compiled_from(wrapper.module)
    kind = ModuleRuntime if is_lightning_module(inner) else plain
    runtime = kind(inner, wrapper=wrapper, precision=precision)
    if dist.is_available() and dist.is_initialized() and (wrapper is not inner or is_sharded(wrapper)):
        group = process_group(wrapper)
        runtime.ranks = Ranks(dist.get_rank(group), dist.get_world_size(group), runtime.device, group)
    return runtime


def is_writer(ranks: Ranks) -> bool:
    """Return whether this process writes the files: the first of those that measure together, or else of the job."""
    if ranks.world_size > 1:
        return ranks.rank == 0
    return not (dist.is_available() and dist.is_initialized()) or dist.get_rank() == 0
