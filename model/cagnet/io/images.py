"""The one photo loader: any common file, PIL image or array in, upright sRGB out."""

import io
import math
import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, BinaryIO, Protocol, runtime_checkable

import numpy as np
from PIL import ExifTags, Image, PngImagePlugin, UnidentifiedImageError
from pillow_heif import register_heif_opener

from cagnet.errors import PhotoError, summarize_error
from cagnet.io.bit_depth import convert_to_uint8, is_rgb16, rescale_rgb16
from cagnet.io.colour_profiles import convert_to_srgb
from cagnet.io.jpeg_repair import restore_end_marker

register_heif_opener()

MAX_PIXELS, MAX_BYTES = 260_000_000, 2_000_000_000
# Pillow's own guard would refuse a 200 MP phone photo. It still refuses twice this.
Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS or 0, MAX_PIXELS)
# Editors write XMP chunks above the default of 1 MB. The limit on all text chunks together stays.
PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY
# A large photo is kept, and a JPEG even decoded, at a fraction of its size, with no side below this.
WORKING_SIDE = 720
FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "HEIF", "TIFF", "BMP", "GIF")
SUFFIXES = frozenset(
    ".jpg .jpeg .jpe .jfif .mpo .png .apng .webp .avif .heic .heif .hif .tif .tiff .bmp .gif".split()
)
# Camera raw files open as TIFF, but only as their thumbnail. A `.thm` file is such a thumbnail alone.
RAW_SUFFIXES = frozenset(
    ".3fr .ari .arq .arw .bay .cap .cr2 .cr3 .crw .dcr .dcs .dng .eip .erf .fff .gpr .iiq .k25 .kdc .mdc "
    ".mef .mos .mrw .nef .nrw .orf .ori .pef .raf .raw .rw2 .rwl .sr2 .srf .srw .thm .x3f".split()
)
RAW_FILE_CAUSE = "a camera raw file or its thumbnail; export it as JPEG or TIFF"
# Pixels that are converted to RGB at a time, so that no full-size intermediate copy is made.
STRIP_PIXELS = 4_000_000
# By EXIF orientation. `ImageOps.exif_transpose` would copy every pixel, and can fail on odd EXIF.
AXIS_SWAPPING_TRANSPOSES = {
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
EXIF_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
} | AXIS_SWAPPING_TRANSPOSES


@runtime_checkable
class TensorLike(Protocol):
    """A torch tensor, described without importing torch."""

    def detach(self) -> Any: ...


type PhotoSource = str | os.PathLike[str] | bytes | BinaryIO | Image.Image | np.ndarray | TensorLike


@dataclass(frozen=True)
class Photo:
    """Upright RGB pixels, which may be fewer than the original's, and the upright original's size."""

    image: Image.Image
    width: int
    height: int


