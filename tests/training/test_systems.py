"""Short end-to-end training runs: the papers' recipes, adapters, the name head and the context cues."""

import numpy as np
import pytest
import torch

from cagnet import Captioner
from cagnet.data.annotations import read_annotations
from cagnet.inference.greedy_decoding import GreedyDecoder
from cagnet.inference.selection import compute_iou
from cagnet.labelling.teacher import Teacher
from cagnet.language.taxonomy import load_builtin_taxonomy
from cagnet.network.backbone import Backbone
from cagnet.network.context import ContextFeatures, Targets
from cagnet.network.decoder import Decoder
from cagnet.network.losses import compute_sentence_loss
from cagnet.recipes import load_recipe
from cagnet.settings import DecoderSettings
from cagnet.storage.weights import Weights
from cagnet.training.loop import train
from cagnet.training.run import Run
from support import VOCABULARY, load_tiny_recipe, read_log


@pytest.mark.parametrize("name", ["paper-cag-net", "paper-mhrn"])
def test_a_paper_recipe_trains_from_pixels(shapes, tmp_path, nltk_data, name):
    """Smaller, and with nothing downloaded, but with every part that the recipe names."""
    overrides = [
        "backbone = {size=96, pretrained=false}",
        "detector = {width=32, pretrained_layers=false, anchor_sizes=[[24], [40]]}",
        "decoder.width = 32",
        "training = {steps=16, log_every=8, workers=0, learning_rate=0.01}",
    ]
    train(load_recipe(name, overrides), [shapes], tmp_path, cpu=True)
    first, second = read_log(tmp_path)  # each is one pass over the photos
    assert second["loss"] < first["loss"]
    assert Captioner.load(tmp_path, "cpu").caption(shapes / "images" / "0.png", threshold=0)


@pytest.mark.parametrize("block", ["residual", "resnext", "arb", "dcarb"])
def test_each_block_learns_under_two_hourglasses(shapes, tmp_path, block):
    overrides = [
        f"detector.neck = {{block='{block}', hourglasses=2}}",
        "training = {steps=20, log_every=10, save_every=20}",
    ]
    train(load_tiny_recipe(*overrides), [shapes], tmp_path, cpu=True)
    first, second = read_log(tmp_path)
    assert second["proposal_box"] < first["proposal_box"]


def test_only_adapters_are_trained_and_loading_merges_them(shapes, tmp_path):
    overrides = ["backbone = {kind='transformer', pretrained=true, size=56, layers=[1], adapter_rank=2}"]
    recipe = load_tiny_recipe(*overrides)
    train(recipe, [shapes], tmp_path, cpu=True)
    adapted, pixels = Backbone(recipe.backbone, pretrained=True).eval(), torch.randint(255, (1, 3, 56, 56))
    unadapted, learned = adapted(pixels).features, Run(tmp_path).load_checkpoint()["network"]
    adapted.adapters.load_state_dict({k[9:]: v for k, v in learned.items() if k.startswith("adapters.")})
    loaded = Weights.open(tmp_path).load_backbone()(pixels).features
    assert (loaded - adapted(pixels).features).norm() < 0.01 * (loaded - unadapted).norm()
    assert (tmp_path / "weights" / "adapters.safetensors").stat().st_size < 400_000


def test_the_name_head_learns_subjects_and_the_location_branch_finds_boxes(shapes, tmp_path, nltk_data):
    overrides = [
        "language.subjects=2",
        "decoder.location=true",
        "training = {steps=160, batch=8, save_every=160}",
    ]
    train(
        load_tiny_recipe(*overrides, "backbone.frozen=false", "language.tagged=true"),
        [shapes],
        tmp_path,
        cpu=True,
    )
    captioner, photo = Captioner.load(tmp_path, "cpu"), read_annotations(shapes)[0]
    encoding = captioner.encode(photo.path)
    assert captioner.caption(encoding, boxes=photo.boxes).labels == ["box", "ball"]
    best = captioner.caption(encoding, names=["ball"], top=1)
    assert best.labels == ["ball"] and compute_iou(best.boxes[0], photo.boxes[1]) > 0.5
    detected = captioner.caption(encoding, top=2, overlap=0.1)
    assert np.abs(detected[np.argsort(detected.boxes[:, 0])].boxes - photo.boxes).max() < 8


