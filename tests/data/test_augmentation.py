"""Random views of a training photo."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageDraw

from cagnet.data.annotations import AnnotatedPhoto
from cagnet.data.augmentation import View


@given(st.integers(0, 999))
def test_a_view_moves_boxes_with_their_pixels(seed):
    image, box = Image.new("RGB", (300, 200)), [40, 60, 190, 150]
    ImageDraw.Draw(image).rectangle(box, "red")
    view = View.sample(np.random.default_rng(seed))
    transformed = view.transform_annotations(
        AnnotatedPhoto("1", None, 300, 200, np.array([box], float), ["a box on the left"])
    )
    red = view.transform_image(image).resize(image.size).getchannel("R").point(lambda value: value > 200)
    if len(transformed.boxes):
        assert transformed.boxes[0] == pytest.approx(red.getbbox(), abs=4)
        assert transformed.phrases == [f"a box on the {'right' if view.mirrored else 'left'}"]
    else:
        assert np.asarray(red).mean() * view.span.prod() < 0.42 * 150 * 90 / 60_000


def test_a_region_that_is_mostly_outside_the_view_is_dropped():
    left_half = View(np.zeros(2), np.array([0.5, 1]), mirrored=False, detail=0)
    boxes = np.array([[40.0, 0, 60, 10], [44, 0, 64, 10]])
    photo = left_half.transform_annotations(AnnotatedPhoto("1", None, 100, 100, boxes, ["half", "a third"]))
    assert (photo.phrases, photo.boxes.tolist()) == (["half"], [[80, 0, 100, 10]])
