"""Exported tables and figures, and the directory that they are written to."""

import csv
from dataclasses import replace
from html import unescape
from itertools import combinations

import pandas as pd
import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.text import Text

from cagnet_analysis import breakdown, cost, curves
from cagnet_analysis.charts import assign_styles, create_bar_chart
from cagnet_analysis.comparison import PAPER_COLUMN, group_study_runs, select_group
from cagnet_analysis.logs import LogReader
from cagnet_analysis.matplotlib_renderer import create_figure
from cagnet_analysis.plotly_renderer import create_plotly_figure
from cagnet_analysis.report import render_file
from cagnet_analysis.runs import find_runs, select_default_runs
from cagnet_analysis.studies import load_catalogue
from cagnet_analysis.tables import Table
from support import SPECIAL_CHARACTER_TEXT, write_run, write_study


@pytest.fixture(scope="module")
def charts():
    runs = list(find_runs([]).runs.values())
    default_runs, study = select_default_runs(runs), load_catalogue().studies["systems"]
    group = select_group(group_study_runs(runs).values(), study)
    logs = {run.name: LogReader(run.directory / "log.jsonl").read_entries() for run in default_runs}
    pair = [
        replace(run, name=f"experiments/with a long name/{SPECIAL_CHARACTER_TEXT}/{run.name}")
        for run in default_runs[:2]
    ]
    return breakdown.create_error_charts(pair, "detected") | {
        "curves": curves.create_curve_chart(default_runs, logs, "loss", curves.CurveOptions(bands=False)),
        "intervals": group.create_chart(study, group.create_table(study, "METEOR")),
        "cost": cost.create_cost_charts(cost.create_cost_table(default_runs, "mAP"))["cost-time"],
    }


def collect_drawn_texts(figure, monkeypatch):
    """Each text with its extent. A figure also holds tick labels outside its limits, which are not drawn."""
    canvas, extents, draw_text = FigureCanvasAgg(figure), {}, Text.draw

    def record_extent(text, renderer):
        if text.get_text() and text.get_visible():
            extents[text] = text.get_window_extent(renderer)
        draw_text(text, renderer)

    monkeypatch.setattr(Text, "draw", record_extent)
    canvas.draw()
    return [(text.get_text(), extent) for text, extent in extents.items()]


@pytest.mark.parametrize("name", ["curves", "intervals", "cost", "ap-lead", "losses"])
def test_a_figure_has_the_pages_texts_inside_it_without_overlap(charts, name, monkeypatch):
    figure, page_figure = create_figure(charts[name]), create_plotly_figure(charts[name])
    texts = collect_drawn_texts(figure, monkeypatch)
    for text, extent in texts:
        assert figure.bbox.contains(*extent.min) and figure.bbox.contains(*extent.max), text
    for (first, first_extent), (second, second_extent) in combinations(texts, 2):
        assert not first_extent.overlaps(second_extent), (first, second)
    page_texts = [trace["name"] for trace in page_figure["data"] if trace.get("showlegend", True)]
    page_texts += [text for trace in page_figure["data"] for text in trace.get("text", [])]
    page_texts += page_figure["layout"]["yaxis"].get("ticktext", [])
    unescaped = {unescape(text.replace("<br>", "\n")) for text in page_texts}
    assert unescaped and unescaped <= {text for text, _ in texts}


def test_bars_have_their_values_and_runs_of_one_variant_have_distinct_colours(charts):
    first_bars, first_labels, second_bars, _ = charts["losses"].marks
    assert first_labels.texts == [f"{width:.1f}" for width in first_bars.widths]
    assert first_bars.colours[0] != second_bars.colours[0]
    assert len({mark.style.colour for mark in charts["cost"].marks}) == 15


