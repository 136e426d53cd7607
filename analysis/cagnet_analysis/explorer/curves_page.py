"""Overlay the training curves of the selected runs."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path

import pandas as pd
import streamlit as st

from cagnet.errors import format_names
from cagnet_analysis import curves
from cagnet_analysis.explorer.widgets import (
    ExportableView,
    bind_to_url,
    escape_markdown,
    iterate_grid_cells,
    show_errors,
    show_item,
    show_warning,
    warn_of_missing_runs,
)
from cagnet_analysis.logs import LogReader
from cagnet_analysis.runs import LOG_FILE, Run, select_default_runs

DEFAULT_COLUMNS = ("loss", "sentence", "val_mAP", "val_mAP_truth")


def show_page(runs: Mapping[str, Run]) -> Callable[[], None] | None:
    if not (logs := _read_logs(_select_runs(runs))):
        st.info("Choose some runs." if runs else "Waiting for a run to start.")
        return None
    selected_runs = [runs[name] for name in logs]
    available_columns = list(dict.fromkeys([*DEFAULT_COLUMNS, *curves.list_logged_columns(logs.values())]))
    columns = st.multiselect(
        "Curves", available_columns, DEFAULT_COLUMNS, curves.get_curve_title, **bind_to_url("curves")
    )
    with st.sidebar:
        options = curves.CurveOptions(
            st.radio("Against", ("steps", "time"), horizontal=True, **bind_to_url("axis")),
            st.slider("Smoothing", 0.0, 0.99, 0.0, **bind_to_url("smoothing")),
            st.toggle("Logarithmic x", **bind_to_url("log_x")),
            st.toggle("Logarithmic y", **bind_to_url("log_y")),
            st.toggle(
                "A band across seeds", True, help="Their mean and their range.", **bind_to_url("bands")
            ),
        )
    for run in selected_runs:
        if invalid_line_count := _get_log_reader(run.directory).invalid_line_count:
            show_warning(f"{run.name}: {invalid_line_count} invalid lines of {LOG_FILE} are skipped")

    create_chart = partial(curves.create_curve_chart, selected_runs, options=options)
    chart_views = {}
    for column, cell in zip(columns, iterate_grid_cells(), strict=False):
        with cell:
            if (chart := create_chart(logs, column)).marks:
                chart_views[column] = ExportableView(column, chart)
            if names := curves.find_runs_without_curve(logs, column, options):
                st.caption(escape_markdown(f"{chart.title}: no data for {format_names(names)}"))
    st.subheader("Progress", anchor=False)
    progress_view = ExportableView("progress", curves.create_progress_table(selected_runs, logs))
    if len(selected_runs) > 1:
        st.subheader("Settings that differ", anchor=False)
        show_item("settings", curves.create_settings_table(selected_runs))
    layout_state = _get_layout_state(selected_runs, logs)

    def redraw_views() -> None:
        current_logs = logs | _read_logs(selected_runs)
        if _get_layout_state(selected_runs, current_logs) != layout_state:
            st.rerun()
        for column, view in chart_views.items():
            view.draw_item(create_chart(current_logs, column))
        progress_view.draw_item(curves.create_progress_table(selected_runs, current_logs))

    # A stopped run is polled too, since it may be resumed.
    if any(curves.get_status(run, logs[run.name]) != "finished" for run in selected_runs):
        return redraw_views
    for view in (*chart_views.values(), progress_view):
        view.draw_item(view.item)
    return None


def _select_runs(runs: Mapping[str, Run]) -> list[Run]:
    """Until the user changes it, the selection follows the default, which grows as runs start."""
    warn_of_missing_runs("runs", runs)
    if not runs:
        return []
    default_names = [run.name for run in select_default_runs(list(runs.values()))]
    if st.session_state.get("runs") == st.session_state.get("default_runs", default_names) != default_names:
        st.session_state["runs"] = default_names
    st.session_state["default_runs"] = default_names
    return [runs[name] for name in st.multiselect("Runs", list(runs), default_names, **bind_to_url("runs"))]


def _get_layout_state(runs: Sequence[Run], logs: Mapping[str, pd.DataFrame]) -> list[object]:
    """What the page's options and messages depend on."""
    return [(list(logs[run.name]), _get_log_reader(run.directory).invalid_line_count) for run in runs]


@st.cache_resource(max_entries=500, show_spinner=False)
def _get_log_reader(run_directory: Path) -> LogReader:
    return LogReader(run_directory / LOG_FILE)


def _read_logs(runs: Sequence[Run]) -> dict[str, pd.DataFrame]:
    logs = {}
    for run in runs:
        with show_errors(), run.report_read_errors(LOG_FILE):
            logs[run.name] = _get_log_reader(run.directory).read_entries()
    return logs
