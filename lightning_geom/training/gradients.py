"""Watching gradients as they pass: whether updates use stale ones, and how hard each part of the loss pulls."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial

import torch
from torch import Tensor, nn

from lightning_geom.training.graph import Node, entrances, reached_from

_SMALL = 2**16


def small_weights(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    """Return those of an optimiser's weights that are cheap to read and whole on this rank, in their order."""
    weights = (weight for group in optimizer.param_groups for weight in group["params"])
    plain = (weight for weight in weights if type(weight) is nn.Parameter and weight.layout == torch.strided)
    return [w for w in plain if w.requires_grad and w.is_floating_point() and 0 < w.numel() <= _SMALL]


class WatchedWeight:
    """Tells whether the updates of one weight use gradients from before the update that preceded them.

    It compares values, since fused optimisers and those that write to `data` leave a tensor's version as it was.

    Attributes:
        updates: How many updates have followed an earlier one, and a backward pass.
        stale_updates: How many of those found the gradient uncleared.
    """

    def __init__(self, weight: Tensor) -> None:
        self._weight = weight
        self._value = weight.detach().clone()
        self._has_old_gradient = False
        self._was_updated = False
        self._has_new_gradient = False
        self.updates = 0
        self.stale_updates = 0
        self._hook = weight.register_hook(self._before_accumulation)

    def look(self) -> None:
        """Take note of an update, if there has been one since the last look."""
        if torch.equal(self._weight.detach(), self._value):
            return
        if self._was_updated and self._has_new_gradient:
            self.updates += 1
            self.stale_updates += self._has_old_gradient
        self._value = self._weight.detach().clone()
        self._was_updated = self._has_old_gradient = True
        self._has_new_gradient = False

    def _before_accumulation(self, _: Tensor) -> None:
        with suppress(RuntimeError):  # The weight may have been moved or sharded, and is then not checked.
            self.look()
            gradient = self._weight.grad
            self._has_old_gradient &= gradient is not None and bool(gradient.any())
            self._has_new_gradient = True

    def close(self) -> None:
        self._hook.remove()


class Pulls:
    """Compares the gradients that two sets of terms pass on to the part of the graph that they share."""

    def __init__(self, with_target: Sequence[Node], without: Sequence[Node]) -> None:
        self._norms: tuple[list[Tensor], list[Tensor]] = [], []
        reached = reached_from(with_target), reached_from(without)
        for own, norms in zip(reached, self._norms, strict=True):
            for node, numbers in entrances(own, reached[0] & reached[1]).items():
                node.register_hook(partial(_keep_norms, norms, numbers))

    def ratio(self) -> float | None:
        """Return, after the backward pass, how many times as hard the terms without a target have pulled."""
        if not all(self._norms):
            return None
        with_target, without = (sum(float(norm) ** 2 for norm in norms) ** 0.5 for norms in self._norms)
        return without / with_target if 0 < with_target < torch.inf and without < torch.inf else None


def _keep_norms(norms: list[Tensor], numbers: list[int], gradients: Sequence[Tensor | None], _: object) -> None:
    for gradient in (gradients[number] for number in numbers):
        if type(gradient) is Tensor and gradient.layout == torch.strided:
            norms.append(gradient.detach().abs().float().norm())
