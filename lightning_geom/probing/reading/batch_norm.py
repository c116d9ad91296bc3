"""Estimating running statistics for BatchNorm modules that have seen no data.

With a mean of 0 and a variance of 1 such a module does nothing in evaluation mode, while in training it normalises from
the first batch on. Measured as it is, a new network would seem to change while its weights stay fixed.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.parameter import is_lazy

from lightning_geom.functional._arithmetic import read_numbers, seeded
from lightning_geom.probing.reading.names import layer_modules
from lightning_geom.probing.reading.plan import Plan
from lightning_geom.probing.samples.probe import Probe
from lightning_geom.runtime.passes import Runtime

Statistics = dict[str, tuple[Tensor, Tensor]]  # By module: the mean and the variance.

# A module's statistics are exact once those before it are known, which takes one pass for each. More modules get two.
# Each reads the whole probe: in a deep random network, a few samples can make most of the variance.
_EXACT_MODULES = 4
# A running variance lags while this fraction of it is still its initial value.
_LAGGING_FRACTION = 0.8
_ROUNDED = 1.05


def _has_statistics(module: nn.Module) -> bool:
    if not isinstance(module, _BatchNorm) or module.running_mean is None or module.running_var is None:
        return False
    return not is_lazy(module.running_mean)


def _has_seen_data(norm: Any) -> Tensor:
    """Published weights may come without the count of batches, and with a momentum of 0 only the count moves."""
    has_moved: Tensor = norm.running_mean.any() | (norm.running_var != 1).any()
    return has_moved if norm.num_batches_tracked is None else has_moved | (norm.num_batches_tracked > 0)


def new_batch_norms(model: nn.Module, also_in_eval_mode: bool) -> tuple[str, ...]:
    """Return the names of the BatchNorm modules whose statistics are still 0 and 1.

    One that stays in evaluation mode while the model trains really does nothing, and so is left out by default.
    """
    modules: dict[str, Any] = layer_modules(model)
    norms = {name: m for name, m in modules.items() if (m.training or also_in_eval_mode) and _has_statistics(m)}
    have_moved = read_numbers([_has_seen_data(norm) for norm in norms.values()])
    return tuple(name for name, has_moved in zip(norms, have_moved, strict=True) if not has_moved)


def set_statistics(modules: dict[str, Any], statistics: Statistics) -> None:
    """Write running statistics into modules. Call inside a pass, which undoes it."""
    for name, (mean, variance) in statistics.items():
        modules[name].running_mean.copy_(mean)
        modules[name].running_var.copy_(variance)


class _Moments(NamedTuple):
    """Each channel's mean, and its sum of squared distances from that mean."""

    entries: int
    mean: Tensor
    spread: Tensor

    def merge(self, other: "_Moments | None") -> "_Moments":
        if other is None:
            return self
        shift = other.mean - self.mean
        total = self.entries + other.entries
        spread = self.spread + other.spread + shift.square() * (self.entries * other.entries / total)
        return _Moments(total, self.mean + shift * (other.entries / total), spread)

    def statistics(self) -> tuple[Tensor, Tensor]:
        variance = self.spread / (self.entries - 1) if self.entries > 1 else torch.ones_like(self.mean)
        return self.mean, variance


class _Estimator:
    """Before a module runs, gives it the statistics of all that has reached it, with this batch and `earlier`."""

    def __init__(self, modules: dict[str, nn.Module], earlier: dict[str, _Moments]) -> None:
        self._modules = modules
        self._earlier = earlier
        self.moments: dict[str, _Moments] = {}

    def add(self, name: str, _: nn.Module, args: Any, kwargs: Any) -> None:
        x = next(iter([*args, *kwargs.values()])).detach()
        if entries := x.numel() // x.shape[1]:
            x = x.to(torch.promote_types(x.dtype, torch.float32))
            axes = [0, *range(2, x.ndim)]
            # Two passes over `x` are several times faster on a CPU than `var_mean` across axes.
            mean = x.mean(axes, keepdim=True)
            spread = (x - mean).square_().sum(axes)
            self.moments[name] = _Moments(entries, mean.flatten(), spread).merge(self.moments.get(name))
            set_statistics(self._modules, {name: self.moments[name].merge(self._earlier.get(name)).statistics()})


def estimate_statistics(runtime: Runtime, plan: Plan, probe: Probe, names: Sequence[str], seed: int) -> Statistics:
    """Return the statistics that the probe gives these modules.

    The first rank runs the batches alone, so that the number of ranks plays no part. Others join if the model needs it.
    """
    ranks = runtime.ranks
    modules = layer_modules(runtime.model)
    known: Statistics = {}
    unknown = ranks.broadcast(list(names))
    needs_all_ranks = runtime.sharded or plan.uses_collectives
    order = torch.randperm(len(probe.counts), generator=seeded("statistics", seed), device="cpu").tolist()
    if ranks.rank != 0 and not needs_all_ranks:
        order = []

    def read(estimator: _Estimator, count: int, batch: Any) -> None:
        set_statistics(modules, known)
        with ExitStack() as stack:
            for name in unknown:
                hook = partial(estimator.add, name)
                stack.enter_context(modules[name].register_forward_pre_hook(hook, with_kwargs=True))
            plan.read_batch(modules, plan.layers, count, lambda *_: None, batch)

    def one_pass(earlier: dict[str, _Moments]) -> dict[str, _Moments]:
        estimator = _Estimator(modules, earlier)
        with ranks.together(), runtime.passes(plan.caller) as run:
            for number in order:
                batch = probe.first_ranks_batch(ranks, number) if runtime.sharded else probe.batches[number]
                run(batch, partial(read, estimator, batch.count), "statistics", seed, number)
        return ranks.broadcast(estimator.moments)

    while unknown:
        moments = one_pass({})
        reached = list(moments)
        if len(reached) > _EXACT_MODULES:
            # The first batches were normalised by little more than themselves, which the second pass puts right.
            return {name: found.statistics() for name, found in one_pass(moments).items()}
        known |= {name: moments[name].statistics() for name in reached[:1]}
        unknown = reached[1:]
    return known


def lagging_layers(model: nn.Module, plan: Plan) -> list[str]:
    """Return the measured layers behind a BatchNorm whose running variance is still mostly its initial 1.

    In evaluation mode these shrink to nearly a point, for hundreds of steps if the momentum is small.
    """
    modules: dict[str, Any] = layer_modules(model)
    norms = {name: modules[name] for name in plan.batch_norms if modules[name].num_batches_tracked is not None}
    counts = read_numbers([norm.num_batches_tracked for norm in norms.values()])
    initial_left = {
        name: (1 - (norms[name].momentum or 1)) ** count for name, count in zip(norms, counts, strict=True) if count
    }
    young = [name for name, left in initial_left.items() if left > norms[name].eps / 10]
    variances = [norms[name].running_var.float() for name in young]
    extents = read_numbers([torch.stack([variance.min(), variance.median()]) for variance in variances])
    for name, (least, median) in zip(young, extents, strict=True):
        # Trained statistics may come without their count. A variance below what is left of 1 did not start there.
        if _ROUNDED * least >= initial_left[name] > _LAGGING_FRACTION * median:
            return [layer.name for layer in plan.layers[plan.batch_norms[name] :]]
    return []
