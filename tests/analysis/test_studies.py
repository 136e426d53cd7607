"""`cagnet ablate` and the records that it writes."""

import shutil
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pytest

from cagnet import CagnetError, Captioner
from cagnet.data.annotations import read_annotations
from cagnet.evaluation.evaluate import predict_split
from cagnet.evaluation.word_loss import compute_word_loss
from cagnet.recipes import load_recipe
from cagnet_analysis import breakdown
from cagnet_analysis.ablate import Ablation
from cagnet_analysis.comparison import NOT_RUN, PAPER_ONLY, TOO_LITTLE_DATA, group_study_runs, select_group
from cagnet_analysis.estimates import estimate_score
from cagnet_analysis.measures import MEASURES, WORD_LOSS
from cagnet_analysis.runs import find_runs
from cagnet_analysis.studies import load_catalogue, load_plan
from support import write_shapes

STUDIES = load_catalogue().studies
TINY_OVERRIDES = [
    "backbone = {kind='stem', size=64, pretrained=false, stem_widths=[8, 8, 16, 16]}",
    "detector = {proposals=20, pool_channels=8, pool_size=2, width=16, neck={width=16}}",
    "decoder.width = 16",
    "language = {tagged=false, min_count=1}",
    "training = {steps=4, batch=4, log_every=2}",
]


@pytest.fixture(scope="module")
def ablation(tmp_path_factory, meteor):
    directory = tmp_path_factory.mktemp("study")
    data = write_shapes(directory / "shapes", splits={"train": [0, 1, 2, 3], "val": [4], "test": [5, 6, 7]})
    with pytest.MonkeyPatch.context() as patch:  # METEOR takes seconds to start
        for module in ("cagnet_analysis.ablate", "cagnet_app.cli.evaluation"):
            patch.setattr(f"{module}.Meteor", lambda: nullcontext(meteor))
        yield Ablation(load_plan("boxes"), data, directory / "out", overrides=TINY_OVERRIDES, cpu=True)


@pytest.fixture(scope="module")
def recorded_names(ablation):
    return list(ablation.run_studies())


def read_run(directory):
    (run,) = find_runs([directory]).runs.values()
    return run


def test_studies_share_rows_and_detectors_and_skip_recorded_runs(ablation, recorded_names):
    assert recorded_names == ["fcln-on-hourglasses-0-seed0", "mhrn-seed0"]
    assert list(ablation.run_studies()) == []
    parallel_ablation = replace(ablation, plan=load_plan("mhrn"), job_count=2)
    assert list(parallel_ablation.run_studies()) == ["fcln-seed0", "t-lstm-seed0"]

    runs, errors = find_runs([ablation.output_directory])
    starts = {name: run.metadata.start for name, run in runs.items() if run.record}
    assert not errors and len(runs) == 6
    assert starts["fcln-seed0"] == starts["mhrn-seed0"] == starts["t-lstm-seed0"] != starts[recorded_names[0]]
    (group,) = group_study_runs(runs.values()).values()
    verdicts = list(group.create_table(STUDIES["mhrn"], "mAP").frame["Verdict"])
    assert verdicts == [PAPER_ONLY, PAPER_ONLY, "baseline", TOO_LITTLE_DATA, TOO_LITTLE_DATA]
    assert list(group.create_table(STUDIES["cells"], "METEOR").frame["Verdict"][1:3]) == [NOT_RUN, NOT_RUN]


def test_a_run_with_unreadable_scores_is_recorded_again(ablation, recorded_names):
    (ablation.output_directory / "mhrn-seed0" / "scores.json").write_text('{"form')
    assert list(ablation.run_studies()) == ["mhrn-seed0"]


def test_an_output_directory_has_one_protocol(ablation, recorded_names, cli):
    with pytest.raises(CagnetError, match="other data or settings"):
        list(replace(ablation, overrides=[*TINY_OVERRIDES, "training.steps=5"]).run_studies())
    assert (
        "choose from" in cli("ablate", "best", "--data", ablation.data, "--out", ablation.output_directory)[0]
    )


