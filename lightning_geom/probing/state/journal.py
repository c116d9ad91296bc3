"""Undoing writes to the user's tensors, at the cost of copying only what is written."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes


def local_part(tensor: Tensor) -> Tensor:
    """This rank's part of a distributed tensor, or any other as it is."""
    return getattr(tensor, "_local_tensor", tensor)


def storage_of(tensor: Tensor) -> Any:
    """What a tensor shares with its views. A sparse or wrapped tensor has no storage, and stands for itself."""
    try:
        return tensor.untyped_storage()
    except RuntimeError:
        return tensor


def view_of(tensor: Tensor) -> tuple[Any, ...]:
    """Which part of its storage a tensor shows."""
    if tensor.layout != torch.strided or tensor.is_nested:
        return ()
    return tensor.storage_offset(), tuple(tensor.shape), tensor.stride()


def operands(values: Iterable[Any]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from operands(value)


@cache
def _written_arguments(operation: Any) -> list[tuple[int, str]]:
    arguments = enumerate(operation._schema.arguments) if isinstance(operation, torch._ops.OpOverload) else ()
    return [(place, each.name) for place, each in arguments if each.alias_info and each.alias_info.is_write]


def written(operation: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[Tensor]:
    """The tensors that `operation` changes in place."""
    return operands(
        args[place] if place < len(args) else kwargs.get(name) for place, name in _written_arguments(operation)
    )


def unjournaled() -> AbstractContextManager[None]:
    """For our own operations inside a pass, each of which would else go through Python."""
    return _disable_current_modes()


class Journal(TorchDispatchMode):
    """While active, it saves each part of the given tensors before the first write to it."""

    supports_higher_order_operators = True

    def __init__(self, storages: dict[int, Any]) -> None:
        super().__init__()
        self._storages = storages
        self._saved: dict[tuple[Any, ...], tuple[Tensor, Tensor]] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        for tensor in map(local_part, written(func, args, kwargs)):
            storage = id(storage_of(tensor))
            if storage in self._storages and (key := (storage, view_of(tensor))) not in self._saved:
                self._saved[key] = tensor.detach(), tensor.detach().clone()
        return func(*args, **kwargs)

    def undo(self) -> None:
        while self._saved:
            tensor, before = self._saved.popitem()[1]
            tensor.data.copy_(before)
