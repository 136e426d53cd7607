"""Boxes and captions over a photo, in matching colours (CAG-Net, Figure 8)."""

from collections.abc import Sequence
from itertools import cycle

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from cagnet.io.images import Photo, PhotoSource, load_photo
from cagnet.regions import Regions

# Light hues that stay apart for colour-blind readers; black text is legible on each.
PALETTE = ("#56b4e9", "#e69f00", "#3ecf9b", "#f0e442", "#e39cc4", "#ff8a54", "#b4a7ff", "#e8e8e8")
VARIANT_COLOURS = {
    "L": "#56b4e9",
    "L+G": "#ff8a54",
    "L+G+N": "#f0c33c",
    "CAG-Net": "#3ecf9b",
    "FCLN": "#9aa3b2",
    "T-LSTM": "#e39cc4",
    "MHRN": "#9d8cff",
}
# A smaller photo is enlarged, so that its labels can be read.
MIN_SIDE = 900
MAX_SIDE = 65_000  # a JPEG can be no longer


def lay_out_labels(
    boxes: np.ndarray, sizes: Sequence[tuple[float, float]], width: float, height: float
) -> np.ndarray:
    """Each label's x0, y0, x1, y1: inside the image, at its box's edge, and clear of earlier labels."""
    label_boxes = np.zeros((len(boxes), 4))
    for row, ((x0, y0, x1, y1), (label_width, label_height)) in enumerate(zip(boxes, sizes, strict=True)):
        near_top = [y0 + step * label_height for step in (1, -2, 2, -3, 3, -4, 4, 5, -5, 6, -6)]
        tops = [y0 - label_height if y0 >= label_height else y0, y0, y1 - label_height, y1, *near_top]
        corners = np.array([(left, top) for top in tops for left in (x0, x1 - label_width)])
        corners = corners.clip(0, [max(width - label_width, 0), max(height - label_height, 0)])
        candidates = np.hstack([corners, corners + np.array([label_width, label_height])])[:, None]
        overlap_sizes = np.minimum(candidates[..., 2:], label_boxes[:row, 2:]) - np.maximum(
            candidates[..., :2], label_boxes[:row, :2]
        )
        label_boxes[row] = candidates[overlap_sizes.clip(0).prod(axis=-1).sum(axis=-1).round(3).argmin(), 0]
    return label_boxes


def draw(photo: PhotoSource | Photo, regions: Regions) -> Image.Image:
    """A new image of the upright photo with the regions on it."""
    photo = load_photo(photo, full_size=True)
    scale = np.clip(max(photo.image.size), MIN_SIDE, MAX_SIDE) / max(photo.image.size)
    image = photo.image.resize([max(1, round(side * scale)) for side in photo.image.size])
    boxes = regions.boxes * np.tile([image.width / photo.width, image.height / photo.height], 2)
    unit = max(image.size) / 450
    font, canvas = ImageFont.load_default(8.5 * unit), ImageDraw.Draw(image)
    sizes = [(font.getlength(caption) + 5 * unit, 12 * unit) for caption in regions.captions]
    for box, colour in zip(boxes.tolist(), cycle(PALETTE)):
        canvas.rectangle(box, outline=colour, width=round(1.4 * unit))
    labels = lay_out_labels(boxes, sizes, *image.size).tolist()
    for label, caption, colour in reversed(list(zip(labels, regions.captions, cycle(PALETTE)))):
        canvas.rectangle(label, fill=colour)
        canvas.text((label[0] + 2.5 * unit, label[1] + 6 * unit), caption, "black", font, anchor="lm")
    return image