def test_a_users_run_is_recorded_like_a_row(ablation, recorded_names, cli, tmp_path):
    row_directory = ablation.output_directory / "mhrn-seed0"
    directory = shutil.copytree(row_directory, tmp_path / "run", ignore=shutil.ignore_patterns("scores*"))
    assert cli("record", directory, "--data", ablation.data, "--device", "cpu")[0] == 0
    record = read_run(directory).record
    assert record.scores == read_run(row_directory).record.scores and record.milliseconds > 0


def test_a_new_record_has_per_photo_values_of_every_measure(ablation, recorded_names):
    run = read_run(ablation.output_directory / "mhrn-seed0")
    for measure in MEASURES:
        estimate = estimate_score(run, measure)
        assert estimate.score == pytest.approx(run.record.scores[measure], abs=1e-4)
        assert estimate.resample().shape == (1000,)
    captioner, photos = Captioner.load(run.directory, "cpu"), read_annotations(ablation.data, "test")
    totals = run.read_arrays(f"totals/{WORD_LOSS}/")
    # Two photos have two medium regions of three words and an end token. The third has no region.
    assert totals["counts"].tolist() == [[0, 8, 0], [0, 8, 0], [0, 0, 0]]
    expected_losses = [
        compute_word_loss(predict_split(captioner.model(), [photo]).losses) for photo in photos
    ]
    assert totals["sums"][:, 1] / 8 == pytest.approx(np.array(expected_losses), abs=1e-2)
    assert estimate_score(run, WORD_LOSS, "medium").photo_count == 2
    assert estimate_score(run, WORD_LOSS, "small") is None


def test_an_aperture_row_sees_nothing_outside_its_box(ablation, recorded_names):
    plan = load_plan("aperture")
    plan = plan._replace(studies=[plan.studies[0].model_copy(update={"rows": plan.studies[0].rows[:3:2]})])
    assert list(replace(ablation, plan=plan).run_studies(1)) == ["aperture-l-seed0", "aperture-l+g+n-seed0"]
    photo = np.random.default_rng(0).integers(256, size=(64, 64, 3), dtype=np.uint8)
    masked = np.zeros_like(photo)
    masked[4:36, 4:36] = photo[4:36, 4:36]

    def is_unaffected_by_the_mask(run_name):
        captioner = Captioner.load(ablation.output_directory / run_name, "cpu")
        first, second = (captioner.explain(pixels, (8, 8, 32, 32)).words[0] for pixels in (photo, masked))
        return first.logit == second.logit

    assert is_unaffected_by_the_mask("aperture-l-seed0")
    assert not is_unaffected_by_the_mask("aperture-l+g+n-seed0") and not is_unaffected_by_the_mask(
        "mhrn-seed0"
    )


def test_rows_differ_from_their_baseline_and_share_a_schedule():
    overrides = load_catalogue().protocol.decoder_changes
    for study in STUDIES.values():
        recipes = [(load_recipe(row.recipe, overrides), row.detector) for row in study.rows if row.recipe]
        assert len({(recipe.decoder, detector) for recipe, detector in recipes}) == len(recipes)
        assert len({recipe.training for recipe, _ in recipes}) == 1
        assert all(row.paper.keys() <= set(study.measures) for row in study.rows)


def test_the_projects_records_agree_with_their_per_photo_results():
    runs, errors = find_runs([])
    scored_runs = [run for run in runs.values() if run.record]
    assert not errors and len(scored_runs) >= 7
    assert sum(path.stat().st_size for run in runs.values() for path in run.directory.iterdir()) < 8e6
    for run in scored_runs:
        mean_ap = breakdown.compute_mean_ap(run.read_outcomes("detected"))
        assert mean_ap == pytest.approx(run.record.scores["mAP"], abs=1e-3)


@pytest.mark.parametrize("name", STUDIES)
def test_the_project_has_recorded_every_row_and_its_baseline(name):
    study = STUDIES[name]
    group = select_group(group_study_runs(find_runs([]).runs.values()).values(), study)
    verdicts = {"helps", "hurts", "within noise"} if study.seeds > 1 else {TOO_LITTLE_DATA}
    for measure in study.measures:
        frame = group.create_table(study, measure).frame
        assert set(frame["Verdict"]) <= {"baseline", PAPER_ONLY, *verdicts}
        assert frame["Seeds"].min() == study.seeds  # a row that `context` shares has more
