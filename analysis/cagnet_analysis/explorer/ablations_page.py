"""Each study's rows against its baseline, and against the paper where it has them."""

from collections.abc import Iterable, Mapping

import streamlit as st

from cagnet_analysis.bootstrap import RESAMPLE_COUNT
from cagnet_analysis.comparison import (
    MIN_PHOTO_COUNT,
    MIN_SEED_COUNT,
    NOT_RECORDED,
    NOT_RUN,
    TOO_LITTLE_DATA,
    StudyGroup,
    group_study_runs,
    select_group,
)
from cagnet_analysis.explorer.widgets import bind_to_url, show_errors, show_item, show_warning
from cagnet_analysis.records import SIZE_BOUNDS
from cagnet_analysis.runs import Run
from cagnet_analysis.studies import DEFAULT_STUDY, Study, load_catalogue

ALL_SIZES, BEST_GROUP = "all", "Most complete"


def show_page(runs: Mapping[str, Run]) -> None:
    groups = group_study_runs(runs.values()) or {"": StudyGroup([])}
    custom_studies = _read_custom_studies(groups.values())
    studies = custom_studies | load_catalogue().studies
    name = st.selectbox(
        "Study",
        list(studies),
        0 if custom_studies else list(studies).index(DEFAULT_STUDY),
        lambda name: f"{studies[name].source or name}: {studies[name].title}",
        **bind_to_url("study"),
    )
    size_option = st.sidebar.radio("Region size", [ALL_SIZES, *SIZE_BOUNDS], **bind_to_url("size"))
    study, size = studies[name], None if size_option == ALL_SIZES else size_option
    group = _select_group(groups, study)
    if not size and any(row.paper for row in study.rows):
        st.markdown(
            "**The paper's figures are on Visual Genome and ours are not, so compare the order of the rows, "
            "never the two columns.**"
        )
    if study.note:
        st.text(study.note)
    verdicts = set()
    for measure in study.reported_measures:
        with show_errors():
            table, stem = (
                group.create_table(study, measure, size),
                "-".join(filter(None, (name, measure, size))),
            )
            st.subheader(table.title, anchor=False)
            verdicts |= set(table.frame["Verdict"])
            if NOT_RECORDED in set(table.frame["Verdict"]) and not table.frame["Seeds"].any():
                st.caption("The records of these runs have no value for this.")
                continue
            show_item(stem, table)
            if agreement := group.describe_agreement(table):
                st.markdown(agreement)
            if (chart := group.create_chart(study, table)).marks:
                show_item(f"{stem}-change", chart)
    command = f"cagnet ablate {name}{'.toml' if name in custom_studies else ''} --data DIR --out OUT"
    for verdict, subject, option in (
        (NOT_RUN, "the missing rows", ""),
        (TOO_LITTLE_DATA, "more seeds", " --seeds 3"),
    ):
        if verdict in verdicts:
            st.markdown(f"To train {subject}:")
            st.code(command + option, "sh")
    st.caption(
        f"Change is from the baseline. Its 95% interval covers the seeds and {RESAMPLE_COUNT:,} paired "
        f"resamples of the photos, and needs {MIN_SEED_COUNT} seeds of each row and {MIN_PHOTO_COUNT} "
        "photos. A row helps or hurts if the interval excludes zero. Spread is the range over its seeds."
    )


def _read_custom_studies(groups: Iterable[StudyGroup]) -> dict[str, Study]:
    custom_studies: dict[str, Study] = {}
    for studies, errors in map(StudyGroup.read_studies, groups):
        custom_studies |= {
            name: study for name, study in studies.items() if name not in load_catalogue().studies
        }
        for error in errors:
            show_warning(error)
    return custom_studies


def _select_group(groups: Mapping[str, StudyGroup], study: Study) -> StudyGroup:
    """The directory that holds most of the study's rows, unless the user chooses another."""
    choice = (
        st.sidebar.selectbox("Directory", [BEST_GROUP, *groups], **bind_to_url("folder", groups))
        if len(groups) > 1
        else BEST_GROUP
    )
    return groups.get(choice) or select_group(groups.values(), study)
