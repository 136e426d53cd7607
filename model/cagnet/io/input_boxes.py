"""Checks on user-supplied boxes and image sizes that need no decoded image."""

import numpy as np
from numpy.typing import ArrayLike

from cagnet.errors import CagnetError

MAX_BOXES = 2000
# Normalized coordinates can exceed 1 slightly, through rounding or an unclipped box.
MAX_NORMALIZED_COORDINATE = 1.05
NORMALIZED_HINT = "coordinates from 0 to 1: multiply them by the photo's width and height in pixels"
ASPECT_RATIO_TOLERANCE = 0.01


def validate_input_boxes(boxes: ArrayLike) -> np.ndarray:
    """Return `boxes` as (N, 4) floats, if they are at most `MAX_BOXES` finite boxes in pixels."""
    try:
        array = np.array(boxes, dtype=np.float64)
        array = array.reshape(0, 4) if array.shape == (0,) else np.atleast_2d(array)
        if array.shape[1:] != (4,) or not np.isfinite(array).all():
            raise ValueError
    except (TypeError, ValueError):
        raise CagnetError("each box must be four finite numbers: x0, y0, x1, y1") from None
    if len(array) > MAX_BOXES:
        raise CagnetError(f"{len(array)} boxes are more than the limit of {MAX_BOXES} a photo")
    if (normalized_mask := compute_normalized_mask(array)).any():
        box = ",".join(f"{value:g}" for value in array[normalized_mask][0])
        raise CagnetError(f"box {box} has {NORMALIZED_HINT}")
    return array


def compute_normalized_mask(boxes: np.ndarray) -> np.ndarray:
    """For (N, 4) boxes, whether each has only values from about 0 to 1, and is not all zeros."""
    return (np.abs(boxes) <= MAX_NORMALIZED_COORDINATE).all(axis=1) & boxes.any(axis=1)


def describe_shape_mismatch(declared_size: tuple[float, float], size: tuple[int, int]) -> str | None:
    """Describe why an image of `size` is not a resized copy of one of `declared_size`, or return None."""
    if _have_equal_aspect_ratio(declared_size, size):
        return None
    swapped = _have_equal_aspect_ratio(declared_size[::-1], size)
    cause = "width and height are swapped, as by EXIF rotation" if swapped else "the aspect ratio differs"
    return f"declared as {declared_size[0]:g}×{declared_size[1]:g} but is {size[0]}×{size[1]} ({cause})"


def _have_equal_aspect_ratio(first: tuple[float, float], second: tuple[float, float]) -> bool:
    """Within `ASPECT_RATIO_TOLERANCE`, or one pixel of the smaller image."""
    products = first[0] * second[1], first[1] * second[0]
    return abs(products[0] - products[1]) <= max(ASPECT_RATIO_TOLERANCE * max(products), *first, *second)


def clip_input_boxes(boxes: ArrayLike, width: int, height: int) -> np.ndarray:
    """Validated boxes as (N, 4), with reversed corners swapped and clipped to the photo."""
    input_boxes = np.array(boxes, dtype=np.float64).reshape(-1, 4)
    corners = np.sort(input_boxes.reshape(-1, 2, 2), axis=1).clip(0, [width, height])
    if (empty_mask := (corners[:, 0] == corners[:, 1]).any(axis=1)).any():
        box = ",".join(f"{value:g}" for value in input_boxes[empty_mask][0])
        raise CagnetError(f"box {box} covers none of the {width}×{height} photo")
    return corners.reshape(-1, 4)
