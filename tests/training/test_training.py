import subprocess
import time

import pytest
import torch
from PIL import Image

from cagnet import CagnetError, Captioner
from cagnet.data.annotations import read_annotations
from cagnet.data.dataset import ExampleDataset, SampleKey, collate_examples
from cagnet.data.descriptions import TrainingData
from cagnet.inference.feature_cache import FeatureStore
from cagnet.io.files import lock_for_writing
from cagnet.network.backbone import Backbone
from cagnet.recipes import load_recipe
from cagnet.settings import TrainingSettings
from cagnet.storage.bundle import bundle
from cagnet.storage.weights import Weights
from cagnet.training.builder import build_objective
from cagnet.training.inputs import create_inputs
from cagnet.training.loop import check_training_device, compute_learning_rate, train
from cagnet.training.objective import Objective
from cagnet.training.run import Run
from support import (
    CAGNET,
    TINY,
    create_file_size_limiter,
    create_two_process_command,
    load_tiny_recipe,
    read_log,
    write_shapes,
)


def compute_losses(shapes, recipe, photos=(0, 1, 7)):
    annotated = read_annotations(shapes)
    objective, vocabulary = build_objective(recipe, [TrainingData(annotated)], None, torch.device("cpu"))
    inputs = create_inputs(annotated, objective.backbone.eval(), objective.finder, recipe)
    taxonomy = objective.detector.taxonomy
    examples = ExampleDataset(inputs, [0] * len(annotated), [None], vocabulary, taxonomy, objective.recipe)
    return objective, objective(
        collate_examples([examples[SampleKey(i, i)] for i in photos], objective.noise_size)
    )


def load_network_state(run):
    return Run(run).load_checkpoint()["network"]


@pytest.fixture(scope="module")
def trained_run(shapes, tmp_path_factory):
    run = tmp_path_factory.mktemp("runs") / "fitted"
    overrides = ("training.steps=160", "training.batch=8", "training.save_every=160", "backbone.frozen=false")
    train(load_tiny_recipe(*overrides), [shapes], run, cpu=True)
    return run


PARAMETER_PREFIXES = {
    "backbone": "backbone.",
    "proposal score": "detector.proposals.head.cls",
    "proposal box": "detector.proposals.head.bbox",
    "region feature": "detector.head.fc2",
    "region score": "detector.head.score",
    "region box": "detector.head.offsets",
    "coarse LSTMs": "decoder.stages.0.cells",
    "coarse fusion": "decoder.stages.0.fusion",
    "coarse attributes": "decoder.stages.0.attributes",
    "refined LSTMs": "decoder.stages.1.cells",
    "refined fusion": "decoder.stages.1.fusion",
    "fine attributes": "decoder.stages.1.attributes",
    "classifier": "decoder.word_bias",
}
COARSE = {"backbone", "region feature", "coarse LSTMs", "coarse fusion"}
EXPECTED_GRADIENTS = {
    "proposal_score": {"backbone", "proposal score"},
    "proposal_box": {"backbone", "proposal box"},
    "region_score": {"backbone", "region feature", "region score"},
    "region_box": {"backbone", "region feature", "region box"},
    "coarse_attribute": COARSE | {"coarse attributes"},
    "refined_attribute": COARSE | {"refined LSTMs", "refined fusion", "fine attributes"},
    "sentence": COARSE | {"refined LSTMs", "refined fusion", "classifier"},
}


@pytest.mark.parametrize("detection", ["quality", "faster-rcnn"])
def test_each_loss_reaches_its_parameters_and_no_others(shapes, detection):
    torch.manual_seed(0)
    recipe = load_tiny_recipe(
        "backbone.frozen=false", f"loss = {{detection='{detection}', box=0.1, score=0.1}}"
    )
    objective, terms = compute_losses(shapes, recipe)
    for term, expected in EXPECTED_GRADIENTS.items():
        objective.zero_grad()
        terms[term].backward(retain_graph=True)
        with_gradient = [
            name for name, p in objective.named_parameters() if p.grad is not None and p.grad.any()
        ]
        assert {
            part
            for part, prefix in PARAMETER_PREFIXES.items()
            if any(n.startswith(prefix) for n in with_gradient)
        } == expected
    detection = sum(terms[f"{stage}_{kind}"] for stage in ("proposal", "region") for kind in ("box", "score"))
    attributes = terms["coarse_attribute"] + terms["refined_attribute"]
    assert torch.isclose(terms["loss"], terms["sentence"] + 0.1 * detection + 0.01 * attributes)


@pytest.mark.parametrize("detection", ["quality", "faster-rcnn"])
def test_a_batch_with_no_boxes_has_only_background_loss(shapes, detection):
    _, terms = compute_losses(shapes, load_tiny_recipe(f"loss.detection='{detection}'"), photos=[7])
    terms["loss"].backward()
    assert terms["sentence"] == terms["region_box"] == 0 and 0 < terms["region_score"] < 10


