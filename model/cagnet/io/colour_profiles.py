"""Convert pixels to sRGB, as in training. Phones save Display P3, and print files use CMYK profiles."""

import io
from functools import lru_cache

import numpy as np
from PIL import Image, ImageCms

# A profile that changes no test colour by more than this, of 255, is sRGB under some name.
SRGB_TOLERANCE = 2


def convert_to_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    """An RGB or CMYK image as sRGB. As in a browser, a damaged or mismatched profile is ignored."""
    if profile and (transform := _build_transform(profile, image.mode)):
        return transform.apply(image)
    return image if image.mode == "RGB" else image.convert("RGB")


@lru_cache(8)
def _build_transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    try:
        transform = ImageCms.buildTransform(io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB")
    except ImageCms.PyCMSError:
        return None
    colours = Image.frombytes(mode, (64, 1), np.random.default_rng(0).bytes(64 * len(mode)))
    differences = np.asarray(transform.apply(colours), int) - np.asarray(colours.convert("RGB"))
    return transform if np.abs(differences).max() > SRGB_TOLERANCE else None
