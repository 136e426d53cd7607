import io
import json
import re
import shutil
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from cagnet import CagnetError, Captioner, caption_folder
from cagnet.inference.encoding import ModelInput
from cagnet.inference.selection import DEFAULT, PAPER_PROTOCOL
from cagnet.io.drawing import lay_out_labels
from cagnet.settings import BackboneSettings
from support import EXAMPLES

CAT, COFFEE = EXAMPLES / "cat.jpg", EXAMPLES / "coffee.jpg"


@pytest.mark.parametrize("variant", ["L", "L+G", "L+G+N", "CAG-Net", "fcln", "T-LSTM", "MHRN"])
def test_the_shipped_weights_caption_real_photos(captioner, variant):
    cat = captioner.caption(CAT, variant=variant)
    assert "cat" in cat.labels[0].split() and cat.labels[0] in cat.captions[0]
    regions = captioner.caption(COFFEE, variant=variant)
    assert {"spoon", "table"} <= set(" ".join(regions.captions).split())
    assert (
        (np.diff(regions.scores) <= 0).all()
        and (regions.boxes >= 0).all()
        and (regions.boxes <= [600, 400] * 2).all()
    )


@pytest.mark.parametrize("colour", ["white", "black", "gray", "skyblue"])
def test_a_blank_image_yields_nothing(captioner, colour):
    assert not captioner.caption(Image.new("RGB", (500, 375), colour))


def test_the_shipped_weights_are_within_their_size_budget(captioner):
    sizes = Counter()
    for path in captioner.weights.directory.glob("*.safetensors"):
        sizes[path.stem.endswith(("FCLN", "T-LSTM", "MHRN"))] += path.stat().st_size
    assert 0 < sizes[False] <= 41e6 and 0 < sizes[True] <= 16e6


def test_many_photos_come_in_order_as_one_at_a_time_would(captioner):
    photos = [CAT, Image.open(COFFEE), CAT]
    assert list(map(list, captioner.caption_all(photos))) == [
        list(captioner.caption(each)) for each in photos
    ]
    with pytest.raises(CagnetError, match=r"absent\.jpg"):
        list(captioner.caption_all([CAT, "absent.jpg"]))


@pytest.mark.parametrize("variant", ["CAG-Net", "T-LSTM"])
def test_a_batch_gives_each_photo_its_own_regions(captioner, variant):
    blank = Image.new("RGB", (40, 40))
    encodings, model = list(map(captioner.encode, (CAT, blank, COFFEE))), captioner.model(variant)
    boxes = [np.array([[5.0, 5, 30, 30]] * count).reshape(-1, 4) for count in (2, 0, 1)]
    for together, wanted in ((DEFAULT, [DEFAULT] * 3), (boxes, [[each] for each in boxes])):
        for regions, encoding, own in zip(
            model.caption(encodings, together).regions, encodings, wanted, strict=True
        ):
            (alone,) = model.caption([encoding], own).regions
            assert regions.captions == alone.captions and np.allclose(regions.boxes, alone.boxes, atol=0.1)


def test_a_photo_keeps_only_the_detail_that_the_weights_know():
    stripes = np.tile(np.array([0, 255], dtype=np.uint8), (64, 32))
    sharp, soft = (
        ModelInput.load(stripes, BackboneSettings(size=64, detail=side)).pixels for side in (0, 32)
    )
    assert sharp.shape == soft.shape and soft.float().std() < 10 < 100 < sharp.float().std()


def test_reduced_precision_changes_little(captioner, monkeypatch):
    """The reference is eager torch in float32, whatever engine and precision the captioner chose."""
    monkeypatch.setenv("CAGNET_FLOAT32", "1")
    exact = Captioner(captioner.weights, "cpu", captioner.weights.load_backbone())
    exact.backbone.compiled = None
    expected = exact.encode(CAT)
    monkeypatch.delenv("CAGNET_FLOAT32")
    actual = captioner.encode(CAT)
    assert exact.backbone.dtype == torch.float
    min_cosine = 0.997 if (compiled := captioner.backbone.compiled) and compiled.precision.int8 else 0.998
    for part in ("features", "class_tokens"):
        pair = (getattr(encoding, part).float() for encoding in (actual, expected))
        assert torch.cosine_similarity(*pair, dim=0).mean() > min_cosine
    assert captioner.caption(actual).labels[0] == exact.caption(expected).labels[0]


def test_every_kind_of_source_gives_the_same_regions(captioner):
    image, expected = Image.open(COFFEE), list(captioner.caption(COFFEE))
    tensor = torch.from_numpy(np.array(image)).permute(2, 0, 1)
    with COFFEE.open("rb") as file:
        for source in (image, np.array(image), COFFEE.read_bytes(), file, tensor, tensor / 255):
            assert list(captioner.caption(source)) == expected
    for source, cause in ((b"text", "the photo: not a readable"), (EXAMPLES, "caption_all"), (5, "not int")):
        with pytest.raises(CagnetError, match=cause):
            captioner.caption(source)


def test_caption_all_takes_a_directory_a_generator_and_boxes(captioner):
    results = list(captioner.caption_all(str(EXAMPLES)))
    assert [regions.source for regions in results] == sorted(EXAMPLES.glob("*.jpg"))
    generated = captioner.caption_all((r.source for r in results[:2]), boxes=(r.boxes for r in results[:2]))
    assert [regions.captions for regions in generated] == [regions.captions for regions in results[:2]]
    with pytest.raises(CagnetError, match="one list for each photo"):
        list(captioner.caption_all([CAT, COFFEE], boxes=[[(0, 0, 50, 50)]]))


