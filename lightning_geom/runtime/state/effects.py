"""Withholding what the user's code would send out of the process during a pass: to its files and its trackers."""

import builtins
import csv
import io
import os
import shutil
import sys
import threading
import types
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, wraps
from pathlib import Path
from typing import Any

import torch

from lightning_geom.runtime.state.users_code import is_users, package_of

_TRACKERS = (
    *("torch.utils.tensorboard", "tensorboard", "tensorboardX", "wandb", "mlflow", "comet_ml", "neptune"),
    *("clearml", "aim", "dvclive", "trackio", "swanlab"),
)
_CSV_WRITERS = (type(csv.writer(io.StringIO())), csv.DictWriter)


class Inert:
    """Stands in for an optimiser, a scheduler, a logger or a file. Every attribute and every call gives another one."""

    def __getattr__(self, name: str) -> "Inert":
        if name.startswith("__"):
            raise AttributeError(name)
        return self

    def __call__(self, *args: Any, **kwargs: Any) -> "Inert":
        if callable(closure := kwargs.get("closure")):
            closure()
        return self

    def __getitem__(self, key: Any) -> "Inert":
        return self

    def __setitem__(self, key: Any, value: Any) -> None: ...

    def __iter__(self) -> Iterator[Any]:
        return iter(())

    def __enter__(self) -> "Inert":
        return self

    def __exit__(self, *_: object) -> None: ...


class _InertTracker(Inert):
    """Stands in for a tracker's module or run. Its `config` stays real, since steps read their settings from it."""

    def __init__(self, real: Any) -> None:
        self._real = real

    @property
    def config(self) -> Any:
        return self._real.config

    @property
    def run(self) -> Any:
        return self._real.run and _InertTracker(self._real.run)


@cache
def _is_tracker(module_name: str) -> bool:
    return any(module_name == name or module_name.startswith(f"{name}.") for name in _TRACKERS)


@cache
def may_be_writer(kind: type) -> bool:
    if issubclass(kind, (io.IOBase, types.ModuleType, *_CSV_WRITERS)):
        return True
    # A tracker's tables and pictures are plain data, and its config is read.
    sends = any(hasattr(kind, method) for method in ("log", "log_metric", "add_scalar", "track", "report_scalar"))
    return sends and any(_is_tracker(base.__module__) for base in kind.__mro__)


def stand_in_for_writer(value: Any) -> Inert | None:
    """Return what takes the place of an open file or a tracker during a pass, or None if `value` is neither."""
    kind: type = type(value)
    if not may_be_writer(kind):
        return None
    if isinstance(value, types.ModuleType):
        return _InertTracker(value) if _is_tracker(value.__name__) else None
    if isinstance(value, io.IOBase):
        is_output = not value.closed and value.writable()
        return Inert() if is_output else None
    return _InertTracker(value)


def _is_named_by_user(path: Any, own_packages: Collection[str]) -> bool:
    """Return whether the user's code asked for this file. Compilers and caches, which must work, choose their own."""
    if not isinstance(path, str | os.PathLike):
        return False
    frame: Any = sys._getframe(2)
    given: list[Any] = [path]
    while not is_users(frame.f_code, frame.f_globals.get("__name__"), own_packages):
        if frame.f_back is None or package_of(frame.f_globals.get("__name__")) in ("importlib", "lightning_geom"):
            return False
        # What counts is what the outermost library function got. A decorator has that in `args` and `kwargs`.
        values = list(frame.f_locals.values())
        packed = [value.values() if type(value) is dict else value for value in values if type(value) in (tuple, dict)]
        given = [*values, *(item for part in packed for item in part)]
        frame = frame.f_back
    names = [os.path.abspath(each) for each in given if isinstance(each, str | os.PathLike) and each != ""]  # noqa: PTH100
    return any(os.path.abspath(path).startswith(name) for name in names)  # noqa: PTH100  A suffix may be added.


@contextmanager
def withheld_files(own_packages: Collection[str]) -> Iterator[None]:
    """Send to the null device what this thread writes to files that the user's code names, and delete none."""
    threads = {threading.get_ident()}

    def redirected_open(real: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(real)
        def call(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
            writes = threading.get_ident() in threads and bool(set(mode) & set("wax+"))
            if writes and _is_named_by_user(file, own_packages):
                file, mode = os.devnull, mode.replace("x", "w")
            return real(file, mode, *args, **kwargs)

        return call

    def redirected_save(real: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(real)
        def call(obj: Any, f: Any, *args: Any, **kwargs: Any) -> None:
            if threading.get_ident() not in threads or not _is_named_by_user(f, own_packages):
                real(obj, f, *args, **kwargs)

        return call

    removed: set[str] = set()

    def withheld_removal(real: Callable[..., Any]) -> Callable[..., Any]:
        """A step may delete or move a file to make way for one that it then does not get to write."""

        @wraps(real)
        def call(path: Any, *args: Any, **kwargs: Any) -> Any:
            if threading.get_ident() not in threads or not _is_named_by_user(path, own_packages):
                return real(path, *args, **kwargs)
            removed.add(os.fspath(path))
            return Path(args[0]) if args and real.__qualname__ in ("Path.rename", "Path.replace") else None

        return call

    def made_again(real: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(real)
        def call(path: Any, *args: Any, **kwargs: Any) -> Any:
            is_still_there = threading.get_ident() in threads and os.fspath(path) in removed and Path(path).is_dir()
            return None if is_still_there else real(path, *args, **kwargs)

        return call

    # `torch.save` opens its file in C++, and before Python 3.11 a `Path` has its own references to `os`'s functions.
    places: list[tuple[Any, str, Callable[..., Any]]] = [
        (builtins, "open", redirected_open),
        (io, "open", redirected_open),
        (torch, "save", redirected_save),
        (shutil, "rmtree", withheld_removal),
        *((os, name, withheld_removal) for name in ("remove", "unlink", "rmdir", "rename", "replace")),
        *((Path, name, withheld_removal) for name in ("unlink", "rmdir", "rename", "replace")),
        *((owner, "mkdir", made_again) for owner in (os, Path)),
    ]
    with ExitStack() as stack:
        stack.callback(threads.clear)  # A module that is imported meanwhile may keep our `open`.
        for owner, name, redirected in places:
            stack.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, redirected(getattr(owner, name)))
        yield
