"""Forward passes through FSDP and FSDP2 models that survive a failure on one rank."""

from collections.abc import Callable, Container, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.nn.parallel import DistributedDataParallel

from lightning_geom.runtime.state.guard import overridden
from lightning_geom.runtime.state.tensors import local_part

T = TypeVar("T")


def is_sharded(wrapper: nn.Module) -> bool:
    return any(isinstance(module, FSDPModule | FullyShardedDataParallel) for module in wrapper.modules())


def uses_tensor_parallelism(model: nn.Module) -> bool:
    for parameter in model.parameters():
        mesh = getattr(parameter, "device_mesh", None)
        if mesh is not None and mesh.size() > 1:
            split_twice = mesh.ndim > 1 and sum(not place.is_replicate() for place in parameter.placements) > 1  # type: ignore[attr-defined]
            if split_twice or not is_sharded(model):
                return True
    return False


def _outermost(module: nn.Module, kind: Any) -> Iterator[Any]:
    if isinstance(module, kind):
        yield module
    else:
        for child in module.children():
            yield from _outermost(child, kind)


def compute_device(wrapper: nn.Module) -> torch.device:
    """Return the device on which a sharded model runs. With CPU offload, its parameters are elsewhere."""
    for unit in _outermost(wrapper, FullyShardedDataParallel):
        return torch.device(unit.compute_device)
    return torch.device(next(_outermost(wrapper, FSDPModule))._get_fsdp_state()._device)


def process_group(wrapper: nn.Module) -> Any:
    """Return the group of processes that train this model together, or None for all."""
    if isinstance(wrapper, DistributedDataParallel):
        return wrapper.process_group
    for unit in _outermost(wrapper, FullyShardedDataParallel):
        is_hybrid = "HYBRID" in unit.sharding_strategy.name  # It shards within one group, and replicates across them.
        return None if is_hybrid else unit.process_group
    meshes = [parameter.device_mesh for parameter in wrapper.parameters() if hasattr(parameter, "device_mesh")]
    return meshes[0].get_group() if meshes and meshes[0].ndim == 1 else None


def _handles(wrapper: nn.Module) -> list[Any]:
    units = [unit for unit in wrapper.modules() if isinstance(unit, FullyShardedDataParallel)]
    return [unit._handle for unit in units if unit._handle is not None]


class Shard(NamedTuple):
    """This rank's `entries` of a parameter, which begin at entry `offset` of the flattened whole."""

    name: str
    shape: tuple[int, ...]
    entries: Tensor
    offset: int


