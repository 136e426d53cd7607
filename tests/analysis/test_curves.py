"""Reading run directories and logs, and the curves drawn from them."""

import json
import os

import numpy as np
import pandas as pd
import pytest

from cagnet.storage.migrations import FORMAT
from cagnet_analysis import curves, logs
from cagnet_analysis.curves import CurveOptions
from cagnet_analysis.logs import LogReader
from cagnet_analysis.runs import find_runs, select_default_pair, select_default_runs
from support import format_log_lines, write_run


def test_a_growing_log_is_parsed_once_and_a_partial_line_is_deferred(tmp_path, monkeypatch):
    path, parsed_sizes, read_json = tmp_path / "log.jsonl", [], logs.read_json
    monkeypatch.setattr(
        logs, "read_json", lambda file: parsed_sizes.append(len(file.getvalue())) or read_json(file)
    )
    reader, text = LogReader(path), format_log_lines(range(1, 7))
    assert reader.read_entries().empty
    for end in (len(text) // 2 + 5, len(text) - 1, len(text), len(text)):
        path.write_text(text[:end])
        assert list(reader.read_entries()["step"]) == list(range(1, 1 + text[:end].count("\n")))
    assert sum(parsed_sizes) == len(text)


def test_a_resumed_run_replaces_the_steps_that_it_repeats(tmp_path):
    reader = LogReader(path := tmp_path / "log.jsonl")
    path.write_text(format_log_lines([1, 2, 3, 4]))
    reader.read_entries()
    path.write_text(
        format_log_lines([1, 2]) + format_log_lines([3, 4, 5], loss=9)
    )  # truncated and extended between reads
    assert list(reader.read_entries()["loss"]) == [1, 0.5, 9, 9, 9]
    with path.open("a") as file:
        file.write(
            '{"step": 6, "lo'
            + format_log_lines([3, 4], loss=7)
            + "\r\n"
            + format_log_lines([5], loss=float("nan"))
        )
    assert list(reader.read_entries()["step"]) == [1, 2, 3, 4, 5] and reader.invalid_line_count == 1
    assert list(curves.extract_curve(reader.read_entries(), "loss", CurveOptions())[1]) == [1, 0.5, 9, 7]


def test_unreadable_runs_are_reported_and_the_rest_are_found(tmp_path):
    for name in ("valid", "truncated", "newer", "sub/directory/valid"):
        write_run(tmp_path / name)
    (tmp_path / "truncated" / "run.json").write_text('{"reci')
    (tmp_path / "newer" / "run.json").write_text(json.dumps({"format": FORMAT + 1}))
    (tmp_path / "empty").mkdir()
    runs, errors = find_runs([tmp_path])
    assert list(runs) == ["sub/directory/valid", "valid"]
    assert "newer cagnet" in errors[0] and "truncated: cannot read run.json" in errors[1]
    runs, errors = find_runs(
        [tmp_path / name for name in ("valid", "sub/directory/valid", "empty", "missing")]
    )
    assert len(runs) == 2 and "empty holds no run" in errors[0] and "missing is not a directory" in errors[1]


def test_seeds_share_a_band_and_differences_are_listed(tmp_path):
    write_run(tmp_path / "l-seed0", loss=1)
    write_run(tmp_path / "l-seed1", "seed=1", loss=3, steps=2)
    write_run(tmp_path / "wide", "decoder.width=512")
    runs = list(find_runs([tmp_path]).runs.values())
    entries = {run.name: LogReader(run.directory / "log.jsonl").read_entries() for run in runs}
    band, mean_line, single_line = curves.create_curve_chart(runs, entries, "loss", CurveOptions()).marks
    assert (mean_line.name, list(mean_line.y), single_line.name) == ("l (2 seeds)", [2, 2, 1, 1], "wide")
    assert (list(band.low), list(band.high)) == ([1, 1, 1, 1], [3, 3, 1, 1])
    assert list(curves.create_settings_table(runs).frame) == ["run", "seed", "decoder.width"]
    assert list(curves.create_progress_table(runs, entries).frame["status"]) == [
        "finished",
        "running",
        "finished",
    ]
    for path in runs[1].directory.iterdir():
        os.utime(path, (0, 0))
    assert curves.get_status(runs[1], entries["l-seed1"]) == "stopped"


@pytest.mark.parametrize(
    ("start", "prefix", "expected_sizes"),
    [("variant", "run", [2]), ("detector", "row-seed", [2]), ("detector", "run", [1, 1])],
)
def test_seeds_are_grouped_where_the_starting_checksum_depends_on_the_seed(
    tmp_path, start, prefix, expected_sizes
):
    for seed in (0, 1):
        path = write_run(tmp_path / f"{prefix}{seed}", f"seed={seed}", f"training.start={start}") / "run.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | {"start": f"checksum {seed}"}))
    assert list(map(len, curves.group_by_seed(list(find_runs([tmp_path]).runs.values())))) == expected_sizes


def test_smoothing_is_a_debiased_moving_average_of_training_losses():
    log, options = (
        pd.DataFrame({"step": [1.0, 2], "loss": [3.0, 0], "val_mAP": [3.0, 0]}),
        CurveOptions(smoothing=0.5),
    )
    assert curves.extract_curve(log, "loss", options)[1] == pytest.approx([3, 1])
    assert curves.extract_curve(log, "val_mAP", options)[1] == pytest.approx([3, 0])


def test_downsampling_keeps_a_spike(tmp_path):
    (run,) = find_runs([write_run(tmp_path)]).runs.values()
    log = pd.DataFrame({"step": np.arange(10_000.0), "seconds": np.arange(10_000.0) / 2, "loss": 2.0})
    log.loc[4321, "loss"] = 50
    (line,) = curves.create_curve_chart([run], {run.name: log}, "loss", CurveOptions("time")).marks
    assert len(line.x) <= curves.MAX_POINT_COUNT + 2 and max(line.y) == 50 and line.x[-1] == 4999.5


def test_the_default_runs_start_with_the_baseline_and_differ_in_more_than_their_seed():
    runs = list(find_runs([]).runs.values())
    assert {run.seedless_name for run in select_default_runs(runs)} == {
        f"context/{name}" for name in ("l", "l+g", "l+g+n", "cag-net", "l+l+l")
    }
    assert [run.name for run in select_default_pair(runs)] == ["context/l-seed0", "context/l+g-seed0"]
