"""Find the sky, grass, walls and other background that class boxes leave out.

The teacher's predictions for single patches are noisy. A ridge regression from the backbone's patch
features to those predictions, fitted over many photos, smooths them into connected areas.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor
from torch.nn import functional

from cagnet.network.boxes import compute_pooling_logits

# The inverse temperature of the softmax over the teacher's cosines.
LOGIT_SCALE = 130
# Scenery's probability is split among its categories, whereas objects have one category.
OBJECT_DISCOUNT = 0.7
MIN_AREA, MIN_FILL, MIN_CONFIDENCE = 0.035, 0.3, 0.22


class Area(NamedTuple):
    category: int
    box: Tensor  # normalized to the photo's size
    cells: Tensor  # (rows, columns): true for its cells


def create_cell_boxes(side: int) -> Tensor:
    """The cells of a square grid, row by row, as normalized boxes."""
    starts = torch.cartesian_prod(torch.arange(side), torch.arange(side)).flip(1)
    return torch.cat([starts, starts + 1], dim=1) / side


def compute_object_mask(boxes: Tensor, side: int) -> Tensor:
    """(side²,): the confidence that each cell shows a boxed object, from 0 to 1."""
    pooling_logits = compute_pooling_logits(boxes * side, side, side)
    return functional.pad((1.5 + pooling_logits / 2).clamp(0, 1), (0, 0, 0, 1)).amax(dim=0)


class SceneryFinder:
    def __init__(self, samples: Iterable[tuple[Tensor, Tensor, Tensor]]) -> None:
        """Each sample is a photo's (cells, channels) features, the (cells, categories) teacher cosines,
        and its `compute_object_mask`. The last category is for the objects that have no box."""
        features, cosines, object_mask = map(torch.cat, zip(*samples, strict=True))
        # Some phrases score well everywhere; part of their mean is subtracted.
        probabilities = (LOGIT_SCALE * (cosines - cosines.mean(dim=0) / 4)).softmax(dim=1)
        targets = probabilities * (1 - object_mask[:, None])
        targets[:, -1] += object_mask
        features = functional.pad(features, (0, 1), value=1)
        ridge = 0.01 * len(features) * torch.eye(features.shape[1])
        self.weights = torch.linalg.solve(features.T @ features + ridge, features.T @ targets)

    def find_areas(self, features: Tensor, object_mask: Tensor) -> list[Area]:
        """The largest area of each category in a photo of (side, side, channels) features."""
        side = len(features)
        probabilities = functional.pad(features, (0, 1), value=1) @ self.weights
        probabilities[..., -1] *= OBJECT_DISCOUNT
        categories = probabilities.argmax(dim=-1).masked_fill(object_mask.view(side, side) == 1, -1)
        detected_areas = []
        for category in set(categories.flatten().tolist()) - {-1, probabilities.shape[-1] - 1}:
            # An object may stand in the middle of the grass without disconnecting it.
            components, _ = ndimage.label(((categories == category) | (categories == -1)).numpy())
            components = components * (categories == category).numpy()
            cells = torch.from_numpy(components == np.bincount(components[components > 0]).argmax())
            rows, columns = cells.nonzero().T
            box = torch.stack([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]) / side
            area = cells.float().mean()
            fill = area / (box[2:] - box[:2]).prod()
            if (
                area >= MIN_AREA
                and fill >= MIN_FILL
                and probabilities[cells][:, category].mean() >= MIN_CONFIDENCE
            ):
                detected_areas.append(Area(category, box, cells))
        return detected_areas
