"""Images in the ImageNet layout: `train/<class>/` beside `val/<class>/` or `test/<class>/`."""

import logging
import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor

from lightning_geom.experiments.errors import UsageError
from lightning_geom.experiments.images import full_scales, read_image
from lightning_geom.experiments.splits import Samples, Splits

log = logging.getLogger(__name__)

_CACHE_BYTES = 2**30
TRAINING = ("train", "training")
HELD_OUT = ("val", "valid", "validation", "test", "testing")
_FORMATS = ("JPEG", "PNG", "TIFF", "BMP", "GIF", "WEBP", "AVIF", "PPM", "JPEG2000", "TGA")


class ImageFiles:
    def __init__(self, paths: list[Path], size: int, scales: dict[str, float], crops: bool = True) -> None:
        self.paths, self.size, self.scales, self.crops = paths, size, scales, crops

    def __getitem__(self, index: int) -> Tensor:
        return read_image(self.paths[index], self.size, self.scales, self.crops)


def visible_files(folder: Path, above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Links are followed, unless they lead back to a folder `above`."""
    above |= {folder.resolve()}
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        path = Path(entry.path)
        if entry.name.startswith(".") or entry.name == "__MACOSX":
            continue
        if not entry.is_dir():
            yield path
        elif path.resolve() not in above:
            yield from visible_files(path, above)


def is_image(path: Path) -> bool:
    return Image.registered_extensions().get(path.suffix.lower()) in _FORMATS


def _list_images(split: Path) -> list[tuple[Path, str]]:
    found, skipped = [], Counter[str]()
    for path in visible_files(split):
        if path.parent == split:
            skipped["outside class folders"] += 1
        elif is_image(path):
            found.append((path, path.relative_to(split).parts[0]))
        else:
            skipped[path.suffix.lower() or "with no suffix"] += 1
    if not found:
        raise UsageError(f"{split} has no images in class folders. Put them in {split}/<class>/.")
    if skipped:
        kinds = ", ".join(f"{count} {kind}" for kind, count in skipped.most_common())
        log.warning("Skipped %d files in %s: %s", skipped.total(), split, kinds)
    return found


def _split_folder(root: Path, names: tuple[str, ...]) -> Path | None:
    folders = sorted(path for path in root.iterdir() if path.is_dir()) if root.is_dir() else []
    return next((folder for name in names for folder in folders if folder.name.lower() == name), None)


def _lazy_samples(
    root: Path, found: list[tuple[Path, str]], classes: list[str], size: int, scales: dict[str, float]
) -> Samples:
    numbers = {name: number for number, name in enumerate(classes)}
    files = ImageFiles([path for path, _ in found], size, scales)
    names = [path.relative_to(root).as_posix() for path in files.paths]
    return Samples(files, [numbers[name] for _, name in found], classes, names, root)


def image_folder(root: Path, size: int) -> Splits:
    """The training split may be missing, for measuring alone."""
    training, held_out = _split_folder(root, TRAINING), _split_folder(root, HELD_OUT)
    if held_out is None:
        raise UsageError(
            f"Found neither val/ nor test/ in {root.absolute()}. "
            "Set data.root to a folder with train/<class>/ and val/<class>/ or test/<class>/."
        )
    val, train = _list_images(held_out), _list_images(training) if training else []
    seen = [{name for _, name in split} for split in (train, val)]
    if train and not seen[0] & seen[1]:
        raise UsageError(
            f"{held_out} shares no class with {training}: it has {', '.join(sorted(seen[1])[:5])}, and that has "
            f"{', '.join(sorted(seen[0])[:5])}. Put its images in folders named after their classes."
        )
    # One numbering for both splits, so that a class missing from one shifts no label.
    classes = sorted(seen[0] | seen[1])
    if train and (lonely := sorted(seen[0] ^ seen[1])):
        log.warning("%d classes are in only one split of %s: %s", len(lonely), root, ", ".join(lonely[:10]))
    scales = full_scales([path for path, _ in train + val])

    def samples(found: list[tuple[Path, str]]) -> Samples:
        lazy = _lazy_samples(root, found, classes, size, scales)
        if len(found) * 3 * size**2 <= _CACHE_BYTES:
            lazy.inputs = torch.stack([lazy.inputs[k] for k in range(len(found))])
        return lazy

    return Splits(root.resolve().name, samples(train) if train else None, samples(val))
