"""The terms of the total loss. Each is one value per photo, so that a batch can be split freely."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torchvision.ops import box_iou, generalized_box_iou_loss

from cagnet.network.boxes import compute_offsets
from cagnet.network.decoder import Decoder, DecoderOutput
from cagnet.network.name_head import NounTable
from cagnet.network.proposals import BoxPredictions

POSITIVE_IOU = 0.5
# Faster R-CNN's thresholds for an anchor: background below the first, a region from the second.
ANCHOR_IOUS = (0.3, 0.7)
# An IoU-aware score rises from 0 to 1 over this range, which spans the thresholds of mAP.
QUALITY_IOUS = (0.3, 0.8)
# The weight of the boxes that match no true one, and of the teacher's choice among the permitted nouns.
UNMATCHED_WEIGHT, TEACHER_WEIGHT = 0.5, 0.5


class GroundTruth(NamedTuple):
    """The distinct true boxes of a batch of photos."""

    boxes: Tensor  # (B, G, 4)
    valid_mask: Tensor  # (B, G): false for padding
    nouns: Tensor  # (B, G): the subject of one of each box's descriptions, or -1

    @torch.no_grad()
    def compute_ious(self, boxes: Tensor) -> Tensor:
        """(B, G, R) for (B, R, 4) boxes."""
        return box_iou(self.boxes, boxes) * self.valid_mask[..., None]


class Matches(NamedTuple):
    """For each reference box, the true box that it overlaps most."""

    boxes: Tensor  # (B, R, 4)
    ious: Tensor  # (B, R)
    is_top_k: Tensor  # (B, R): true if among the top-k references of some true box


def match_references(references: Tensor, truth: GroundTruth, top_k: int = 0) -> Matches:
    overlaps = truth.compute_ious(references)
    ious, truth_indices = overlaps.max(dim=1)
    top_references = overlaps.topk(min(top_k, references.shape[1]))
    top_k_ious = torch.zeros_like(ious).scatter_add(
        1, top_references.indices.flatten(1), top_references.values.flatten(1)
    )
    return Matches(truth.boxes.take_along_dim(truth_indices[..., None], dim=1), ious, top_k_ious > 0)


def compute_faster_rcnn_losses(
    candidates: BoxPredictions, truth: GroundTruth, loss_mask: Tensor, *, anchors: bool
) -> tuple[Tensor, Tensor]:
    """The papers' losses: cross-entropy, half for regions and half for background, and smooth L1.

    `loss_mask` (B, R, score heads) is false for padding and for the heads of other training sets.
    """
    matches = match_references(candidates.references, truth, top_k=int(anchors))
    low, high = ANCHOR_IOUS if anchors else (POSITIVE_IOU, POSITIVE_IOU)
    positive = ((matches.ious >= high) | matches.is_top_k) & loss_mask.any(dim=-1)
    negative = (matches.ious < low) & ~positive
    logits = candidates.logits.float()
    score = _compute_masked_mean(
        functional.softplus(-logits), loss_mask & positive[..., None]
    ) + _compute_masked_mean(functional.softplus(logits), loss_mask & negative[..., None])
    errors = compute_offset_errors(candidates.offsets, candidates.references, matches.boxes)
    return score / 2, _compute_masked_mean(errors, positive)


def compute_quality_losses(
    candidates: BoxPredictions, truth: GroundTruth, loss_mask: Tensor, *, anchors: bool
) -> tuple[Tensor, Tensor]:
    """Losses that converge in a few epochs: scores learn the IoU of the refined box, and boxes GIoU."""
    boxes, logits = candidates.decode_boxes(), candidates.logits.float()
    quality = _rescale_ious(truth.compute_ious(boxes).amax(dim=1), *QUALITY_IOUS)[..., None]
    errors = functional.binary_cross_entropy_with_logits(logits, quality.expand_as(logits), reduction="none")
    score = _compute_masked_mean(errors, loss_mask)

    matches = match_references(candidates.references, truth, top_k=6 if anchors else 0)
    # Large regions match many anchors, so each true box takes the same few.
    positive = (matches.is_top_k if anchors else matches.ious >= 0.4) & loss_mask.any(dim=-1)
    return score, _compute_masked_mean(generalized_box_iou_loss(boxes, matches.boxes), positive)


def compute_name_losses(
    table: NounTable,
    logits: Tensor,
    boxes: Tensor,
    valid_mask: Tensor,
    truth: GroundTruth,
    absent_nouns: Tensor,
    teacher_logits: Tensor | None,
    teacher_mask: Tensor | None = None,
) -> dict[str, Tensor]:
    """For (B, R, nouns) logits of (B, R, 4) boxes.

    A label permits its noun and its descendants, so "dog" is no evidence against "beagle". A box that
    matches no label permits every noun but its photo's (B, nouns) `absent_nouns`. The loss is the
    negative log-probability of what is permitted, and the teacher sets the distribution within it.
    `teacher_mask` (B,) is false for photos that the teacher has not seen.
    A multilabel table has binary cross-entropy instead.
    """
    ious, nearest = (truth.compute_ious(boxes) * (truth.nouns >= 0)[..., None]).max(dim=1)
    matched = ious >= POSITIVE_IOU
    subtrees = table.get_subtree_mask(truth.nouns.gather(1, nearest).clamp(min=0))
    if table.is_multilabel:
        targets = (subtrees & matched[..., None]).float()
        errors = functional.binary_cross_entropy_with_logits(logits, targets, reduction="none").sum(dim=-1)
        return {"region_subject": _compute_masked_mean(errors, valid_mask)}
    forbidden = torch.where(matched[..., None], ~subtrees, absent_nouns[:, None])
    has_teacher = valid_mask if teacher_mask is None else valid_mask & teacher_mask[:, None]
    errors, terms = compute_permitted_errors(logits, forbidden, teacher_logits, has_teacher), {}
    if teacher_logits is not None:
        # The cosine of the centred logits carries the teacher's ranking of all the unlikely nouns too.
        student, teacher = (values - values.mean(dim=-1, keepdim=True) for values in (logits, teacher_logits))
        terms["name_distillation"] = _compute_masked_mean(
            1 - functional.cosine_similarity(student, teacher, dim=-1), has_teacher
        )
    unmatched = UNMATCHED_WEIGHT * _compute_masked_mean(errors, valid_mask & ~matched)
    return terms | {"region_subject": _compute_masked_mean(errors, valid_mask & matched) + unmatched}


def compute_permitted_errors(
    logits: Tensor, forbidden: Tensor, teacher_logits: Tensor | None, has_teacher: Tensor | bool = True
) -> Tensor:
    """For (..., nouns): the negative log-probability of the nouns that are not `forbidden`, plus the
    cross-entropy with the teacher's distribution among those."""
    permitted_logits = logits.masked_fill(forbidden, -1e4)
    errors = logits.logsumexp(dim=-1) - permitted_logits.logsumexp(dim=-1)
    if teacher_logits is None:
        return errors
    targets = teacher_logits.masked_fill(forbidden, -1e4).softmax(dim=-1)
    return errors - TEACHER_WEIGHT * has_teacher * (targets * permitted_logits.log_softmax(dim=-1)).sum(
        dim=-1
    )