def load_photo(source: PhotoSource | Photo, *, full_size: bool = False) -> Photo:
    if isinstance(source, Photo):
        return source
    if isinstance(source, TensorLike) and not hasattr(source, "read"):
        source = _convert_tensor(source)
    elif not isinstance(source, str | os.PathLike | Image.Image | np.ndarray):
        return _load_encoded(source, full_size)
    with _open_image(source) as image:
        stored_size, profile = image.size, image.info.get("icc_profile")
        if isinstance(source, Image.Image | np.ndarray):
            image.load()
            pixels = image
        else:
            pixels = _decode_file(image, Path(source), None if full_size else (WORKING_SIDE, WORKING_SIDE))
        factor = 1 if full_size else max(1, min(pixels.size) // WORKING_SIDE)
        rgb, transpose = (
            convert_to_srgb(_reduce_to_opaque(pixels, factor), profile),
            _get_exif_transpose(image),
        )
        return Photo(
            rgb if transpose is None else rgb.transpose(transpose), *_get_upright_size(stored_size, transpose)
        )


def _load_encoded(source: Any, full_size: bool) -> Photo:
    """Bytes or a binary file. They go through a temporary file, to be checked and repaired as files are."""
    try:
        content = memoryview(source.read(MAX_BYTES + 1) if hasattr(source, "read") else source)
    except (TypeError, ValueError):
        accepted_types = "a path, bytes, a binary file, a PIL image, an array or a tensor"
        raise PhotoError(f"a photo is {accepted_types}, not {type(source).__name__}") from None
    with TemporaryDirectory() as directory:
        (path := Path(directory) / "photo").write_bytes(content)
        try:
            return load_photo(path, full_size=full_size)
        except PhotoError as error:
            raise PhotoError(str(error).replace(str(path), "the photo")) from None


def _convert_tensor(source: TensorLike) -> np.ndarray:
    """Torch's convention is channels first, but a tensor that can only be channels last is taken so."""
    tensor = source.detach().cpu()
    array = (tensor.float() if tensor.is_floating_point() else tensor).numpy()
    return np.moveaxis(array, 0, -1) if array.ndim == 3 and len(array) in (1, 3, 4) else array


def _decode_file(image: Any, path: Path, draft_size: tuple[int, int] | None) -> Image.Image:
    """Decode the opened file. A JPEG is decoded at the smallest scale that covers `draft_size`, if given."""
    has_rgb16 = is_rgb16(image)
    try:
        image.draft(None, draft_size)
        image.load()
    except OSError:
        if image.format not in ("JPEG", "MPO") or not (repaired := restore_end_marker(path.read_bytes())):
            raise
        image = Image.open(io.BytesIO(repaired), formats=["JPEG"])
        image.draft(None, draft_size)
        image.load()
    return rescale_rgb16(image, path) if has_rgb16 else image


def read_photo_size(path: Path) -> tuple[int, int]:
    """The upright width and height, from the file's header."""
    with _open_image(path) as image:
        return _get_upright_size(image.size, _get_exif_transpose(image))


def is_photo(path: Path) -> bool:
    """By its suffix or, where that says nothing, by its first bytes."""
    if path.suffix.lower() in SUFFIXES:
        return True
    try:
        return path.is_file() and bool(read_photo_size(path))
    except (OSError, PhotoError):
        return False


@contextmanager
def _open_image(source: str | os.PathLike[str] | Image.Image | np.ndarray) -> Iterator[Image.Image]:
    """Open a photo, and convert any decoder exception inside the context to a `PhotoError`."""
    name = os.fspath(source) if isinstance(source, str | os.PathLike) else "the photo"
    too_large = PhotoError(f"{name}: larger than the limit of {MAX_PIXELS // 10**6} megapixels")
    try:
        if isinstance(source, Image.Image):
            if not source.width * source.height:
                raise PhotoError("the photo has no pixels")
            yield source
        elif isinstance(source, np.ndarray):
            yield _convert_array(source)
        elif Path(source).is_dir():
            raise PhotoError(f"{name}: a directory, not a photo; `caption_all` takes directories")
        elif Path(source).stat().st_size > MAX_BYTES:  # some decoders read a whole file just to open it
            raise PhotoError(f"{name}: larger than the limit of {MAX_BYTES // 10**9} GB")
        elif Path(source).suffix.lower() in RAW_SUFFIXES:
            raise PhotoError(f"{name}: {RAW_FILE_CAUSE}")
        else:
            with Image.open(source, formats=FORMATS) as image:
                if image.width * image.height > MAX_PIXELS:
                    raise too_large
                if _is_raw_preview(image):
                    raise PhotoError(f"{name}: {RAW_FILE_CAUSE}")
                yield image
    except PhotoError:
        raise
    except Image.DecompressionBombError:
        raise too_large from None
    except UnidentifiedImageError:
        cause = f"not a readable photo ({', '.join(FORMATS)})" if Path(name).stat().st_size else "empty file"
        raise PhotoError(f"{name}: {cause}") from None
    except Exception as error:  # the decoders raise many types for malformed files
        cause = getattr(error, "strerror", None) or f"cannot be decoded ({summarize_error(error)})"
        raise PhotoError(f"{name}: {cause}") from None


def _convert_array(array: np.ndarray) -> Image.Image:
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[..., 0]
    if not array.size or (array.ndim != 2 and array.shape[2:] not in ((3,), (4,))):
        raise PhotoError(f"an array must be height × width, with 1, 3 or 4 channels last, not {array.shape}")
    return Image.fromarray(convert_to_uint8(array))


def _is_raw_preview(image: Image.Image) -> bool:
    """Whether the first image of a TIFF file is a DNG's, or is marked as a reduced-resolution copy."""
    tags = getattr(image, "tag_v2", {})
    return ExifTags.Base.DNGVersion in tags or tags.get(ExifTags.Base.NewSubfileType) == 1


def _get_exif_transpose(image: Image.Image) -> Image.Transpose | None:
    """The transpose for the EXIF orientation. Pillow transposes TIFF itself; damaged EXIF is ignored."""
    if image.format == "TIFF":
        return None
    try:
        return EXIF_TRANSPOSES.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except (struct.error, SyntaxError, TypeError, ValueError):
        return None


def _get_upright_size(size: tuple[int, int], transpose: Image.Transpose | None) -> tuple[int, int]:
    return (size[1], size[0]) if transpose in AXIS_SWAPPING_TRANSPOSES.values() else size


def _reduce_to_opaque(image: Image.Image, factor: int) -> Image.Image:
    """Downscale by `factor`, as 8-bit RGB on white, or as CMYK, whose colours depend on its profile."""
    if image.mode[0] in "IF":
        image = Image.fromarray(convert_to_uint8(np.asarray(image)))
    if image.mode in ("RGB", "CMYK") and not image.has_transparency_data:
        return image.reduce(factor) if factor > 1 else image
    reduced = Image.new("RGB", (math.ceil(image.width / factor), math.ceil(image.height / factor)))
    strip_height = factor * math.ceil(STRIP_PIXELS / (image.width * factor))
    for top in range(0, image.height, strip_height):
        strip = image.crop((0, top, image.width, min(top + strip_height, image.height)))
        if strip.has_transparency_data:
            strip = Image.alpha_composite(Image.new("RGBA", strip.size, "white"), strip.convert("RGBA"))
        reduced.paste(strip.convert("RGB").reduce(factor), (0, top // factor))
    return reduced
