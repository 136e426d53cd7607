"""A random view of a training photo: mirrored or not, zoomed in or out, and blurred or not."""

from typing import NamedTuple

import numpy as np
from PIL import Image

from cagnet.data.annotations import AnnotatedPhoto

UNZOOMED_FRACTION = 0.3  # of the views, which are not zoomed
ZOOM_RANGE = (0.55, 1.35)  # of a view's side, as fractions of the photo's
MAX_STRETCH = 1.2
# A region is kept if this fraction of its area is visible.
MIN_VISIBLE_FRACTION = 0.4
# This fraction of the views is downscaled, so that sharpness does not identify the data set.
BLURRED_FRACTION, BLURRED_SIDES = 0.3, (150, 260)


class View(NamedTuple):
    start: np.ndarray  # (2,): its left and top, as fractions of the photo
    span: np.ndarray  # (2,): its width and height, likewise
    mirrored: bool
    detail: int  # the side that it is reduced to, or 0

    @classmethod
    def sample(cls, rng: np.random.Generator) -> "View":
        zoom, stretch = rng.uniform(*np.log(ZOOM_RANGE)), rng.uniform(-1, 1) * np.log(MAX_STRETCH) / 2
        span = np.exp([zoom + stretch, zoom - stretch]) if rng.random() > UNZOOMED_FRACTION else np.ones(2)
        start, mirrored = rng.random(2) * (1 - span), rng.random() < 0.5
        detail = int(rng.integers(*BLURRED_SIDES)) if rng.random() < BLURRED_FRACTION else 0
        return cls(start, span, mirrored, detail)

    def transform_image(self, image: Image.Image) -> Image.Image:
        (left, top), size = (np.round(part * image.size).astype(int).tolist() for part in self[:2])
        canvas = Image.new("RGB", (max(size[0], 1), max(size[1], 1)), "gray")
        canvas.paste(image, (-left, -top))
        if 0 < self.detail < max(canvas.size):
            canvas = canvas.resize((self.detail, self.detail))
        return canvas.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if self.mirrored else canvas

    def transform_annotations(self, photo: AnnotatedPhoto) -> AnnotatedPhoto:
        """The visible regions, scaled as if the view were stretched to the photo's size."""
        size = np.array([photo.width, photo.height])
        corners = (photo.boxes.reshape(-1, 2, 2) / size - self.start) / self.span
        clipped = corners.clip(0, 1)
        keep_mask = np.diff(clipped, axis=1).prod(axis=(1, 2)) >= MIN_VISIBLE_FRACTION * np.diff(
            corners, axis=1
        ).prod(axis=(1, 2))
        if self.mirrored:
            clipped[..., 0] = 1 - clipped[:, ::-1, 0]
        phrases = [self._mirror_phrase(photo.phrases[row]) for row in np.flatnonzero(keep_mask)]
        return photo._replace(boxes=(clipped[keep_mask] * size).reshape(-1, 4), phrases=phrases, labels=())

    def _mirror_phrase(self, phrase: str) -> str:
        swapped = {"left": "right", "right": "left"} if self.mirrored else {}
        return " ".join(swapped.get(word, word) for word in phrase.split())
