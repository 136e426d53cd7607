"""The measures that runs are compared by. The keys are those of `Record.scores`."""

from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

from cagnet.evaluation.mean_ap import IOU_THRESHOLDS, METEOR_THRESHOLDS
from cagnet_analysis.records import BoxSource

type Thresholds = Sequence[tuple[float, float | None]]


class Measure(NamedTuple):
    title: str
    decimals: int
    source: BoxSource = "detected"
    thresholds: Thresholds = ()  # for a mean of APs: each IoU threshold, with its METEOR threshold if any
    is_loss: bool = False  # lower is better


MAP_THRESHOLDS = tuple(product(IOU_THRESHOLDS, METEOR_THRESHOLDS))
WORD_LOSS, CIDER = "word_loss_truth", "CIDEr_truth"
MEASURES = {
    "mAP": Measure("mAP, detected boxes", 2, "detected", MAP_THRESHOLDS),
    "mAP_truth": Measure("mAP, true boxes", 2, "truth", MAP_THRESHOLDS),
    "METEOR": Measure("METEOR, detected boxes", 4),
    "METEOR_truth": Measure("METEOR, true boxes", 4, "truth"),
    CIDER: Measure("CIDEr, true boxes", 3, "truth"),
    WORD_LOSS: Measure("Loss of a true word, nats", 3, "truth", is_loss=True),
    "box_AP": Measure("Box AP", 2, "detected", [(iou, None) for iou in IOU_THRESHOLDS]),
} | {
    f"box_AP@{iou}": Measure(f"Box AP at IoU {iou}", 2, "detected", [(iou, None)]) for iou in (0.1, 0.3, 0.5)
}
