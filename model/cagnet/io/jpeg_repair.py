"""Repair a JPEG whose pixel data is complete but whose end-of-image (EOI) marker is missing."""

import hashlib
import io
import re
from itertools import product

from PIL import Image

START_OF_SCAN, END_OF_IMAGE = b"\xff\xda", b"\xff\xd9"
COEFFICIENTS_PER_BLOCK = 64
# Any marker but those that occur in and between scans: byte stuffing, fill, RST0-7, DHT, SOS and DRI.
_FOREIGN_MARKER = re.compile(rb"\xff[^\x00\xff\xd0-\xd7\xc4\xda\xdd]")
_PADDING_LENGTH = 256


def restore_end_marker(content: bytes) -> bytes | None:
    """Return `content` ending in an EOI marker, without any vendor trailer, or None if it is truncated.

    libjpeg fills a truncated image with grey once it sees an EOI marker. So the data is decoded with two
    different paddings: if the pixels are equal, the decoder needed none of the padding.
    """
    with Image.open(stream := io.BytesIO(content), formats=["JPEG"]) as image:
        data_offset, component_count = stream.tell(), len(image.getbands())  # after the first scan header
    marker = _FOREIGN_MARKER.search(content, data_offset)
    scans = content[: marker.start()] if marker else content
    first_scan_offset = content.rfind(START_OF_SCAN, 0, data_offset)
    if _count_complete_coefficients(scans[first_scan_offset:]) < COEFFICIENTS_PER_BLOCK * component_count:
        return None
    try:
        checksums = {
            _hash_pixels(scans + _create_padding(byte) + END_OF_IMAGE) for byte in (b"\x24", b"\xb5")
        }
    except OSError:
        return None
    return scans + END_OF_IMAGE if len(checksums) == 1 else None


def _count_complete_coefficients(scans: bytes) -> int:
    """The (component, coefficient) pairs whose last bit has a scan. A file can end between two scans."""
    complete = set[tuple[int, int]]()
    for scan in scans.split(START_OF_SCAN)[1:]:
        header = scan[: int.from_bytes(scan[:2])]
        if 8 <= len(header) < len(scan):
            first, last, approximation = header[-3:]
            if not approximation & 0x0F:
                complete.update(product(header[3:-3:2], range(first, last + 1)))
    return len(complete)


def _create_padding(byte: bytes) -> bytes:
    """It holds every restart marker, in case the data is truncated at the end of a restart interval."""
    run = byte * _PADDING_LENGTH
    return run + b"".join(bytes([0xFF, marker]) + run for marker in range(0xD0, 0xD8))


def _hash_pixels(content: bytes) -> bytes:
    with Image.open(io.BytesIO(content), formats=["JPEG"]) as image:
        return hashlib.sha256(image.tobytes()).digest()
