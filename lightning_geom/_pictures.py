"""Turning any image into RGB without losing its picture."""

from collections.abc import Mapping

import numpy as np
from PIL import Image, ImageOps

UNREADABLE = (OSError, ValueError, SyntaxError, Image.DecompressionBombError)
_DEPTHS = (8, 10, 12, 14, 16)


def is_deep(image: Image.Image) -> bool:
    return image.mode == "F" or image.mode.startswith("I")


def full_scale(values: np.ndarray) -> float:
    """Return the least usual full scale that holds these values."""
    scales = [*([1] if values.dtype.kind == "f" else []), *(2**bits - 1 for bits in _DEPTHS)]
    if not np.isfinite(values).all() or values.min() < 0 or values.max() > scales[-1]:
        raise ValueError(f"its values go from {values.min():g} to {values.max():g}, and must lie in 0 to 65535")
    return next(scale for scale in scales if values.max() <= scale)


def _flattened(image: Image.Image) -> Image.Image:
    """Return a transparent image on white, unless the drawing itself is light."""
    image = image.convert("RGBA")
    opacity, grey = np.asarray(image.getchannel("A"), dtype=float), np.asarray(image.convert("L"))
    is_light = opacity.any() and np.average(grey, weights=opacity) > 200
    return Image.alpha_composite(Image.new("RGBA", image.size, "black" if is_light else "white"), image)


def as_rgb(image: Image.Image, scales: Mapping[str, float] | None = None) -> Image.Image:
    """Return an upright RGB copy. `scales` gives, by mode, the least value that is white in a float or deep image."""
    image = ImageOps.exif_transpose(image)
    if is_deep(image):  # `convert` would clip it to 0 to 255.
        values = np.asarray(image)
        white = max((scales or {}).get(image.mode, 0), full_scale(values))
        image = Image.fromarray((values * (255 / white)).round().astype(np.uint8))
    elif image.has_transparency_data:
        image = _flattened(image)
    return image.convert("RGB")
