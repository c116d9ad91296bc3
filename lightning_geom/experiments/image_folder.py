"""Images in the ImageNet layout: `train/<class>/` beside `val/<class>/` or `test/<class>/`."""

import logging
from pathlib import Path

import torch
from PIL import Image, ImageOps
from torch import Tensor
from torchvision.datasets.folder import IMG_EXTENSIONS
from torchvision.transforms.functional import pil_to_tensor

from lightning_geom.experiments.errors import UsageError
from lightning_geom.experiments.splits import Samples, Splits

log = logging.getLogger(__name__)

_CACHE_BYTES = 2**30


class _Files:
    def __init__(self, paths: list[Path], size: int) -> None:
        self.paths, self.size = paths, size

    def __getitem__(self, index: int) -> Tensor:
        try:
            with Image.open(self.paths[index]) as file:
                image = ImageOps.exif_transpose(file)
                if image.mode.startswith("I"):  # `convert` would clip 16-bit grey to white.
                    image = image.convert("I").point(lambda value: value / 257)
                image = image.convert("RGBA" if image.mode == "P" else image.mode).convert("RGB")
                return pil_to_tensor(ImageOps.fit(image, (self.size, self.size), Image.Resampling.BILINEAR))
        except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
            raise UsageError(f"Cannot read the image {self.paths[index]} ({error}). Replace or remove it.") from None


def _list_images(split: Path) -> list[tuple[Path, str]]:
    found = []
    for folder in sorted(split.iterdir()):
        for path in sorted(folder.rglob("*")):
            hidden = any(part.startswith(".") or part == "__MACOSX" for part in path.parts[len(split.parts) :])
            if path.suffix.lower() in IMG_EXTENSIONS and not hidden and not path.is_dir():
                found.append((path, folder.name))
    if not found:
        raise UsageError(f"{split} has no images in class folders. Put them in {split}/<class>/.")
    return found


def _samples(found: list[tuple[Path, str]], classes: list[str], size: int) -> Samples:
    files, numbers = _Files([path for path, _ in found], size), {name: k for k, name in enumerate(classes)}
    fits = len(found) * 3 * size**2 <= _CACHE_BYTES
    inputs = torch.stack([files[k] for k in range(len(found))]) if fits else files
    return Samples(inputs, [numbers[name] for _, name in found], classes)


def image_folder(root: Path, size: int) -> Splits:
    """The training split may be missing, for measuring alone."""
    held_out = next((root / name for name in ("val", "test") if (root / name).is_dir()), None)
    if held_out is None:
        raise UsageError(
            f"Found neither val/ nor test/ in {root.absolute()}. "
            "Set data.root to a folder with train/<class>/ and val/<class>/ or test/<class>/."
        )
    val, train = _list_images(held_out), _list_images(root / "train") if (root / "train").is_dir() else []
    seen = [{name for _, name in split} for split in (train, val)]
    # One numbering for both splits, so that a class missing from one shifts no label.
    classes = sorted(seen[0] | seen[1])
    if train and (lonely := sorted(seen[0] ^ seen[1])):
        log.warning("%d classes are in only one split of %s: %s", len(lonely), root, ", ".join(lonely[:10]))
    return Splits(root.resolve().name, _samples(train, classes, size) if train else None, _samples(val, classes, size))
