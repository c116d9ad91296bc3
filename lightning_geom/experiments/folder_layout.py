"""Sorting every file of a folder into splits and classes, whatever the folders are called."""

from collections import defaultdict
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path

from lightning_geom._errors import unknown
from lightning_geom.experiments.errors import UsageError
from lightning_geom.experiments.image_folder import HELD_OUT, TRAINING, ImageFiles, is_image, visible_files
from lightning_geom.experiments.images import full_scales
from lightning_geom.experiments.splits import Samples

_LAYOUTS = ("auto", "splits", "classes")
_USUAL_SPLITS = (*TRAINING, *HELD_OUT)
_ONLY_SPLIT, _LOOSE = "images", "."
_UNLABELLED = -100
# A split whose name has none of these words is likelier to be the training data than one that is held out.
_RANKS = {"train": 0, "val": 2, "dev": 2, "test": 3, "hold": 4}


@dataclass(frozen=True)
class Layout:
    """A folder's `splits` by name, with the training data first, and by path the reason why a file is `skipped`."""

    splits: dict[str, Samples]
    skipped: dict[str, str]
    has_split_folders: bool


def _holds_splits(images: list[Path]) -> bool:
    """Return whether the top folders are splits. `images` are relative to the root."""
    inner: dict[str, set[str]] = {path.parts[0]: set() for path in images if len(path.parts) > 1}
    for path in (path for path in images if len(path.parts) > 2):
        inner[path.parts[0]].add(path.parts[1])
    usual = [name for name in inner if name.lower() in _USUAL_SPLITS]
    # A `train/` with nothing but images in it may be the vehicle, unless every folder is named like a split.
    if usual and (len(usual) == len(inner) or any(len(inner[name]) > 1 for name in usual)):
        return True
    classes = [{name for name in names if name.lower() not in _USUAL_SPLITS} for names in inner.values() if names]
    return len(classes) > 1 and all(2 * len(a & b) > max(2, min(len(a), len(b))) for a, b in combinations(classes, 2))


def _place(name: str, labels: list[str | None]) -> tuple[bool, int, int]:
    """Return a key that sorts training data first and unlabelled data last, and among equals the larger first."""
    rank = next((rank for word, rank in _RANKS.items() if word in name.lower()), 1)
    return not any(labels), rank, -len(labels)


def read_layout(root: Path, size: int, layout: str) -> Layout:
    """List a folder. No image is read yet, and each will be read whole. One outside class folders has no label."""
    if layout not in _LAYOUTS:
        raise UsageError(unknown("study.layout", layout, _LAYOUTS))
    if not root.is_dir():
        raise UsageError(f"{root.absolute()} is no folder. Set data.root to one that has a folder for each class.")
    files = [path.relative_to(root) for path in visible_files(root)]
    images = list(filter(is_image, files))
    skipped = {path.as_posix(): "not an image format that is read" for path in files if not is_image(path)}
    has_split_folders = _holds_splits(images) if layout == "auto" else layout == "splits"
    by_split: dict[str, list[tuple[Path, str | None]]] = defaultdict(list)
    for path in images:
        folders = path.parts[:-1]
        split, *inner = (folders or (_LOOSE,)) if has_split_folders else (_ONLY_SPLIT, *folders)
        by_split[split].append((path, inner[0] if inner else None))
    for name in [name for name, found in by_split.items() if len(found) == 1]:
        skipped[by_split.pop(name)[0][0].as_posix()] = "the only image of its split"
    if not by_split:
        raise UsageError(f"{root.absolute()} has no two images to compare. Put them in {root}/<class>/.")

    classes = sorted({name for found in by_split.values() for _, name in found if name is not None})
    numbers: dict[str | None, int] = {None: _UNLABELLED} | {name: number for number, name in enumerate(classes)}
    scales = full_scales([root / path for path in images], skips_unreadable=True)

    def samples(found: list[tuple[Path, str | None]]) -> Samples:
        inputs = ImageFiles([root / path for path, _ in found], size, scales, crops=False)
        return Samples(inputs, [numbers[x] for _, x in found], classes, [path.as_posix() for path, _ in found], root)

    order = sorted(by_split, key=lambda name: (name == _LOOSE, *_place(name, [label for _, label in by_split[name]])))
    return Layout({name: samples(by_split[name]) for name in order}, skipped, has_split_folders)
