"""Bootstrap resamples of a split's photos, and a confidence interval over both photos and seeds."""

import numpy as np

from cagnet.evaluation.mean_ap import compute_interpolated_ap
from cagnet_analysis.measures import Thresholds
from cagnet_analysis.records import Outcomes

RESAMPLE_COUNT = 1000
CHUNK_SIZE = 50  # resamples per batch, which bounds memory on a large split
SEED_DRAW_COUNT = 100  # draws of the seed error per resample
PERCENTILES = (2.5, 97.5)


def draw_resamples(photo_count: int) -> np.ndarray:
    """(RESAMPLE_COUNT, photo_count) multiplicities. Every run gets the same, so differences are paired.

    `RandomState`, unlike `Generator`, keeps its stream across NumPy versions, as stored resamples require.
    """
    probabilities = np.full(photo_count, 1 / photo_count)
    return np.random.RandomState(0).multinomial(photo_count, probabilities, RESAMPLE_COUNT)


def resample_mean_ap(outcomes: Outcomes, thresholds: Thresholds, multiplicities: np.ndarray) -> np.ndarray:
    """The mean AP over `thresholds`, from 0 to 100, for each row of `multiplicities`."""
    masks = [outcomes.get_true_positive_mask(*pair) for pair in thresholds]
    chunk_means = []
    for chunk in np.split(multiplicities, range(CHUNK_SIZE, len(multiplicities), CHUNK_SIZE)):
        weights = chunk[:, outcomes.photo_indices]
        ranks = weights.cumsum(axis=1)
        positive_counts = chunk @ outcomes.positive_counts.sum(axis=1, keepdims=True)
        precisions = [
            compute_interpolated_ap(weights[:, mask].cumsum(axis=1), ranks[:, mask], positive_counts)
            for mask in masks
        ]
        chunk_means.append(np.mean(precisions, axis=0))
    return 100 * np.concatenate(chunk_means)


def resample_ratio(sums: np.ndarray, counts: np.ndarray, multiplicities: np.ndarray) -> np.ndarray:
    """The pooled mean from per-photo `sums` and `counts`, for each row of `multiplicities`."""
    return multiplicities @ sums / (multiplicities @ counts).clip(1)


def compute_interval(
    scores: np.ndarray, baseline_scores: np.ndarray, resampled_differences: np.ndarray
) -> tuple[float, float]:
    """The 95% interval of the difference between the means of two samples of independent trainings.

    The photo error is the distribution of `resampled_differences`. The seed error, added to it, follows
    Student's t with pooled variance, since resampling two or three seeds would understate their variance.
    """
    samples = (scores, baseline_scores)
    degrees_of_freedom = sum(len(sample) - 1 for sample in samples)
    pooled_variance = sum(len(sample) * sample.var() for sample in samples) / degrees_of_freedom
    standard_error = np.sqrt(pooled_variance * sum(1 / len(sample) for sample in samples))
    t_values = np.random.RandomState(0).standard_t(
        degrees_of_freedom, (SEED_DRAW_COUNT, len(resampled_differences))
    )
    low, high = np.percentile(resampled_differences + standard_error * t_values, PERCENTILES)
    return float(low), float(high)
