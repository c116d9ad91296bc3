"""Keeping two live jobs out of one folder."""

import os
import sys
import tempfile
import weakref
from itertools import count
from pathlib import Path
from typing import NamedTuple

from filelock import BaseFileLock, FileLock, Timeout

from lightning_geom.storage.files import Location

# The callbacks of one process use the same folder, and so the same lock.
_locks: "weakref.WeakValueDictionary[tuple[int, Path], BaseFileLock]" = weakref.WeakValueDictionary()


class LockedFolder(NamedTuple):
    """The lock is released when nothing holds this any more. It is None where there are no locks."""

    folder: Location
    lock: BaseFileLock | None


def _has_locks(folder: Path) -> bool:
    """Return whether a file that nobody else can hold can be locked in `folder`.

    Without locks, as on NFS or Lustre, filelock reports a timeout, or falls back to a file that a killed job leaves.
    """
    if sys.platform == "win32":
        return True
    import fcntl

    with tempfile.TemporaryFile(dir=folder) as private:
        try:
            fcntl.flock(private, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            return False
    return True


def lock_folder(wanted: Location) -> LockedFolder:
    """Lock `wanted`, or `<wanted>-job2` and so on if another process is writing there. A remote folder has no lock."""
    if not isinstance(wanted, Path):
        return LockedFolder(wanted, None)
    for number in count(1):
        folder = wanted if number == 1 else wanted.with_name(f"{wanted.name}-job{number}")
        key = os.getpid(), folder.resolve()
        try:
            if (lock := _locks.get(key)) is None:
                folder.mkdir(parents=True, exist_ok=True)
                if not _has_locks(folder):
                    break
                lock = FileLock(folder / ".lock")
                lock.acquire(timeout=0)
                _locks[key] = lock
            return LockedFolder(folder, lock)
        except Timeout:
            continue
        except OSError:  # Writing reports the cause.
            break
    return LockedFolder(wanted, None)
