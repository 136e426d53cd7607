"""A run's score on a measure, over all regions or over one size class, from what its record holds."""

from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from cagnet.io.files import get_file_version
from cagnet_analysis.bootstrap import draw_resamples, resample_mean_ap, resample_ratio
from cagnet_analysis.measures import MEASURES
from cagnet_analysis.records import ARRAYS_FILE, SIZE_BOUNDS
from cagnet_analysis.runs import Run


class Estimate(NamedTuple):
    score: float
    photo_count: int  # photos that hold a region of the size class
    # Lazy, as most tables need no resamples. None if the record lacks per-photo values of the measure.
    resample: Callable[[], np.ndarray] | None


def estimate_score(run: Run, measure: str, size: str | None = None) -> Estimate | None:
    """None if the record of `run` lacks `measure`, or lacks it for the size class `size`."""
    return _estimate_score(run, measure, size, get_file_version(run.directory / ARRAYS_FILE))


@lru_cache(maxsize=2048)
def _estimate_score(run: Run, measure: str, size: str | None, file_version: str) -> Estimate | None:
    if not run.record or measure not in run.record.scores:
        return None
    photo_count, thresholds = run.record.photos, MEASURES[measure].thresholds
    size_indices = [index for index, name in enumerate(SIZE_BOUNDS) if size in (None, name)]
    compute_scores: Callable[[np.ndarray], np.ndarray]
    if totals := run.read_arrays(f"totals/{measure}/"):
        with run.report_read_errors(ARRAYS_FILE):
            sums, counts = (
                totals[key][:, size_indices].sum(axis=1, dtype=float) for key in ("sums", "counts")
            )

        def compute_scores(multiplicities: np.ndarray) -> np.ndarray:
            return resample_ratio(sums, counts, multiplicities)
    elif size is None:
        stored = run.read_arrays("resampled/").get(measure)
        return Estimate(run.record.scores[measure], photo_count, None if stored is None else stored.copy)
    elif thresholds:
        outcomes = run.read_outcomes(MEASURES[measure].source).filter_by_size(size_indices[0])
        counts = outcomes.positive_counts

        def compute_scores(multiplicities: np.ndarray) -> np.ndarray:
            return resample_mean_ap(outcomes, thresholds, multiplicities)
    else:
        return None
    if not counts.any():
        return None
    score = float(compute_scores(np.ones((1, photo_count), int))[0])
    resample = lru_cache(lambda: compute_scores(draw_resamples(photo_count)))
    return Estimate(score, int(np.count_nonzero(counts)), resample)
