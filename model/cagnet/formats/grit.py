"""GRiT's results: one entry for each region."""

from typing import Any

from cagnet.formats.entries import normalize_id, parse_xywh_region
from cagnet.regions import RegionRecord


def parse_grit_result(entry: dict[str, Any]) -> tuple[str, RegionRecord]:
    """The image id and the region."""
    caption = entry["object_descriptions"]
    caption = caption[0] if isinstance(caption, list) else caption
    return normalize_id(entry["image_id"]), parse_xywh_region(entry["bbox"], 0, entry["score"], caption)
