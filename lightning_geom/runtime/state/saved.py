"""Saving what a model or a data set holds, so that it can be put back after the user's code has run."""

import builtins
import io
import operator
import queue
import socket
import sys
import threading
import types
from argparse import Namespace
from collections import OrderedDict, deque
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.utils.data import Dataset

from lightning_geom._errors import ProbeError
from lightning_geom.runtime.state.effects import may_be_writer, stand_in_for_writer
from lightning_geom.runtime.state.journal import Journal
from lightning_geom.runtime.state.randomness import GENERATORS, keep_generator
from lightning_geom.runtime.state.tensors import local_part, storage_of, view_of
from lightning_geom.runtime.state.users_code import (
    UNSET,
    Variable,
    is_users_function,
    variables_of_class,
    variables_of_function,
)

Managed = Mapping[int, Container[str]]

_DEPTH = 10
# The items of a longer container, such as a vocabulary, are not looked into.
_SEARCHED_ITEMS = 4096
_COPIED_ARRAY_BYTES = 1 << 26
_COPIED_DATA_BYTES = 1 << 20
_THREADED = (threading.Thread, threading.Condition, type(threading.Lock()), type(threading.RLock()))
# A Trainer, a loader, an optimiser or FSDP's state is in use around the pass, and is not the model's to restore.
_FRAMEWORKS = frozenset(("torch", "lightning", "pytorch_lightning", "lightning_fabric", "lightning_geom"))
_BUILT_IN = frozenset(kind for module in (builtins, types) for kind in vars(module).values() if isinstance(kind, type))
# These parts of torch are restored all the same: a replay buffer is often a `Dataset`.
_RESTORED_MODULES = ("torch.utils.data.dataset", "torch.utils.data.sampler", "torch.quasirandom", "torch.distributions")
_ATOMS = (str, int, float, type(None))
_CONTAINERS = (dict, list, set, deque)
_PLAIN_CONTAINERS = frozenset((OrderedDict, *_CONTAINERS))
_CODE = (type, types.FunctionType, property, staticmethod, classmethod)


def _package(kind: type) -> str:
    return kind.__module__.partition(".")[0]


@cache
def _is_left_alone(kind: type) -> bool:
    """Return whether a class is Python's own or NumPy's, or is built on a framework's."""
    # Classes that C code makes without naming a module claim to be built in.
    is_pythons = kind in _BUILT_IN if _package(kind) == "builtins" else _package(kind) in sys.stdlib_module_names
    bases = [base for base in kind.__mro__ if not base.__module__.startswith(_RESTORED_MODULES)]
    return is_pythons or _package(kind) == "numpy" or any(_package(base) in _FRAMEWORKS for base in bases)


@cache
def _slots(kind: type) -> list[Any]:
    """Return the descriptors of the attributes that Python classes declare in `__slots__`."""
    members = [member for base in kind.__mro__ if "__slots__" in vars(base) for member in vars(base).values()]
    return [member for member in members if isinstance(member, types.MemberDescriptorType)]


@cache
def _is_iterator(kind: type) -> bool:
    return hasattr(kind, "__next__") and not issubclass(kind, io.IOBase)


def _slot_value(slot: Any, owner: Any) -> Any:
    try:
        return slot.__get__(owner)
    except AttributeError:
        return UNSET


def _own_attributes(value: Any) -> dict[str, Any] | None:
    """Return an object's `__dict__`, without running a `__getattr__` of its class."""
    try:
        attributes = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return None
    return attributes if isinstance(attributes, dict) else None


@cache
def _has_compiled_base(kind: type) -> bool:
    own = [base for base in kind.__mro__ if not _is_left_alone(base)]
    return any(isinstance(vars(base).get("__new__"), types.BuiltinFunctionType) for base in own)


