"""One interface for local paths and fsspec URLs, with the few operations that a stored run needs."""

import posixpath
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any

import fsspec

from lightning_geom._credentials import public_url


@dataclass(frozen=True)
class RemotePath:
    """A URL such as `s3://bucket/run`, with the methods of `pathlib.Path` that this package uses."""

    url: str = field(repr=False)

    def __str__(self) -> str:
        """Return the URL for messages and files, which is without its credentials."""
        return public_url(self.url)

    def __truediv__(self, name: str) -> "RemotePath":
        return RemotePath(f"{self.url.rstrip('/')}/{name}")

    @property
    def name(self) -> str:
        return posixpath.basename(self.url.rstrip("/"))

    @property
    def parent(self) -> "RemotePath":
        return RemotePath(posixpath.dirname(self.url.rstrip("/")))

    def _resolve(self) -> tuple[Any, str]:
        """Return the fsspec file system, and the path within it."""
        filesystem, path = fsspec.core.url_to_fs(self.url)
        filesystem.invalidate_cache()  # Another job may have written since the last call.
        return filesystem, path

    def exists(self) -> bool:
        filesystem, path = self._resolve()
        return bool(filesystem.exists(path))

    def size(self) -> int:
        filesystem, path = self._resolve()
        return int(filesystem.size(path))

    def iterdir(self) -> list["RemotePath"]:
        filesystem, path = self._resolve()
        names = (posixpath.basename(entry.rstrip("/")) for entry in filesystem.ls(path, detail=False))
        return [self / name for name in names]

    def is_dir(self) -> bool:
        filesystem, path = self._resolve()
        return bool(filesystem.isdir(path))

    def read_bytes(self) -> bytes:
        filesystem, path = self._resolve()
        return bytes(filesystem.cat_file(path))

    def write_bytes(self, data: bytes) -> None:
        filesystem, path = self._resolve()
        # In an object store, a path begins with a bucket instead of "/". Such a store needs no folders, and
        # `makedirs` would create a bucket whose name was mistyped.
        if path.startswith("/"):
            filesystem.makedirs(posixpath.dirname(path), exist_ok=True)
        filesystem.pipe_file(path, data)

    def move(self, target: "RemotePath") -> None:
        """Move a file or a folder by copying and deleting each file.

        On S3, fsspec's `mv` fails on a folder and reads brackets in a name as a glob.

        Args:
            target: The new URL.
        """
        filesystem, path = self._resolve()
        for file in filesystem.find(path):
            RemotePath(target.url + file.removeprefix(path)).write_bytes(filesystem.cat_file(file))
            filesystem.rm_file(file)


Location = Path | RemotePath


def locate(path: str | PathLike[str] | RemotePath) -> Location:
    """Convert a user's path or URL to a `Location`.

    Args:
        path: A local path, a `file://` URL or any other fsspec URL.

    Returns:
        A `Path` with `~` expanded if it is local, and else a `RemotePath`.
    """
    if isinstance(path, str) and "://" in path and not path.startswith("file://"):
        return RemotePath(path)
    if isinstance(path, RemotePath):
        return path
    return Path(str(path).removeprefix("file://")).expanduser()


def as_argument(folder: Location | None) -> Path | str | None:
    """Return a folder in the form that users give and get: a `Path`, or the whole URL as a string."""
    return folder.url if isinstance(folder, RemotePath) else folder


def listing(folder: Location) -> list[Location]:
    """List a folder.

    Args:
        folder: The folder, which need not exist.

    Returns:
        Its entries sorted by name, or an empty list if it is not a folder.
    """
    if not folder.is_dir():
        return []
    return sorted(folder.iterdir(), key=lambda entry: entry.name)
