import json
from pathlib import Path

import numpy as np
import pytest

from cagnet import CagnetError, Regions
from cagnet.data.annotations import AnnotatedPhoto
from cagnet.evaluation.mean_ap import (
    MatchedPredictions,
    compute_ap_grid,
    compute_average_precision,
    match_groups,
    merge_regions,
)
from cagnet.evaluation.meteor import Meteor
from cagnet.evaluation.predictions import read_predictions
from cagnet.evaluation.scores import compute_average_precisions, compute_language_meteors, match_predictions

LEFT, RIGHT = (0, 0, 100, 100), (200, 0, 300, 100)


def create_photo(*regions):
    boxes = np.array([box for box, _ in regions], dtype=float).reshape(-1, 4)
    return AnnotatedPhoto("12", Path("12.jpg"), 360, 180, boxes, [phrase for _, phrase in regions])


def create_regions(*regions):
    boxes, scores, captions = ([region[part] for region in regions] for part in range(3))
    return Regions(np.array(boxes, dtype=float).reshape(-1, 4), np.array(scores), captions)


@pytest.mark.parametrize(
    ("hypothesis", "reference", "score"),
    [
        ("a red car", "a red car", 1),
        ("a red car", "a blue car", 0.228571),
        ("a red car", "a green tree", 0.057143),
        ("the sky is blue", "blue sky", 0.380952),
        ("two dogs", "two dog", 0.7),
        ("a couch", "a sofa", 0.85),
        ("man riding a horse", "a horse riding man", 0.433547),
        ("a wooden fence", "the steps are stone", 0),
        ("A red |||\ncar!", "a red car", 1),
        ("", "a red car", 0),
    ],
)
def test_meteor_values(meteor, hypothesis, reference, score):
    assert meteor.score([(hypothesis, [reference])]) == [pytest.approx(score, abs=1e-6)]


def test_meteor_takes_the_best_reference(meteor):
    truth, predictions = (
        create_photo((LEFT, "a green tree"), (RIGHT, "a blue car")),
        create_regions((LEFT, 1, "a red car")),
    )
    assert compute_language_meteors([truth], [predictions], meteor).mean() == pytest.approx(
        0.228571, abs=1e-6
    )


def test_a_dead_meteor_process_is_an_error(meteor):
    with Meteor() as process, pytest.raises(CagnetError, match="METEOR process stopped"):
        process._process.kill()
        process.score([("a", ["b"])])


def test_missing_java_is_named(monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(CagnetError, match="needs Java"):
        Meteor()


def test_merging_takes_the_largest_group_and_does_not_chain():
    # Neighbours in this row have IoU 0.82 and the next but one 0.67.
    groups = merge_regions(
        np.array([(x, 0, x + 100, 100) for x in (0, 10, 20, 30)], dtype=float), list("abcd")
    )
    assert groups.references == [["a", "b", "c"], ["d"]]
    assert groups.boxes.tolist() == [[10, 0, 110, 100], [30, 0, 130, 100]]


def test_a_low_iou_prediction_matches_its_group_and_later_ones_are_false():
    groups = merge_regions(np.array([LEFT, (40, 0, 140, 100)], dtype=float), ["a", "b"])
    _, ious = match_groups(
        np.array([LEFT, (0, 0, 10, 100), RIGHT], dtype=float), np.array([0.5, 0.9, 1.0]), groups
    )
    assert ious.tolist() == [0, pytest.approx(0.1), 0]


@pytest.mark.parametrize(
    ("is_true_positive", "positives", "expected"),
    [
        ([1], 2, 0.5),
        ([1, 1], 2, 1),
        ([0, 1], 1, 0.5),
        ([1, 0, 0, 1], 2, 0.75),
        ([0, 1, 1], 2, 2 / 3),
        ([], 3, 0),
    ],
)
def test_average_precision_matches_known_values(is_true_positive, positives, expected):
    assert compute_average_precision(np.array(is_true_positive, dtype=bool), positives) == pytest.approx(
        expected
    )


def test_the_iou_threshold_is_inclusive_and_the_meteor_threshold_exclusive():
    matched = MatchedPredictions(np.array([1.0]), np.array([0.5]), np.array([0.1]), 1)
    assert compute_ap_grid(matched, (0.5, 0.6), (0.05, 0.1)).tolist() == [[100, 0], [0, 0]]


def test_map_matches_a_known_value(meteor):
    # IoU 0.5 passes three thresholds and METEOR 0.057 two. The second photo's group is never found.
    photos = [create_photo((LEFT, "a green tree")), create_photo((LEFT, "a dog")), create_photo()]
    predictions = [
        create_regions(((0, 0, 50, 100), 0.9, "a red car")),
        create_regions(),
        create_regions((LEFT, 0.1, "a dog")),
    ]
    scores = compute_average_precisions(match_predictions(photos, predictions, meteor))
    assert scores["mAP"] == pytest.approx(50 * 6 / 30) and scores["box_AP"] == pytest.approx(50 * 3 / 5)


CAGNET_RECORD = {
    "file": "C:\\photos\\12.JPG",
    "regions": [{"box": [10, 20, 110, 70], "score": 0.5, "caption": "a dog"}],
}
DENSECAP = {
    "results": [{"img_name": "12.jpg", "boxes": [[21, 41, 200, 100]], "scores": [0.5], "captions": ["a dog"]}]
}
GRIT = [{"image_id": 12, "bbox": [20, 40, 200, 100], "score": 0.5, "object_descriptions": "a dog"}]


@pytest.mark.parametrize("content", [CAGNET_RECORD, [CAGNET_RECORD], DENSECAP, GRIT])
def test_predicted_boxes_are_scaled_to_the_photo(tmp_path, content):
    (path := tmp_path / "found").write_text(json.dumps(content) + "\r\n\r\n", encoding="utf-8-sig")
    assert list(read_predictions(path, [create_photo()])[0]) == [((10, 20, 110, 70), 0.5, "a dog")]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "does not hold"),
        (json.dumps(CAGNET_RECORD) + '\n{"fi', "line 2"),
        ('{"file": "9.jpg", "regions": []}', "none of"),
        (json.dumps([GRIT[0] | {"bbox": [1, 2, None, 4]}]), "a box is four numbers"),
    ],
)
def test_bad_prediction_files_name_the_cause(tmp_path, text, cause):
    (path := tmp_path / "found").write_text(text)
    with pytest.raises(CagnetError, match=cause):
        read_predictions(path, [create_photo()])


