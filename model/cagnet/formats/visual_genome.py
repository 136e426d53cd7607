"""Visual Genome's layout, v1.0 and v1.2: `region_descriptions.json` and `image_data.json`."""

import json
from collections.abc import Iterable, Iterator
from itertools import count
from operator import itemgetter
from pathlib import Path

from cagnet.formats.entries import ImageEntry, get_declared_size, normalize_id
from cagnet.io.files import write_text
from cagnet.io.json_stream import stream_json

REGION_KEYS = ("x", "y", "width", "height", "phrase")


def read_visual_genome(path: Path) -> Iterator[ImageEntry]:
    metadata_path = path.with_name("image_data.json")
    images = stream_json(metadata_path, "item") if metadata_path.exists() else ()
    sizes = {
        normalize_id(image.get("id", image.get("image_id"))): get_declared_size(image) for image in images
    }
    for photo in stream_json(path, "item"):
        image_id = normalize_id(photo["id"] if "id" in photo else photo["image_id"])
        regions = list(map(itemgetter(*REGION_KEYS), photo["regions"]))
        yield ImageEntry(image_id, image_id, sizes.get(image_id), regions)


def write_visual_genome(directory: Path, entries: Iterable[ImageEntry], **image_fields: str) -> int:
    """Write entries that have a declared size, adding `image_fields` to each. Returns the region count."""
    descriptions, sizes, region_ids = [], [], count(1)
    for entry in entries:
        image_id = int(entry.id) if entry.id.isdecimal() and str(int(entry.id)) == entry.id else entry.id
        regions = [
            {"region_id": next(region_ids), "image_id": image_id}
            | dict(zip(REGION_KEYS, region, strict=True))
            for region in entry.regions
        ]
        descriptions.append({"id": image_id, **image_fields, "regions": regions})
        sizes.append(
            {"image_id": image_id} | dict(zip(("width", "height"), entry.declared_size or (), strict=True))
        )
    write_text(directory / "image_data.json", json.dumps(sizes))
    write_text(directory / "region_descriptions.json", json.dumps(descriptions))
    return next(region_ids) - 1
