"""Files stored by release 0.1.0 load without loss. `fixtures/format1/README.md` describes the files."""

import io
import json
import shutil
import subprocess
import tarfile
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from cagnet import CagnetError, Captioner
from cagnet.data.annotations import read_annotations
from cagnet.recipes import load_recipe
from cagnet.storage.bundle import bundle
from cagnet.storage.migrations import FORMAT
from cagnet.storage.weights import Weights
from cagnet.training.loop import train
from cagnet.training.record import RunRecord
from cagnet_analysis.ablate import Ablation
from cagnet_analysis.clusters import read_vocabulary
from cagnet_analysis.comparison import group_study_runs
from cagnet_analysis.runs import find_runs
from cagnet_analysis.studies import load_catalogue, load_plan
from support import EXAMPLES, load_tiny_recipe, read_log

FIXTURES = Path(__file__).parents[1] / "fixtures" / "format1"
EXPECTED = json.loads((FIXTURES / "expected.json").read_text())
RELEASE_COMMIT = "a5eec2b"


@pytest.fixture(autouse=True)
def use_float32(monkeypatch):
    monkeypatch.setenv("CAGNET_FLOAT32", "1")


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(FIXTURES, tmp_path / "format1")


def assert_released_results(weights, cases, image_directory):
    captioner = Captioner.load(weights, "cpu")
    encodings = {name: captioner.encode(image_directory / name) for name in {case["file"] for case in cases}}
    for case in cases:
        regions = captioner.caption(encodings[case["file"]], variant=case["variant"], boxes=case["boxes"])
        assert regions.captions == case["captions"]
        assert regions.scores.tolist() == pytest.approx(case["scores"], abs=0.005)
    return captioner


@pytest.mark.parametrize("name", ["weights", "adapted-weights"])
def test_weights_give_input_boxes_the_same_captions_also_once_bundled(name, tmp_path):
    assert_released_results(FIXTURES / name, EXPECTED[name], FIXTURES)
    bundle([Weights.open(FIXTURES / name)], tmp_path)
    assert json.loads((tmp_path / "manifest.json").read_text())["format"] == FORMAT
    assert_released_results(tmp_path, EXPECTED[name], FIXTURES)


def test_a_subject_head_becomes_the_noun_table():
    captioner, photo = (
        Captioner.load(FIXTURES / "adapted-weights", "cpu"),
        read_annotations(FIXTURES / "shapes")[0],
    )
    tensors = load_file(FIXTURES / "adapted-weights" / "detector-adapted.safetensors")
    table = captioner.model().detector.head.nouns
    assert torch.equal(table.rows, tensors["head.subjects.weight"].float())
    assert torch.equal(table.bias, tensors["head.subjects.bias"].float())
    assert captioner.caption(photo.path, boxes=photo.boxes).labels == [
        "box",
        "ball",
    ]  # untagged, so whole phrases


def test_the_released_weights_open_and_give_the_same_captions(tmp_path):
    command = ["git", "-C", Path(__file__).parents[2], "archive", RELEASE_COMMIT, "weights"]
    if not shutil.which("git") or (archive := subprocess.run(command, capture_output=True)).returncode:
        pytest.skip("needs the git history")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(tmp_path, filter="data")
    captioner = assert_released_results(tmp_path / "weights", EXPECTED["released-weights"], EXAMPLES)
    assert captioner.caption(EXAMPLES / "cat.jpg").labels[0] == "cat"


@pytest.mark.parametrize(("name", "start"), [("unfinished", None), ("unfinished-decoder", "weights")])
def test_an_unfinished_run_resumes(stored, meteor, name, start):
    run = stored / f"{name}-run"
    earlier_log, record = read_log(run), (run / "run.json").read_bytes()
    recipe = load_recipe(stored / "recipes" / f"{name}.toml")
    train(recipe, [stored / "shapes"], run, start and stored / start, cpu=True, meteor=meteor)
    *kept, last = read_log(run)
    assert kept == earlier_log and last["step"] == 6 and (run / "run.json").read_bytes() == record
    if start:
        assert last["loss"] == pytest.approx(EXPECTED[run.name]["final_loss"], rel=1e-3)
    else:  # the name head's loss replaces the subject head's, at a hundredth of the total's weight
        assert last["loss"] == pytest.approx(EXPECTED[run.name]["final_loss"], rel=0.05)
    assert Captioner.load(run, "cpu").caption(stored / "shapes" / "images" / "0.png", threshold=0)


def test_an_unfinished_run_still_refuses_other_data(stored, shapes):
    with pytest.raises(CagnetError, match="another training set"):
        train(
            load_recipe(stored / "recipes" / "unfinished.toml"), [shapes], stored / "unfinished-run", cpu=True
        )


def test_a_record_and_its_study_open():
    runs, problems = find_runs([FIXTURES / "study"])
    (run,) = runs.values()
    scores = json.loads((run.directory / "scores.json").read_text())["scores"]
    assert not problems and run.record.scores == scores and read_vocabulary(run).words
    assert run.read_outcomes("detected").compute_ap(0.5) == pytest.approx(scores["box_AP@0.5"], abs=0.01)
    assert run.metadata.recipe.decoder.context.candidates == "proposals"
    (group,) = group_study_runs([run]).values()
    table = group.create_table(load_catalogue().studies["boxes"], "box_AP@0.5").frame.set_index("Row")
    assert table.loc["MHRN", group.score_column] == scores["box_AP@0.5"]


def test_a_study_is_continued_in_its_directory(stored, meteor):
    changes = json.loads((stored / "study" / "study.json").read_text())["changes"]
    study = load_catalogue().studies["boxes"]
    plan = load_plan("boxes")._replace(studies=[study.model_copy(update={"rows": study.rows[-1:]})])
    assert not list(
        Ablation(plan, stored / "shapes", stored / "study", overrides=changes, cpu=True).run_studies()
    )
    with pytest.raises(CagnetError, match="other data or settings"):
        list(Ablation(plan, stored / "shapes", stored / "study", cpu=True).run_studies())


def test_a_labelled_set_opens_and_trains(tmp_path):
    stored = json.loads((FIXTURES / "labelled-set" / "region_descriptions.json").read_text())
    photos = read_annotations(FIXTURES / "labelled-set")
    assert [photo.phrases for photo in photos] == [[r["phrase"] for r in each["regions"]] for each in stored]
    train(load_tiny_recipe("training.steps=2"), [FIXTURES / "labelled-set"], tmp_path, cpu=True)
    assert "cat" in Weights.open(tmp_path).vocabulary.words


def test_a_newer_format_is_refused(tmp_path):
    (tmp_path / "run.json").write_text(json.dumps({"format": FORMAT + 1}))
    with pytest.raises(ValueError, match="newer cagnet"):
        RunRecord.read(tmp_path / "run.json")
