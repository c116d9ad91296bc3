"""Finding which modules' weights have not changed since the first measurement, with no copy of them."""

from collections.abc import Container, Sequence
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from lightning_geom.functional._arithmetic import read_numbers
from lightning_geom.probing.reading.names import layer_modules
from lightning_geom.runtime.passes import Runtime
from lightning_geom.runtime.ranks.group import Ranks
from lightning_geom.runtime.state.tensors import local_part

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


def checksum(parameter: Tensor) -> Tensor:
    """Return the sum of the bit patterns. It is exact, and so the same on any device and for any sharding."""
    data = local_part(parameter).detach().flatten()
    # In parts, since the sum first widens its input.
    parts = data.view(_INTEGERS.get(data.element_size(), torch.int32)).split(1 << 22)
    return torch.stack([part.sum(dtype=torch.int64) for part in parts]).sum()


def _weights(module: nn.Module) -> list[Tensor]:
    """Return a module's own float parameters without its biases, which get no gradient before a normalisation."""
    named = module.named_parameters(recurse=False)
    usable = [(name, p) for name, p in named if not is_lazy(p) and p.is_floating_point() and p.layout == torch.strided]
    return [p for name, p in usable if "bias" not in name]


def checksums(modules: dict[str, nn.Module], ranks: Ranks, is_sharded: bool) -> dict[str, int]:
    """Return a checksum for each of the modules that holds weights of its own. It is the same on every rank."""
    weights = {name: found for name, module in modules.items() if (found := _weights(module))}
    sums = read_numbers([reduce(torch.add, map(checksum, found)) for found in weights.values()])
    own = dict(zip(weights, sums, strict=True))
    if not is_sharded:
        return ranks.broadcast(own)
    parts = ranks.gather(own)
    return {name: sum(part.get(name, 0) for part in parts) for name in dict.fromkeys(n for p in parts for n in p)}


def is_trainable(module: nn.Module, paused: Container[int]) -> bool:
    """Return whether a module has a weight that needs gradients, and whose `id` is not in `paused`."""
    return any(weight.requires_grad and id(weight) not in paused for weight in _weights(module))


class Movement(NamedTuple):
    """Which weights have moved.

    Attributes:
        unmoved: By module, the checksum of weights that are as they were at first. None before the first measurement.
        still: Those of these modules that are being trained at present.
        moved: How many modules' weights have changed.
    """

    unmoved: dict[str, int] | None
    still: list[str]
    moved: int


def find_movement(runtime: Runtime, trained: Sequence[str], earlier: Movement) -> Movement:
    """Return the movement of the `trained` modules. It reads only those that had not moved yet."""
    ranks = runtime.ranks
    modules = layer_modules(runtime.model)
    with ranks.together():
        first = earlier.unmoved
        if first is None:
            first = checksums({name: modules[name] for name in trained}, ranks, runtime.sharded)
        # Weights whose learning rate is 0 are read too, since a schedule may end there.
        names = ranks.broadcast([name for name in trained if name in first and is_trainable(modules[name], ())])
        paused = runtime.paused_parameters()
        active = ranks.broadcast([name for name in names if is_trainable(modules[name], paused)])
        now = first if earlier.unmoved is None else checksums({n: modules[n] for n in names}, ranks, runtime.sharded)
    unmoved = {name: total for name, total in first.items() if now.get(name, total) == total}
    return Movement(unmoved, [name for name in active if name in unmoved], earlier.moved + len(first) - len(unmoved))