def test_caption_folder_writes_json_lines_and_replaces_no_other_file(captioner, tmp_path):
    assert caption_folder(captioner, EXAMPLES, tmp_path / "regions.jsonl", top=1) == 0
    records = list(map(json.loads, (tmp_path / "regions.jsonl").read_text().splitlines()))
    assert len(records) == len(list(EXAMPLES.glob("*.jpg")))
    assert records[0]["regions"][0]["label"] == captioner.caption(records[0]["file"]).labels[0]
    (tmp_path / "thesis.txt").write_text("mine")
    with pytest.raises(CagnetError, match="not an earlier output"):
        caption_folder(captioner, EXAMPLES, tmp_path / "thesis.txt")


def test_a_notebook_shows_the_regions_on_their_photo(captioner):
    for source in (COFFEE, Image.open(COFFEE)):
        assert Image.open(io.BytesIO(captioner.caption(source)[:2]._repr_jpeg_())).size == (900, 600)


def test_names_restrict_the_labels(captioner):
    regions = captioner.caption(COFFEE, names=["spoons", "zebra"])
    assert set(regions.labels) == {"spoon"} and all("spoon" in caption for caption in regions.captions)
    assert not captioner.caption(COFFEE, names="zebra, sofa")


@pytest.mark.parametrize("axis", [0, 1])
def test_photos_in_a_row_keep_their_objects(captioner, axis):
    photos = [np.array(Image.open(path).resize((480, 360))) for path in (CAT, COFFEE, CAT, COFFEE)]
    regions = captioner.caption(np.concatenate(photos, axis=axis))
    positions = (regions.boxes[:, 1 - axis] + regions.boxes[:, 3 - axis]) / 2 // photos[0].shape[axis]
    labels = [" ".join(regions[positions == position].labels) for position in range(4)]
    for found, expected_pattern in zip(labels, ["cat", "espresso|coffee|cup"] * 2, strict=True):
        assert re.search(expected_pattern, found)


def test_zoom_finds_a_small_object_and_keeps_the_large_one(captioner):
    image = Image.open(CAT).resize((1500, 1000))
    image.paste(Image.open(COFFEE).resize((420, 280)), (1080, 720))
    labels = " ".join(captioner.caption(image, zoom=2).labels)
    assert "cat" in labels and "spoon" in labels


def test_detected_boxes_given_back_get_the_same_captions_in_the_order_given(captioner):
    found = captioner.caption(COFFEE, threshold=0.02)[::-1]
    assert len(found) > 3 and captioner.caption(COFFEE, boxes=found.boxes).captions == found.captions


@torch.inference_mode()
def test_the_papers_set_comes_from_their_proposals_with_the_usual_context(captioner):
    encoding, model = captioner.encode(COFFEE), captioner.model()
    detections = encoding.detect(model.finder)
    proposals = model.finder.refine_proposals(detections.maps, detections.anchors, 0.7)
    (found,) = model.caption([encoding], PAPER_PROTOCOL).regions
    assert proposals.boxes.shape[1] == 300
    assert set(found.scores) <= set(
        model.finder.namer.compute_protocol_scores(proposals.features)[0].tolist()
    )
    assert captioner.caption(encoding, boxes=found.boxes).captions == found.captions


def test_awkward_boxes_and_photos(captioner):
    encoding = captioner.encode(COFFEE)
    mended = captioner.caption(encoding, boxes=[(400, 300, 170, 20), (-50, -50, 900, 900)])
    assert mended.boxes.tolist() == [[170, 20, 400, 300], [0, 0, 600, 400]]
    assert not captioner.caption(encoding, boxes=[])
    for box in ((5, 5, 5, 50), (700, 0, 800, 50), (1, 2, 3), (0, 0, np.nan, 9), ("a", 0, 9, 9)):
        with pytest.raises(CagnetError, match="box"):
            captioner.caption(encoding, boxes=[box])
    for size in ((1, 1), (6000, 40)):
        assert captioner.caption(Image.open(COFFEE).resize(size), threshold=0).boxes.max() <= max(size)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda folder: (folder / "decoder-CAG-Net.safetensors").write_bytes(b"cut"), "damaged"),
        (lambda folder: (folder / "vocabulary.json").write_text("{}"), "other weights"),
        (lambda folder: (folder / "detector-CAG-Net.safetensors").unlink(), "No such file"),
        (lambda folder: edit(folder, detectors={"CAG-Net": {"pool_size": 2}}), "not fit"),
        (lambda folder: edit(folder, format=3), "newer cagnet"),
        (lambda folder: edit(folder, backbone_checksum="0"), "not the backbone"),
    ],
)
def test_bad_weights_are_refused(captioner, tmp_path, damage, cause):
    damage(shutil.copytree(captioner.weights.directory, tmp_path / "weights"))
    with pytest.raises(CagnetError, match=cause):
        Captioner.load(tmp_path / "weights")


def edit(folder, **changes):
    path = folder / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@given(st.lists(st.tuples(*[st.floats(0, 400)] * 4), max_size=6))
def test_labels_stay_inside_the_picture_and_clear_of_each_other(corners):
    boxes = np.sort(np.reshape(corners, (-1, 2, 2)), axis=1).reshape(-1, 4)
    labels = lay_out_labels(boxes, [(150, 12)] * len(boxes), 400, 400)
    assert ((labels >= 0) & (labels <= 400 + 1e-9)).all()
    shared = np.minimum(labels[:, None, 2:], labels[:, 2:]) - np.maximum(labels[:, None, :2], labels[:, :2])
    assert np.triu(shared.clip(0).prod(axis=-1), 1).max(initial=0) < 0.01
