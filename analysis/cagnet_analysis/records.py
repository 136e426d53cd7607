"""A run's results on a split: `scores.json`, and per-photo results in `regions.npz`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from cagnet.evaluation.mean_ap import IOU_THRESHOLDS, METEOR_THRESHOLDS, compute_average_precision
from cagnet.io.files import write_atomically, write_text
from cagnet.storage.documents import VersionedDocument

SCORES_FILE, ARRAYS_FILE = "scores.json", "regions.npz"
BoxSource = Literal["detected", "truth"]
IOU_LEVELS = (0.1, *IOU_THRESHOLDS)
# The exclusive upper bound of each size class, as a fraction of the photo's area.
SIZE_BOUNDS = {"small": 0.04, "medium": 0.2, "large": np.inf}
# The keys in `ARRAYS_FILE` of the fields of `Outcomes`, in order.
OUTCOME_KEYS = ("photos", "placed", "said", "sizes", "positives")


class Record(VersionedDocument):
    data: str
    split: str
    checksum: str  # of the split's annotations; records with equal checksums can be paired by photo
    photos: int
    scores: dict[str, float]  # keys of scores on true boxes end in `_truth`
    parameters: int  # of the detector and the decoder
    megabytes: float
    milliseconds: float  # median latency from a photo's file to its regions
    device: str
    jobs: int  # the number of concurrent runs, which inflates `milliseconds`


class Outcomes(NamedTuple):
    """The match of each of a split's N predictions, by descending score."""

    photo_indices: np.ndarray  # (N,)
    iou_levels: np.ndarray  # (N,): the number of `IOU_LEVELS` reached
    meteor_levels: np.ndarray  # (N,): the number of `METEOR_THRESHOLDS` exceeded
    size_indices: np.ndarray  # (N,): the size class of the matched true region, or else of the prediction
    positive_counts: np.ndarray  # (photos, size classes): true regions

    def get_true_positive_mask(self, iou: float, meteor: float | None = None) -> np.ndarray:
        meteor_level = 0 if meteor is None else METEOR_THRESHOLDS.index(meteor) + 1
        return (self.iou_levels > IOU_LEVELS.index(iou)) & (self.meteor_levels >= meteor_level)

    def compute_ap(self, iou: float, meteor: float | None = None) -> float:
        return 100 * compute_average_precision(
            self.get_true_positive_mask(iou, meteor), self.positive_counts.sum()
        )

    def filter_by_size(self, size_index: int) -> "Outcomes":
        mask = self.size_indices == size_index
        return Outcomes._make([*(field[mask] for field in self[:-1]), self.positive_counts[:, [size_index]]])


def write_record(run_directory: Path, record: Record, arrays: Mapping[str, np.ndarray]) -> None:
    """`SCORES_FILE` is written last, so its presence implies a complete record."""
    with write_atomically(run_directory / ARRAYS_FILE) as temporary_path:
        np.savez_compressed(temporary_path, allow_pickle=False, **arrays)
    write_text(run_directory / SCORES_FILE, record.model_dump_json(indent=1) + "\n")
