"""Decompose a run's mAP by threshold, by region size, into box and caption errors, and by photo."""

from collections.abc import Callable, Sequence

import numpy as np
import pandas as pd

from cagnet.errors import CagnetError
from cagnet.evaluation.mean_ap import IOU_THRESHOLDS, METEOR_THRESHOLDS
from cagnet.regions import Regions
from cagnet_analysis.charts import Axis, Chart, assign_styles, create_bar_chart, create_heatmap, create_line
from cagnet_analysis.measures import MAP_THRESHOLDS
from cagnet_analysis.records import SIZE_BOUNDS, BoxSource, Outcomes
from cagnet_analysis.runs import Run

MAX_CURVE_POINTS = 200


def compute_ap_grid(outcomes: Outcomes) -> pd.DataFrame:
    values = [[outcomes.compute_ap(iou, meteor) for meteor in METEOR_THRESHOLDS] for iou in IOU_THRESHOLDS]
    ious = pd.Index(IOU_THRESHOLDS, name="IoU at least")
    meteors = pd.Index(METEOR_THRESHOLDS, name="METEOR above")
    return pd.DataFrame(values, ious, meteors).rename(index="{:g}".format, columns="{:g}".format)


def compute_mean_ap(outcomes: Outcomes) -> float:
    return float(np.mean([outcomes.compute_ap(*pair) for pair in MAP_THRESHOLDS]))


def decompose_errors(outcomes: Outcomes) -> dict[str, float]:
    """Divide 100 into the loss from boxes alone, the further loss from captions, and mAP."""
    box_ap = float(np.mean([outcomes.compute_ap(iou) for iou in IOU_THRESHOLDS]))
    mean_ap = compute_mean_ap(outcomes)
    return {"lost to boxes": 100 - box_ap, "lost to words": box_ap - mean_ap, "mAP": mean_ap}


def compute_mean_ap_by_size(outcomes: Outcomes) -> dict[str, float]:
    counts = outcomes.positive_counts.sum(axis=0)
    return {
        f"{name} ({counts[index]:,})": compute_mean_ap(outcomes.filter_by_size(index))
        for index, name in enumerate(SIZE_BOUNDS)
        if counts[index]
    }


def compute_precision_recall(outcomes: Outcomes, iou: float, meteor: float) -> tuple[np.ndarray, np.ndarray]:
    """Recall, and the interpolated precision: the maximum at that recall or above."""
    ranks = np.flatnonzero(outcomes.get_true_positive_mask(iou, meteor)) + 1
    true_counts = np.arange(len(ranks)) + 1
    precisions = np.maximum.accumulate((true_counts / ranks)[::-1])[::-1]
    indices = np.unique(np.linspace(0, len(ranks) - 1, min(MAX_CURVE_POINTS, len(ranks))).astype(int))
    return true_counts[indices] / outcomes.positive_counts.sum(), precisions[indices]


def compute_photo_recalls(outcomes: Outcomes) -> np.ndarray:
    """Each photo's recall in percent, averaged over the thresholds of mAP."""
    weights = np.mean([outcomes.get_true_positive_mask(*pair) for pair in MAP_THRESHOLDS], axis=0)
    positive_counts = outcomes.positive_counts.sum(axis=1)
    return 100 * np.bincount(outcomes.photo_indices, weights, len(positive_counts)) / positive_counts.clip(1)


def rank_photos(runs: Sequence[Run]) -> pd.DataFrame:
    """Recalls by photo index. Sorted by descending A - B for two runs, and by ascending A for one."""
    _require_same_photos(runs)
    recalls = [compute_photo_recalls(run.read_outcomes("detected")) for run in runs]
    ids = np.char.decode(runs[0].read_arrays("ids")["ids"])
    frame = pd.DataFrame({"id": ids} | dict(zip("AB", recalls, strict=False)))
    return frame.iloc[np.argsort(recalls[1] - recalls[0] if recalls[1:] else recalls[0], kind="stable")]


def read_top_regions(run: Run, photo_index: int) -> Regions:
    arrays = run.read_arrays("shown/")
    mask = arrays["photos"] == photo_index
    captions = [caption.decode() for caption in arrays["captions"][mask]]
    return Regions(arrays["boxes"][mask].astype(float), np.ones(len(captions)), captions)


def create_error_charts(
    runs: Sequence[Run], source: BoxSource, iou: float = 0.5, meteor: float = 0.15
) -> dict[str, Chart]:
    """`runs` holds one run or two. `iou` and `meteor` are the thresholds of the precision-recall curve."""
    _require_same_photos(runs)
    outcomes = {run.name: run.read_outcomes(source) for run in runs}
    styles = assign_styles([run.variant for run in runs])

    def create_bars(title: str, label: str, compute_values: Callable[[Outcomes], dict[str, float]]) -> Chart:
        series = {name: compute_values(run_outcomes) for name, run_outcomes in outcomes.items()}
        return create_bar_chart(title, label, series, styles, decimals=1)

    grids = list(map(compute_ap_grid, outcomes.values()))
    charts = {"ap-grid": create_heatmap(f"AP of {runs[0].name}", grids[0])}
    if len(runs) > 1:
        title = f"AP of {runs[0].name} minus {runs[1].name}"
        charts["ap-lead"] = create_heatmap(title, grids[0] - grids[1], is_signed=True)
    lines = [
        mark
        for (name, run_outcomes), style in zip(outcomes.items(), styles, strict=True)
        for mark in create_line(name, *compute_precision_recall(run_outcomes, iou, meteor), style)
    ]
    return charts | {
        "losses": create_bars("Error decomposition", "points of mAP", decompose_errors),
        "sizes": create_bars("By region size (true regions)", "mAP", compute_mean_ap_by_size),
        "precision-recall": Chart(
            f"At IoU {iou:g} and METEOR {meteor:g}", Axis("recall"), Axis("precision"), lines
        ),
    }


def _require_same_photos(runs: Sequence[Run]) -> None:
    if len({run.record.checksum for run in runs if run.record}) > 1:
        raise CagnetError(f"{runs[0].name} and {runs[1].name} were scored on different photos")
