"""Damaged and unusual image files."""

import io
import struct
import subprocess
import sys
import zlib

import numpy as np
import pytest
from PIL import Image, PngImagePlugin

from cagnet import CagnetError
from cagnet.io.images import load_photo, read_photo_size
from support import EXAMPLES

JPEG_OPTIONS = [{}, {"progressive": True}, {"restart_marker_blocks": 2}, {"optimize": True}]


@pytest.fixture(scope="module")
def image():
    return Image.open(EXAMPLES / "coffee.jpg").resize((96, 64))


def load_pixels(source):
    return np.asarray(load_photo(source).image).astype(int)


def encode_jpeg(image, **options):
    image.save(buffer := io.BytesIO(), "JPEG", **options)
    return buffer.getvalue()


def write_rgb16_png(path, pixels):
    """Pillow cannot write this format."""
    header = struct.pack(">IIBBBBB", pixels.shape[1], pixels.shape[0], 16, 2, 0, 0, 0)
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in pixels)
    with path.open("wb") as file:
        file.write(b"\x89PNG\r\n\x1a\n")
        for chunk_type, data in ((b"IHDR", header), (b"IDAT", zlib.compress(rows)), (b"IEND", b"")):
            PngImagePlugin.putchunk(file, chunk_type, data)


@pytest.mark.parametrize("name", ["DSC_7.NEF", "a.3FR", "a.IIQ", "a.THM", "renamed.tif"])
def test_a_raw_file_is_named_and_its_thumbnail_is_not_used(tmp_path, image, name):
    image.save(tmp_path / name, "TIFF", tiffinfo={254: 1} if name == "renamed.tif" else {})
    with pytest.raises(CagnetError, match=f"{name}: a camera raw file"):
        load_photo(tmp_path / name)


@pytest.mark.filterwarnings("ignore:.*EXIF")
@pytest.mark.parametrize("suffix", ["jpg", "png", "webp"])
@pytest.mark.parametrize("exif", [b"Exif\0\0II*\0", b"Exif\0\0not a TIFF header", b"Exif\0\0II*\0\xff\0\0\0"])
def test_damaged_exif_is_ignored(tmp_path, image, suffix, exif):
    image.save(clean := tmp_path / f"clean.{suffix}")
    image.save(damaged := tmp_path / f"damaged.{suffix}", exif=exif, dpi=(72, 72))
    assert read_photo_size(damaged) == image.size and (load_pixels(damaged) == load_pixels(clean)).all()


def test_large_png_metadata_is_accepted(tmp_path, image):
    metadata = PngImagePlugin.PngInfo()
    metadata.add_text("history", "x" * 5_000_000, zip=True)
    image.save(tmp_path / "a.png", pnginfo=metadata)
    assert (load_pixels(tmp_path / "a.png") == np.asarray(image)).all()


@pytest.mark.parametrize("options", JPEG_OPTIONS)
@pytest.mark.parametrize("trailer", [b"", b"\0\0\x01\x0aMotion_Panorama\xff\x10\xff\xd8video"])
def test_a_jpeg_without_its_end_marker_is_read(tmp_path, image, options, trailer):
    content = encode_jpeg(image, **options)
    (tmp_path / "a.jpg").write_bytes(content[:-2] + trailer)
    assert (load_pixels(tmp_path / "a.jpg") == np.asarray(Image.open(io.BytesIO(content)))).all()


@pytest.mark.parametrize("options", JPEG_OPTIONS)
def test_a_jpeg_truncated_at_any_offset_is_refused(tmp_path, image, options):
    content, accepted_lengths = encode_jpeg(image, **options), []
    for length in range(len(content) - 8):
        (tmp_path / "a.jpg").write_bytes(content[:length])
        try:
            load_photo(tmp_path / "a.jpg")
            accepted_lengths.append(length)
        except CagnetError:
            continue
    assert accepted_lengths == []


@pytest.mark.parametrize("bits", [10, 12, 14, 16])
def test_fewer_bits_in_a_16_bit_file_equal_the_8_bit_copy(tmp_path, image, bits):
    scale, grey = (2**bits - 1) / 255, image.convert("L")
    for suffix in ("png", "tiff"):
        Image.fromarray((np.asarray(grey) * scale).round().astype(np.uint16)).save(tmp_path / f"a.{suffix}")
        assert (load_pixels(tmp_path / f"a.{suffix}") == load_pixels(grey)).all()
    write_rgb16_png(tmp_path / "rgb.png", (np.asarray(image) * scale).round())
    assert (load_pixels(tmp_path / "rgb.png") == np.asarray(image)).all()


def test_floats_slightly_out_of_range_are_clipped(image):
    floats, expected = np.asarray(image) / 255, np.array(image)
    floats[0, 0], expected[0, 0] = (1.05, -0.02, 1), (255, 0, 255)
    assert (load_pixels(floats) == expected).all()


@pytest.mark.skipif(sys.platform != "linux", reason="reads peak memory from /proc")
def test_a_large_transparent_image_is_flattened_without_a_full_size_copy(tmp_path):
    side = 6000
    Image.new("RGBA", (side, side), (255, 0, 0, 128)).save(path := tmp_path / "a.png", compress_level=1)
    script = f"""
import psutil
from cagnet.io.images import load_photo
before = psutil.Process().memory_info().rss
colours = load_photo({str(path)!r}).image.getcolors()
peak = next(line for line in open("/proc/self/status") if line.startswith("VmHWM"))
print(int(peak.split()[1]) * 1024 - before, colours)
"""
    growth, colours = subprocess.check_output([sys.executable, "-c", script], text=True).split(maxsplit=1)
    assert int(growth) < 2 * 4 * side**2 and colours.strip() == "[(562500, (255, 127, 127))]"
