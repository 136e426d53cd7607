"""Score a trained run on a split, and store the results that the explorer reads."""

import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import median

import numpy as np
from pycocoevalcap.cider.cider import Cider

from cagnet.data.annotations import AnnotatedPhoto, compute_checksum, read_annotations
from cagnet.errors import CagnetError
from cagnet.evaluation.evaluate import compute_scores, predict_split
from cagnet.evaluation.mean_ap import METEOR_THRESHOLDS, compute_areas, match_groups, merge_regions
from cagnet.evaluation.meteor import Meteor
from cagnet.evaluation.scores import compute_language_meteors, match_predictions
from cagnet.evaluation.word_loss import compute_word_loss
from cagnet.inference.captioner import Captioner
from cagnet.inference.pipeline import Model
from cagnet.io.files import lock_for_writing
from cagnet.language.tokens import normalize_phrase
from cagnet.regions import Regions
from cagnet.runtime.devices import describe_device
from cagnet_analysis.bootstrap import draw_resamples, resample_mean_ap, resample_ratio
from cagnet_analysis.measures import CIDER, MEASURES, WORD_LOSS
from cagnet_analysis.records import IOU_LEVELS, OUTCOME_KEYS, SIZE_BOUNDS, Outcomes, Record, write_record
from cagnet_analysis.runs import RUN_FILE

STORED_REGION_COUNT = 8  # top predictions per photo whose boxes and captions are stored
TIMED_PHOTO_COUNT = 15


def record_run(
    run_directory: Path,
    data: Path,
    split: str,
    meteor: Meteor,
    device: str | None = None,
    job_count: int = 1,
    *,
    language: bool = True,
) -> Record:
    """`language` adds the papers' METEOR column, which takes longer than all the other measures."""
    if not (run_directory / RUN_FILE).is_file():
        raise CagnetError(f"{run_directory} is not a run directory: it has no {RUN_FILE}")
    with lock_for_writing(run_directory):  # also prevents training from replacing the weights
        captioner, photos = Captioner.load(run_directory, device), read_annotations(data, split)
        scores, arrays, readable_paths = _score_photos(captioner.model(), photos, meteor, language=language)
        model, weights_files = captioner.model(), captioner.weights.directory.glob("*.safetensors")
        record = Record(
            data=data.resolve().stem,
            split=split,
            checksum=compute_checksum(photos),
            photos=len(photos),
            scores={name: round(value, 4) for name, value in scores.items() if not name.startswith("photos")},
            parameters=sum(
                p.numel() for module in (model.detector, model.decoder) for p in module.parameters()
            ),
            megabytes=sum(path.stat().st_size for path in weights_files) / 1e6,
            milliseconds=_measure_latency(captioner, readable_paths[:TIMED_PHOTO_COUNT]),
            device=describe_device(captioner.device),
            jobs=job_count,
        )
        write_record(run_directory, record, arrays)
    return record


def _score_photos(
    model: Model, photos: Sequence[AnnotatedPhoto], meteor: Meteor, *, language: bool
) -> tuple[dict[str, float], dict[str, np.ndarray], list[Path]]:
    """The scores, the arrays to store, and the paths of the photos that could be read."""
    results, multiplicities = predict_split(model, photos), draw_resamples(len(photos))
    scores = {WORD_LOSS: compute_word_loss(results.losses)}
    arrays = {"ids": np.array([photo.id.encode() for photo in photos])}
    for source, suffix, regions in (("detected", "", results.detected), ("truth", "_truth", results.truth)):
        source_scores = compute_scores(photos, regions, meteor, truth=source == "truth", language=language)
        scores |= {key + suffix: value for key, value in source_scores.items()}
        outcomes = compute_outcomes(photos, regions, meteor)
        arrays |= {f"{source}/{key}": values for key, values in zip(OUTCOME_KEYS, outcomes, strict=True)}
        resampled = {
            key: resample_mean_ap(outcomes, measure.thresholds, multiplicities)
            for key, measure in MEASURES.items()
            if measure.thresholds and measure.source == source
        }
        if language:
            meteors = compute_language_meteors(photos, regions, meteor)
            sums, counts = (
                np.bincount(_get_photo_indices(regions), weights, len(photos)) for weights in (meteors, None)
            )
            resampled[f"METEOR{suffix}"] = resample_ratio(sums, counts, multiplicities)
        arrays |= {f"resampled/{key}": values.astype(np.float32) for key, values in resampled.items()}

    losses = (
        (index, photos[index].boxes[region_index], loss_sum, token_count)
        for index, region_index, loss_sum, token_count in results.losses
    )
    totals = {
        WORD_LOSS: sum_by_size(photos, losses),
        CIDER: compute_cider_totals(photos, results.truth),
    }
    for key, (sums, counts) in totals.items():
        arrays |= {
            f"totals/{key}/sums": sums.astype(np.float32),
            f"totals/{key}/counts": counts.astype(np.int32),
        }
    readable_paths = [
        photo.path for photo, regions in zip(photos, results.detected, strict=True) if regions.width
    ]
    return scores, arrays | _get_top_region_arrays(results.detected), readable_paths


