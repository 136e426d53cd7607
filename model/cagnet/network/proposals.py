"""The region proposal network, on one scale or on each of an hourglass's."""

from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.rpn import RPNHead, concat_box_prediction_layers

from cagnet.network.boxes import apply_offsets, clip_boxes, compute_nms_mask, gather_kept_indices
from cagnet.settings import DetectorSettings

ASPECT_RATIOS = (0.5, 1.0, 2.0)


class BoxPredictions(NamedTuple):
    """A detection stage's predictions for its reference boxes: anchors, or proposals."""

    references: Tensor  # (B, R, 4)
    logits: Tensor  # (B, R, score heads)
    offsets: Tensor  # (B, R, 4)

    def decode_boxes(self) -> Tensor:
        return apply_offsets(self.offsets, self.references)


class ProposalNetwork(nn.Module):
    def __init__(self, settings: DetectorSettings, channels: int, stride: int) -> None:
        super().__init__()
        self.settings, self.stride = settings, stride
        sizes = (
            settings.anchor_sizes if settings.neck.hourglasses else (tuple(chain(*settings.anchor_sizes)),)
        )
        self.anchors = AnchorGenerator(sizes, (ASPECT_RATIOS,) * len(sizes))
        self.head = RPNHead(channels, self.anchors.num_anchors_per_location()[0])
        # Nearly every anchor is background; a low prior speeds up the first steps.
        nn.init.constant_(self.head.cls_logits.bias, -3)

    def forward(self, pyramid: list[Tensor]) -> BoxPredictions:
        logits, offsets = concat_box_prediction_layers(*self.head(pyramid))
        batch_size, device = len(pyramid[0]), logits.device
        strides = [[self.stride * 2**scale] * 2 for scale in range(len(pyramid))]
        self.anchors.cell_anchors = [cell.to(device) for cell in self.anchors.cell_anchors]
        corners = self.anchors.grid_anchors([maps.shape[-2:] for maps in pyramid], strides)
        anchors = torch.cat([grid + stride / 2 for grid, (stride, _) in zip(corners, strides, strict=True)])
        return BoxPredictions(
            anchors.expand(batch_size, -1, 4), logits.view(batch_size, -1, 1), offsets.view(batch_size, -1, 4)
        )

    @torch.no_grad()
    def select_proposals(
        self, candidates: BoxPredictions, sizes: Tensor, iou_threshold: float, tile_count: int = 1
    ) -> tuple[Tensor, Tensor]:
        """The padded (B, P, 4) boxes after NMS, by descending score, and their (B, P) valid mask."""
        logits = candidates.logits[..., 0].float()
        top_indices = logits.topk(
            min(tile_count * self.settings.proposal_candidates, logits.shape[1])
        ).indices
        boxes = clip_boxes(
            candidates.decode_boxes().take_along_dim(top_indices[..., None], dim=1), sizes[:, None]
        )
        kept_indices, valid_mask = gather_kept_indices(
            compute_nms_mask(boxes, iou_threshold), tile_count * self.settings.proposals
        )
        return boxes.take_along_dim(kept_indices[..., None], dim=1), valid_mask
