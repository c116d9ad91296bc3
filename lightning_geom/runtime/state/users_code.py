"""Telling the user's own code from that of libraries, and finding the variables that it can change."""

import dis
import re
import sys
import sysconfig
import types
from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import cache
from pathlib import PurePath
from typing import Any, NamedTuple

UNSET: Any = object()

_LIBRARY_FOLDERS = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
_INSTALLED = re.compile(r"[/\\](site|dist)-packages[/\\]|^<frozen ")
# No pass runs these methods, and they often name whole data sets.
_SETTING_UP = re.compile(r"__init__|setup|prepare_data|configure_\w+|\w+_dataloader")


@cache
def _is_installed(filename: str) -> bool:
    return filename.startswith(_LIBRARY_FOLDERS) or _INSTALLED.search(filename) is not None


def package_of(module_name: object) -> str:
    return str(module_name).partition(".")[0]


def is_users(code: types.CodeType, module_name: object, own_packages: Collection[str]) -> bool:
    """Return whether code is the user's: not installed, or else in one of the `own_packages`."""
    package = package_of(module_name)
    return package != "lightning_geom" and (package in own_packages or not _is_installed(code.co_filename))


def _is_users_module(name: str, own_packages: Collection[str]) -> bool:
    file = getattr(sys.modules.get(name), "__dict__", {}).get("__file__")
    # Some of torch's modules are objects with a made-up file name.
    is_own = (
        name == "__main__"
        or package_of(name) in own_packages
        or (file and PurePath(file).is_absolute() and not _is_installed(file))
    )
    return bool(is_own) and package_of(name) != "lightning_geom"


def is_users_function(value: Any, own_packages: Collection[str]) -> bool:
    return isinstance(value, types.FunctionType) and is_users(
        value.__code__, value.__globals__.get("__name__"), own_packages
    )


class Variable(NamedTuple):
    """A name in a module's globals or in a class, or a cell of a closure."""

    owner: dict[str, Any] | type | types.CellType
    name: str = ""

    def get(self) -> Any:
        if isinstance(self.owner, types.CellType):
            with suppress(ValueError):  # It has no value yet.
                return self.owner.cell_contents
            return UNSET
        return (self.owner if isinstance(self.owner, dict) else vars(self.owner)).get(self.name, UNSET)

    def set(self, value: Any) -> None:
        if value is self.get():
            return
        name = self.name or "cell_contents"
        if isinstance(self.owner, dict) and value is UNSET:
            del self.owner[name]
        elif isinstance(self.owner, dict):
            self.owner[name] = value
        elif value is UNSET:
            delattr(self.owner, name)
        else:
            setattr(self.owner, name, value)


def _nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _nested(constant)


@cache
def _global_names(code: types.CodeType) -> frozenset[str]:
    instructions = (each for part in _nested(code) for each in dis.get_instructions(part))
    return frozenset(each.argval for each in instructions if each.opname.endswith("_GLOBAL"))


@cache
def all_names(code: types.CodeType) -> frozenset[str]:
    """Return the names of the globals and the attributes that code uses."""
    return frozenset(name for part in _nested(code) for name in part.co_names)


def variables_of_function(function: types.FunctionType, own_packages: Collection[str]) -> list[Variable]:
    """Return the globals and the cells that a function uses, with those that it uses of the user's other modules."""
    code = function.__code__
    found = [Variable(function.__globals__, name) for name in _global_names(code)]
    found += [Variable(cell) for cell in function.__closure__ or ()]
    for module in [value for variable in found if isinstance(value := variable.get(), types.ModuleType)]:
        if _is_users_module(module.__name__, own_packages):
            found += [Variable(vars(module), name) for name in all_names(code) & vars(module).keys()]
    return found


@cache
def _is_patched(library_class: type, own_packages: frozenset[str]) -> bool:
    """Return whether the user has put a function of theirs into a class. A library's have hundreds of members."""
    members = [getattr(member, "__func__", member) for member in vars(library_class).values() if callable(member)]
    return any(is_users_function(member, own_packages) for member in members)


def variables_of_class(kind: type, own_packages: Collection[str]) -> list[Variable]:
    """Return the methods and the class variables that the user wrote in a class and its bases."""
    found = []
    for base in kind.__mro__:
        if _is_users_module(base.__module__, own_packages) or _is_patched(base, frozenset(own_packages)):
            names = [name for name in vars(base) if name == "__call__" or not name.startswith(("__", "_abc_"))]
            found += [Variable(base, name) for name in names if not _SETTING_UP.fullmatch(name)]
    return found