def test_evaluate_agrees_with_scoring_the_file_that_caption_writes(cli, meteor, shapes, tmp_path):
    cli("caption", shapes / "images", "--all", "--json", tmp_path / "found.jsonl")
    direct, from_file = (
        json.loads(cli("evaluate", shapes, "--json", "-", *options)[1].out)
        for options in ([], ["--predictions", tmp_path / "found.jsonl"])
    )
    assert direct["box_AP"] > 0 and {"mAP", "METEOR"} <= direct.keys()
    assert direct == pytest.approx(from_file, rel=0.01)


def test_true_boxes_all_count_and_get_cider(cli, meteor, shapes):
    scores = json.loads(
        cli("evaluate", shapes, "--boxes", "truth", "--constant", "a red box", "--json", "-")[1].out
    )
    assert scores["box_AP"] == 100 and scores["CIDEr"] > 0 and scores["predictions"] == 14


def create_photos(*paths):
    return [
        create_photo()._replace(id=str(index), path=Path("set", path)) for index, path in enumerate(paths, 1)
    ]


def read_captions(tmp_path, entries, photos):
    (path := tmp_path / "predictions.json").write_text(json.dumps(entries))
    return [regions.captions for regions in read_predictions(path, photos)]


def create_records(*files):
    """Each record's caption is its file name."""
    return [{"file": file, "regions": [CAGNET_RECORD["regions"][0] | {"caption": file}]} for file in files]


def test_predictions_are_matched_by_path(tmp_path, caplog):
    photos = create_photos(
        "cam1/0001.jpg", "cam2/0001.jpg", "cam2/2.png", "cam2/2.jpg", "cam1/cafe\u0301.jpg"
    )
    files = ["D:\\copy\\cam1\\0001.jpg", "cam2/0001.png", "2.png", "2.JPG", "caf\u00e9.jpg"]
    records = create_records("cam3/cam1/2.png", *reversed(files))
    assert read_captions(tmp_path, records, photos) == [[file] for file in files]
    assert "1 entries are for photos outside" in caplog.text


def test_one_entry_never_matches_two_photos(tmp_path, caplog):
    photos = create_photos("cam1/0001.jpg", "cam2/0001.jpg", "cam1/0002.jpg")
    records = create_records("cam2/0001.jpg", "cam2/0002.jpg")
    assert read_captions(tmp_path, records, photos) == [[], ["cam2/0001.jpg"], []]
    assert "2 of 3 photos have no predictions" in caplog.text
    with pytest.raises(CagnetError, match=r"0001\.jpg could be .*cam1.* or .*cam2"):
        read_captions(tmp_path, create_records("0001.jpg"), photos)
    with pytest.raises(CagnetError, match="2 entries for photo 3"):
        read_captions(tmp_path, create_records("x/0002.jpg", "y/0002.jpg"), photos)


def test_grit_entries_match_the_id_and_else_the_file_stem(tmp_path):
    entries = [GRIT[0] | {"image_id": number, "object_descriptions": str(number)} for number in (1, 2)]
    assert read_captions(tmp_path, entries, create_photos("2.jpg", "1.jpg")) == [["1"], ["2"]]
    photos = [each._replace(id=f"id{each.id}") for each in create_photos("2.jpg", "1.jpg")]
    assert read_captions(tmp_path, entries, photos) == [["2"], ["1"]]


def test_a_record_of_another_shape_is_named(tmp_path, caplog):
    read_captions(tmp_path, [CAGNET_RECORD | {"width": 180, "height": 360}], [create_photo()])
    assert "12.JPG" in caplog.text and "swapped" in caplog.text


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"[" * 60_000, "nesting limit of 64"),
        (json.dumps(CAGNET_RECORD).encode("utf-16"), "is UTF-16"),
        (json.dumps([GRIT[0] | {"bbox": [0.1, 0.2, 0.5, 0.5]}]).encode(), "coordinates from 0 to 1"),
        (json.dumps([CAGNET_RECORD, *GRIT]).encode(), "mixes entries"),
    ],
    ids=["nested", "utf16", "normalized", "mixed"],
)
def test_unusable_predictions_are_refused(tmp_path, content, cause):
    (path := tmp_path / "predictions.json").write_bytes(content)
    with pytest.raises(CagnetError, match=cause):
        read_predictions(path, [create_photo()])
