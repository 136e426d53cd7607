"""Resampling, intervals, verdicts and the decomposition of mAP."""

import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cagnet import Regions
from cagnet.data.annotations import AnnotatedPhoto
from cagnet.evaluation.mean_ap import merge_regions
from cagnet.evaluation.scores import compute_average_precisions, compute_cider, match_predictions
from cagnet_analysis import breakdown, comparison
from cagnet_analysis.bootstrap import compute_interval, draw_resamples, resample_mean_ap, resample_ratio
from cagnet_analysis.comparison import PAPER_COLUMN, TOO_LITTLE_DATA, StudyGroup, group_study_runs
from cagnet_analysis.measures import CIDER, MEASURES, WORD_LOSS
from cagnet_analysis.recording import compute_cider_totals, compute_outcomes
from cagnet_analysis.runs import find_runs
from cagnet_analysis.studies import load_catalogue
from cagnet_analysis.tables import Table
from support import write_study

STUDIES = load_catalogue().studies
TWO_SEEDS = {f"{row}-seed{seed}": f"{row}-seed{seed}" for row in ("l", "l+g") for seed in (0, 1)}


class FakeMeteor:
    """Scores captions that are integers by their product with the reference."""

    def score(self, pairs):
        return [max(int(text) * int(other) / 30 for other in references) for text, references in pairs]


def create_random_split(seed, photo_count=6):
    generator, photos, predictions = np.random.default_rng(seed), [], []
    for index in range(photo_count):
        corners = generator.uniform(0, 50, (generator.integers(4), 2))
        boxes = np.hstack([corners, corners + generator.uniform(8, 50, corners.shape)])
        predicted = np.repeat(boxes, 2, axis=0) + generator.uniform(-4, 4, (2 * len(boxes), 4))
        phrases, captions = (list(map(str, generator.integers(4, size=len(b)))) for b in (boxes, predicted))
        photos.append(AnnotatedPhoto(str(index), None, 100, 100, boxes, phrases))
        predictions.append(Regions(predicted, generator.random(len(predicted)), captions))
    return photos, predictions


def read_group(directory):
    (group,) = group_study_runs(find_runs([directory]).runs.values()).values()
    return group


def compare_rows(directory, study="context", measure="mAP", size=None):
    return read_group(directory).create_table(STUDIES[study], measure, size).frame.set_index("Row")


def update_json(path, **values):
    path.write_text(json.dumps(json.loads(path.read_text()) | values))


@given(st.integers(0, 999))
def test_a_resample_scores_as_the_repeated_photos_would(seed):
    photos, predictions = create_random_split(seed)
    outcomes = compute_outcomes(photos, predictions, FakeMeteor())
    multiplicities = draw_resamples(len(photos))[seed : seed + 1]
    indices = np.repeat(np.arange(len(photos)), multiplicities[0])
    matches = match_predictions([photos[i] for i in indices], [predictions[i] for i in indices], FakeMeteor())
    for key, expected in compute_average_precisions(matches).items():
        assert resample_mean_ap(outcomes, MEASURES[key].thresholds, multiplicities) == pytest.approx(
            [expected]
        )
    scores = np.concatenate([predictions[i].scores for i in indices])
    sums, counts = np.array([(regions.scores.sum(), len(regions)) for regions in predictions]).T
    assert resample_ratio(sums, counts, multiplicities) == pytest.approx(
        [scores.mean() if len(scores) else 0]
    )


@given(st.integers(0, 999))
def test_the_decomposition_matches_the_evaluators_scores(seed):
    photos, predictions = create_random_split(seed)
    scores = compute_average_precisions(match_predictions(photos, predictions, FakeMeteor()))
    box_ap, mean_ap = scores["box_AP"], scores["mAP"]
    expected = {"lost to boxes": 100 - box_ap, "lost to words": box_ap - mean_ap, "mAP": mean_ap}
    assert breakdown.decompose_errors(compute_outcomes(photos, predictions, FakeMeteor())) == pytest.approx(
        expected
    )


def test_the_breakdown_of_a_worked_example():
    small, large = [0, 0, 19, 20], [40, 40, 100, 100]
    photos = [
        AnnotatedPhoto("0", None, 100, 100, np.array([small, large], float), ["3", "3"]),
        AnnotatedPhoto("1", None, 100, 100, np.array([large], float), ["3"]),
    ]
    predictions = [
        # The first box is of medium size but matches the small region. The second has METEOR 0.
        Regions(np.array([[0, 0, 21, 20], large], float), np.array([0.9, 0.8]), ["3", "0"]),
        Regions(np.array([large], float), np.array([0.7]), ["3"]),
    ]
    outcomes = compute_outcomes(photos, predictions, FakeMeteor())
    assert breakdown.compute_photo_recalls(outcomes).tolist() == [50, 100]
    assert breakdown.compute_mean_ap_by_size(outcomes) == pytest.approx({"small (1)": 100, "large (2)": 25})
    recalls, precisions = breakdown.compute_precision_recall(outcomes, 0.5, 0.15)
    assert [*recalls, *precisions] == pytest.approx([1 / 3, 2 / 3, 1, 2 / 3])


def test_per_photo_cider_averages_to_the_evaluators():
    photos, _ = create_random_split(3, photo_count=12)
    groups = [merge_regions(photo.boxes, photo.phrases) for photo in photos]
    predictions = [Regions(boxes, np.ones(len(boxes)), ["1"] * len(boxes)) for boxes, _ in groups]
    sums, counts = compute_cider_totals(photos, predictions)
    assert 0 < sums.sum() / counts.sum() == pytest.approx(compute_cider(photos, predictions))
    assert list(sums.any(axis=1)) == [any("1" in texts for texts in group.references) for group in groups]


