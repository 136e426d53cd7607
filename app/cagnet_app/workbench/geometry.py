"""Positions of the elements that the templates lay over a photo, in percent of its size."""

from collections.abc import Sequence

import numpy as np
from PIL import ImageFont

from cagnet import Explanation, Photo
from cagnet.io.drawing import lay_out_labels
from cagnet.regions import Box

# In percent of the photo's longer side, as in the style sheet.
LABEL_FONT_SIZE, LABEL_HEIGHT, BADGE_SIZE = 2.05, 3.2, 5.6
# In percent of the photo's width and height: the least distance between graph nodes, and from the border.
NODE_SPACING, NODE_MARGIN = np.array([22, 9]), 4
_FONT = ImageFont.load_default(100)


def format_box_style(box: Box | np.ndarray, photo: Photo) -> str:
    """CSS that positions an element over a box of the photo."""
    x0, y0, x1, y1 = _convert_to_percent(box, photo).ravel()
    return f"left:{x0:.2f}%;top:{y0:.2f}%;width:{x1 - x0:.2f}%;height:{y1 - y0:.2f}%"


def format_crop_style(box: Box, photo: Photo) -> str:
    """CSS that shows a box of the background image, centred in a square."""
    x0, y0, x1, y1 = box
    width, height = max(x1 - x0, 1e-6), max(y1 - y0, 1e-6)
    side = max(width, height)
    x, y = 100 * x0 / max(photo.width - width, 1e-6), 100 * y0 / max(photo.height - height, 1e-6)
    return (
        f"width:{100 * width / side:.1f}%;height:{100 * height / side:.1f}%;"
        f"background-size:{100 * photo.width / width:.1f}% {100 * photo.height / height:.1f}%;"
        f"background-position:{x:.2f}% {y:.2f}%"
    )


def format_label_styles(
    boxes: np.ndarray, captions: Sequence[str], photo: Photo, font_scale: float
) -> list[tuple[str, str]]:
    """CSS for each box's caption, and for the numbered badge that replaces it on a small photo."""
    unit = max(photo.width, photo.height) / 100
    text_widths = (1.07 * LABEL_FONT_SIZE * _FONT.getlength(text) / 100 + 1.2 for text in captions)
    label_sizes = [(font_scale * unit * width, font_scale * unit * LABEL_HEIGHT) for width in text_widths]
    badge_sizes = [(unit * BADGE_SIZE,) * 2] * len(boxes)
    layouts = (
        lay_out_labels(boxes, sizes, photo.width, photo.height) for sizes in (label_sizes, badge_sizes)
    )
    return [
        (format_box_style(label, photo), format_box_style(badge, photo))
        for label, badge in zip(*layouts, strict=True)
    ]


def compute_node_positions(explanation: Explanation, photo: Photo) -> list[list[float]]:
    """The target's node, then each neighbour's: at its box's centre, unless that is near an earlier node,
    and otherwise at the point of the box that is farthest from the earlier nodes."""
    nodes = [_convert_to_percent(explanation.box, photo).mean(axis=0)]
    grid = np.array([(0.5, 0.5), *((x, y) for x in np.linspace(0, 1, 5) for y in np.linspace(0, 1, 5))])
    for neighbour in explanation.neighbours:
        start, end = _convert_to_percent(neighbour.box, photo)
        points = (start + grid * (end - start)).clip(NODE_MARGIN, 100 - NODE_MARGIN)
        distances = np.linalg.norm((points[:, None] - nodes) / NODE_SPACING, axis=-1).min(axis=1)
        nodes.append(points[0 if distances[0] >= 1 else distances.argmax()])
    return np.round(nodes, 2).tolist()


def _convert_to_percent(box: Box | np.ndarray, photo: Photo) -> np.ndarray:
    return 100 * np.reshape(box, (2, 2)) / [photo.width, photo.height]
