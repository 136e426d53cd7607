"""Quality against latency and parameter count."""

from collections.abc import Mapping

import streamlit as st

from cagnet_analysis import cost
from cagnet_analysis.explorer.widgets import NO_RECORD_MESSAGE, bind_to_url, show_charts, show_item
from cagnet_analysis.measures import CIDER, MEASURES, WORD_LOSS
from cagnet_analysis.runs import Run

QUALITY_MEASURES = ("mAP", "mAP_truth", "METEOR", CIDER, WORD_LOSS)


def show_page(runs: Mapping[str, Run]) -> None:
    if not (records := {name: run.record for name, run in runs.items() if run.record}):
        st.info(NO_RECORD_MESSAGE)
        return
    default_names = [run.name for run in cost.select_timed_runs(runs.values())]
    names = st.multiselect("Runs", list(records), default_names, **bind_to_url("systems", records))
    measures = [key for key in QUALITY_MEASURES if any(key in record.scores for record in records.values())]
    measure = st.sidebar.selectbox(
        "Quality", measures, 0, lambda key: MEASURES[key].title, **bind_to_url("measure")
    )
    if not names:
        st.info("Choose some runs.")
        return
    table = cost.create_cost_table([runs[name] for name in names], measure)
    if table.frame["Timed on"].nunique() > 1 or table.frame["Timed on"].str.contains("shared").any():
        st.warning("These times are from different or shared machines, so they are not comparable.")
    if table.frame["Scored on"].nunique() > 1:
        st.warning("These scores are on different photos, so they are not comparable.")
    show_charts(cost.create_cost_charts(table))
    show_item("cost", table)
    st.caption("Time is the median from a file to its regions. Parameters exclude the backbone.")