@pytest.fixture
def random_teacher(monkeypatch):
    """The teacher's text tower would take minutes on every noun, so each gets a random embedding."""
    embeddings = torch.randn(
        len(load_builtin_taxonomy().nouns), 768, generator=torch.Generator().manual_seed(0)
    )
    monkeypatch.setattr(Teacher, "embed_nouns", lambda *_: torch.nn.functional.normalize(embeddings))
    monkeypatch.setattr(Teacher, "encode_pixels", lambda _, pixels: torch.ones(len(pixels), 196, 768))


def test_a_name_head_trains_on_a_frozen_detector_without_changing_its_boxes(shapes, tmp_path, random_teacher):
    train(load_tiny_recipe(), [shapes], tmp_path / "detector", cpu=True)
    overrides = [
        "detector.names = {embedding_size=16, width=32}",
        "training = {freeze_detector=true, warm_start=true, steps=20, log_every=10, save_every=20}",
        "loss.subject=0.5",
    ]
    train(load_tiny_recipe(*overrides), [shapes], tmp_path / "names", tmp_path / "detector", cpu=True)
    first, second = read_log(tmp_path / "names")
    assert second["region_subject"] < first["region_subject"]
    before, after = (Captioner.load(tmp_path / run, "cpu").model().detector for run in ("detector", "names"))
    assert torch.equal(before.head.offsets.weight, after.head.offsets.weight)


def test_a_distilled_name_head_fills_the_decoders_slot(shapes, tmp_path, random_teacher):
    overrides = [
        "detector.names = {embedding_size=16, width=32}",
        "training = {steps=250, batch=8, regions=6, save_every=250}",
        "loss.subject=0.5",
        "backbone.frozen=false",
    ]
    train(load_tiny_recipe(*overrides), [shapes], tmp_path / "distilled", cpu=True)
    captioner, photo = Captioner.load(tmp_path / "distilled", "cpu"), read_annotations(shapes)[0]
    assert "<name>" in captioner.weights.vocabulary.words and "ball" not in captioner.weights.vocabulary.words
    assert captioner.caption(photo.path, boxes=photo.boxes, names=["box", "ball"]).captions == photo.phrases
    assert captioner.caption(photo.path, boxes=photo.boxes[:1], names=["owl"]).captions[0].endswith(" owl")


@pytest.mark.parametrize("informative_cue", ["global", "neighbouring"])
@pytest.mark.parametrize(
    "cues", [("local",), ("local", "global"), ("local", "global", "neighbouring")], ids=len
)
def test_a_context_dependent_caption_is_learned_only_with_that_cue(cues, informative_cue):
    torch.manual_seed(0)
    settings = DecoderSettings(cues=cues, width=16, attributes=(), dropout=0, end_penalty=0, named=False)
    decoder, phrases = (
        Decoder(settings, 4, VOCABULARY),
        torch.tensor([VOCABULARY.encode(p) for p in ("a red box", "a blue ball")]),
    )
    optimizer, batch_indices = torch.optim.Adam(decoder.parameters(), 0.02), torch.arange(64)

    def create_inputs():
        phrase_indices, features, global_features = (
            torch.randint(2, (64,)),
            torch.randn(64, 2, 4),
            torch.randn(64, 4),
        )
        # The second proposal overlaps the target; the first is the target itself.
        (global_features if informative_cue == "global" else features[:, 1])[:, 0] = 6.0 * phrase_indices - 3
        boxes = torch.tensor([[0.0, 0, 9, 9], [4, 0, 13, 9]]).expand(64, 2, 4)
        return (
            Targets(batch_indices, boxes[:, 0], features[:, 0], features[:, 0, :0]),
            ContextFeatures(boxes, boxes[..., 2] > 0, features, global_features),
            phrase_indices,
        )

    for _ in range(60):
        targets, context_features, phrase_indices = create_inputs()
        optimizer.zero_grad()
        compute_sentence_loss(
            decoder, decoder(targets, context_features, phrases[phrase_indices]), batch_indices, 64
        ).mean().backward()
        optimizer.step()
    targets, context_features, phrase_indices = create_inputs()
    accuracy = (
        (
            GreedyDecoder(decoder, VOCABULARY)(targets, context_features).tokens[:, :4]
            == phrases[phrase_indices]
        )
        .all(dim=1)
        .float()
        .mean()
    )
    assert accuracy > 0.95 if informative_cue in cues else accuracy < 0.7
