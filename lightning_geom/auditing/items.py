"""Looking at single items of a data set: their texts and pictures, and whether they are random."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from copy import copy
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch.utils.data import Subset

from lightning_geom._pictures import UNREADABLE, as_rgb
from lightning_geom.probing.samples.sources import LoaderSource, Source
from lightning_geom.runtime.batches import LABEL_NAMES, fields, main_field, primary, tensors

# Fields that say something about a sample, and are no part of it.
_ABOUT_A_SAMPLE = re.compile(r"(.*_)?((u?u|gu)?id|idx|url|path|file|filename|date|split|category|class)")
_COMPARED_SAMPLES = 8


def dataset_of(source: Source) -> Any:
    """Return what the user gave, or the data set of their loader."""
    return source.loader.dataset if isinstance(source, LoaderSource) else source.batch


def _parts(item: Any) -> dict[Any, Any]:
    """Return the parts that make up a sample. The last of a tuple is its label."""
    if isinstance(item, list | tuple):
        return dict(enumerate(item[:-1] or item))
    return {
        key: value
        for key, value in (fields(item) if hasattr(item, "keys") else {0: item}).items()
        if key not in LABEL_NAMES and not _ABOUT_A_SAMPLE.fullmatch(str(key).lower())
    }


def contents(source: Source, indices: Sequence[Any]) -> Iterator[list[Any]]:
    """Yield the parts of each item as the data set has them, before any collating."""
    if not isinstance(source, LoaderSource):
        columns = [column for column in _parts(source.batch).values() if isinstance(column, list | tuple)]
        yield from ([column[index] for column in columns if len(column) == len(source.indices)] for index in indices)
        return
    with source.left_as_it_is():
        for index in indices:
            parts = []
            with suppress(Exception):  # The pass reports a sample that cannot be read.
                parts = list(_parts(source.loader.dataset[index]).values())
            yield parts


def texts(parts: Sequence[Any]) -> list[str]:
    return [part for part in parts if isinstance(part, str)]


def path(source: Source, index: Any) -> Path | None:
    """Return where a sample's file is, if the data set lists it."""
    if (name := source.file_name(index)) is None:
        return None
    dataset = dataset_of(source)
    while isinstance(dataset, Subset):
        dataset = dataset.dataset
    root = getattr(dataset, "root", None)
    inside = Path(root if isinstance(root, str | PathLike) else "", name)
    # `Path.exists` would raise for a name that is too long, or in a folder that cannot be read.
    return inside if os.path.exists(inside) else Path(name)  # noqa: PTH110


def picture(source: Source, index: Any, parts: Sequence[Any]) -> Image.Image | None:
    """Return a sample's whole picture, before any crop: from its item, or from the file that the data set lists."""
    with suppress(*UNREADABLE):
        if images := [part for part in parts if isinstance(part, Image.Image)]:
            return as_rgb(images[0])
        if (found := path(source, index)) is not None:
            with Image.open(found) as file:
                return as_rgb(file)
    return None


def is_augmented(source: Source) -> bool:
    """Return whether the first few samples come out differently with another seed."""
    if not isinstance(source, LoaderSource):
        return False
    other = copy(source)
    other.seed += 1
    groups = [[index] for index in source.indices[:_COMPARED_SAMPLES]]
    first, second = (
        [tensors(main_field(primary(batch.data))) for batch in each.read(groups)] for each in (source, other)
    )
    pairs = [pair for ours, theirs in zip(first, second, strict=True) for pair in zip(ours, theirs, strict=False)]
    dense = [(a, b) for a, b in pairs if a.layout == torch.strided and not a.is_nested]
    return any(a.shape != b.shape or bool(((a != b) & (a == a)).any()) for a, b in dense)  # NaN differs from itself.
