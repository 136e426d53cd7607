"""The contextual feature extractor (CAG-Net, section 3.1): local, global and neighbouring cues."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torchvision.ops import box_iou

from cagnet.network.boxes import get_centres, get_extents
from cagnet.registry import create_component
from cagnet.settings import ContextSettings

# A box that overlaps the target more than this is the target, not its neighbour.
SAME_REGION_IOUS = {"regions": 0.5, "proposals": 0.9}
KEY_SIZE = 64


class ContextFeatures(NamedTuple):
    """The boxes and features from which a batch's regions take their context."""

    boxes: Tensor  # (B, P, 4): proposals, or detected regions
    valid_mask: Tensor  # (B, P): false for padding
    features: Tensor  # (B, P, D)
    global_features: Tensor  # (B, D): the global cue


class Targets(NamedTuple):
    """The regions to describe, from any photos of the batch."""

    batch_indices: Tensor  # (N,): the index of each region's photo in the batch
    boxes: Tensor  # (N, 4)
    features: Tensor  # (N, D): the local cue
    names: Tensor  # (N, E): from `NounTable.embed_names`; of width 0 for a decoder without a slot


class Graph(NamedTuple):
    """Each target's neighbours, nearest first, and the cue made of them."""

    neighbours: Tensor  # (N, K): indices among its photo's `ContextFeatures`
    valid_mask: Tensor  # (N, K): false where a photo has too few proposals, or a neighbour was dropped
    ious: Tensor  # (N, K)
    weights: Tensor  # (N, K): Eq. 2, or uniform for the other aggregations
    feature: Tensor  # (N, D): Eq. 1; zero with no neighbour


class LearnedSimilarity(nn.Module):
    """Eq. 2 between projections. The raw dot product favours near-duplicates, which add no information."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.query, self.key = nn.Linear(width, KEY_SIZE), nn.Linear(width, KEY_SIZE, bias=False)
        self.position = nn.Sequential(nn.Linear(7, KEY_SIZE), nn.GELU(), nn.Linear(KEY_SIZE, KEY_SIZE))
        self.position_value = nn.Linear(KEY_SIZE, width, bias=False)

    def forward(self, targets: Targets, boxes: Tensor, features: Tensor) -> tuple[Tensor, Tensor]:
        """For (N, K) neighbours: their dot products, and their features with the position added."""
        position = self.position(compute_relative_positions(targets.boxes[:, None], boxes))
        keys = self.key(features) + position
        products = (keys * self.query(targets.features)[:, None]).float().sum(dim=-1) / KEY_SIZE**0.5
        return products, features + self.position_value(position)


def compute_relative_positions(targets: Tensor, boxes: Tensor) -> Tensor:
    """(..., 7): offset, size ratio, and the intersection as a fraction of each box and of their union."""
    target_size, box_size = get_extents(targets).clamp(min=1), get_extents(boxes).clamp(min=1)
    start, end = targets[..., :2].maximum(boxes[..., :2]), targets[..., 2:].minimum(boxes[..., 2:])
    intersection = (end - start).clamp(min=0).prod(dim=-1, keepdim=True)
    target_area, box_area = target_size.prod(dim=-1, keepdim=True), box_size.prod(dim=-1, keepdim=True)
    overlaps = [
        intersection / area for area in (target_area, box_area, target_area + box_area - intersection)
    ]
    offsets = ((get_centres(boxes) - get_centres(targets)) / target_size).asinh()
    return torch.cat([offsets, (box_size / target_size).log(), *overlaps], dim=-1)


class ContextGraph(nn.Module):
    def __init__(self, settings: ContextSettings, width: int) -> None:
        super().__init__()
        self.settings = settings
        if settings.aggregation == "linear":
            self.linear = nn.Linear(settings.neighbours * width, width)
        self.custom = create_component("aggregation", settings.aggregation, width)
        is_learned = settings.aggregation == "graph" and settings.similarity == "learned"
        self.similarity = LearnedSimilarity(width) if is_learned else None

    def forward(
        self,
        targets: Targets,
        context_features: ContextFeatures,
        neighbour_count: int | None = None,
        dropped: tuple[int, ...] = (),
    ) -> Graph:
        """`neighbour_count` overrides k. The `dropped` proposals are masked out, not replaced."""
        neighbours, valid_mask, ious = self._select_neighbours(
            targets, context_features, neighbour_count or self.settings.neighbours
        )
        if dropped:
            valid_mask = valid_mask & ~torch.isin(neighbours, neighbours.new_tensor(dropped))
        features = context_features.features[targets.batch_indices[:, None], neighbours].to(
            targets.features.dtype
        )
        logits = torch.zeros_like(ious)
        if self.similarity:
            boxes = context_features.boxes[targets.batch_indices[:, None], neighbours]
            products, features = self.similarity(targets, boxes, features)
            logits = self.settings.scale * products
        elif self.settings.aggregation == "graph":
            logits = self.settings.scale * (features * targets.features[:, None]).float().sum(dim=-1)
        weights = logits.masked_fill(~valid_mask, torch.finfo(logits.dtype).min).softmax(dim=-1) * valid_mask
        cue = (
            self.custom(targets.features, features, valid_mask)
            if self.custom
            else self._aggregate(features, valid_mask, weights)
        )
        return Graph(neighbours, valid_mask, ious, weights, cue)

    def _select_neighbours(
        self, targets: Targets, context_features: ContextFeatures, neighbour_count: int
    ) -> tuple[Tensor, Tensor, Tensor]:
        proposals, boxes = context_features.boxes[targets.batch_indices], targets.boxes[:, None]
        ious = box_iou(boxes, proposals)[:, 0]
        distances = (get_centres(proposals) - get_centres(boxes)).norm(dim=-1)
        if self.settings.selection == "nearest":
            rank = torch.where(ious > 0, ious, -distances)
        else:
            # A hash of the pair replaces random sampling, so that a box always gets the same caption.
            rank = (43758.5 * (distances + ious).round(decimals=1).sin()).frac()
        eligible_mask = context_features.valid_mask[targets.batch_indices] & (
            ious <= SAME_REGION_IOUS[self.settings.candidates]
        )
        neighbours = (
            rank.masked_fill(~eligible_mask, -torch.inf).topk(min(neighbour_count, rank.shape[1])).indices
        )
        return neighbours, eligible_mask.gather(1, neighbours), ious.gather(1, neighbours)

    def _aggregate(self, features: Tensor, valid_mask: Tensor, weights: Tensor) -> Tensor:
        if self.settings.aggregation == "max":
            return features.masked_fill(~valid_mask[..., None], -torch.inf).amax(dim=1).nan_to_num(neginf=0)
        if self.settings.aggregation == "linear":
            padding = self.settings.neighbours - features.shape[1]
            return self.linear(
                nn.functional.pad(features * valid_mask[..., None], (0, 0, 0, padding)).flatten(1)
            )
        return (weights[..., None] * features).sum(dim=1)
