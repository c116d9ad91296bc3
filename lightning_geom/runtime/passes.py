"""Where and how a model runs. Frameworks subclass it to add their own steps and batch hooks."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from itertools import chain
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parameter import is_lazy
from torch.nn.utils.parametrize import is_parametrized

from lightning_geom.runtime.batches import Batch, move_tensors, tensors
from lightning_geom.runtime.ranks import sharding
from lightning_geom.runtime.ranks.group import Ranks
from lightning_geom.runtime.state.allocation import AllocationLimit
from lightning_geom.runtime.state.effects import withheld_files
from lightning_geom.runtime.state.guard import deferred_signals, is_copied, overridden, undisturbed
from lightning_geom.runtime.state.randomness import reseed
from lightning_geom.runtime.state.saved import SavedState
from lightning_geom.runtime.state.screen import Watching
from lightning_geom.runtime.state.weights import Weights, copy_weights, scratch_weights

T = TypeVar("T")

TRIAL_SEED = "trial"


class RunPass(Protocol):
    def __call__(self, stored: Batch, work: Callable[[Any], T], *seed: object) -> T:
        """Run `work` on a private copy of a batch, with random generators that depend on `seed` alone."""


@dataclass(frozen=True)
class Caller:
    """One way to run the model on a batch.

    Attributes:
        is_step: Whether it is a step of the user's, which may run more than the network, such as a teacher or a loss.
        needs_grad: Whether it takes gradients itself.
        may_skip_root: Whether it may call inner modules that training reaches only through outer ones.
        on_host: The batch's tensors, by number, that it needs in host memory.
        calls_vary: Whether its calls of the network depend on chance or on the step, as with an epsilon-greedy agent.
            Every batch then gets the random draws of the trials, and each measurement a plan of its own.
    """

    run: Callable[[Any], Any]
    description: str
    is_step: bool = False
    is_training_step: bool = False
    needs_grad: bool = False
    may_skip_root: bool = False
    on_host: frozenset[int] = frozenset()
    calls_vary: bool = False


class Runtime:
    """Runs passes through a model and leaves it as it was.

    Args:
        wrapper: What a distributed strategy made of `model`, if anything.
        precision: Gives the context that each pass runs in, such as autocast.
    """

    def __init__(
        self,
        model: nn.Module,
        ranks: Ranks | None = None,
        wrapper: nn.Module | None = None,
        precision: Callable[[], AbstractContextManager[Any]] | None = None,
    ) -> None:
        self._precision = precision or nullcontext
        self.model: nn.Module = getattr(model, "_orig_mod", model)
        self.ranks = ranks or Ranks()
        self._wrapper = self.model if wrapper is None else wrapper
        self.sharded = sharding.is_sharded(self._wrapper)
        self._input_dtype: torch.dtype | None = None  # That of the weights during a pass, if they all have one.

    @property
    def device(self) -> torch.device:
        if self.sharded:
            return sharding.compute_device(self._wrapper)
        first = next(chain(self.model.parameters(), self.model.buffers()), None)
        return torch.device("cpu") if first is None else first.device

    @property
    def own_packages(self) -> frozenset[str]:
        """The packages that count as the user's code even if they are installed: those that hold the steps."""
        return frozenset()

    def held_by_steps(self) -> list[Any]:
        """Return what the steps can change besides the model, and what is restored with it."""
        return []

    def steps(self, split: str | None) -> list[Caller]:
        """Return the model's own ways to run a batch, the likeliest first for data of that `split`."""
        return []

    def host_choices(self, stored: Batch) -> list[frozenset[int]]:
        """Return the sets of a batch's tensors to try leaving on the host, if the model fails with all on its device.

        We cannot see how the user's own loop moves a batch. It may well keep lengths on the host, as packing demands.
        """
        if self.device.type == "cpu" or stored.transferred:
            return []
        given = tensors(stored.data)
        vectors = [number for number, tensor in enumerate(given) if tensor.ndim == 1 and not tensor.is_floating_point()]
        choices = [*([number] for number in vectors), vectors, range(len(given))]
        return list(dict.fromkeys(frozenset(choice) for choice in choices if choice))

    def transfer(self, batch: Any, on_host: frozenset[int]) -> Any:
        """Prepare a private copy of a batch for the model."""
        return move_tensors(batch, self.device, self._input_dtype, on_host)

    def transfer_copies(self, stored: Batch) -> bool:
        """Return whether every host tensor of that batch is copied before any code of the user's sees it."""
        return self.device.type == "cuda"

    def optimizers(self) -> Sequence[torch.optim.Optimizer]:
        """Return those that train the model, if they are known."""
        return ()

    @property
    def _parameter_groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self.optimizers() for group in optimizer.param_groups]

    def paused_parameters(self) -> set[int]:
        """Return the `id` of each parameter that is known to have a learning rate of 0 at present."""
        return {id(weight) for group in self._parameter_groups if group.get("lr") == 0 for weight in group["params"]}

    def optimised_parameters(self) -> list[Tensor] | None:
        """Return all that the optimisers have, or None if they are not known."""
        return [weight for group in self._parameter_groups for weight in group["params"]] or None

    def learning_rate(self) -> float:
        """Return the largest present learning rate, or NaN if that is not known."""
        rates = [float(group["lr"]) for group in self._parameter_groups if group.get("lr") is not None]
        return max(rates, default=math.nan)

    def last_step(self) -> float:
        """Return the step at which training is expected to end, or NaN if that is not known."""
        return math.nan

    def evaluating(self) -> AbstractContextManager[Any]:
        """Return the framework's part of evaluation mode. What it changes in the model's attributes is restored."""
        return nullcontext()

    @contextmanager
    def scratch_weights(self) -> Iterator[None]:
        """Undo, on leaving, whatever is written to parameters and buffers inside."""
        sharding.prepare(self._wrapper)
        with deferred_signals(), scratch_weights(self.model, self.sharded):
            yield

    def copy_weights(self) -> Weights:
        sharding.prepare(self._wrapper)
        return copy_weights(self.model)

    def own_shards(self, modules: dict[str, nn.Module], least_axes: int) -> dict[str, list[sharding.Shard]]:
        """Return this rank's part of the float parameters that each module holds itself, or in a parametrisation."""
        sharding.prepare(self._wrapper)
        flat = sharding.flat_shards(self._wrapper)
        found = {}
        for name, module in modules.items():
            weights = list(module.named_parameters(recurse=False))
            if is_parametrized(module):
                weights += module.get_submodule("parametrizations").named_parameters()
            dense = [
                (key, p) for key, p in weights if not is_lazy(p) and p.layout == torch.strided and p.ndim >= least_axes
            ]
            own = [sharding.shard_of(key, p) for key, p in dense if p.is_floating_point() and key != "_flat_param"]
            found[name] = [shard for shard in flat.get(id(module), own) if len(shard.shape) >= least_axes]
        return found

    def whole_weights(self) -> AbstractContextManager[Any]:
        """Return a context in which sharded parameters have their whole shape."""
        if not self.sharded:
            return nullcontext()
        self.ranks.agree()
        return sharding.whole_parameters(self._wrapper)

    def _share_buffers(self) -> None:
        """Give every rank the first rank's buffers. BatchNorm's have followed each rank's own last batch."""
        if self.ranks.world_size == 1:
            return
        own = {name: buffer for name, buffer in self.model.named_buffers() if is_copied(buffer)}
        first = self.ranks.broadcast(own)
        for name, buffer in own.items():
            if name in first and first[name].shape == buffer.shape:
                buffer.copy_(first[name])

    def _forward(self, work: Callable[[], T]) -> T:
        with self._precision():
            if self.sharded:
                return sharding.run_sharded(self._wrapper, self.model, work, self.ranks.agree)
            if isinstance(self.model, DistributedDataParallel):
                # A pass through this wrapper would count as an iteration.
                with overridden(self.model, forward=self.model.module):
                    return work()
            return work()

    def _prepared(self, stored: Batch, caller: Caller, batch: Any) -> Any:
        on_host = stored.on_host | caller.on_host
        return move_tensors(batch, self.device, None, on_host) if stored.transferred else self.transfer(batch, on_host)

    @contextmanager
    def passes(self, caller: Caller, limit: AllocationLimit | None = None) -> Iterator[RunPass]:
        """Yield a function that runs a batch. Each starts from the model's present state, and none changes it.

        Trial passes give a `limit`, and are then watched operation by operation.
        """
        with ExitStack() as stack:
            stack.enter_context(deferred_signals())
            sharding.prepare(self._wrapper)
            managed = sharding.managed_attributes(self._wrapper)
            if caller.may_skip_root:
                sharding.settle_roots(self.model)
            stack.enter_context(undisturbed(self.model, self.device, managed))
            stack.enter_context(self.evaluating())
            self._share_buffers()
            dtypes = {p.dtype for p in self.model.parameters() if p.is_floating_point()}
            self._input_dtype = dtypes.pop() if len(dtypes) == 1 else None
            state = SavedState([*self.model.modules(), *self.held_by_steps()], managed, own_packages=self.own_packages)
            watching = Watching(may_screen=limit is None and not self.sharded)

            def run(stored: Batch, work: Callable[[Any], T], *seed: object) -> T:
                reseed(self.device, *([TRIAL_SEED] if caller.calls_vary else seed))
                stays_on_host = bool(stored.on_host | caller.on_host)
                batch = stored.load(share_host_memory=self.transfer_copies(stored) and not stays_on_host)
                with state.restored() as journal, torch.set_grad_enabled(caller.needs_grad), watching.batch(journal):
                    journal.limit = limit
                    with withheld_files(self.own_packages):
                        batch = self._prepared(stored, caller, batch)
                        return self._forward(lambda: work(batch))

            yield run
