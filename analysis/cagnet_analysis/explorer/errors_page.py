"""The error analysis of one run or of a pair."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import streamlit as st

from cagnet.data.annotations import AnnotatedPhoto, read_annotations
from cagnet.errors import CagnetError
from cagnet.evaluation.mean_ap import IOU_THRESHOLDS, METEOR_THRESHOLDS, merge_regions
from cagnet.io.drawing import draw
from cagnet.io.images import load_photo
from cagnet.regions import Regions
from cagnet_analysis import breakdown
from cagnet_analysis.explorer.widgets import NO_RECORD_MESSAGE, bind_to_url, show_charts
from cagnet_analysis.runs import Run, select_default_pair

NO_SECOND_RUN = "(no second run)"
PHOTOS_PER_PAGE = 3


def show_page(runs: Mapping[str, Run], data: Path | None) -> None:
    if not (scored_names := [name for name, run in runs.items() if run.record]):
        st.info(NO_RECORD_MESSAGE)
        return
    left, right = st.columns(2, gap="large")
    second_options = [NO_SECOND_RUN, *scored_names]
    first, *second = (scored_names.index(run.name) for run in select_default_pair(runs.values()))
    names = [
        left.selectbox("Run A", scored_names, first, **bind_to_url("a", scored_names)),
        right.selectbox(
            "Run B", second_options, 1 + second[0] if second else 0, **bind_to_url("b", second_options)
        ),
    ]
    selected_runs = [runs[name] for name in dict.fromkeys(names) if name in runs]
    with st.sidebar:
        source = st.radio("Boxes", ("detected", "truth"), horizontal=True, **bind_to_url("boxes"))
        iou = st.selectbox("IoU threshold of the curve", IOU_THRESHOLDS, 2, **bind_to_url("iou"))
        meteor = st.selectbox("METEOR threshold of the curve", METEOR_THRESHOLDS, 3, **bind_to_url("meteor"))
    show_charts(breakdown.create_error_charts(selected_runs, source, iou, meteor))
    st.caption("A small region covers under 4% of its photo, and a large one 20% or more.")
    st.subheader("Photos", anchor=False)
    if data:
        _show_photos(selected_runs, data)
    else:
        st.info("Start with `cagnet explore --data DIR` to see the photos, with true and predicted regions.")


@st.cache_resource(max_entries=3, show_spinner="Reading the annotations")
def _read_photos(data: Path, split: str) -> dict[str, AnnotatedPhoto]:
    return {photo.id: photo for photo in read_annotations(data, split)}


def _show_photos(runs: Sequence[Run], data: Path) -> None:
    record, ranking = runs[0].record, breakdown.rank_photos(runs)
    assert record
    photos = _read_photos(data, record.split)
    if not photos.keys() >= set(ranking["id"]):
        raise CagnetError(
            f"--data lacks photos of {record.data} {record.split}, on which {runs[0].name} was scored"
        )
    orders = ("A beats B most", "B beats A most") if runs[1:] else ("Worst", "Best")
    left, right = st.columns(2, gap="large")
    order = left.radio("First", orders, horizontal=True, **bind_to_url("order"))
    page_number = right.number_input("Page", 1, -(-len(ranking) // PHOTOS_PER_PAGE), **bind_to_url("photos"))
    st.caption("Each run shows its top detected regions, and the recall of all its regions.")
    ranking, start = ranking[:: 1 if order == orders[0] else -1], (page_number - 1) * PHOTOS_PER_PAGE
    for photo_index, row in ranking[start : start + PHOTOS_PER_PAGE].iterrows():
        photo = photos[row["id"]]
        groups = merge_regions(photo.boxes, photo.phrases)
        true_regions = Regions(
            groups.boxes, np.ones(len(groups.boxes)), [texts[0] for texts in groups.references]
        )
        panels = {f"True regions of {photo.id}": true_regions} | {
            f"{side}: {run.name} finds {row[side]:.0f}%": breakdown.read_top_regions(run, photo_index)
            for side, run in zip("AB", runs, strict=False)
        }
        image = load_photo(photo.path)
        for column, (label, regions) in zip(st.columns(len(panels)), panels.items(), strict=True):
            column.text(label)
            column.image(draw(image, regions), width="stretch", output_format="JPEG")
