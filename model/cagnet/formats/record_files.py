"""A JSON Lines file as the input of a conversion: validated once, then streamed to a writer."""

import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from cagnet.errors import CagnetError, format_names
from cagnet.formats.jsonl import read_records
from cagnet.io.input_boxes import NORMALIZED_HINT, clip_input_boxes, compute_normalized_mask
from cagnet.language.taxonomy import load_builtin_taxonomy
from cagnet.language.templates import get_subject_text
from cagnet.language.tokens import normalize_phrase
from cagnet.regions import Box, PhotoRecord, Regions

DEFAULT_LABEL = "object"  # of a region with neither a label nor a caption


class RecordEntry(NamedTuple):
    record: PhotoRecord  # it has a size, keywords, alt text, labels, and boxes within the photo
    relative_path: Path  # of the photo, under `RecordFile.image_root`


class RecordFile:
    """The constructor validates every record, so that a writer does not start on a malformed file."""

    def __init__(self, path: Path, image_root: Path | None = None, class_names: Sequence[str] = ()) -> None:
        if not path.is_file():  # a pipe cannot be read twice
            raise CagnetError(f"{path} is not an existing regular file")
        self.path = path
        line_numbers, labels = dict[Path, int](), set[str]()
        for line_number, record in self._read_completed_records():
            first_line_number = line_numbers.setdefault(get_absolute_path(record.file), line_number)
            if first_line_number != line_number:
                raise CagnetError(
                    f"{path}: lines {first_line_number} and {line_number} are both {record.file}"
                )
            labels.update(region.label for region in record.regions)
        if not line_numbers:
            raise CagnetError(f"{path} has no records")
        self.photo_count = len(line_numbers)
        self.image_root = get_absolute_path(image_root) if image_root else find_common_directory(line_numbers)
        if outside := [photo for photo in line_numbers if self.image_root not in photo.parents]:
            raise CagnetError(f"--images {image_root} does not contain {format_names(outside)}")
        self.class_names = list(dict.fromkeys(class_names)) or sorted(labels)
        self.class_indices = _index_labels(labels, self.class_names)  # by label

    def __iter__(self) -> Iterator[RecordEntry]:
        for _, record in self._read_completed_records():
            yield RecordEntry(record, get_absolute_path(record.file).relative_to(self.image_root))

    def _read_completed_records(self) -> Iterator[tuple[int, PhotoRecord]]:
        for line_number, record in read_records(self.path, PhotoRecord):
            try:
                _complete_record(record)
            except CagnetError as error:
                raise CagnetError(f"{self.path}, line {line_number}: {error}") from None
            yield line_number, record


def _complete_record(record: PhotoRecord) -> None:
    """Clip the boxes in place, and derive the keys that the records of version 0.1.0 lack."""
    if not Path(record.file).name or "\0" in record.file:
        raise CagnetError(f"file must be the path of a photo, not {record.file!r}")
    if min(record.width, record.height) < 1:
        raise CagnetError(f"{record.file} needs a positive width and height")
    boxes = Regions.from_record(record).boxes
    if len(boxes) and min(record.width, record.height) > 1 and compute_normalized_mask(boxes).all():
        raise CagnetError(f"the boxes have {NORMALIZED_HINT}")
    clipped_boxes = clip_input_boxes(boxes, record.width, record.height).tolist()
    for region, box in zip(record.regions, clipped_boxes, strict=True):
        region.box = tuple(box)
        region.label = " ".join(region.label.split()) or derive_label(region.caption)
    for key in {"keywords", "alt_text"} - record.model_fields_set:
        setattr(record, key, getattr(Regions.from_record(record), key))


def derive_label(caption: str) -> str:
    """The caption's subject, in the taxonomy's singular form if it has one: "dog" for "Two dogs running"."""
    taxonomy = load_builtin_taxonomy()
    subject = get_subject_text(normalize_phrase(caption), taxonomy)
    noun_index = taxonomy.find_noun(subject)
    return (subject or DEFAULT_LABEL) if noun_index is None else taxonomy.get_label(noun_index)


def _index_labels(labels: set[str], class_names: list[str]) -> dict[str, int]:
    """Each label's index in `class_names`, by equal text or else by equal noun, as "dog" and "Dogs" have."""
    indices = {name: index for index, name in enumerate(class_names)}
    for label in labels - indices.keys():
        class_keys = list(map(_create_name_key, class_names))
        if (key := _create_name_key(label)) in class_keys:
            indices[label] = class_keys.index(key)
    if missing := sorted(labels - indices.keys()):
        raise CagnetError(
            f"--names lacks {format_names(missing)}: add them, or caption with the same --names"
        )
    return indices


def _create_name_key(name: str) -> int | str:
    """The index of the name's noun, or its normalised text if only fine-tuned weights know it."""
    text = normalize_phrase(name.replace("_", " ").replace("-", " "))
    noun_index = load_builtin_taxonomy().find_noun(text)
    return text if noun_index is None else noun_index


def convert_to_normalized_cxcywh(box: Box, width: int, height: int) -> Box:
    x0, y0, x1, y1 = box
    return (x0 + x1) / 2 / width, (y0 + y1) / 2 / height, (x1 - x0) / width, (y1 - y0) / height


def get_absolute_path(path: str | Path) -> Path:
    """Unlike `Path.resolve`, this keeps symlinks."""
    return Path(os.path.normpath(Path(path).absolute()))


def find_common_directory(photos: Iterable[Path]) -> Path:
    return Path(os.path.commonpath({get_absolute_path(path).parent for path in photos}))
