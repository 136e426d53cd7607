"""The layout that all pages share, and the timer that keeps them current."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path

import streamlit as st

from cagnet_analysis.explorer import ablations_page, attributes_page, cost_page, curves_page, errors_page
from cagnet_analysis.explorer.widgets import bind_to_url, show_errors, show_warning
from cagnet_analysis.runs import Run, find_runs, get_run_file_versions

# A page may return a callback that redraws its live elements.
type Page = Callable[[Mapping[str, Run]], Callable[[], None] | None]

PAGES = ("Curves", "Ablations", "Errors", "Cost", "Attributes")
MAX_WARNING_COUNT = 5
POLL_INTERVAL_SECONDS = 3
SIDEBAR_WIDTH = 220  # pixels


def show_explorer(directories: Sequence[Path], data: Path | None) -> None:
    st.set_page_config("cagnet explorer", "📈", layout="wide", initial_sidebar_state=SIDEBAR_WIDTH)
    file_versions = get_run_file_versions(directories)
    runs, errors = find_runs(directories)
    st.sidebar.title("cagnet explorer")
    page_name = st.sidebar.radio("Page", PAGES, label_visibility="collapsed", **bind_to_url("page"))
    st.sidebar.caption(
        f"{len(runs)} runs, {'from your directories' if directories else 'recorded by the project'}."
    )
    st.header(page_name, anchor=False)
    for error in errors[:MAX_WARNING_COUNT]:
        show_warning(error)
    if remaining_errors := errors[MAX_WARNING_COUNT:]:
        st.expander(f"{len(remaining_errors)} more cannot be read").text("\n".join(remaining_errors))
    pages: dict[str, Page] = {
        "Curves": curves_page.show_page,
        "Ablations": ablations_page.show_page,
        "Errors": partial(errors_page.show_page, data=data),
        "Cost": cost_page.show_page,
        "Attributes": attributes_page.show_page,
    }
    redraw = None
    with show_errors():
        redraw = pages[page_name](runs)

    # There is one timer, because Streamlit deletes a generated download after two runs of any fragment.
    @st.fragment(run_every=POLL_INTERVAL_SECONDS if directories else None)
    def poll_files() -> None:
        if get_run_file_versions(directories) != file_versions:
            st.rerun()
        if redraw:
            redraw()

    poll_files()
