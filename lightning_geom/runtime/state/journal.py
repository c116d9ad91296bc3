"""Undoing writes to the user's tensors, at the cost of copying only what is written."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_geom.runtime.state.allocation import AllocationLimit
from lightning_geom.runtime.state.bounds import safe_arguments
from lightning_geom.runtime.state.tensors import local_part, storage_of, view_of, written

Listener = Callable[[Any, tuple[Any, ...]], None]

_listener: ContextVar[Listener | None] = ContextVar("listener", default=None)


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    """Inside a pass, show `listener` each operation with its arguments before it runs."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


def has_listener() -> bool:
    return _listener.get() is not None


class Journal(TorchDispatchMode):
    """While active, it saves each part of the given tensors before the first write to it.

    It also checks each operation's bounds, and applies `limit` if one is set. These share one dispatch mode because
    every mode sends every operation through Python once more.
    """

    supports_higher_order_operators = True

    def __init__(self, storages: dict[int, Any]) -> None:
        super().__init__()
        self._storages = storages
        self._saved: dict[tuple[Any, ...], tuple[Tensor, Tensor]] = {}
        self.limit: AllocationLimit | None = None
        self.operations = 0

    def watches(self, tensor: Tensor) -> bool:
        return id(storage_of(local_part(tensor))) in self._storages

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        self.operations += 1
        if (listener := _listener.get()) is not None:
            listener(func, args)
        for tensor in map(local_part, written(func, args, kwargs)):
            storage = id(storage_of(tensor))
            if storage in self._storages and (key := (storage, view_of(tensor))) not in self._saved:
                self._saved[key] = tensor.detach(), tensor.detach().clone()
        if self.limit is not None and self.limit.skips(func, args, kwargs):
            return self.limit.stand_in(func, args, kwargs)
        return func(*safe_arguments(func, args), **kwargs)

    def undo(self) -> None:
        """Write back what was saved, the latest first."""
        while self._saved:
            tensor, before = self._saved.popitem()[1]
            tensor.data.copy_(before)
