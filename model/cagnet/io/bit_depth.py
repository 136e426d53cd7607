"""Convert pixels of more than 8 bits to 8 bits."""

import sys
from pathlib import Path

import numpy as np
from PIL import Image, ImageFile

# 8, 10, 12, 14 and 16 bits. Cameras and scanners often store fewer bits than their file format holds.
INTEGER_WHITE_LEVELS = (255, 1023, 4095, 16383, 65535)
FLOAT_WHITE_LEVELS = (1, 255)
FLOAT_OVERSHOOT = 0.05  # resampling and sharpening leave values this far outside the range
# Pillow keeps the high byte of 16-bit RGB. The raw mode of the opposite byte order yields the low byte.
_LOW_BYTE_RAW_MODES = {
    "RGB;16B": "RGB;16L",
    "RGB;16L": "RGB;16B",
    "RGB;16N": "RGB;16B" if sys.byteorder == "little" else "RGB;16L",
}


def convert_to_uint8(array: np.ndarray) -> np.ndarray:
    """Scale to 8 bits from the narrowest usual range that holds the values."""
    if array.dtype == np.uint8:
        return array
    is_integer = array.dtype.kind in "iu"
    levels, margin = (INTEGER_WHITE_LEVELS, 0) if is_integer else (FLOAT_WHITE_LEVELS, FLOAT_OVERSHOOT)
    low, high = array.min(), array.max()
    white = next((top for top in levels if low >= -margin * top and high <= (1 + margin) * top), None)
    if white is None:
        raise ValueError(f"pixel values must lie between 0 and {levels[-1]}")
    scaled = np.multiply(array, 255 / white, dtype=np.float32)
    return scaled.round(out=scaled).clip(0, 255, out=scaled).astype(np.uint8)


def is_rgb16(image: ImageFile.ImageFile) -> bool:
    """Whether a PNG or TIFF file that is not loaded yet has three 16-bit channels."""
    return image.format in ("PNG", "TIFF") and all(
        _get_decoder_arguments(tile)[0] in _LOW_BYTE_RAW_MODES for tile in image.tile
    )


def rescale_rgb16(high_bytes: Image.Image, path: Path) -> Image.Image:
    """Rescale a 16-bit RGB file that uses at most 14 bits. `high_bytes` is the file as Pillow loads it."""
    if np.max(high_bytes.getextrema()) > INTEGER_WHITE_LEVELS[-2] >> 8:
        return high_bytes
    with Image.open(path) as low_bytes:
        for index, tile in enumerate(low_bytes.tile):
            raw_mode, *others = _get_decoder_arguments(tile)
            raw_mode = _LOW_BYTE_RAW_MODES[raw_mode]
            low_bytes.tile[index] = tile._replace(args=(raw_mode, *others) if others else raw_mode)
        pixels = np.asarray(high_bytes).astype(np.uint16) << 8 | np.asarray(low_bytes)
    return Image.fromarray(convert_to_uint8(pixels))


def _get_decoder_arguments(tile: ImageFile._Tile) -> tuple:
    """The first argument is the raw mode."""
    return tile.args if isinstance(tile.args, tuple) else (tile.args,)
