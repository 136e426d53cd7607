"""Input boxes for each photo, from a COCO file or from our JSON Lines."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from cagnet.errors import CagnetError, summarize_error
from cagnet.formats.coco import read_coco
from cagnet.formats.jsonl import is_jsonl, read_jsonl
from cagnet.io.input_boxes import clip_input_boxes, describe_shape_mismatch, validate_input_boxes


class InputBoxes(NamedTuple):
    boxes: list[list[float]]  # x0, y0, x1, y1
    declared_size: tuple[float, float] | None = None  # the width and height that the boxes refer to

    def scale_to_photo(self, width: int, height: int) -> np.ndarray:
        """(N, 4) validated boxes in the pixels of a photo of this size, and clipped to it."""
        boxes = validate_input_boxes(self.boxes)
        if self.declared_size:
            if mismatch := describe_shape_mismatch(self.declared_size, (width, height)):
                raise CagnetError(mismatch)
            boxes *= np.tile(np.divide((width, height), self.declared_size), 2)
        return clip_input_boxes(boxes, width, height)


def read_box_file(path: Path) -> list[tuple[str, InputBoxes]]:
    """Each entry's file name and boxes, in the file's order. The format is detected from the content."""
    if not path.is_file():  # a pipe cannot be read twice
        raise CagnetError(f"--boxes needs an existing regular file, not {path}")
    if not (entries := _read_boxes(path)):
        raise CagnetError(f"{path} has neither COCO's `images` nor records with `file` and `regions`")
    return entries


def _read_boxes(path: Path) -> list[tuple[str, InputBoxes]]:
    entries = []
    try:
        for image in read_jsonl(path) if is_jsonl(path) else read_coco(path):
            # A missing number becomes NaN, which fails validation for this photo alone.
            boxes = np.array([region[:4] for region in image.regions], dtype=np.float64).reshape(-1, 4)
            boxes[:, 2:] += boxes[:, :2]
            entries.append((image.file_name, InputBoxes(boxes.tolist(), image.declared_size)))
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        cause = f"an entry lacks {error}" if isinstance(error, KeyError) else summarize_error(error)
        raise CagnetError(f"{path} is not a COCO file with boxes: {cause}") from None
    return entries
