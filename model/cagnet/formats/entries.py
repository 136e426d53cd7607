"""What the readers of annotation and prediction formats have in common."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from cagnet.regions import RegionRecord

# x, y, width, height and phrase, as the file has them.
type RawRegion = tuple[Any, Any, Any, Any, Any]


class ImageEntry(NamedTuple):
    """One image of an annotation file."""

    id: str
    file_name: str
    declared_size: tuple[float, float] | None  # the width and height that the boxes refer to
    regions: list[RawRegion]
    labels: Sequence[str] = ()  # each region's class name, where the format has one


def get_declared_size(image: dict[str, Any]) -> tuple[float, float] | None:
    """Exporters write nothing, null, -1, 0 or 1 for a size that they do not know."""
    with suppress(KeyError, TypeError, ValueError):
        width, height = float(image["width"]), float(image["height"])
        if width > 1 and height > 1:
            return width, height
    return None


def normalize_id(raw_id: Any) -> str:
    """Some programs write every number as a float."""
    return str(int(raw_id) if isinstance(raw_id, float) and raw_id.is_integer() else raw_id)


def parse_xywh_region(xywh: Any, origin: int, score: float, caption: str) -> RegionRecord:
    try:
        x, y, width, height = map(float, xywh)
    except (TypeError, ValueError):
        raise ValueError(f"a box is four numbers, not {xywh!r:.60}") from None
    x, y = x - origin, y - origin
    return RegionRecord(box=(x, y, x + width, y + height), score=score, caption=caption)
