"""XMP sidecars with keywords, a description, IPTC alt text and Metadata Working Group (MWG) regions."""

import logging
import os
import struct
from pathlib import Path
from xml.etree.ElementTree import Element

from PIL import ExifTags, Image

from cagnet.errors import CagnetError
from cagnet.formats.record_files import RecordFile, convert_to_normalized_cxcywh, get_absolute_path
from cagnet.formats.xml_elements import create_element, serialize_xml
from cagnet.io.files import compute_digest, write_atomically
from cagnet.io.images import read_photo_size
from cagnet.io.input_boxes import describe_shape_mismatch
from cagnet.regions import Box, PhotoRecord

NAMESPACES = {
    "xmlns:dc": "http://purl.org/dc/elements/1.1/",
    "xmlns:Iptc4xmpCore": "http://iptc.org/std/Iptc4xmpCore/1.0/xmlns/",
    "xmlns:mwg-rs": "http://www.metadataworkinggroup.com/schemas/regions/",
    "xmlns:stArea": "http://ns.adobe.com/xmp/sType/Area#",
    "xmlns:stDim": "http://ns.adobe.com/xap/1.0/sType/Dimensions#",
}
RDF_NAMESPACE = {"xmlns:rdf": "http://www.w3.org/1999/02/22-rdf-syntax-ns#"}
STRUCTURE = {"rdf:parseType": "Resource"}
CHECKSUM_PREFIX = b"<!-- cagnet checksum "
# The EXIF orientations for which the upright frame is flipped in x, flipped in y, and then transposed
# to give the stored frame.
X_FLIPPED, Y_FLIPPED, TRANSPOSED = (2, 3, 6, 7), (3, 4, 7, 8), (5, 6, 7, 8)
logger = logging.getLogger(__name__)


def write_sidecars(records: RecordFile, output_directory: Path) -> int:
    """Write `NAME.jpg.xmp` for each photo, beside it if it is under `output_directory`.

    Returns the count of photos that were skipped, each with a warning.
    """
    is_in_place = any(
        root.is_relative_to(directory)
        for root, directory in [
            (records.image_root, get_absolute_path(output_directory)),
            (records.image_root.resolve(), output_directory.resolve()),
        ]
    )
    failure_count = 0
    for record, relative_path in records:
        photo_path = Path(record.file) if is_in_place else output_directory / relative_path
        try:
            _write_sidecar(record, photo_path.with_name(f"{photo_path.name}.xmp"))
        except (CagnetError, OSError) as error:
            logger.warning("Skipped %s", error)
            failure_count += 1
    return failure_count


def _write_sidecar(record: PhotoRecord, path: Path) -> None:
    size = read_photo_size(Path(record.file))
    if mismatch := describe_shape_mismatch((record.width, record.height), size):
        raise CagnetError(f"{record.file}: {mismatch}")
    if os.path.lexists(path) and not _has_valid_checksum(path):
        raise CagnetError(f"{path}: another program wrote or modified it")
    packet = serialize_xml(_create_packet(record, size, _read_orientation(Path(record.file))))
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(_append_checksum(packet.encode()))


def _append_checksum(packet: bytes) -> bytes:
    """An editor preserves a property such as `xmp:CreatorTool`, so only a checksum proves authorship."""
    return packet + CHECKSUM_PREFIX + compute_digest(packet).encode() + b" -->\n"


def _has_valid_checksum(path: Path) -> bool:
    if not path.is_file():
        return False
    content = path.read_bytes()
    return content == _append_checksum(content.rpartition(CHECKSUM_PREFIX)[0])


def _read_orientation(path: Path) -> int:
    """The EXIF orientation that `load_photo` applies. pillow-heif moves it to `info`."""
    with Image.open(path) as image:
        try:
            return image.info.get("original_orientation") or image.getexif().get(ExifTags.Base.Orientation, 1)
        except (struct.error, SyntaxError, TypeError, ValueError):
            return 1


def _convert_to_stored_frame(normalized_cxcywh: Box, orientation: int) -> Box:
    """MWG 2.0, section 5.9: regions refer to the stored image, before the EXIF orientation is applied."""
    x, y, width, height = normalized_cxcywh
    x, y = 1 - x if orientation in X_FLIPPED else x, 1 - y if orientation in Y_FLIPPED else y
    return (y, x, height, width) if orientation in TRANSPOSED else (x, y, width, height)


def _create_packet(record: PhotoRecord, upright_size: tuple[int, int], orientation: int) -> Element:
    description = create_element("rdf:Description", attributes={"rdf:about": ""} | NAMESPACES)
    if record.keywords:
        keywords = (create_element("rdf:li", text=keyword) for keyword in record.keywords)
        description.append(create_element("dc:subject", create_element("rdf:Bag", *keywords)))
    if record.alt_text:
        for tag in ("dc:description", "Iptc4xmpCore:AltTextAccessibility"):
            item = create_element("rdf:li", attributes={"xml:lang": "x-default"}, text=record.alt_text)
            description.append(create_element(tag, create_element("rdf:Alt", item)))
    if record.regions:
        description.append(_create_regions(record, upright_size, orientation))
    rdf = create_element("rdf:RDF", description, attributes=RDF_NAMESPACE)
    return create_element("x:xmpmeta", rdf, attributes={"xmlns:x": "adobe:ns:meta/", "x:xmptk": "cagnet"})


def _create_regions(record: PhotoRecord, upright_size: tuple[int, int], orientation: int) -> Element:
    """A region has no `mwg-rs:Type`, so that no reader takes its label for the name of a face."""
    region_list = create_element("rdf:Bag")
    for region in record.regions:
        upright_box = convert_to_normalized_cxcywh(region.box, record.width, record.height)
        stored_box = _convert_to_stored_frame(upright_box, orientation)
        area = {f"stArea:{key}": f"{value:.6f}" for key, value in zip("xywh", stored_box, strict=True)}
        fields = (
            create_element("mwg-rs:Area", attributes=area | {"stArea:unit": "normalized"}),
            create_element("mwg-rs:Name", text=region.label),
            create_element("mwg-rs:Description", text=region.caption),
        )
        region_list.append(create_element("rdf:li", *fields, attributes=STRUCTURE))
    width, height = upright_size[::-1] if orientation in TRANSPOSED else upright_size
    dimensions = {"stDim:w": width, "stDim:h": height, "stDim:unit": "pixel"}
    return create_element(
        "mwg-rs:Regions",
        create_element("mwg-rs:AppliedToDimensions", attributes=dimensions),
        create_element("mwg-rs:RegionList", region_list),
        attributes=STRUCTURE,
    )
