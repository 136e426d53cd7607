"""Quality against latency and parameter count."""

from collections.abc import Iterable, Sequence

import pandas as pd

from cagnet_analysis.charts import Axis, Chart, Line, assign_styles
from cagnet_analysis.measures import MEASURES
from cagnet_analysis.runs import Run
from cagnet_analysis.tables import Table

COST_COLUMNS = {"time": "Milliseconds a photo", "parameters": "Million parameters"}


def select_timed_runs(runs: Iterable[Run]) -> list[Run]:
    """The scored runs that were timed without concurrent runs or, if there are none, all scored runs."""
    scored_runs = [run for run in runs if run.record]
    return [run for run in scored_runs if run.record and run.record.jobs == 1] or scored_runs


def create_cost_table(runs: Sequence[Run], measure: str) -> Table:
    title, decimals = MEASURES[measure].title, MEASURES[measure].decimals
    frame = pd.DataFrame(
        {
            "Run": run.name,
            "System": run.variant,
            title: record.scores.get(measure, float("nan")),
            COST_COLUMNS["time"]: record.milliseconds,
            COST_COLUMNS["parameters"]: record.parameters / 1e6,
            "MB stored": record.megabytes,
            "Scored on": f"{record.data} {record.split}",
            "Timed on": record.device + (f", shared by {record.jobs} runs" if record.jobs > 1 else ""),
        }
        for run in runs
        if (record := run.record)
    )
    number_formats = dict(zip(frame.columns[2:6], (f"%.{decimals}f", "%.1f", "%.2f", "%.1f"), strict=True))
    return Table("Cost", frame, number_formats)


def create_cost_charts(table: Table) -> dict[str, Chart]:
    frame = table.frame
    score_column, styles = frame.columns[2], assign_styles(list(frame["System"]))
    return {
        f"cost-{name}": Chart(
            f"Quality against {name}",
            Axis(column.lower()),
            Axis(score_column),
            [
                Line([row[column]], [row[score_column]], style, row["Run"], has_line=False, marker_size=11)
                for (_, row), style in zip(frame.iterrows(), styles, strict=True)
            ],
        )
        for name, column in COST_COLUMNS.items()
    }