def test_the_interval_reduces_to_students_t_or_to_the_bootstrap():
    # The pooled variance is 2.5 with 4 degrees of freedom, whose 97.5% quantile is 2.776.
    half_width = 2.776 * np.sqrt(2.5 * 2 / 3)
    interval = compute_interval(np.array([4.0, 5, 6]), np.array([0.0, 2, 4]), np.full(1000, 3.0))
    assert interval == pytest.approx((3 - half_width, 3 + half_width), abs=0.08)
    assert compute_interval(np.ones(2), np.ones(2), np.linspace(0, 100, 1000)) == pytest.approx(
        (2.5, 97.5), abs=0.1
    )


@pytest.mark.parametrize(
    ("low", "high", "is_loss", "expected"),
    [
        (0.2, 1.8, False, "helps"),
        (-1.8, -0.2, False, "hurts"),
        (0.2, 1.8, True, "hurts"),
        (-1.8, -0.2, True, "helps"),
        (-0.1, 2.0, False, "within noise"),
    ],
)
def test_the_verdict_follows_the_interval_and_the_measures_direction(low, high, is_loss, expected):
    assert comparison.get_verdict(low, high, is_loss=is_loss) == expected


def test_agreement_counts_pairs_of_rows():
    frame = pd.DataFrame({PAPER_COLUMN: [1, 2, 3, None], "Ours": [10, 30, 20, 5]})
    assert "2 of 3 pairs" in StudyGroup([]).describe_agreement(Table("", frame))
    assert "order agrees" in StudyGroup([]).describe_agreement(Table("", frame[:2]))


def test_a_table_averages_seeds_and_pairs_the_resamples(tmp_path):
    duplicates = {f"{row}-seed{seed}": "l-seed0" for row in ("l", "l+g") for seed in (0, 1)}
    write_study(tmp_path, duplicates | {"cag-net-seed0": "l-seed1", "cag-net-seed1": "l-seed2"})
    runs = find_runs([tmp_path]).runs
    baseline, *scores = (
        runs[name].record.scores["mAP"] for name in ("l-seed0", "cag-net-seed0", "cag-net-seed1")
    )
    table = compare_rows(tmp_path)
    assert list(table.loc["L+G", "Verdict":"95% to"]) == ["within noise", 0, 0, 0]
    row = table.loc["CAG-Net"]
    assert row["95% from"] < row["Change"] == pytest.approx(np.mean(scores) - baseline)
    assert row["Change"] < row["95% to"] and row["Spread"] == np.ptp(scores)


def test_one_seed_or_few_photos_is_too_little_data(tmp_path):
    write_study(tmp_path, TWO_SEEDS | {"cag-net-seed0": "cag-net-seed0"})
    table = compare_rows(tmp_path)
    assert list(table["Verdict"]) == [
        "baseline",
        "within noise",
        comparison.NOT_RUN,
        TOO_LITTLE_DATA,
        comparison.NOT_RUN,
    ]
    assert pd.notna(table["Change"]["CAG-Net"]) and pd.isna(table["95% to"]["CAG-Net"])
    for path in tmp_path.glob("*/scores.json"):
        update_json(path, photos=comparison.MIN_PHOTO_COUNT - 1)
    assert compare_rows(tmp_path)["Verdict"]["L+G"] == TOO_LITTLE_DATA


def test_records_without_the_newer_measures_show_what_they_have(tmp_path):
    group = read_group(write_study(tmp_path, TWO_SEEDS))
    assert compare_rows(tmp_path, measure=WORD_LOSS)["Verdict"]["L+G"] == comparison.NOT_RECORDED
    row = compare_rows(tmp_path, measure=CIDER).loc["L+G"]
    assert row["Verdict"] == comparison.NO_PHOTO_VALUES and pd.notna(row["Change"])
    row = compare_rows(tmp_path, measure="mAP_truth", size="small").loc["L+G"]
    expected = [
        breakdown.compute_mean_ap(run.read_outcomes("truth").filter_by_size(0))
        for run in group.runs
        if "+" in run.name
    ]
    assert row[group.score_column] == pytest.approx(np.mean(expected))
    assert row["95% from"] < row["Change"] < row["95% to"]


def test_directories_of_one_protocol_merge_but_rows_need_one_detector(tmp_path):
    write_study(tmp_path / "a", dict.fromkeys(["l-seed0", "l+g-seed0", "l+g+n-seed0"], "l-seed0"))
    write_study(
        tmp_path / "b", dict.fromkeys(["l+g+n-seed0", "fusion-sum-seed0", "cag-net-seed0"], "l-seed1")
    )
    for path in tmp_path.glob("b/*/run.json"):
        update_json(path, start="another training")
    context = compare_rows(tmp_path)
    assert (
        list(context["Change"][1:3]) == [0, 0] and context["Verdict"]["CAG-Net"] == comparison.OTHER_DETECTOR
    )
    assert list(compare_rows(tmp_path, "fusion")["Change"].dropna()) == [0]


def test_between_detectors_seeds_on_one_detector_are_one_observation(tmp_path):
    names = {
        f"{row}-seed{seed}": f"l-seed{seed}" for row in ("mhrn", "mhrn-on-hourglasses-0") for seed in (0, 1)
    }
    write_study(tmp_path, names)
    assert compare_rows(tmp_path, "hourglasses")["Verdict"]["One"] == TOO_LITTLE_DATA
    update_json(tmp_path / "mhrn-on-hourglasses-0-seed1" / "run.json", start="another training")
    assert compare_rows(tmp_path, "hourglasses")["Verdict"]["One"] == "within noise"
