"""Run a variant over a split with the papers' inference settings, and report its scores."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from cagnet.data.annotations import AnnotatedPhoto
from cagnet.evaluation.mean_ap import merge_regions
from cagnet.evaluation.meteor import Meteor
from cagnet.evaluation.scores import (
    compute_average_precisions,
    compute_cider,
    compute_language_meteors,
    match_predictions,
)
from cagnet.evaluation.word_loss import DescriptionLoss, compute_description_losses
from cagnet.inference.encoding import Encoding
from cagnet.inference.feature_cache import iterate_encodings
from cagnet.inference.pipeline import Model
from cagnet.inference.selection import PAPER_PROTOCOL
from cagnet.regions import Regions

NO_REGIONS = Regions(np.empty((0, 4)), np.empty(0), [])


class SplitResults(NamedTuple):
    detected: list[Regions]
    truth: list[Regions]
    losses: list[DescriptionLoss]


def predict_regions(model: Model, photos: Sequence[AnnotatedPhoto], *, truth: bool) -> list[Regions]:
    """Caption the detected boxes or, with `truth`, the merged true ones. An unreadable photo gets none."""
    predictions: dict[int, Regions] = {}
    for batch in _iterate_batches(model, photos):
        predictions |= _caption_batch(model, photos, batch, truth=truth)
    return [predictions.get(index, NO_REGIONS) for index in range(len(photos))]


def predict_split(model: Model, photos: Sequence[AnnotatedPhoto]) -> SplitResults:
    """Both kinds of prediction and the word losses, from one pass over the photos."""
    results = SplitResults([NO_REGIONS] * len(photos), [NO_REGIONS] * len(photos), [])
    for batch in _iterate_batches(model, photos):
        for predictions, truth in ((results.detected, False), (results.truth, True)):
            for index, regions in _caption_batch(model, photos, batch, truth=truth).items():
                predictions[index] = regions
        results.losses.extend(compute_description_losses(model, photos, batch))
    return results


def _iterate_batches(model: Model, photos: Sequence[AnnotatedPhoto]) -> Iterator[dict[int, Encoding]]:
    with tqdm(desc="Captioning", total=len(photos), leave=False, disable=None) as progress:
        for batch in iterate_encodings(model.backbone, [photo.path for photo in photos]):
            yield batch
            progress.update(len(batch))


def _caption_batch(
    model: Model, photos: Sequence[AnnotatedPhoto], batch: dict[int, Encoding], *, truth: bool
) -> dict[int, Regions]:
    true_boxes = [merge_regions(photos[index].boxes, photos[index].phrases).boxes for index in batch if truth]
    regions = model.caption(list(batch.values()), true_boxes if truth else PAPER_PROTOCOL).regions
    return dict(zip(batch, regions, strict=True))


def replace_captions(predictions: Sequence[Regions], caption: str) -> list[Regions]:
    """The same boxes and scores with one caption for all: the baseline for a model's captions."""
    return [replace(regions, captions=[caption] * len(regions)) for regions in predictions]


def compute_scores(
    photos: Sequence[AnnotatedPhoto],
    predictions: Sequence[Regions],
    meteor: Meteor,
    *,
    truth: bool,
    language: bool = True,
) -> dict[str, float]:
    """`language` adds the papers' METEOR column, which needs many more comparisons than mAP."""
    scores = compute_average_precisions(match_predictions(photos, predictions, meteor))
    if language:
        meteors = compute_language_meteors(photos, predictions, meteor)
        scores["METEOR"] = float(meteors.sum() / max(len(meteors), 1))
    if truth:
        scores["CIDEr"] = compute_cider(photos, predictions)
    return scores | {"photos": len(photos), "predictions": sum(map(len, predictions))}
