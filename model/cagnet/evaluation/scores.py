"""Score predictions against a set's true regions."""

from collections.abc import Sequence

import numpy as np
from pycocoevalcap.cider.cider import Cider

from cagnet.data.annotations import AnnotatedPhoto
from cagnet.evaluation.mean_ap import (
    IOU_THRESHOLDS,
    METEOR_THRESHOLDS,
    MatchedPredictions,
    compute_ap_grid,
    match_groups,
    merge_regions,
)
from cagnet.evaluation.meteor import Meteor
from cagnet.language.tokens import normalize_phrase
from cagnet.regions import Regions

# The hourglass paper's Table 5.
LOOSE_IOUS = (0.1, 0.3, 0.5)


def match_predictions(
    photos: Sequence[AnnotatedPhoto], predictions: Sequence[Regions], meteor: Meteor | None
) -> MatchedPredictions:
    """Match each photo's predictions to its groups, and score the matched captions."""
    ious, caption_pairs, positive_count = [], [], 0
    for photo, regions in zip(photos, predictions, strict=True):
        groups = merge_regions(photo.boxes, photo.phrases)
        group_indices, overlaps = match_groups(regions.boxes, regions.scores, groups)
        ious.append(overlaps)
        scored_rows = np.flatnonzero(overlaps >= IOU_THRESHOLDS[0])
        caption_pairs += [
            (regions.captions[row], groups.references[group_indices[row]]) for row in scored_rows
        ]
        positive_count += len(groups.references)
    all_ious = np.concatenate(ious)
    meteors = np.zeros_like(all_ious)
    if meteor:
        meteors[all_ious >= IOU_THRESHOLDS[0]] = meteor.score(caption_pairs)
    return MatchedPredictions(
        np.concatenate([regions.scores for regions in predictions]), all_ious, meteors, positive_count
    )


def compute_average_precisions(matched_predictions: MatchedPredictions) -> dict[str, float]:
    loose = compute_ap_grid(matched_predictions, LOOSE_IOUS)[:, 0].tolist()
    return {
        "mAP": float(compute_ap_grid(matched_predictions, IOU_THRESHOLDS, METEOR_THRESHOLDS).mean()),
        "box_AP": float(compute_ap_grid(matched_predictions, IOU_THRESHOLDS).mean()),
    } | {f"box_AP@{iou}": value for iou, value in zip(LOOSE_IOUS, loose, strict=True)}


def compute_language_meteors(
    photos: Sequence[AnnotatedPhoto], predictions: Sequence[Regions], meteor: Meteor
) -> np.ndarray:
    """Each prediction against all of its photo's phrases, boxes ignored. The papers' METEOR is their mean."""
    pairs = zip(photos, predictions, strict=True)
    return np.array(
        meteor.score((text, photo.phrases) for photo, regions in pairs for text in regions.captions)
    )


def compute_cider(photos: Sequence[AnnotatedPhoto], predictions: Sequence[Regions]) -> float:
    """CIDEr-D of each group against the caption that matched it, or against none."""
    references: list[list[str]] = []
    captions: dict[int, list[str]] = {}
    for photo, regions in zip(photos, predictions, strict=True):
        groups = merge_regions(photo.boxes, photo.phrases)
        group_indices, ious = match_groups(regions.boxes, regions.scores, groups)
        captions |= {
            len(references) + group_indices[row]: [normalize_phrase(regions.captions[row])]
            for row in np.flatnonzero(ious)
        }
        references += groups.references
    if not references:
        return 0.0
    hypotheses = {group: captions.get(group, [""]) for group in range(len(references))}
    return float(Cider().compute_score(dict(enumerate(references)), hypotheses)[0])
