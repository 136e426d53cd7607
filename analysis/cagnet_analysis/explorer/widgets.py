"""The widgets that the pages share."""

import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import streamlit as st
from streamlit.delta_generator import DeltaGenerator

from cagnet.errors import CagnetError, format_names
from cagnet_analysis.charts import Chart
from cagnet_analysis.plotly_renderer import create_plotly_figure
from cagnet_analysis.report import Exportable, list_file_formats, render_file
from cagnet_analysis.tables import Table

FORMAT_LABELS = {"csv": "CSV", "tex": "LaTeX", "pdf": "PDF", "png": "PNG"}
NO_RECORD_MESSAGE = (
    "No run has been scored. `cagnet record RUN --data DIR` scores one; `cagnet ablate` scores its own."
)


def bind_to_url(key: str, run_names: Collection[str] | None = None) -> dict[str, Any]:
    """The options that store a widget's value in the URL's parameter `key`.

    Streamlit silently drops a value that is not an option, so those outside `run_names` are reported.
    """
    if run_names is not None:
        warn_of_missing_runs(key, run_names)
    return {"key": key, "bind": "query-params"}


def warn_of_missing_runs(key: str, run_names: Collection[str]) -> None:
    if missing_names := [name for name in st.query_params.get_all(key) if name and name not in run_names]:
        show_warning(f"The link names {format_names(missing_names)}, which this page does not have")


def escape_markdown(text: str) -> str:
    """A code span, the only Markdown in which Streamlit creates no links, icons or formulas."""
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {' '.join(text.split())} {fence}"


def show_warning(text: str) -> None:
    st.warning(escape_markdown(text))


@contextmanager
def show_errors() -> Iterator[None]:
    try:
        yield
    except CagnetError as error:
        show_warning(str(error))


def iterate_grid_cells() -> Iterator[DeltaGenerator]:
    """The cells of a two-column grid, row by row."""
    while True:
        yield from st.columns(2, gap="large")


class ExportableView:
    """A table or chart above its download buttons.

    Drawing a download button again revokes the previous one's callback, which fails a download in progress.
    So `draw_item` replaces only the item, and the buttons export whichever item was drawn last.
    """

    def __init__(self, name: str, item: Exportable) -> None:
        self.name, self.item, self.placeholder = name, item, st.empty()
        with st.container(horizontal=True, horizontal_alignment="right"):
            for file_format in list_file_formats(item):
                label, file_name = f"↓ {FORMAT_LABELS[file_format]}", f"{name}.{file_format}"
                render = partial(self._render_item, file_format)
                st.download_button(
                    label, render, file_name, key=file_name, on_click="ignore", type="tertiary"
                )

    def draw_item(self, item: Exportable) -> None:
        self.item = item
        if isinstance(item, Table):
            columns = {
                column: st.column_config.NumberColumn(format=number_format)
                for column, number_format in item.number_formats.items()
            }
            self.placeholder.dataframe(
                item.round_numbers(), hide_index=True, placeholder="", column_config=columns
            )
        else:
            self.placeholder.plotly_chart(
                create_plotly_figure(item),
                key=f"chart-{self.name}",
                height=item.height,
                config={"displaylogo": False},
            )

    def _render_item(self, file_format: str) -> bytes:
        return render_file(self.item, file_format)


def show_item(name: str, item: Exportable) -> None:
    ExportableView(name, item).draw_item(item)


def show_charts(charts: Mapping[str, Chart]) -> None:
    for (name, chart), cell in zip(charts.items(), iterate_grid_cells(), strict=False):
        with cell:
            show_item(name, chart)
