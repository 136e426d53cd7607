"""DenseCap's `results.json`, whose boxes are 1-based."""

from typing import Any

from cagnet.formats.entries import parse_xywh_region
from cagnet.regions import PhotoRecord


def parse_densecap_result(entry: dict[str, Any]) -> PhotoRecord:
    columns = zip(entry["boxes"], entry["scores"], entry["captions"], strict=True)
    regions = [parse_xywh_region(box, 1, score, caption) for box, score, caption in columns]
    return PhotoRecord(file=entry["img_name"], regions=regions)
