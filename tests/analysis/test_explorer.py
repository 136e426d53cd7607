"""The explorer's pages, through Streamlit's `AppTest`."""

import csv
import json
import socket
import sys

import pandas as pd
import pytest
from streamlit.testing.v1 import AppTest

from cagnet_analysis.comparison import PAPER_COLUMN
from cagnet_analysis.explorer.frame import PAGES
from cagnet_analysis.report import iterate_exportables, render_file
from cagnet_analysis.runs import find_runs
from cagnet_analysis.studies import Row, Study, StudyDefinition, load_catalogue
from support import SPECIAL_CHARACTER_TEXT, write_run, write_shapes, write_study

TWO_ROWS = {"l-seed0": "l-seed0", "l+g-seed0": "l+g-seed0"}


@pytest.fixture(autouse=True)
def restore_main_module(monkeypatch):
    """AppTest leaves its script as `__main__`, which a process spawned later would run."""
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])


def run_script(directories, data):
    from cagnet_analysis.explorer.frame import show_explorer

    show_explorer(directories, data)


def open_page(directories=(), data=None, **query):
    app = AppTest.from_function(run_script, args=(directories, data), default_timeout=60)
    app.query_params.update(query)
    assert not app.run().exception
    return app


@pytest.mark.parametrize("page", PAGES)
def test_each_page_opens_on_the_recorded_runs(page):
    app = open_page(page=page)
    assert app.header[0].value == page and app.get("plotly_chart") and not app.warning


def test_every_study_shows_its_rows_beside_the_papers(tmp_path):
    app = open_page([write_study(tmp_path, TWO_ROWS)], page="Ablations")
    for name, study in load_catalogue().studies.items():
        table = app.selectbox("study").set_value(name).run().dataframe[0].value
        assert (
            list(table["Row"]) == [row.label for row in study.rows] and f"ablate {name} " in app.code[0].value
        )
        assert (PAPER_COLUMN in table) == (name not in ("aperture", "graph"))
        assert "Ours (flickr-regions test)" in table


def test_a_users_study_opens_first_and_its_texts_stay_text(tmp_path):
    rows = (Row(label=SPECIAL_CHARACTER_TEXT, recipe="l"), Row(label="Custom", recipe="recipes/custom.toml"))
    study = Study(
        title=SPECIAL_CHARACTER_TEXT, note=SPECIAL_CHARACTER_TEXT, baseline=SPECIAL_CHARACTER_TEXT, rows=rows
    )
    write_study(tmp_path, {"l-seed0": "l-seed0", "custom-seed0": "l+g-seed0"})
    StudyDefinition(name="my-study", study=study).write_file(tmp_path)
    (tmp_path / "study-truncated.json").write_text("{")
    app = open_page([tmp_path], page="Ablations")
    table = app.dataframe[0].value
    assert list(table["Row"]) == [SPECIAL_CHARACTER_TEXT, "Custom"] and table["Change"].notna()[1]
    assert app.text[0].value == SPECIAL_CHARACTER_TEXT and "ablate my-study.toml " in app.code[0].value
    assert "cannot read study-truncated.json" in app.warning[0].value


def test_every_exported_cell_equals_the_displayed_one(tmp_path):
    write_study(
        tmp_path, {f"{row}-seed{seed}": f"l-seed{seed}" for row in ("fcln", "mhrn") for seed in (0, 1)}
    )
    study_label = "CAG-Net, Table 1: The systems side by side"
    element = open_page([tmp_path], page="Ablations", study=study_label).dataframe[2]
    formats = {
        column: config.get("type_config", {}).get("format")
        for column, config in json.loads(element.proto.columns).items()
    }
    displayed_rows = [
        ["" if pd.isna(value) else formats.get(column, "%s") % value for column, value in row.items()]
        for _, row in element.value.iterrows()
    ]
    items = iterate_exportables(list(find_runs([tmp_path]).runs.values()))
    table = next(item for name, item in items if name == "studies/systems-METEOR")
    exported_rows = list(csv.reader(render_file(table, "csv").decode("utf-8-sig").splitlines()))
    assert exported_rows == [list(element.value), *displayed_rows]


@pytest.mark.parametrize("page", PAGES)
def test_each_page_opens_with_unscored_and_unreadable_runs(tmp_path, page):
    write_run(tmp_path / "valid")
    (write_run(tmp_path / "invalid") / "run.json").write_text("[]")
    app = open_page([tmp_path], page=page)
    assert "invalid: cannot read run.json" in app.warning[0].value
    if page == "Ablations":
        assert app.code[0].value.startswith("cagnet ablate context")


def test_a_corrupt_record_and_other_photos_are_reported(tmp_path):
    study = write_study(tmp_path / "runs", TWO_ROWS)
    app = open_page([study], write_shapes(tmp_path / "shapes"), page="Errors")
    assert "--data lacks photos" in app.warning[0].value and app.get("plotly_chart")
    (study / "l-seed0" / "regions.npz").write_bytes(b"PK\x03\x04 truncated")
    assert "l-seed0: cannot read regions.npz" in open_page([study], page="Errors").warning[0].value


def test_corrupt_scores_do_not_hide_curves_and_a_curve_without_data_is_reported(tmp_path):
    (write_run(tmp_path / "run") / "scores.json").write_text('{"form')
    app = open_page([tmp_path])
    assert "run: cannot read scores.json" in app.warning[0].value and len(app.get("plotly_chart")) == 1
    assert "Validation mAP, true boxes: no data for run" in str([caption.value for caption in app.caption])


@pytest.mark.parametrize(
    ("page", "key"),
    [("Curves", "runs"), ("Errors", "a"), ("Errors", "b"), ("Cost", "systems"), ("Attributes", "vocabulary")],
)
def test_a_link_to_a_missing_run_is_reported(tmp_path, page, key):
    app = open_page([write_study(tmp_path, TWO_ROWS)], page=page, **{key: "deleted-run"})
    assert "The link names deleted-run" in app.warning[0].value


def test_a_url_takes_no_path(tmp_path):
    app = open_page([write_run(tmp_path / "served")], runs=str(write_run(tmp_path / "other")))
    assert app.multiselect("runs").options == app.multiselect("runs").value == ["served"]


def test_a_port_in_use_is_reported(cli):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        assert "is in use" in cli("explore", "--port", listener.getsockname()[1])[0]
