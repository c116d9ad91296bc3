"""Keeping two live jobs out of one folder."""

import os
import weakref
from itertools import count
from pathlib import Path
from typing import NamedTuple

from filelock import BaseFileLock, FileLock, Timeout

from lightning_geom.reporting.locations import Location

# The callbacks of one process share a folder, and so its lock. It is released when the last of them lets go.
_locks: "weakref.WeakValueDictionary[tuple[int, Path], BaseFileLock]" = weakref.WeakValueDictionary()


class Claim(NamedTuple):
    folder: Location
    lock: BaseFileLock | None


def claim(wanted: Location) -> Claim:
    """`wanted`, or `<wanted>-job2` and so on if another process is writing there. A remote folder has no lock."""
    if not isinstance(wanted, Path):
        return Claim(wanted, None)
    for number in count(1):
        folder = wanted if number == 1 else wanted.with_name(f"{wanted.name}-job{number}")
        key = os.getpid(), folder.resolve()
        try:
            if (lock := _locks.get(key)) is None:
                folder.mkdir(parents=True, exist_ok=True)
                lock = FileLock(folder / ".lock")
                lock.acquire(timeout=0)
                _locks[key] = lock
            return Claim(folder, lock)
        except Timeout:
            continue
        except (OSError, NotImplementedError):  # Some file systems have no locks. Writing reports any other cause.
            break
    return Claim(wanted, None)
