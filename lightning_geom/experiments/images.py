"""Reading image files as square tensors."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageOps
from torch import Tensor
from torchvision.transforms.functional import pil_to_tensor

from lightning_geom._pictures import UNREADABLE, as_rgb, full_scale, is_deep
from lightning_geom.experiments.errors import UsageError

# This many files, spread over the set, show how many bits its deep images use.
_INSPECTED = 256


def _refusal(path: Path, error: Exception) -> UsageError:
    return UsageError(f"Cannot read the image {path} ({error}). Replace or remove it.")


def full_scales(paths: list[Path], skips_unreadable: bool = False) -> dict[str, float]:
    """By mode, the value that is white in this set's float and deep images. One for all keeps their contrast."""
    scales: dict[str, float] = {}
    for path in paths[:: -(-len(paths) // _INSPECTED)]:
        try:
            with Image.open(path) as image:
                if is_deep(image):
                    scales[image.mode] = max(scales.get(image.mode, 0), full_scale(np.asarray(image)))
        except UNREADABLE as error:
            if not skips_unreadable:
                raise _refusal(path, error) from None
    return scales


def read_image(path: Path, size: int, scales: dict[str, float], crops: bool = True) -> Tensor:
    """Return a square of `size` pixels: the centre of the picture, or else all of it, squeezed."""
    try:
        with Image.open(path) as file:
            image, shape, way = as_rgb(file, scales), (size, size), Image.Resampling.BILINEAR
            return pil_to_tensor(ImageOps.fit(image, shape, way) if crops else image.resize(shape, way))
    except UNREADABLE as error:
        raise _refusal(path, error) from None
