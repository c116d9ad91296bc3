"""Small questions about tensors and about the operations that the dispatcher runs on them."""

from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.weak import WeakIdRef

T = TypeVar("T")


def local_part(tensor: Tensor) -> Tensor:
    """Return this rank's part of a distributed tensor, or any other tensor as it is."""
    return getattr(tensor, "_local_tensor", tensor)


def storage_of(tensor: Tensor) -> Any:
    """Return what a tensor has in common with its views. A sparse tensor has no storage, and stands for itself."""
    try:
        return tensor.untyped_storage()
    except RuntimeError:
        return tensor


class ByStorage(Generic[T]):
    """Maps a tensor and all its views to one value, and lets their memory be freed.

    An entry stays after its tensor is gone, so a value must not hold a tensor.
    """

    def __init__(self) -> None:
        self._values: dict[StorageWeakRef | WeakIdRef, T] = {}

    @staticmethod
    def _key(tensor: Tensor) -> StorageWeakRef | WeakIdRef:
        # On torch 2.6, a garbage collection can clear Python's weak references to a storage that is still in use.
        storage = storage_of(tensor)
        return WeakIdRef(tensor) if storage is tensor else StorageWeakRef(storage)

    def __len__(self) -> int:
        return len(self._values)

    def __setitem__(self, tensor: Tensor, value: T) -> None:
        self._values[self._key(tensor)] = value

    def get(self, tensor: Tensor) -> T | None:
        return self._values.get(self._key(tensor))


def view_of(tensor: Tensor) -> tuple[Any, ...]:
    """Return which part of its storage a tensor shows."""
    if tensor.layout != torch.strided or tensor.is_nested:
        return ()
    return tensor.storage_offset(), tuple(tensor.shape), tensor.stride()


def is_whole(tensor: Tensor) -> Tensor:
    """Return a mask of the entries that are whole numbers, whatever type stores them."""
    if tensor.is_floating_point():
        return tensor == tensor.round()
    return torch.full_like(tensor, not tensor.is_complex(), dtype=torch.bool)


def operands(values: Iterable[Any]) -> Iterator[Tensor]:
    """Yield the tensors among an operation's arguments, also from lists."""
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from operands(value)


@cache
def _written_arguments(operation: Any) -> list[tuple[int, str]]:
    if not isinstance(operation, torch._ops.OpOverload):
        return []
    arguments = enumerate(operation._schema.arguments)
    return [(place, each.name) for place, each in arguments if each.alias_info and each.alias_info.is_write]


def written(operation: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[Tensor]:
    """Yield the tensors that `operation` changes in place."""
    return operands(
        args[place] if place < len(args) else kwargs.get(name) for place, name in _written_arguments(operation)
    )


def unexpanded(tensor: Tensor) -> Tensor:
    """Return `tensor` with a length of 1 on each axis along which it only repeats itself, as after broadcasting."""
    return tensor[tuple(slice(None) if stride else slice(1) for stride in tensor.stride())]