def _is_native(value: Any) -> bool:
    """Return whether an object keeps state in compiled code, where we cannot reach it."""
    kind: type = type(value)
    if _is_left_alone(kind) or isinstance(value, type | np.ndarray | str | int | float | tuple | list | dict | set):
        return False
    return _has_compiled_base(kind) or (not hasattr(kind, "__slots__") and _own_attributes(value) is None)


def _is_handle(value: Any) -> bool:
    return isinstance(value, io.IOBase | socket.socket) or _is_native(value)


def _items(container: Any) -> list[Any]:
    """Return the contents in one flat list: for a dictionary, its keys and then its values."""
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def _holds(container: Any, items: list[Any]) -> bool:
    if not container and not items:
        return True
    now = _items(container)
    return len(now) == len(items) and all(map(operator.is_, now, items))


def _refill(container: Any, items: list[Any]) -> None:
    if _holds(container, items):
        return
    container.clear()
    if isinstance(container, dict):
        for key, value in zip(items[: len(items) // 2], items[len(items) // 2 :], strict=True):
            container[key] = value
    elif isinstance(container, set):
        container.update(items)
    else:
        container.extend(items)


def _is_rebound(tensor: Tensor, data: Tensor) -> bool:
    """Return whether `tensor` now shows other memory than `data`, which it showed before."""
    if type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided and not tensor.is_nested:
        return tensor.data_ptr() != data.data_ptr() or tensor.shape != data.shape or tensor.stride() != data.stride()
    has_other_storage = storage_of(tensor) is not tensor and storage_of(tensor) is not storage_of(data)
    return has_other_storage or view_of(tensor) != view_of(data)


def _items_but(attributes: dict[str, Any], names: Container[str]) -> dict[str, Any]:
    return {name: value for name, value in attributes.items() if name not in names}


class _Withheld:
    """Stands in for an iterator, since what is taken from one cannot be put back."""

    def __iter__(self) -> "_Withheld":
        return self

    def __next__(self) -> Any:
        raise ProbeError("it advances an iterator that training reads")


@cache
def _may_need_stand_in(kind: type) -> bool:
    return _is_iterator(kind) or may_be_writer(kind)


def _stand_in(value: Any) -> Any:
    """Return what takes the place of an object whose use cannot be undone, or None if it needs none."""
    kind: type = type(value)
    return _Withheld() if _is_iterator(kind) else stand_in_for_writer(value)


class SavedState:
    """The attributes of modules or data sets, with the containers, arrays, tensors and generators inside them.

    Containers are saved shallowly. Tensors are not copied: a `Journal` saves what is written to them.

    Args:
        roots: The objects to save.
        managed: For a sharded model, the attributes of each module that FSDP swaps, and that are left to it.
            Writes to this rank's shards are undone all the same.
        is_data: Whether to leave out large containers and arrays, which are a data set's contents.
        own_packages: If given, the globals, closures and class variables that the user's code uses are saved too.
            Code is the user's if it is in one of these packages, or is not installed.

    Attributes:
        native: The objects that were found and that keep their state in compiled code.
        threaded: Those that hold a lock or a thread. What other threads do to them meanwhile must stand.
    """

    def __init__(
        self,
        roots: Iterable[Any],
        managed: Managed | None = None,
        is_data: bool = False,
        own_packages: Collection[str] | None = None,
    ) -> None:
        self._containers: list[tuple[Any, list[Any]]] = []
        self._empty: list[Any] = []
        self._sharded_modules: list[tuple[nn.Module, Container[str], dict[str, Any]]] = []
        self._tensors: list[tuple[Tensor, Tensor, bool]] = []
        self._arrays: list[tuple[np.ndarray, np.ndarray]] = []
        self._large_arrays: list[np.ndarray] = []
        self._stand_ins: list[tuple[Callable[[Any], None], Any]] = []  # Each with what puts it in place.
        self._variables: list[tuple[Variable, Any]] = []
        self._own_packages = own_packages
        self._generators: list[Any] = []
        self._slots: list[tuple[Any, Any, Any]] = []
        self.native: list[Any] = []
        self.threaded: list[Any] = []
        self._storages: dict[int, Any] = {}
        self._seen: set[int] = set()
        self._managed = managed or {}
        self._is_data = is_data
        level = list(roots)
        for _ in range(_DEPTH):
            level = [part for value in level if not isinstance(value, _ATOMS) for part in self._save(value)]
        # Most passes change nothing, and these let a few loops in C show that.
        self._filled = [container for container, items in self._containers if items]
        self._dictionaries = [container for container in self._filled if isinstance(container, dict)]
        self._empty += [container for container, items in self._containers if not items]
        self._lengths = list(map(len, self._filled))
        self._contents = list(self._present_contents())

    def _present_contents(self) -> Iterator[Any]:
        return chain(chain.from_iterable(self._filled), chain.from_iterable(map(dict.values, self._dictionaries)))

    def _have_containers_changed(self) -> bool:
        if any(self._empty) or list(map(len, self._filled)) != self._lengths:
            return True
        return not all(map(operator.is_, self._present_contents(), self._contents))

    def _note_withheld(self, container: dict[Any, Any] | list[Any]) -> None:
        if self._is_data:
            return
        for key, value in container.items() if isinstance(container, dict) else enumerate(container):
            kind: type = type(value)
            if _may_need_stand_in(kind) and (stand_in := _stand_in(value)) is not None:
                self._stand_ins.append((partial(container.__setitem__, key), stand_in))

    def _save_variables(self, variables: list[Variable]) -> list[Any]:
        """Save which object each variable holds, and return those objects."""
        saved = [(variable, variable.get()) for variable in variables]
        self._variables += saved
        self._stand_ins += [(each.set, found) for each, value in saved if (found := _stand_in(value)) is not None]
        return [value for _, value in saved]

    def _save_code(self, value: Any) -> list[Any]:
        """Save the variables of one of the user's classes or functions, and return what they hold."""
        if self._own_packages is None:
            return []
        if isinstance(value, type):
            return self._save_variables(variables_of_class(value, self._own_packages))
        if isinstance(value, property):
            return [value.fget]
        if not isinstance(value, types.FunctionType):
            return [value.__func__]
        if not is_users_function(value, self._own_packages):
            return [vars(value).get("__wrapped__")]  # A library's decorator.
        return [*self._save_variables(variables_of_function(value, self._own_packages)), value.__defaults__]

    def _watch(self, tensor: Tensor) -> None:
        self._storages[id(storage_of(tensor))] = storage_of(tensor)

    def _save_array(self, array: np.ndarray) -> None:
        if array.nbytes <= (_COPIED_DATA_BYTES if self._is_data else _COPIED_ARRAY_BYTES):
            self._arrays.append((array, array.copy()))
        elif not self._is_data:
            self._large_arrays.append(array)

    def _save_attributes(self, owner: Any) -> list[Any]:
        if id(owner) not in self._managed:
            return self._save(vars(owner))
        names = self._managed[id(owner)]
        self._note_withheld(vars(owner))
        for shard in (local_part(p) for p in owner.parameters(recurse=False) if not is_lazy(p)):
            self._watch(shard)
        self._sharded_modules.append((owner, names, saved := _items_but(vars(owner), names)))
        return list(saved.values())

    def _save(self, value: Any) -> list[Any]:
        """Save one object, and return the objects that it holds."""
        if type(value) in _PLAIN_CONTAINERS and not value:  # Each module has a dozen, for its hooks.
            self._empty.append(value)
            return []
        if id(value) in self._seen:
            return []
        self._seen.add(id(value))
        if isinstance(value, _CONTAINERS):
            if self._is_data and len(value) > _SEARCHED_ITEMS:
                return []
            self._containers.append((value, items := _items(value)))
            if value and isinstance(value, dict | list) and len(value) <= _SEARCHED_ITEMS:
                self._note_withheld(value)
            return items if len(value) <= _SEARCHED_ITEMS else []
        if isinstance(value, tuple):
            return list(value[:_SEARCHED_ITEMS])
        if isinstance(value, Tensor):
            if not is_lazy(value):
                self._tensors.append((value, value.data, value.requires_grad))
                self._watch(value)
        elif isinstance(value, np.ndarray):
            if value.flags.writeable and not isinstance(value, np.memmap):
                self._save_array(value)
        elif isinstance(value, GENERATORS):
            self._generators.append(value)
        elif isinstance(value, nn.Module):
            return [*self._save_attributes(value), type(value)]
        elif isinstance(value, types.MethodType):
            return [value.__self__, value.__func__]
        elif isinstance(value, _CODE):
            return self._save_code(value)
        elif isinstance(value, partial):
            return [value.func, *value.args, *value.keywords.values()]
        else:
            return self._save_helper(value)
        return []

    def _save_helper(self, value: Any) -> list[Any]:
        """Save an instance of any other class, whether the user wrote it or installed it."""
        kind: type = type(value)
        is_data_set = self._is_data and isinstance(value, Dataset)
        is_wanted = is_data_set or isinstance(value, types.SimpleNamespace | Namespace | queue.Queue)
        if (_is_left_alone(kind) and not is_wanted) or stand_in_for_writer(value) is not None:
            return []
        if _is_native(value):
            self.native.append(value)
            return []
        attributes = _own_attributes(value)
        slots = [(slot, value, _slot_value(slot, value)) for slot in _slots(kind)]
        parts = [*(attributes or {}).values(), *(held for *_, held in slots)]
        if any(isinstance(part, _THREADED) for part in parts):
            self.threaded += [] if attributes is None else [value]
            return []
        if self._is_data and not is_data_set and any(map(_is_handle, parts)):
            return []  # A reader's buffers must stay in step with its open file.
        self._slots += slots
        return [*([] if attributes is None else self._save(attributes)), *(held for *_, held in slots), kind]

    def has_changed(self) -> bool:
        """Return whether a container, an attribute or an array now differs from what was saved."""
        return (
            self._have_containers_changed()
            or any(_slot_value(slot, owner) is not held for slot, owner, held in self._slots)
            or any(array.tobytes() != before.tobytes() for array, before in self._arrays)
        )

    def _restore(self) -> None:
        if self._have_containers_changed():
            for container in self._empty:
                container.clear()
            for container, items in self._containers:
                _refill(container, items)
        for variable, held in self._variables:
            variable.set(held)
        for slot, owner, held in self._slots:
            if _slot_value(slot, owner) is held:
                continue
            if held is UNSET:
                slot.__delete__(owner)
            else:
                slot.__set__(owner, held)
        for module, names, saved in self._sharded_modules:
            for name in _items_but(vars(module), names).keys() - saved.keys():
                del vars(module)[name]
            vars(module).update(saved)
        for tensor, data, requires_grad in self._tensors:
            if _is_rebound(tensor, data):
                tensor.data = data
            if tensor.requires_grad != requires_grad and tensor.is_leaf:
                tensor.requires_grad_(requires_grad)
        for array, before in self._arrays:
            if array.flags.writeable:
                array[...] = before

    @contextmanager
    def restored(self) -> Iterator[Journal]:
        """Put everything back on leaving. Run the user's code with the yielded journal active."""
        journal = Journal(self._storages)
        with ExitStack() as stack:
            stack.callback(self._restore)
            stack.callback(journal.undo)
            for put, stand_in in self._stand_ins:
                put(stand_in)
            for generator in self._generators:
                keep_generator(stack, generator)
            # A write to one of these fails the measurement, which is better than a copy of any size.
            # Views come first, since they can be unlocked only after the array that they view.
            for array in sorted(self._large_arrays, key=lambda array: array.base is None):
                stack.callback(array.setflags, write=True)
                array.setflags(write=False)
            yield journal
