"""Writing files so that a kill or a full disk leaves earlier results readable."""

import csv
import io
import os
from collections.abc import Iterable
from itertools import count
from pathlib import Path
from typing import Any


def replace_file(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        partial.write_text(text, encoding="utf-8", newline="")
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def append_file(path: Path, text: str) -> None:
    size = path.stat().st_size
    try:
        with path.open("ab") as file:
            file.write(text.encode())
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


def set_aside(folder: Path, paths: Iterable[Path]) -> None:
    """Move earlier results to `previous-N/`, so that nothing is overwritten."""
    target = next(path for n in count(1) if not (path := folder / f"previous-{n}").exists())
    for path in [path for path in paths if path.exists()]:
        moved = target / path.relative_to(folder)
        moved.parent.mkdir(parents=True, exist_ok=True)
        path.replace(moved)
