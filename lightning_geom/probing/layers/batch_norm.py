"""Statistics for BatchNorm layers that have seen no data.

With a mean of 0 and a variance of 1 such a layer does nothing in evaluation mode, while in training it normalises from
the first batch on. Measured as it is, a new network would seem to change with its weights fixed.
"""

from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.parameter import is_lazy

from lightning_geom.functional._arithmetic import seeded
from lightning_geom.probing.layers.names import layer_modules
from lightning_geom.probing.layers.plan import Plan
from lightning_geom.probing.runtime import Runtime
from lightning_geom.probing.samples.probe import Probe

Statistics = dict[str, tuple[Tensor, Tensor]]  # By module: the mean and the variance.

# A layer's statistics are exact once those before it are known, which takes one pass for each. More layers share one.
_EXACT_LAYERS = 4


def _has_seen_nothing(module: nn.Module) -> bool:
    if not isinstance(module, _BatchNorm) or module.running_mean is None or module.running_var is None:
        return False
    if is_lazy(module.running_mean):
        return False
    # Published weights may come without the count of batches.
    return not bool(module.running_mean.any() or (module.running_var != 1).any())


def fresh_layers(model: nn.Module, is_start: bool, is_reset: bool) -> list[str]:
    """A layer that stays in evaluation mode while the model trains really does nothing, and is left so."""
    includes_resting = is_reset or (is_start and not model.training)
    modules = layer_modules(model).items()
    return [name for name, module in modules if (module.training or includes_resting) and _has_seen_nothing(module)]


def set_statistics(modules: dict[str, Any], statistics: Statistics) -> None:
    """Call inside a pass, which undoes it."""
    for name, (mean, variance) in statistics.items():
        modules[name].running_mean.copy_(mean)
        modules[name].running_var.copy_(variance)


class _Estimator:
    """Before a layer runs, it gets the statistics of all that has reached it so far, this batch included."""

    def __init__(self, modules: dict[str, nn.Module]) -> None:
        self._modules = modules
        self._counts: dict[str, int] = {}
        self._moments: Statistics = {}

    def statistics(self, name: str) -> Statistics:
        (mean, spread), count = self._moments[name], self._counts[name]
        return {name: (mean, spread / (count - 1) if count > 1 else torch.ones_like(mean))}

    @property
    def reached(self) -> list[str]:
        return list(self._moments)

    def add(self, name: str, _: nn.Module, args: Any, kwargs: Any) -> None:
        x = next(iter([*args, *kwargs.values()])).detach()
        x = x.to(torch.promote_types(x.dtype, torch.float32))
        variance, mean = torch.var_mean(x, [0, *range(2, x.ndim)], correction=0)
        before, count = self._counts.get(name, 0), x.numel() // x.shape[1]
        if count == 0:
            return
        centre, spread = self._moments.get(name, (mean, torch.zeros_like(mean)))
        shift, total = mean - centre, before + count
        self._counts[name] = total
        self._moments[name] = (
            centre + shift * (count / total),
            spread + variance * count + shift.square() * (before * count / total),
        )
        set_statistics(self._modules, self.statistics(name))


def estimate_statistics(runtime: Runtime, plan: Plan, probe: Probe, names: list[str], seed: int) -> Statistics:
    """Every rank runs every batch, so that the number of ranks plays no part."""
    ranks, modules = runtime.ranks, layer_modules(runtime.model)
    known: Statistics = {}
    unknown = ranks.broadcast(names)
    # The probe may be sorted by class.
    order = torch.randperm(len(probe.counts), generator=seeded("statistics", seed)).tolist()

    def read(estimator: _Estimator, count: int, batch: Any) -> None:
        set_statistics(modules, known)
        with ExitStack() as stack:
            for name in unknown:
                stack.enter_context(
                    modules[name].register_forward_pre_hook(partial(estimator.add, name), with_kwargs=True)
                )
            plan.read(modules, plan.taps, count, lambda *_: None, batch)

    while unknown:
        estimator = _Estimator(modules)
        with ranks.together(), runtime.passes(plan.caller) as run:
            for number in order:
                batch = probe.first_ranks_batch(ranks, number)
                run(batch, partial(read, estimator, batch.count), "statistics", seed, number)
        reached = ranks.broadcast(estimator.reached)
        settled = reached if len(reached) > _EXACT_LAYERS else reached[:1]
        for name in settled:
            known |= estimator.statistics(name)
        unknown = reached[len(settled) :]
    return known
