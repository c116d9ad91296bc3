"""Where a model runs. This is one process with no Trainer; the callbacks subclass it."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import chain
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from lightning_geom.probing.batches import map_tensors
from lightning_geom.probing.guard import undisturbed

T = TypeVar("T")


class Runtime:
    """Across ranks, work goes inside `together()`, and each exchange first checks that no rank has failed."""

    rank = 0
    world_size = 1
    sharded = False

    def __init__(self, model: nn.Module) -> None:
        self.model: nn.Module = getattr(model, "_orig_mod", model)

    @property
    def device(self) -> torch.device:
        first = next(chain(self.model.parameters(), self.model.buffers()), None)
        return torch.device("cpu") if first is None else first.device

    def undisturbed(self) -> AbstractContextManager[None]:
        return undisturbed(self.model, self.device, self.sharded)

    def transfer(self, batch: Any) -> Any:
        """Prepare a private copy of a batch for the model."""
        dtypes = {p.dtype for p in self.model.parameters() if p.is_floating_point()}
        dtype, device = dtypes.pop() if len(dtypes) == 1 else None, self.device
        return map_tensors(batch, lambda t: t.to(device, dtype if t.is_floating_point() else None))

    def run(self, forward: Callable[[], T]) -> T:
        """Call `forward` as the model's forward pass needs to be called."""
        return forward()

    def editable_weights(self) -> AbstractContextManager[Any]:
        """Inside, parameters have their whole shape."""
        return nullcontext()

    def share_buffers(self) -> None:
        """Give every rank the first rank's buffers. Use inside `undisturbed()`."""

    @contextmanager
    def together(self) -> Iterator[None]:
        """An exception on any rank inside is raised on all."""
        yield

    def broadcast(self, value: T) -> T:
        """The first rank's value."""
        return value

    def gather(self, value: T) -> list[T]:
        """Every rank's value."""
        return [value]

    def add_up(self, tensors: list[Tensor]) -> None:
        """Sum each tensor over ranks, in place."""
