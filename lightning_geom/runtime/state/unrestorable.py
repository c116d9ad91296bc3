"""Finding the objects that a pass changes and that cannot be put back, such as a simulator written in C."""

import hashlib
import pickle
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from torch import Tensor, nn

from lightning_geom.runtime.state.saved import SavedState

_MODULE_INTERNALS = frozenset(vars(nn.Module()))


def _digest(value: Any) -> bytes | None:
    with suppress(Exception):  # Many such objects refuse to be pickled, each with an error of its own.
        return hashlib.sha256(pickle.dumps(value)).digest()
    return None


class _Watch:
    """What one attribute holds at one moment, as far as it can be seen."""

    def __init__(self, value: Any) -> None:
        self._restorable = SavedState([value])
        self._threaded = SavedState([vars(part) for part in self._restorable.threaded])
        self._digests = [_digest(part) for part in self._restorable.native]

    def has_lasting_change(self) -> bool:
        if self._threaded.has_changed() or self._digests != [_digest(part) for part in self._restorable.native]:
            return True
        # A part that shows nothing of itself has most likely moved if the Python code around it has.
        return None in self._digests and self._restorable.has_changed()


def unrestorable_attributes(modules: Mapping[str, nn.Module]) -> dict[str, Any]:
    """Return, by path, the attributes that hold a native object or one that other threads use."""
    found = {}
    for path, module in modules.items():
        for name, value in vars(module).items():
            if name in _MODULE_INTERNALS or isinstance(value, Tensor | str | int | float | None):
                continue
            state = SavedState([value])
            if state.native or state.threaded:
                found[f"{path}.{name}" if path else name] = value
    return found


class ChangeWatcher:
    """Tells which of some attributes have changed for good since it was made. Ask before the state is restored."""

    def __init__(self, attributes: Mapping[str, Any]) -> None:
        self._watches = {path: _Watch(value) for path, value in attributes.items()}

    def changed(self) -> list[str]:
        return [path for path, watch in self._watches.items() if watch.has_lasting_change()]
