"""The colours of a box's pixels. The teacher alone often predicts one from elsewhere in the photo."""

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from cagnet.language.tokens import COLOURS
from cagnet.network.boxes import compute_pooling_logits

COLOUR_MAP_SIZE = 96
# The upper bound of each hue, in degrees.
HUES = {
    14: "red",
    42: "orange",
    68: "yellow",
    170: "green",
    255: "blue",
    300: "purple",
    342: "pink",
    361: "red",
}


def compute_colour_map(image: Image.Image) -> Tensor:
    """(SIDE × SIDE, colours): each pixel's basic colour term, one-hot."""
    pixels = (
        np.asarray(
            _balance_white(image.resize((COLOUR_MAP_SIZE, COLOUR_MAP_SIZE))).convert("HSV"), dtype=np.float32
        ).reshape(-1, 3)
        / 255
    )
    hue, saturation, value = 360 * pixels[:, 0], pixels[:, 1], pixels[:, 2]
    names = np.array(list(HUES.values()))[np.digitize(hue, list(HUES))]
    is_warm = (hue > 8) & (hue < 58)
    # Lamplight tints white things yellow.
    is_achromatic = saturation < np.where(is_warm, 0.27, 0.16) + 0.4 * (0.45 - value).clip(0)
    rules = {
        "black": (value < 0.17) | (is_achromatic & (value < 0.27)),
        "white": is_achromatic & (value > 0.64),
        "gray": is_achromatic,
        "brown": (is_warm & (hue < 46) & ((value < 0.68) | (saturation < 0.55))) | (is_warm & (value < 0.5)),
        "pink": (names == "red") & (saturation < 0.45) & (value > 0.65),
    }
    names = np.select(list(rules.values()), list(rules), names)
    return torch.from_numpy(names[:, None] == np.array(COLOURS)).float()


def _balance_white(image: Image.Image) -> Image.Image:
    """White-balance on the brightest pixels, so that dim or yellow light changes no colour's name."""
    pixels = np.asarray(image, dtype=np.float32)
    white = np.quantile(pixels, 0.985, axis=(0, 1)).clip(min=150)
    if white[2] > white[0]:  # a blue brightest part is the sky, not the light
        white[:] = white.max()
    return Image.fromarray((pixels * 255 / white).clip(max=255).astype(np.uint8))


def compute_colour_fractions(
    colours: Tensor, boxes: Tensor, occlusion_mask: Tensor
) -> list[dict[str, float]]:
    """Each colour's pixel fraction near the centres of (N, 4) normalized boxes.

    Where `occlusion_mask[i, j]`, box j may occlude box i, so its pixels are excluded. A mostly
    occluded box gets low fractions.
    """
    pooling_logits = compute_pooling_logits(boxes * COLOUR_MAP_SIZE, COLOUR_MAP_SIZE, COLOUR_MAP_SIZE)
    weights = (1.5 * pooling_logits).softmax(dim=-1) * (
        occlusion_mask.float() @ (pooling_logits > -2).float() == 0
    )
    weights = weights / weights.sum(dim=-1, keepdim=True).clamp(min=0.5)
    return [dict(zip(COLOURS, row, strict=True)) for row in (weights @ colours).tolist()]