def test_a_tiny_model_overfits_a_tiny_set(shapes, trained_run):
    captioner = Captioner.load(trained_run, "cpu")
    for photo in read_annotations(shapes)[:-1]:
        assert captioner.caption(photo.path, boxes=photo.boxes).captions == photo.phrases
        assert sorted(captioner.caption(photo.path, top=2, overlap=0.1).captions) == sorted(photo.phrases)
    assert not captioner.caption(shapes / "images" / "7.png")


def test_the_log_has_every_loss_term_and_fusion_coefficient(trained_run):
    fusion = {f"fusion_{stage}_{name}" for stage in ("coarse", "refined") for name in ("local", "context")}
    assert {*EXPECTED_GRADIENTS, *fusion, "step", "loss", "learning_rate", "photos_per_second"} <= read_log(
        trained_run
    )[-1].keys()


def test_an_interrupted_run_resumes_to_the_same_result(shapes, tmp_path, monkeypatch):
    recipe, save = load_tiny_recipe("decoder.dropout=0.3"), Run.save_checkpoint
    train(recipe, [shapes], tmp_path / "uninterrupted", cpu=True)

    def interrupt_at_step_4(run, state):
        if state["step"] == 4:
            raise KeyboardInterrupt
        save(run, state)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Run, "save_checkpoint", interrupt_at_step_4)
        train(recipe, [shapes], tmp_path / "interrupted", cpu=True)
    train(recipe, [shapes], tmp_path / "interrupted", cpu=True)
    torch.testing.assert_close(
        load_network_state(tmp_path / "interrupted"),
        load_network_state(tmp_path / "uninterrupted"),
        rtol=0,
        atol=1e-6,
    )
    assert [entry["step"] for entry in read_log(tmp_path / "interrupted")] == [2, 4, 6]


def create_train_arguments(data, run_directory, overrides):
    settings = [f"--set={override}" for override in overrides]
    return ["train", TINY, "--data", data, "--out", run_directory, "--cpu", *settings]


def test_a_killed_run_and_one_on_a_full_disk_resume_to_the_same_result(shapes, tmp_path):
    overrides = ["training = {steps=40, save_every=1, log_every=1, augment=true}", "backbone.frozen=false"]
    train(load_tiny_recipe(*overrides), [shapes], tmp_path / "uninterrupted", cpu=True)
    run = tmp_path / "interrupted"
    command = [*CAGNET, *create_train_arguments(shapes, run, overrides)]
    with subprocess.Popen(command) as process:
        while process.poll() is None and not (run / "checkpoint.pt").exists():
            time.sleep(0.01)
        time.sleep(0.2)  # at an arbitrary point: most of a step's time is spent saving
        process.kill()
    step = Run(run).load_checkpoint()["step"]
    full = subprocess.run(
        command, preexec_fn=create_file_size_limiter(400_000), capture_output=True, text=True
    )
    assert "too large" in full.stderr and "Traceback" not in full.stderr
    assert Run(run).load_checkpoint()["step"] == step < 40 and Captioner.load(run, "cpu").variants == ["tiny"]
    train(load_tiny_recipe(*overrides), [shapes], run, cpu=True)
    torch.testing.assert_close(
        load_network_state(run), load_network_state(tmp_path / "uninterrupted"), rtol=0, atol=1e-6
    )
    assert [entry["loss"] for entry in read_log(run)] == [
        entry["loss"] for entry in read_log(tmp_path / "uninterrupted")
    ]


def test_two_processes_take_the_same_steps_as_one(shapes, tmp_path):
    overrides = ["training.optimizer='sgd'", "training.steps=2"]
    train(load_tiny_recipe(*overrides), [shapes], tmp_path / "one", cpu=True)
    arguments = create_train_arguments(shapes, tmp_path / "two", [*overrides, "training.accumulation=2"])
    subprocess.run([*create_two_process_command(), *arguments], check=True, timeout=300)
    torch.testing.assert_close(
        load_network_state(tmp_path / "two"), load_network_state(tmp_path / "one"), rtol=0, atol=1e-5
    )


def test_a_loss_that_is_not_finite_keeps_the_last_checkpoint(shapes, tmp_path, monkeypatch):
    forward, factors = Objective.forward, iter([1, 1, 1, torch.nan])
    monkeypatch.setattr(
        Objective, "forward", lambda *arguments: {"loss": forward(*arguments)["loss"] * next(factors)}
    )
    with pytest.raises(CagnetError, match="not finite at step 4"):
        train(load_tiny_recipe(), [shapes], tmp_path, cpu=True)
    assert Run(tmp_path).load_checkpoint()["step"] == 2


def test_a_directory_is_refused_for_another_run(shapes, trained_run, tmp_path):
    with pytest.raises(CagnetError, match="another recipe"):
        train(load_tiny_recipe(), [shapes], trained_run, cpu=True)
    with lock_for_writing(tmp_path), pytest.raises(CagnetError, match="another process"):
        train(load_tiny_recipe(), [shapes], tmp_path, cpu=True)
    (tmp_path / "notes.txt").touch()
    with pytest.raises(CagnetError, match="other files"):
        train(load_tiny_recipe(), [shapes], tmp_path, cpu=True)