def shard_of(name: str, parameter: Tensor) -> Shard:
    """Return this rank's part of a parameter that FSDP2 has split, or all of any other."""
    own = local_part(parameter).detach()
    offset = 0
    for mesh_axis, placement in enumerate(getattr(parameter, "placements", ())):
        if placement.is_shard():
            mesh, length = parameter.device_mesh, parameter.shape[placement.dim]  # type: ignore[attr-defined]
            first = mesh.get_local_rank(mesh_axis) * -(-length // mesh.size(mesh_axis))
            own, offset = own.movedim(placement.dim, 0), first * (parameter.numel() // length)
    return Shard(name, tuple(parameter.shape), own.flatten(), offset)


def flat_shards(wrapper: nn.Module) -> dict[int, list[Shard]]:
    """Return, by the `id` of their module, this rank's parts of the parameters that FSDP keeps in flat tensors."""
    found: dict[int, list[Shard]] = {}
    for handle in _handles(wrapper):
        flat = handle.flat_param
        own = getattr(flat, "_local_shard", flat).detach()
        for info, shape, part in zip(flat._param_infos, flat._shapes, flat._shard_param_infos, strict=True):
            entries = (
                own[part.offset_in_shard : part.offset_in_shard + part.numel_in_shard] if part.in_shard else own[:0]
            )
            shard = Shard(info.param_name, tuple(shape), entries, part.intra_param_start_idx or 0)
            found.setdefault(id(info.module), []).append(shard)
    return found


def drop_gathered_weights(wrapper: nn.Module) -> None:
    """Free the whole weights that a pass with no backward leaves. The next pass would use them for the shards."""
    for unit in wrapper.modules():
        if isinstance(unit, FSDPModule):
            unit.reshard()
    for handle in _handles(wrapper):
        if handle.uses_sharded_strategy and hasattr(handle.flat_param, "_full_param_padded"):
            if handle._prefetched:  # Its turn never came.
                handle.reshard(free_unsharded_flat_param=True)
                handle._prefetched = False
            handle._free_unsharded_flat_param()


def prepare(wrapper: nn.Module) -> None:
    """Let FSDP do the work that it leaves to the next pass, which in one of ours would be undone."""
    for unit in _outermost(wrapper, FullyShardedDataParallel):
        # FSDP casts buffers on first use, which must reach the real ones and not our copies.
        unit.check_is_root()
    for handle in _handles(wrapper):
        if handle._use_orig_params and not (handle._skip_writeback_check or handle._skipped_use_sharded_views):
            # FSDP copies a rebound weight into its shard at the next pass. In ours, that write would be undone.
            handle._writeback_orig_params()
    drop_gathered_weights(wrapper)


def settle_roots(model: nn.Module) -> None:
    """Tell FSDP2 its roots. It would take the first unit that runs, and a `forward_fn` may begin with an inner one."""
    for unit in _outermost(model, FSDPModule):
        unit._get_fsdp_state()._lazy_init()


class _EveryName:
    """All of a wrapper's attributes are FSDP's, also those that it has yet to set."""

    def __contains__(self, name: object) -> bool:
        return True


def managed_attributes(wrapper: nn.Module) -> dict[int, Container[str]]:
    """Return, by module `id`, the attributes in which FSDP swaps weights or keeps state, if it is in use."""
    if not is_sharded(wrapper):
        return {}
    managed = {id(module): {"_parameters"} for module in wrapper.modules()}
    for handle in _handles(wrapper):
        for info in (*handle.flat_param._param_infos, *handle.flat_param._shared_param_infos):
            managed[id(info.module)].add(info.param_name)
    units = [unit for unit in wrapper.modules() if isinstance(unit, FullyShardedDataParallel)]
    return {**managed, **{id(unit): _EveryName() for unit in units}}


@contextmanager
def whole_parameters(wrapper: nn.Module) -> Iterator[None]:
    with ExitStack() as stack:
        for unit in _outermost(wrapper, FullyShardedDataParallel):
            stack.enter_context(FullyShardedDataParallel.summon_full_params(unit))
        yield


def run_sharded(wrapper: nn.Module, model: nn.Module, forward: Callable[[], T], agree: Callable[[], None]) -> T:
    """Run `forward`, with `agree()` before each unit gathers its weights.

    A failed rank answers the others' next `agree()` and never leaves them waiting in a gather. An error is
    held back until the unit in which it arose has finished, so that FSDP's state stays clean.
    """
    held: list[BaseException] = []

    def holding(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            try:
                return function(*args, **kwargs)
            except BaseException as error:
                held.append(error)
                return None

        return call

    def release(*_: Any) -> None:
        if held:
            raise held.pop()

    with ExitStack() as stack:
        stack.callback(drop_gathered_weights, wrapper)
        for unit in wrapper.modules():
            if isinstance(unit, FSDPModule):
                stack.enter_context(overridden(unit, forward=holding(unit.forward)))
            elif isinstance(unit, FullyShardedDataParallel) and unit is not wrapper:
                # The hooks of the wrapped module run inside the unit too.
                stack.enter_context(overridden(unit.module, _call_impl=holding(unit.module._call_impl)))
            else:
                continue
            stack.enter_context(unit.register_forward_pre_hook(lambda *_: agree(), prepend=True))
            stack.enter_context(unit.register_forward_hook(release))
        if not isinstance(wrapper, FullyShardedDataParallel):
            return forward()

        # Only the root wrapper's own forward gathers the root's weights, so `forward` runs in place of the model's.
        results: list[T] = []
        original = model._call_impl

        def redirected(_: None) -> None:
            with overridden(model, _call_impl=original):
                results.append(forward())

        stack.enter_context(overridden(model, _call_impl=holding(redirected)))
        agree()
        wrapper(None)
        release()
        return results[0]
