"""What a model holds at one moment, so that it can be put back after the user's code has run."""

import operator
import sys
import threading
from argparse import Namespace
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from types import SimpleNamespace
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from lightning_geom.probing.state.journal import Journal, storage_of, view_of
from lightning_geom.probing.state.randomness import GENERATORS, keep_generator

_DEPTH = 6
# The items of a longer container, such as a vocabulary, are not looked into.
_SEARCHED_ITEMS = 4096
_COPIED_ARRAY_BYTES = 1 << 26
_THREADED = (threading.Thread, threading.Condition, type(threading.Lock()), type(threading.RLock()))


@cache
def _is_from_library(kind: Any) -> bool:
    """Whether a class is Python's own, or it or a base of it is from an installed package."""
    packages = [base.__module__.partition(".")[0] for base in kind.__mro__]
    files = [getattr(sys.modules.get(package), "__file__", None) or "" for package in packages]
    return packages[0] in sys.stdlib_module_names or any("site-packages" in f or "dist-packages" in f for f in files)


def _is_plain_object(value: Any) -> bool:
    """Loggers, loaders and the like are changed by other threads meanwhile, and those changes must stand."""
    if not isinstance(getattr(value, "__dict__", None), dict) or isinstance(value, type):
        return False
    is_users = isinstance(value, SimpleNamespace | Namespace) or not _is_from_library(value.__class__)
    return is_users and not any(isinstance(part, _THREADED) for part in vars(value).values())


def _items(container: Any) -> list[Any]:
    """The contents in one flat list: for a dictionary, its keys and then its values."""
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def _refill(container: Any, items: list[Any]) -> None:
    if not container and not items:
        return
    now = _items(container)
    if len(now) == len(items) and all(map(operator.is_, now, items)):
        return
    container.clear()
    if isinstance(container, dict):
        for key, value in zip(items[: len(items) // 2], items[len(items) // 2 :], strict=True):
            container[key] = value
    elif isinstance(container, set):
        container.update(items)
    else:
        container.extend(items)


def _unsharded_attributes(module: nn.Module) -> dict[str, Any]:
    """FSDP keeps its bookkeeping in private attributes and its weights in tensor attributes."""
    return {
        name: value
        for name, value in vars(module).items()
        if not name.startswith("_") and not isinstance(value, Tensor | nn.Module)
    }


class SavedState:
    """The attributes of a model's modules, with the containers, arrays, tensors and generators inside them.

    Containers are saved shallowly. Tensors are not copied: a `Journal` saves what is written to them.
    """

    def __init__(self, model: nn.Module, sharded: bool) -> None:
        self._containers: list[tuple[Any, list[Any]]] = []
        self._modules: list[tuple[nn.Module, dict[str, Any]]] = []
        self._tensors: list[tuple[Tensor, Tensor, bool]] = []
        self._arrays: list[tuple[np.ndarray, np.ndarray]] = []
        self._large_arrays: list[np.ndarray] = []
        self._generators: list[Any] = []
        self._storages: dict[int, Any] = {}
        self._seen: set[int] = set()
        modules = list(model.modules())
        level: list[Any] = modules
        if sharded:
            self._seen |= {id(module) for module in modules}
            own = [module for module in modules if not type(module).__module__.startswith("torch.distributed")]
            self._modules = [(module, _unsharded_attributes(module)) for module in own]
            level = [*model.buffers(), *(value for _, saved in self._modules for value in saved.values())]
        for _ in range(_DEPTH):
            level = [part for value in level for part in self._save(value)]

    def _save(self, value: Any) -> list[Any]:
        """Save one object, and return the objects that it holds."""
        if value is None or isinstance(value, str | int | float) or id(value) in self._seen:
            return []
        self._seen.add(id(value))
        if isinstance(value, dict | list | set | deque):
            self._containers.append((value, items := _items(value)))
            return items if len(value) <= _SEARCHED_ITEMS else []
        if isinstance(value, tuple):
            return list(value[:_SEARCHED_ITEMS])
        if isinstance(value, Tensor):
            if not is_lazy(value):
                self._tensors.append((value, value.data, value.requires_grad))
                self._storages[id(storage_of(value))] = storage_of(value)
        elif isinstance(value, np.ndarray):
            if value.flags.writeable and value.nbytes <= _COPIED_ARRAY_BYTES:
                self._arrays.append((value, value.copy()))
            elif value.flags.writeable:
                self._large_arrays.append(value)
        elif isinstance(value, GENERATORS):
            self._generators.append(value)
        elif isinstance(value, nn.Module) or _is_plain_object(value):
            return self._save(vars(value))
        return []

    def _restore(self) -> None:
        for container, items in self._containers:
            _refill(container, items)
        for module, saved in self._modules:
            for name in _unsharded_attributes(module).keys() - saved.keys():
                del vars(module)[name]
            vars(module).update(saved)
        for tensor, data, requires_grad in self._tensors:
            is_rebound = storage_of(tensor) is not tensor and storage_of(tensor) is not storage_of(data)
            if is_rebound or view_of(tensor) != view_of(data):
                tensor.data = data
            if tensor.requires_grad != requires_grad and tensor.is_leaf:
                tensor.requires_grad_(requires_grad)
        for array, before in self._arrays:
            array[...] = before

    @contextmanager
    def restored(self) -> Iterator[Journal]:
        """Put everything back on leaving. Run the user's code with the yielded journal active."""
        journal = Journal(self._storages)
        with ExitStack() as stack:
            stack.callback(self._restore)
            stack.callback(journal.undo)
            for generator in self._generators:
                keep_generator(stack, generator)
            # A write to one of these fails the measurement, which is better than a copy of any size.
            # Views come first, since they can be unlocked only after the array that they view.
            for array in sorted(self._large_arrays, key=lambda array: array.base is None):
                stack.callback(array.setflags, write=True)
                array.setflags(write=False)
            yield journal