def compute_offset_errors(offsets: Tensor, boxes: Tensor, true_boxes: Tensor) -> Tensor:
    target_offsets = compute_offsets(boxes, true_boxes)
    return functional.smooth_l1_loss(offsets.float(), target_offsets, reduction="none").sum(dim=-1)


def compute_sentence_loss(
    decoder: Decoder, decoded: DecoderOutput, batch_indices: Tensor, batch_size: int
) -> Tensor:
    """Cross-entropy per word."""
    caption_indices, step_indices = decoded.step_mask.nonzero(as_tuple=True)
    logits = decoder.compute_logits(decoded.fused[caption_indices, step_indices, -1])
    errors = functional.cross_entropy(
        logits.float(), decoded.tokens[caption_indices, step_indices], reduction="none"
    )
    return average_per_photo(errors, batch_indices[caption_indices], batch_size)


def compute_attribute_losses(
    decoder: Decoder, decoded: DecoderOutput, batch_indices: Tensor, batch_size: int
) -> list[Tensor]:
    """For each stage, binary cross-entropy summed over the attributes."""
    losses = []
    for stage, head in enumerate(stage.attributes for stage in decoder.stages if stage.attributes):
        logits = head(decoded.fused[:, :, stage], decoded.step_mask).float()
        errors = functional.binary_cross_entropy_with_logits(
            logits, head.compute_targets(decoded.tokens), reduction="none"
        )
        losses.append(average_per_photo(errors.sum(dim=1), batch_indices, batch_size))
    return losses


def average_per_photo(values: Tensor, batch_indices: Tensor, batch_size: int) -> Tensor:
    """The mean of each photo's values, or 0 where it has none."""
    totals, counts = (
        values.new_zeros(batch_size).index_add(0, batch_indices, addends)
        for addends in (values, values.new_ones(len(values)))
    )
    return totals / counts.clamp(min=1)


def _rescale_ious(ious: Tensor, low: float, high: float) -> Tensor:
    return ((ious - low) / (high - low)).clamp(0, 1)


def _compute_masked_mean(values: Tensor, loss_mask: Tensor) -> Tensor:
    return (values * loss_mask).flatten(1).sum(dim=1) / loss_mask.flatten(1).sum(dim=1).clamp(min=1)
