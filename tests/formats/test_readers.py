import json

import pytest

from cagnet import CagnetError
from cagnet.formats.box_files import InputBoxes, read_box_file
from cagnet.formats.coco import read_coco
from cagnet.formats.record_files import RecordFile, derive_label

REGION = {"box": [1, 2, 30, 40], "score": 0.5, "caption": "two dogs running"}
RECORD = {"file": "1.jpg", "width": 200, "height": 100, "regions": [REGION]}
LINE = json.dumps(RECORD)


@pytest.fixture
def write_file(tmp_path):
    def write(content, encoding="utf-8"):
        (path := tmp_path / "input.json").write_bytes(content.encode(encoding))
        return path

    return write


@pytest.mark.parametrize(
    ("caption", "expected"),
    [
        ("Two dogs running.", "dog"),
        ("a red tennis racket on a bench", "tennis racket"),
        ("a small zorblat on a table", "zorblat"),
        ("", "object"),
    ],
)
def test_a_label_is_derived_from_the_caption(caption, expected):
    assert derive_label(caption) == expected


def test_missing_keys_are_derived_and_stored_ones_are_kept(write_file):
    edited = RECORD | {
        "file": "2.jpg",
        "keywords": [],
        "regions": [REGION | {"label": "Rex", "box": [250, 2, -5, 40]}],
    }
    first, second = (entry.record for entry in RecordFile(write_file(f"{LINE}\n{json.dumps(edited)}")))
    assert (first.regions[0].label, first.keywords, first.alt_text) == ("dog", ["dog"], "Two dogs running.")
    assert (second.regions[0].label, second.keywords, second.regions[0].box) == ("Rex", [], (0, 2, 200, 40))


@pytest.mark.parametrize("indent", [None, 2])
def test_records_may_have_a_byte_order_mark_blank_lines_and_indentation(write_file, indent):
    records = (json.dumps(RECORD | {"file": name}, indent=indent) for name in ("1.jpg", "2.jpg"))
    path = write_file("\r\n\r\n".join(records), "utf-8-sig")
    assert [entry.relative_path.name for entry in RecordFile(path)] == ["1.jpg", "2.jpg"]
    assert read_box_file(path)[1] == ("2.jpg", InputBoxes([[1, 2, 30, 40]], (200, 100)))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("\n", "has no records"),
        (f"{LINE}\n\n{LINE[:50]}", "line 3: not a record .*Invalid JSON"),
        (f"{LINE}\n{LINE}", "lines 1 and 2 are both 1.jpg"),
        ('{"images": []}', "file: Field required"),
        ('{"a": ' * 60_000, "recursion limit"),
        (json.dumps(RECORD | {"width": 0}), "line 1: 1.jpg needs a positive width"),
        (json.dumps(RECORD | {"file": ""}), "path of a photo"),
        (json.dumps(RECORD | {"regions": [REGION | {"box": [0.1, 0.2, 0.5, 0.6]}]}), "from 0 to 1"),
        (json.dumps(RECORD | {"regions": [REGION | {"box": [300, 2, 400, 9]}]}), "covers none"),
    ],
    ids=lambda value: value[:20],
)
def test_a_malformed_record_is_rejected(write_file, content, cause):
    with pytest.raises(CagnetError, match=cause):
        RecordFile(write_file(content))


def test_boxes_need_no_size_score_or_caption(write_file):
    path = write_file('{"file": "1.jpg", "regions": [{"box": [1, 2, 30, 40]}]}')
    assert read_box_file(path) == [("1.jpg", InputBoxes([[1, 2, 30, 40]], None))]


@pytest.mark.parametrize(
    ("content", "encoding", "cause"),
    [
        (LINE, "utf-16", "UTF-16"),
        ("[]", "utf-8", "neither COCO's"),
        ('{"annotations": [{"bbox": []}]}', "utf-8", "lacks 'image_id'"),
    ],
)
def test_a_malformed_box_file_is_rejected(write_file, content, encoding, cause):
    with pytest.raises(CagnetError, match=cause):
        read_box_file(write_file(content, encoding))


def test_a_coco_annotation_without_a_caption_has_its_class_name(write_file):
    fields = [{"caption": "a red light"}, {}, {"iscrowd": 1}, {"category_id": 9}]
    coco = {
        "categories": [{"id": 1, "name": "traffic_light"}],
        "images": [{"id": 1, "file_name": "1.jpg"}],
        "annotations": [{"image_id": 1, "category_id": 1, "bbox": [1, 2, 3, 4]} | field for field in fields],
    }
    (image,) = read_coco(write_file(json.dumps(coco)))
    assert [region[4] for region in image.regions] == ["a red light", "traffic light", None, None]


def test_a_label_matches_another_spelling_of_a_class_name(write_file):
    regions = [REGION | {"label": label} for label in ("dog", "zorblat cap")]
    path = write_file(json.dumps(RECORD | {"regions": regions}))
    indices = RecordFile(path, class_names=["cat", "Zorblat_cap", "Dogs"]).class_indices
    assert (indices["zorblat cap"], indices["dog"]) == (1, 2)