def sum_by_size(
    photos: Sequence[AnnotatedPhoto], regions: Iterable[tuple[int, np.ndarray, float, int]]
) -> np.ndarray:
    """(2, photos, size classes) sums and counts, from each region's photo index, box, sum and count."""
    totals = np.zeros((2, len(photos), len(SIZE_BOUNDS)))
    for index, box, value, count in regions:
        totals[:, index, _classify_sizes(box[None], photos[index])[0]] += value, count
    return totals


def compute_cider_totals(photos: Sequence[AnnotatedPhoto], predictions: Sequence[Regions]) -> np.ndarray:
    """`sum_by_size` of CIDEr-D. `predictions` caption the merged true boxes in order, or are empty."""
    regions, references, hypotheses = [], [], []
    for index, (photo, prediction) in enumerate(zip(photos, predictions, strict=True)):
        groups = merge_regions(photo.boxes, photo.phrases)
        regions += [(index, box) for box in groups.boxes]
        references += groups.references
        hypotheses += [
            [normalize_phrase(caption)] for caption in prediction.captions or [""] * len(groups.boxes)
        ]
    values = (
        Cider().compute_score(dict(enumerate(references)), dict(enumerate(hypotheses)))[1] if regions else []
    )
    return sum_by_size(photos, ((*region, value, 1) for region, value in zip(regions, values, strict=True)))


def compute_outcomes(
    photos: Sequence[AnnotatedPhoto], predictions: Sequence[Regions], meteor: Meteor | None
) -> Outcomes:
    size_indices, positive_counts = [], []
    for photo, regions in zip(photos, predictions, strict=True):
        groups = merge_regions(photo.boxes, photo.phrases)
        group_indices, ious = match_groups(regions.boxes, regions.scores, groups)
        true_sizes, predicted_sizes = (
            _classify_sizes(boxes, photo) for boxes in (groups.boxes, regions.boxes)
        )
        matched_mask = ious >= IOU_LEVELS[1]
        predicted_sizes[matched_mask] = true_sizes[group_indices[matched_mask]]
        size_indices.append(predicted_sizes)
        positive_counts.append(np.bincount(true_sizes, minlength=len(SIZE_BOUNDS)))
    matches = match_predictions(photos, predictions, meteor)
    order = np.argsort(-matches.scores, kind="stable")
    levels = (
        np.searchsorted(IOU_LEVELS, matches.ious, side="right"),
        np.searchsorted(METEOR_THRESHOLDS, matches.meteors),
        np.concatenate(size_indices),
    )
    photo_indices = _get_photo_indices(predictions).astype(np.min_scalar_type(len(photos)))
    return Outcomes._make(
        [
            photo_indices[order],
            *(level[order].astype(np.uint8) for level in levels),
            np.array(positive_counts),
        ]
    )


def _classify_sizes(boxes: np.ndarray, photo: AnnotatedPhoto) -> np.ndarray:
    return np.digitize(compute_areas(boxes) / (photo.width * photo.height), list(SIZE_BOUNDS.values()))


def _get_photo_indices(predictions: Sequence[Regions]) -> np.ndarray:
    """The photo index of each region in the concatenated `predictions`."""
    return np.repeat(np.arange(len(predictions)), list(map(len, predictions)))


def _get_top_region_arrays(predictions: Sequence[Regions]) -> dict[str, np.ndarray]:
    top_regions = [regions[:STORED_REGION_COUNT] for regions in predictions]
    boxes = np.concatenate([regions.boxes for regions in top_regions]).round().astype(np.int64)
    return {
        "shown/photos": _get_photo_indices(top_regions),
        "shown/boxes": boxes.astype(np.min_scalar_type(boxes.max(initial=0))),
        "shown/captions": np.array([text.encode() for regions in top_regions for text in regions.captions]),
    }


def _measure_latency(captioner: Captioner, paths: Sequence[Path]) -> float:
    """The median time to caption a photo, in milliseconds."""
    durations = []
    for path in paths:
        start_time = time.perf_counter()
        captioner.caption(path)
        durations.append(time.perf_counter() - start_time)
    return round(1000 * median(durations or [0]), 1)
