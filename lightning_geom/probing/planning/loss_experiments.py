"""Experiments that show what a loss gets, and whether a prediction can see its own target.

These functions work on one batch, inside a pass that `TrialRunner` runs.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_geom.probing.planning.perturbation import summarise
from lightning_geom.probing.planning.trace import Trace
from lightning_geom.probing.reading.hooks import CallId, Place, Watcher, activations
from lightning_geom.probing.reading.taps import Operation, Tap
from lightning_geom.runtime.batches import tensors
from lightning_geom.runtime.passes import Caller

# Far enough from 0 to show a squashing function, and near enough that a sigmoid is not 0 in half precision.
_AMPLITUDE = 8.0


class Extent(NamedTuple):
    least: float
    most: float
    zero_fraction: float


class _HeadOverwriter(Watcher):
    def __init__(self, modules: Mapping[str, nn.Module], head: CallId, sign: int, tap: Tap) -> None:
        super().__init__({call.module: modules[call.module] for call in (head, tap.source.after)})
        self._head = head
        self._sign = sign
        self._tap = tap

    def leave(self, call_id: CallId, output: Any) -> None:
        if call_id == self._head and isinstance(tensor := activations(output)[0], Tensor):
            waves = torch.arange(tensor.numel(), device=tensor.device, dtype=torch.float32).mul_(2.4).cos_()
            tensor.detach().copy_(waves.view(tensor.shape).mul_(self._sign * _AMPLITUDE))
        self._tap.after_call(call_id, output)


def extent_at_loss(
    modules: Mapping[str, nn.Module], caller: Caller, head: CallId, entrance: Operation, sign: int, batch: Any
) -> Extent | None:
    """Return the extent of the values that reach `entrance` when `head` gives large ones of both signs.

    A new head's own outputs are so small that they could pass for anything.
    """
    found: list[Extent] = []

    def receive(arguments: tuple[Any, ...]) -> None:
        values = arguments[0].detach().float()
        found.append(Extent(*torch.stack([values.amin(), values.amax(), (values == 0).float().mean()]).tolist()))

    with Tap(entrance, receive) as tap:
        _HeadOverwriter(modules, head, sign, tap).watch(lambda: caller.run(batch))
    return found[0] if found else None


class TokenChange(NamedTuple):
    """Gives some samples of a field, at one position, the value of the position before."""

    field: int
    sample_axis: int
    position_axis: int
    position: int
    samples: list[int]


def tensor_at(
    modules: Mapping[str, nn.Module], caller: Caller, trace: Trace, place: Place, change: TokenChange | None, batch: Any
) -> Tensor:
    """Return a copy of the tensor at `place` in host memory, after `change` has been made to the batch."""
    if change is not None:
        field = tensors(batch)[change.field].detach().movedim((change.sample_axis, change.position_axis), (0, 1))
        for sample in change.samples:
            field[sample, change.position] = field[sample, change.position - 1]
    found = []

    def keep(seen: Place, tensor: Tensor) -> None:
        if seen == place:
            found.append(tensor.cpu().clone())

    summarise(modules, caller, trace, batch, keep)
    return found[0]
