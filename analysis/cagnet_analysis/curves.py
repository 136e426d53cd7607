"""Training curves: smoothing, bands across seeds, and the settings in which runs differ."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pandas as pd

from cagnet_analysis.charts import Axis, Chart, Mark, Style, assign_styles, create_line
from cagnet_analysis.runs import LOG_FILE, RUN_FILE, Run
from cagnet_analysis.tables import Table

type Curve = tuple[np.ndarray, np.ndarray]

AXIS_COLUMNS = {"steps": "step", "time": "seconds"}
TITLES = {
    "loss": "Total loss",
    "val_mAP": "Validation mAP, detected boxes",
    "val_mAP_truth": "Validation mAP, true boxes",
    "val_word_loss": "Validation loss of a true word",
    "val_box_AP": "Validation box AP",
    "learning_rate": "Learning rate",
    "photos_per_second": "Photos a second",
}
MAX_POINT_COUNT = 300  # per drawn line
# A run is stopped if it has not logged for this long, nor for ten times its longest log interval.
LOG_TIMEOUT_SECONDS = 300


@dataclass(frozen=True)
class CurveOptions:
    axis: Literal["steps", "time"] = "steps"
    smoothing: float = 0  # the decay of an exponential moving average
    log_x: bool = False
    log_y: bool = False
    bands: bool = True  # draw runs that differ only in their seed as one line with a band


def get_curve_title(column: str) -> str:
    if column.startswith("fusion_"):
        _, stage, cue = [*column.split("_", 2), ""][:3]
        return f"Fusion coefficient: {cue}" + ("" if stage == "single" else f", {stage} stage")
    return TITLES.get(column) or f"Loss: {column.replace('_', ' ')}"


def list_logged_columns(logs: Iterable[pd.DataFrame]) -> list[str]:
    columns = dict.fromkeys(column for log in logs for column in log if column not in AXIS_COLUMNS.values())
    return sorted(columns, key=lambda column: (column not in TITLES, column.startswith("fusion_")))


def extract_curve(log: pd.DataFrame, column: str, options: CurveOptions) -> Curve:
    axis_column = AXIS_COLUMNS[options.axis]
    if column not in log or axis_column not in log:
        return np.empty(0), np.empty(0)
    x, y = log[axis_column].to_numpy(), log[column].to_numpy()
    x, y = x[finite_mask := np.isfinite(x + y)], y[finite_mask]
    # Validation scores are too sparse to smooth, and the learning rate has no noise.
    if options.smoothing and not column.startswith("val_") and column != "learning_rate":
        y = pd.Series(y).ewm(alpha=1 - options.smoothing).mean().to_numpy()
    return x, y


def find_runs_without_curve(
    logs: Mapping[str, pd.DataFrame], column: str, options: CurveOptions
) -> list[str]:
    return [name for name, log in logs.items() if not len(extract_curve(log, column, options)[0])]


def create_curve_chart(
    runs: Sequence[Run], logs: Mapping[str, pd.DataFrame], column: str, options: CurveOptions
) -> Chart:
    groups = group_by_seed(runs) if options.bands else [[run] for run in runs]
    marks = []
    for group, style in zip(groups, assign_styles([group[0].variant for group in groups]), strict=True):
        curves = {
            run: curve for run in group if len((curve := extract_curve(logs[run.name], column, options))[0])
        }
        if curves:
            first_run = next(iter(curves))
            name = first_run.name if len(curves) == 1 else f"{first_run.seedless_name} ({len(curves)} seeds)"
            marks += _create_mean_line(name, list(curves.values()), style)
    x_axis = Axis("step" if options.axis == "steps" else "seconds of training", options.log_x)
    return Chart(get_curve_title(column), x_axis, Axis(is_log=options.log_y), marks)


def group_by_seed(runs: Sequence[Run]) -> list[list[Run]]:
    """Group the runs of one recipe, data and starting point. A repeated seed starts another group."""
    groups, seed_counts = defaultdict(list), Counter[object]()
    for run in runs:
        recipe = run.metadata.recipe
        key = recipe.model_copy(update={"seed": 0}), run.metadata.data, _identify_starting_point(run)
        seed_counts[key, recipe.seed] += 1
        groups[key, seed_counts[key, recipe.seed]].append(run)
    return list(groups.values())


def _identify_starting_point(run: Run) -> str:
    """The detector's checksum, unless that depends on the seed.

    It does in a fine-tune, whose new nouns are initialized at random, and in a row with its own detector.
    """
    if run.metadata.recipe.training.start == "variant":
        return ""
    return run.seedless_name if run.seedless_name != run.name else run.metadata.start


def _create_mean_line(name: str, curves: list[Curve], style: Style) -> list[Mark]:
    """The mean and range of `curves`, each of which counts up to its last point."""
    x = _downsample_positions(*max(curves, key=lambda curve: curve[0][-1]))
    values = np.array([np.interp(x, *curve, right=np.nan) for curve in curves])
    band = (np.nanmin(values, axis=0), np.nanmax(values, axis=0)) if len(curves) > 1 else None
    return create_line(name, x, np.nanmean(values, axis=0), style, band)


def _downsample_positions(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """The values of `x` at both ends and at each bucket's extremes of `y`, which preserves spikes."""
    if len(x) <= MAX_POINT_COUNT:
        return x
    bucket_size = -(-2 * len(x) // MAX_POINT_COUNT)
    buckets = np.pad(y, (0, -len(y) % bucket_size), mode="edge").reshape(-1, bucket_size)
    offsets = np.arange(len(buckets)) * bucket_size
    return x[
        np.unique(np.r_[0, offsets + buckets.argmin(axis=1), offsets + buckets.argmax(axis=1), len(x) - 1])
    ]


def get_status(run: Run, log: pd.DataFrame) -> Literal["finished", "running", "stopped"]:
    if len(log) and log["step"].iloc[-1] >= run.metadata.recipe.training.steps:
        return "finished"
    paths = [path for name in (RUN_FILE, LOG_FILE) if (path := run.directory / name).exists()]
    log_interval = log["seconds"].diff().max() if "seconds" in log and len(log) > 1 else 0
    idle_seconds = time.time() - max((path.stat().st_mtime for path in paths), default=0)
    return "running" if idle_seconds < max(LOG_TIMEOUT_SECONDS, 10 * log_interval) else "stopped"


def create_progress_table(runs: Sequence[Run], logs: Mapping[str, pd.DataFrame]) -> Table:
    value_formats, rows = {"loss": "%.3f", "val_mAP": "%.2f", "val_mAP_truth": "%.2f"}, []
    for run in runs:
        log, step_count = logs[run.name], run.metadata.recipe.training.steps
        row = {"run": run.name, "status": get_status(run, log), "step": log["step"].max(), "of": step_count}
        for column in value_formats:
            values = extract_curve(log, column, CurveOptions())[1]
            row[TITLES[column]] = values[-1] if len(values) else np.nan
        rows.append(row)
    number_formats = {TITLES[column]: number_format for column, number_format in value_formats.items()}
    return Table("Progress", pd.DataFrame(rows), number_formats | {"step": "%.0f", "of": "%.0f"})


def create_settings_table(runs: Sequence[Run]) -> Table:
    """A row for each run, and a column for each setting that differs between them."""
    settings = pd.DataFrame([run.get_settings() for run in runs]).astype(str)
    columns = [pd.Series([run.name for run in runs], name="run"), settings.loc[:, settings.nunique() > 1]]
    return Table("Settings that differ", pd.concat(columns, axis="columns"))