def test_table_files_have_the_displayed_precision_and_the_title():
    frame = pd.DataFrame(
        {"Row": ["a", "b"], "Ours": [0.28123, 0.28081], "Change": [-0.00004, -0.0004], "Seeds": [1, None]}
    )
    table = Table("METEOR, true boxes", frame, {"Ours": "%.4f", "Change": "%+.4f", "Seeds": "%.0f"})
    expected_rows = [list(frame), ["a", "0.2812", "+0.0000", "1"], ["b", "0.2808", "-0.0004", ""]]
    assert list(csv.reader(render_file(table, "csv").decode("utf-8-sig").splitlines())) == expected_rows
    latex = render_file(table, "tex").decode().replace("{}", "")
    assert [
        line.removesuffix(r" \\").split(" & ") for line in latex.splitlines() if "&" in line
    ] == expected_rows
    assert table.title in latex


def test_names_stay_text_in_charts_and_tables():
    table = Table(
        SPECIAL_CHARACTER_TEXT, pd.DataFrame({SPECIAL_CHARACTER_TEXT: [SPECIAL_CHARACTER_TEXT, "[a]"]})
    )
    assert render_file(table, "csv").decode("utf-8-sig").splitlines() == [
        f"'{SPECIAL_CHARACTER_TEXT}",
        f"'{SPECIAL_CHARACTER_TEXT}",
        "[a]",
    ]
    latex = render_file(table, "tex").decode()
    assert latex.count(r"/b\textgreater{} \$\textbackslash{}frac\$ \& 100\%") == 3 and "\n{[}a]" in latex
    chart = create_bar_chart(
        SPECIAL_CHARACTER_TEXT,
        SPECIAL_CHARACTER_TEXT,
        {SPECIAL_CHARACTER_TEXT: {SPECIAL_CHARACTER_TEXT[-15:]: 1}},
        assign_styles(["L"]),
        0,
    )
    assert "<b>" not in str(create_plotly_figure(chart))
    assert render_file(chart, "pdf").startswith(b"%PDF") and render_file(chart, "png").startswith(b"\x89PNG")


def test_export_writes_the_studies_and_figures(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "cagnet_analysis.matplotlib_renderer.render_chart", lambda chart, _: chart.title.encode()
    )
    study, output = (
        write_study(tmp_path / "study", {"l-seed0": "l-seed0", "l+g-seed0": "l+g-seed0"}),
        tmp_path / "out",
    )
    assert cli("export", study, "--out", output)[0] == 0
    names = {path.relative_to(output).as_posix() for path in output.rglob("*.*")}
    assert {"curves/loss.png", "cost.csv", "errors/sizes.pdf"} <= names
    suffixes = {name.removeprefix("studies/context-") for name in names}
    assert {"mAP.tex", "mAP-change.pdf", "mAP-small.csv", "CIDEr_truth.csv"} <= suffixes
    assert "word_loss_truth.csv" not in suffixes and "studies/fusion-mAP.csv" not in names
    table = pd.read_csv(output / "studies" / "context-mAP.csv")
    assert list(table[PAPER_COLUMN].dropna()) == [6.31, 7.97, 9.55, 10.51]
    assert table["Change"][1] == pytest.approx(table["Ours (flickr-regions test)"].diff()[1], abs=0.011)


def test_export_replaces_only_its_own_unedited_files(cli, tmp_path):
    run, output = write_run(tmp_path / "run"), tmp_path / "out"
    output.mkdir()
    (output / "settings.tex").write_text("the user's")
    assert "settings.tex is not an unedited output" in cli("export", run, "--out", output)[0]
    assert [path.name for path in output.iterdir()] == ["settings.tex"]

    (output / "settings.tex").rename(output / "thesis.tex")
    assert cli("export", run, "--out", output)[0] == 0
    assert cli("export", run.rename(tmp_path / "renamed"), "--out", output)[0] == 0
    assert (
        "renamed" in (output / "settings.tex").read_text()
        and (output / "thesis.tex").read_text() == "the user's"
    )

    (output / "settings.csv").write_text("edited")
    assert "settings.csv is not an unedited output" in cli("export", tmp_path / "renamed", "--out", output)[0]
    assert (output / "settings.csv").read_text() == "edited"
