"""Mean average precision over IoU and METEOR thresholds, step for step as DenseCap's evaluator has it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

IOU_THRESHOLDS = (0.3, 0.4, 0.5, 0.6, 0.7)
METEOR_THRESHOLDS = (0, 0.05, 0.1, 0.15, 0.2, 0.25)
MERGE_IOU = 0.7
# Built by repeated addition, as in the reference, so that the level after 0.49 lies just above 0.5.
RECALL_LEVELS = np.cumsum([0, *[0.01] * 99])


class MergedRegions(NamedTuple):
    """A photo's true regions after merging. These are the positives."""

    boxes: np.ndarray  # (G, 4)
    references: list[list[str]]


class MatchedPredictions(NamedTuple):
    """Predictions, from one photo or from many, with the IoU and METEOR of their matched group."""

    scores: np.ndarray
    ious: np.ndarray  # 0 for a prediction that matched no group
    meteors: np.ndarray
    positives: int


def compute_areas(boxes: np.ndarray) -> np.ndarray:
    return (boxes[:, 2:] - boxes[:, :2]).prod(axis=-1)


def _compute_ious(boxes: np.ndarray, others: np.ndarray) -> np.ndarray:
    """In NumPy, so that scoring and the explorer need no torch."""
    start, end = np.maximum(boxes[:, None, :2], others[:, :2]), np.minimum(boxes[:, None, 2:], others[:, 2:])
    intersection = (end - start).clip(0).prod(axis=-1)
    union = compute_areas(boxes)[:, None] + compute_areas(others) - intersection
    return np.divide(intersection, union, out=np.zeros(intersection.shape), where=union > 0)


def merge_regions(boxes: np.ndarray, phrases: Sequence[str]) -> MergedRegions:
    overlap_mask, unused = _compute_ious(boxes, boxes) >= MERGE_IOU, np.ones(len(boxes), dtype=bool)
    np.fill_diagonal(overlap_mask, True)
    merged, references = [], []
    while unused.any():
        members = overlap_mask[((overlap_mask & unused).sum(axis=1) * unused).argmax()] & unused
        merged.append(boxes[members].mean(axis=0))
        references.append([phrases[member] for member in np.flatnonzero(members).tolist()])
        unused &= ~members
    return MergedRegions(np.array(merged).reshape(-1, 4), references)


def match_groups(
    boxes: np.ndarray, scores: np.ndarray, groups: MergedRegions
) -> tuple[np.ndarray, np.ndarray]:
    """For each prediction, its closest group and their IoU, which is 0 unless it matches that group."""
    if not len(groups.boxes):
        return np.zeros(len(boxes), dtype=int), np.zeros(len(boxes))
    overlaps = _compute_ious(boxes, groups.boxes)
    group_indices, ious = overlaps.argmax(axis=1), overlaps.max(axis=1)
    order = np.argsort(-scores, kind="stable")
    order = order[ious[order] > 0]
    matched_indices = order[np.unique(group_indices[order], return_index=True)[1]]
    return group_indices, ious * np.isin(np.arange(len(boxes)), matched_indices)


def compute_average_precision(is_true_positive: np.ndarray, positive_count: int) -> float:
    """From whether each prediction, best first, is true."""
    prediction_counts = np.flatnonzero(is_true_positive) + 1
    return float(
        compute_interpolated_ap(np.arange(len(prediction_counts)) + 1, prediction_counts, positive_count)
    )


def compute_interpolated_ap(
    true_positives: np.ndarray, prediction_counts: np.ndarray, positive_count: np.ndarray | int
) -> np.ndarray:
    """AP along the last axis, from the true positive count and the prediction count at each true positive."""
    precision_envelope = np.maximum.accumulate(
        (true_positives / np.maximum(prediction_counts, 1))[..., ::-1], axis=-1
    )[..., ::-1]
    levels_reached = np.searchsorted(
        RECALL_LEVELS, true_positives / np.maximum(positive_count, 1), side="right"
    )
    return (precision_envelope * np.diff(levels_reached, prepend=0)).sum(axis=-1) / len(RECALL_LEVELS)


def compute_ap_grid(
    matched_predictions: MatchedPredictions, ious: Sequence[float], meteors: Sequence[float] = (-1,)
) -> np.ndarray:
    """AP from 0 to 100 at each IoU threshold (rows) and METEOR threshold (columns; by default, box only)."""
    order = np.argsort(-matched_predictions.scores, kind="stable")
    sorted_ious, sorted_meteors = matched_predictions.ious[order], matched_predictions.meteors[order]
    return 100 * np.array(
        [
            [
                compute_average_precision(
                    (sorted_ious >= iou) & (sorted_meteors > meteor), matched_predictions.positives
                )
                for meteor in meteors
            ]
            for iou in ious
        ]
    )
