"""COCO's detection layout, with a `caption` for each annotation as in GRiT."""

import logging
from collections import defaultdict
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import Any

from cagnet.formats.entries import ImageEntry, RawRegion, get_declared_size, normalize_id
from cagnet.formats.jsonl import write_json_array
from cagnet.formats.record_files import RecordFile
from cagnet.io.json_stream import stream_json
from cagnet.regions import DETECTED

GRIT_CLASS_NAME = "object"  # the one placeholder category of a file that has only captions
logger = logging.getLogger(__name__)


def read_coco(path: Path) -> Iterator[ImageEntry]:
    """The phrase of an annotation without a caption is its class name, or None for a crowd."""
    class_names = {
        normalize_id(category.get("id")): str(category.get("name") or "").replace("_", " ")
        for category in stream_json(path, "categories.item")
    }
    if set(class_names.values()) == {GRIT_CLASS_NAME}:
        class_names.clear()
    regions, labels = defaultdict[str, list[RawRegion]](list), defaultdict[str, list[str]](list)
    for annotation in stream_json(path, "annotations.item"):
        box, image_id = annotation.get("bbox") or [], normalize_id(annotation["image_id"])
        x, y, width, height = box if len(box) == 4 else (None,) * 4
        class_name = class_names.get(normalize_id(annotation.get("category_id")), "")
        attributes = annotation.get("attributes")  # where CVAT keeps a text
        caption = annotation.get("caption") or (isinstance(attributes, dict) and attributes.get("caption"))
        regions[image_id].append(
            (x, y, width, height, caption or (None if annotation.get("iscrowd") else class_name or None))
        )
        labels[image_id].append(class_name)
    for image in stream_json(path, "images.item"):
        image_id = normalize_id(image["id"])
        yield ImageEntry(
            image_id,
            str(image["file_name"]),
            get_declared_size(image),
            regions.pop(image_id, []),
            labels.pop(image_id, []),
        )
    if orphan_count := sum(map(len, regions.values())):
        message = "%s: %s regions dropped for a photo that is not under `images`"
        logger.warning(message, path, f"{orphan_count:,}")


def write_coco(records: RecordFile, path: Path) -> None:
    """Ids start at 1. `records` is iterated once for the images and once for the annotations."""
    categories = (
        {"id": number, "name": name, "supercategory": ""}
        for number, name in enumerate(records.class_names, 1)
    )
    images = (
        {"id": number, "file_name": relative_path.as_posix(), "width": record.width, "height": record.height}
        for number, (record, relative_path) in enumerate(records, 1)
    )
    arrays = {"categories": categories, "images": images, "annotations": _generate_annotations(records)}
    with path.open("w", encoding="utf-8") as file:
        file.write('{"info": {"description": "Model-labelled by cagnet"}, "licenses": []')
        for key, items in arrays.items():
            file.write(f', "{key}": ')
            write_json_array(file, items)
        file.write("}\n")


def _generate_annotations(records: RecordFile) -> Iterator[dict[str, Any]]:
    annotation_ids = count(1)
    for image_id, (record, _) in enumerate(records, 1):
        for region in record.regions:
            x0, y0, x1, y1 = region.box
            width, height = round(x1 - x0, 2), round(y1 - y0, 2)
            yield {
                "id": next(annotation_ids),
                "image_id": image_id,
                "category_id": records.class_indices[region.label] + 1,
                "bbox": [x0, y0, width, height],
                "area": round(width * height, 2),
                "segmentation": [],
                "iscrowd": 0,
                "caption": region.caption,
            } | ({"score": region.score} if region.source == DETECTED else {"source": region.source})
