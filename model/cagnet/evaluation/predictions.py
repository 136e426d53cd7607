"""Read predictions: our JSON Lines, DenseCap's `results.json`, or GRiT's results."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from cagnet.data.annotations import AnnotatedPhoto
from cagnet.errors import CagnetError, format_names, summarize_error
from cagnet.evaluation.photo_matching import match_by_id, match_by_path
from cagnet.formats.densecap import parse_densecap_result
from cagnet.formats.grit import parse_grit_result
from cagnet.formats.jsonl import parse_json_values
from cagnet.io.files import read_text
from cagnet.io.input_boxes import NORMALIZED_HINT, compute_normalized_mask, describe_shape_mismatch
from cagnet.io.json_files import DepthChecker
from cagnet.regions import PhotoRecord, Regions

# DenseCap and GRiT write boxes for the photo scaled to this longer side.
PEER_SIDE = 720
logger = logging.getLogger(__name__)


class _Entry(NamedTuple):
    record: PhotoRecord  # in GRiT's format, `record.file` is the image id
    format: Literal["cagnet", "densecap", "grit"]


def read_predictions(path: Path, photos: Sequence[AnnotatedPhoto]) -> list[Regions]:
    """Each photo's predictions, in its own pixels. Entries are matched by path, or GRiT's by image id."""
    entries = _read_entries(path)
    is_grit = {entry.format == "grit" for entry in entries}
    if len(is_grit) > 1:
        raise CagnetError(f"{path} mixes entries that have an image_id with entries that have a file name")
    try:
        match = match_by_id if True in is_grit else match_by_path
        entry_indices = match([entry.record.file for entry in entries], photos)
    except CagnetError as error:
        raise CagnetError(f"{path}: {error}") from None
    if not entry_indices:
        raise CagnetError(f"{path} names none of the photos, such as {photos[0].path.name}")
    masks = [
        compute_normalized_mask(Regions.from_record(entries[i].record).boxes) for i in entry_indices.values()
    ]
    if any(mask.size for mask in masks) and all(mask.all() for mask in masks):
        raise CagnetError(f"{path}: the boxes have {NORMALIZED_HINT}")

    no_entry = _Entry(PhotoRecord(file="", regions=[]), "cagnet")
    predictions = [
        _scale_to_photo(entries[entry_indices[index]] if index in entry_indices else no_entry, photo)
        for index, photo in enumerate(photos)
    ]
    if missing := [photo.path for index, photo in enumerate(photos) if index not in entry_indices]:
        message = "%d of %d photos have no predictions; their regions count as missed: %s"
        logger.warning(message, len(missing), len(photos), format_names(missing))
    if unused_count := len(entries) - len(set(entry_indices.values())):
        logger.warning("%d entries are for photos outside the split, and are left out", unused_count)
    if empty_count := sum(
        (regions.boxes[:, 2:] <= regions.boxes[:, :2]).any(axis=1).sum() for regions in predictions
    ):
        logger.warning("%d boxes have no area, and count as false; cagnet's are x0, y0, x1, y1", empty_count)
    return predictions


def _scale_to_photo(entry: _Entry, photo: AnnotatedPhoto) -> Regions:
    regions = Regions.from_record(record := entry.record)
    if entry.format != "cagnet":
        regions.boxes[:] *= max(photo.width, photo.height) / PEER_SIDE
    elif record.width > 0 and record.height > 0:  # captioned from a copy of another size
        if mismatch := describe_shape_mismatch((record.width, record.height), (photo.width, photo.height)):
            logger.warning("The boxes of %s are stretched to fit: it is %s", record.file, mismatch)
        regions.boxes[:] *= [photo.width / record.width, photo.height / record.height] * 2
    return regions


def _read_entries(path: Path) -> list[_Entry]:
    text = read_text(path)
    DepthChecker(path).check(text.encode())
    entries: list[_Entry] = []
    try:
        entries.extend(_parse_entries(text))
    except (ValueError, KeyError, TypeError, IndexError, AttributeError, OverflowError) as error:
        cause = f"an entry lacks {error}" if isinstance(error, KeyError) else summarize_error(error)
        where = f" after photo {entries[-1].record.file}" if entries else ""
        raise CagnetError(f"{path} does not hold predictions{where}: {cause}") from None
    return entries


def _parse_entries(text: str) -> Iterator[_Entry]:
    regions_by_id = defaultdict(list)
    for value in parse_json_values(text):
        for entry in value if isinstance(value, list) else value.get("results", [value]):
            if "img_name" in entry:
                yield _Entry(parse_densecap_result(entry), "densecap")
            elif "image_id" in entry:
                image_id, region = parse_grit_result(entry)
                regions_by_id[image_id].append(region)
            else:
                yield _Entry(PhotoRecord.model_validate(entry), "cagnet")
    for image_id, regions in regions_by_id.items():
        yield _Entry(PhotoRecord(file=image_id, regions=regions), "grit")