def test_variants_train_on_one_frozen_detector_and_bundle(shapes, tmp_path):
    train(load_tiny_recipe(), [shapes], tmp_path / "detector", cpu=True)
    for name, cues in (("one", ["local"]), ("two", ["local", "neighbouring"])):
        overrides = (
            f"variant='{name}'",
            f"decoder.cues={cues}",
            "training = {start='detector', warm_start=true}",
        )
        train(load_tiny_recipe(*overrides), [shapes], tmp_path / name, tmp_path / "detector", cpu=True)
    bundle([Weights.open(tmp_path / name) for name in ("two", "one")], tmp_path / "both")
    both, photo = Captioner.load(tmp_path / "both", "cpu"), shapes / "images" / "0.png"
    assert both.variants == ["two", "one"] and both.model("one").detector is both.model("two").detector
    unbundled = Captioner.load(tmp_path / "one", "cpu").caption(photo, threshold=0)
    assert list(both.caption(photo, variant="ONE", threshold=0)) == list(unbundled) != []


def test_a_setting_that_the_starting_weights_would_replace_is_refused(shapes, trained_run, tmp_path):
    with pytest.raises(CagnetError, match=r"backbone\.name='resnet18\.a1_in1k' cannot take effect"):
        train(load_recipe("l", ["backbone.name=resnet18.a1_in1k"]), [shapes], tmp_path, trained_run, cpu=True)


def test_fine_tuning_adds_new_words(trained_run, tmp_path):
    data = write_shapes(tmp_path / "renamed", names=("crate", "ball"))
    recipe = load_tiny_recipe("training = {start='variant', steps=60, batch=8, save_every=60}")
    train(recipe, [data], tmp_path / "run", trained_run, cpu=True)
    photo = read_annotations(data)[0]
    assert (
        Captioner.load(tmp_path / "run", "cpu").caption(photo.path, boxes=photo.boxes).captions
        == photo.phrases
    )


def test_validation_scores_reach_the_log_and_the_weights(tmp_path, meteor):
    data = write_shapes(tmp_path / "data", splits={"train": [0, 1, 2, 3], "val": [4, 5, 7, 99]})
    train(load_tiny_recipe(), [data], tmp_path / "run", cpu=True)
    stored = Weights.open(tmp_path / "run").manifest.variants["tiny"].validation
    assert stored.keys() == {"val_mAP", "val_mAP_truth", "val_box_AP", "val_word_loss"}
    assert stored.items() <= read_log(tmp_path / "run")[-1].items()


def test_a_changed_photo_or_backbone_invalidates_the_cache(tmp_path):
    photos, settings = (
        read_annotations(write_shapes(tmp_path / "data", photos=2)),
        load_tiny_recipe().backbone,
    )
    backbone, other = (Backbone(settings, pretrained=False).eval() for _ in range(2))

    def load_features(model):
        return FeatureStore(model, [photo.path for photo in photos])[0].features

    first = load_features(backbone)
    assert not torch.equal(first, load_features(other))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(backbone, "forward", None)  # a cache hit runs no forward pass
        assert torch.equal(first, load_features(backbone))
    Image.new("RGB", (96, 80), "black").save(photos[0].path)
    assert not torch.equal(first, load_features(backbone))


def test_the_total_loss_weights_each_term_by_its_own_setting(shapes):
    weights = "loss = {sentence=2, box=3, score=5, attribute=7, subject=11}"
    _, terms = compute_losses(shapes, load_tiny_recipe(weights, "subjects=2", "location=true"))
    expected = (
        2 * terms["sentence"]
        + 3 * (terms["proposal_box"] + terms["region_box"] + terms["caption_box"])
        + 5 * (terms["proposal_score"] + terms["region_score"])
        + 7 * (terms["coarse_attribute"] + terms["refined_attribute"])
        + 11 * terms["region_subject"]
    )
    assert terms["loss"].item() == pytest.approx(expected.item(), rel=1e-6)


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [("linear", [0.5, 0.8, 0.6, 0.4, 0.2]), ("halving", [0.5, 1, 0.5, 0.5, 0.25])],
)
def test_the_learning_rate_follows_its_schedule(schedule, expected):
    settings = TrainingSettings(schedule=schedule, learning_rate=1, steps=5, warmup=1, halve_every=2)
    assert [compute_learning_rate(settings, step) for step in range(1, 6)] == pytest.approx(expected)


def test_detector_training_on_mps_needs_correct_roi_align_gradients(shapes, tmp_path, monkeypatch):
    mps = torch.device("mps")
    monkeypatch.setattr("cagnet.training.loop.choose_device", lambda _: mps)
    monkeypatch.setattr("torchvision.__version__", "0.29.0+cpu")
    for start in ("scratch", "variant"):
        with pytest.raises(CagnetError, match=r"torchvision 0\.29\.0.* roi_align .*>=0\.29\.1 or pass --cpu"):
            train(load_tiny_recipe(f"start={start}"), [shapes], tmp_path)
    check_training_device(mps, TrainingSettings(start="detector"))
    check_training_device(torch.device("cpu"), TrainingSettings())
    for version in ("0.29.1", "0.100.0"):
        monkeypatch.setattr("torchvision.__version__", version)
        check_training_device(mps, TrainingSettings())
