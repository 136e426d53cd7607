"""Export the explorer's tables and figures as files."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from tqdm import tqdm

from cagnet.errors import CagnetError
from cagnet_analysis import breakdown, clusters, cost, curves
from cagnet_analysis.charts import Chart
from cagnet_analysis.comparison import StudyGroup, group_study_runs
from cagnet_analysis.export_directory import check_replaceable, write_files
from cagnet_analysis.logs import LogReader
from cagnet_analysis.records import SIZE_BOUNDS
from cagnet_analysis.runs import LOG_FILE, Run, find_runs, select_default_pair, select_default_runs
from cagnet_analysis.tables import Table, render_csv, render_latex

type Exportable = Table | Chart
logger = logging.getLogger(__name__)


def list_file_formats(item: Exportable) -> tuple[str, str]:
    return ("csv", "tex") if isinstance(item, Table) else ("pdf", "png")


def render_file(item: Exportable, file_format: str) -> bytes:
    if isinstance(item, Table):
        return render_csv(item) if file_format == "csv" else render_latex(item)
    from cagnet_analysis.matplotlib_renderer import render_chart  # slow to import, and pages rarely need it

    return render_chart(item, file_format)


def write_report(directories: Sequence[Path], output_directory: Path) -> int:
    """Export the runs under `directories`, and return the number of files written."""
    runs, errors = find_runs(directories)
    if not runs:
        raise CagnetError("; ".join(errors))
    for error in errors:
        logger.warning("Skipped %s", error)
    items = {
        f"{stem}.{file_format}": (item, file_format)
        for stem, item in iterate_exportables(list(runs.values()))
        for file_format in list_file_formats(item)
    }
    check_replaceable(output_directory, items)
    write_files(
        output_directory, {name: render_file(*items[name]) for name in tqdm(items, "Exporting", disable=None)}
    )
    return len(items)


def iterate_exportables(runs: Sequence[Run]) -> Iterator[tuple[str, Exportable]]:
    """Each table and chart, with its relative path without a suffix."""
    groups = group_study_runs(runs)
    for number, group in enumerate(groups.values(), start=1):
        yield from _iterate_study_exportables(group, f"studies{number if len(groups) > 1 else ''}")

    default_runs = select_default_runs(runs)
    logs = {run.name: LogReader(run.directory / LOG_FILE).read_entries() for run in default_runs}
    yield "settings", curves.create_settings_table(default_runs)
    for column in filter(str.isidentifier, curves.list_logged_columns(logs.values())):  # used as file names
        yield f"curves/{column}", curves.create_curve_chart(default_runs, logs, column, curves.CurveOptions())
    if timed_runs := cost.select_timed_runs(runs):
        yield "cost", (table := cost.create_cost_table(timed_runs, "mAP"))
        yield from cost.create_cost_charts(table).items()
        with _log_errors():
            charts = breakdown.create_error_charts(select_default_pair(runs), "detected")
            yield from ((f"errors/{name}", chart) for name, chart in charts.items())
    with _log_errors():
        vocabulary = clusters.read_vocabulary(next(filter(clusters.has_vocabulary, runs), None))
        yield "attributes", clusters.create_cluster_table(clusters.create_word_table(vocabulary))


def _iterate_study_exportables(group: StudyGroup, directory: str) -> Iterator[tuple[str, Exportable]]:
    studies, errors = group.read_studies()
    for error in errors:
        logger.warning("Skipped %s", error)
    for name, study in studies.items():
        for measure in study.reported_measures:
            for size in (None, *SIZE_BOUNDS):
                with _log_errors():
                    table = group.create_table(study, measure, size)
                    stem = "-".join(filter(None, (f"{directory}/{name}", measure, size)))
                    if table.frame["Seeds"].any():
                        yield stem, table
                    if not size and (chart := group.create_chart(study, table)).marks:
                        yield f"{stem}-change", chart


@contextmanager
def _log_errors() -> Iterator[None]:
    try:
        yield
    except CagnetError as error:
        logger.warning("Skipped %s", error)
