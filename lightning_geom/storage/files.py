"""Local paths and URLs, and writing so that earlier results stay readable after a kill or on a full disk."""

import csv
import io
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from upath import UPath

from lightning_geom._credentials import public_url

Location = Path | UPath
GivenPath = str | os.PathLike[str] | UPath


def locate(path: GivenPath) -> Location:
    """Return a `Path` with `~` expanded for a local path or a `file://` URL, and else a `UPath`."""
    if isinstance(path, str) and "://" in path and not path.startswith("file://"):
        return UPath(path)
    return path if isinstance(path, UPath) else Path(str(path).removeprefix("file://")).expanduser()


def as_argument(folder: Location, given: GivenPath) -> Path | str:
    """Return `given`, or a folder whose name extends it, as users get it: a `Path`, or the whole URL as a string."""
    # The text of a `UPath` lacks the host and the login.
    return folder if isinstance(folder, Path) else str(given) + str(folder).removeprefix(str(locate(given)))


def shown(path: GivenPath) -> str:
    """Return a path for messages and files, which is without the credentials of a URL."""
    return public_url(str(path))


def refresh(folder: Location) -> None:
    """Forget what a remote folder was seen to hold, since another job may have written there."""
    if not isinstance(folder, Path):
        folder.fs.invalidate_cache()


def listing(folder: Location) -> list[Location]:
    """Return a folder's entries sorted by name, or none if it is not a folder."""
    entries: Iterable[Location] = folder.iterdir() if folder.is_dir() else ()
    return sorted(entries, key=lambda entry: entry.name)


def _to_utf8(text: str) -> bytes:
    # A name from a file system may hold bytes that are not UTF-8.
    return text.encode(errors="backslashreplace")


def replace_file(path: Location, content: str | bytes) -> None:
    """Write bytes, or text as UTF-8, atomically, and create the folder if needed."""
    data = _to_utf8(content) if isinstance(content, str) else content
    # An object store needs no folders, and would create a bucket whose name was mistyped.
    if isinstance(path, Path) or path.path.startswith("/"):
        path.parent.mkdir(parents=True, exist_ok=True)
    if not isinstance(path, Path):
        path.fs.pipe_file(path.path, data)  # An upload becomes visible only when it is complete.
        return
    temporary = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with temporary.open("wb") as file:
            file.write(data)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def append_file(path: Location, text: str) -> None:
    """Append text to a file that exists, and undo a write that fails halfway."""
    if not isinstance(path, Path):
        replace_file(path, path.read_bytes() + _to_utf8(text))  # Not every store can append.
        return
    size_before = path.stat().st_size
    try:
        with path.open("ab") as file:
            file.write(_to_utf8(text))
    except BaseException:
        os.truncate(path, size_before)
        raise


def _escape_formula(value: Any) -> Any:
    """Put an apostrophe before text that a spreadsheet would run as a formula."""
    if isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r")):
        return f"'{value}"
    return value


def csv_text(rows: Iterable[Iterable[Any]]) -> str:
    """Return rows as CSV that is safe to open in a spreadsheet."""
    text = io.StringIO()
    csv.writer(text).writerows([_escape_formula(value) for value in row] for row in rows)
    return text.getvalue()


def _move(source: Location, target: Location) -> None:
    if isinstance(source, Path) and isinstance(target, Path):
        target.parent.mkdir(parents=True, exist_ok=True)
        source.replace(target)
    elif isinstance(source, UPath):
        # File by file: on S3, fsspec's `mv` fails on a folder and reads brackets in a name as a glob.
        for file in source.fs.find(source.path):
            parts = file.removeprefix(source.path).split("/")[1:]
            replace_file(target.joinpath(*parts), source.fs.cat_file(file))
            source.fs.rm_file(file)


def set_aside(folder: Location, names: Iterable[str]) -> None:
    """Move those of these files and folders that exist to a new subfolder `previous-N/`."""
    refresh(folder)
    number = 1
    while (folder / f"previous-{number}").exists():
        number += 1
    for name in [name for name in names if (folder / name).exists()]:
        _move(folder / name, folder / f"previous-{number}" / name)
