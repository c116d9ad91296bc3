"""Writing files so that a kill or a full disk leaves earlier results readable."""

import csv
import io
import os
from collections.abc import Iterable
from itertools import count
from pathlib import Path
from typing import Any

from lightning_geom.reporting.locations import Location, RemotePath


def _encoded(text: str) -> bytes:
    # A name from a file system may hold bytes that are not UTF-8.
    return text.encode(errors="backslashreplace")


def replace_file(path: Location, content: str | bytes) -> None:
    data = _encoded(content) if isinstance(content, str) else content
    if isinstance(path, RemotePath):
        path.write_bytes(data)  # An upload shows only once it is whole.
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with partial.open("wb") as file:
            file.write(data)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def append_file(path: Location, text: str) -> None:
    if isinstance(path, RemotePath):
        path.write_bytes(path.read_bytes() + _encoded(text))  # Not every store can append.
        return
    size = path.stat().st_size
    try:
        with path.open("ab") as file:
            file.write(_encoded(text))
    except BaseException:
        os.truncate(path, size)
        raise


def _cell(value: Any) -> Any:
    # A spreadsheet would run such text as a formula.
    return f"'{value}" if isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r")) else value


def csv_text(rows: Iterable[Iterable[Any]]) -> str:
    text = io.StringIO()
    csv.writer(text).writerows([_cell(value) for value in row] for row in rows)
    return text.getvalue()


def set_aside(folder: Location, names: Iterable[str]) -> None:
    """Move earlier results to `previous-N/`, so that nothing is overwritten."""
    target = next(path for n in count(1) if not (path := folder / f"previous-{n}").exists())
    for source, moved in [(folder / name, target / name) for name in names if (folder / name).exists()]:
        if isinstance(source, Path) and isinstance(moved, Path):
            moved.parent.mkdir(parents=True, exist_ok=True)
            source.replace(moved)
        elif isinstance(source, RemotePath) and isinstance(moved, RemotePath):
            source.move(moved)
