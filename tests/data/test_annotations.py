"""Annotation files as other tools write them."""

import json

import pytest
from PIL import Image

from cagnet import CagnetError
from cagnet.data.annotations import read_annotations


def write_image(path, size=(200, 100)):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", size).save(path, "JPEG")


def write_coco(directory, images, box=(10, 20, 30, 20), caption="a cat"):
    images = [{"id": index} | image for index, image in enumerate(images)]
    annotations = [{"image_id": image["id"], "bbox": box, "caption": caption} for image in images]
    (path := directory / "set.json").write_text(json.dumps({"images": images, "annotations": annotations}))
    return path


def test_boxes_are_scaled_from_the_declared_size(tmp_path, caplog):
    write_image(tmp_path / "7.jpg", (2000, 1496))
    (photo,) = read_annotations(write_coco(tmp_path, [{"file_name": "7.jpg", "width": 500, "height": 374}]))
    assert (photo.width, photo.boxes.tolist()) == (2000, [[40, 80, 160, 160]])
    assert "1 photos with boxes scaled" in caplog.text
    region = {"x": 10, "y": 20, "width": 30, "height": 20, "phrase": "a cat"}
    (tmp_path / "region_descriptions.json").write_text(json.dumps([{"id": 7, "regions": [region]}]))
    (tmp_path / "image_data.json").write_text('[{"image_id": 7, "width": 500, "height": 374}]')
    assert read_annotations(tmp_path)[0].boxes.tolist() == [[40, 80, 160, 160]]


@pytest.mark.parametrize("side", [None, 0, -1, 1, ""])
def test_a_placeholder_size_scales_nothing(tmp_path, side):
    write_image(tmp_path / "a.jpg")
    (photo,) = read_annotations(write_coco(tmp_path, [{"file_name": "a.jpg", "width": side, "height": side}]))
    assert photo.boxes.tolist() == [[10, 20, 40, 40]]


def test_dropped_photos_are_named_with_their_cause(tmp_path, caplog):
    images = [
        {"file_name": "turned.jpg", "width": 100, "height": 200},
        {"file_name": "cropped.jpg", "width": 200, "height": 150},
        {"file_name": "DSC_7.NEF"},
        {"file_name": "rounded.jpg", "width": 67, "height": 33},
    ]
    for image in images:
        write_image(tmp_path / image["file_name"])
    photos = read_annotations(write_coco(tmp_path, [*images, {"file_name": "absent.jpg"}]))
    assert [photo.path.name for photo in photos] == ["rounded.jpg"]
    for message in (
        "turned.jpg: declared as 100×200 but is 200×100 (width and height are swapped",
        "cropped.jpg: declared as 200×150 but is 200×100 (the aspect ratio differs",
        "DSC_7.NEF: a camera raw file",
        "absent.jpg: no such photo",
    ):
        assert message in caplog.text
    with pytest.raises(CagnetError, match=r"no usable photo.*turned\.jpg.*swapped"):
        read_annotations(write_coco(tmp_path, images[:1]))


def test_duplicate_ids_and_ambiguous_names_are_refused(tmp_path):
    write_image(tmp_path / "1.jpg")
    with pytest.raises(CagnetError, match="two images with the id 5"):
        read_annotations(
            write_coco(tmp_path, [{"id": 5, "file_name": "1.jpg"}, {"id": "5", "file_name": "2.jpg"}])
        )
    with pytest.raises(CagnetError, match=r"cam1/1\.jpg and cam2/1\.jpg both match"):
        read_annotations(write_coco(tmp_path, [{"file_name": "cam1/1.jpg"}, {"file_name": "cam2/1.jpg"}]))


@pytest.mark.parametrize("box", [(0.1, 0.2, 0.5, 0.5), (0, 0, 1, 1), (-0.01, 0, 1.02, 1)])
def test_normalized_boxes_are_refused(tmp_path, box):
    write_image(tmp_path / "a.jpg")
    with pytest.raises(CagnetError, match="coordinates from 0 to 1"):
        read_annotations(write_coco(tmp_path, [{"file_name": "a.jpg"}], box))


@pytest.mark.parametrize(
    ("annotated", "stored"),
    [
        ("\u00e9t\u00e9/caf\u00e9.jpg", "e\u0301te\u0301/cafe\u0301.jpg"),
        ("cafe\u0301.jpg", "images/caf\u00e9.png"),
        ("day1/a.jpg", "day1/a.avif"),
        ("scan.dat", "scan.dat"),
        ("no suffix", "images/no suffix"),
        ("7", "7.jpe"),
        ("7", "7.bin"),
        ("C:\\photos\\a.jpg", "a.jpg"),
    ],
)
def test_photos_are_found_in_any_normal_form_and_with_any_suffix(tmp_path, annotated, stored):
    write_image(tmp_path / stored)
    (tmp_path / "7.txt").write_text("a sidecar file")
    (photo,) = read_annotations(write_coco(tmp_path, [{"file_name": annotated}]))
    assert photo.path.samefile(tmp_path / stored)


def test_an_absolute_file_name_is_found(tmp_path):
    write_image(path := tmp_path / "elsewhere" / "a.jpg")
    assert read_annotations(write_coco(tmp_path, [{"file_name": str(path)}]))[0].path == path


def test_max_words_keeps_longer_phrases(tmp_path):
    write_image(tmp_path / "a.jpg")
    path = write_coco(tmp_path, [{"file_name": "a.jpg"}], caption="word " * 15)
    assert [len(read_annotations(path, max_words=limit)[0].phrases) for limit in (14, 15)] == [0, 1]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("region_descriptions.json", b'[\n {"id": 1 "regions": []}]', "line 2 column 11"),
        ("region_descriptions.json", b'[{"id": 1, "x": NaN}]', "NaN"),
        ("region_descriptions.json", "[]".encode("utf-16"), "is UTF-16"),
        ("region_descriptions.json", "[{}]".encode("utf-16-be"), "is UTF-16"),
        ("region_descriptions.json", b'[\n"caf\xe9"]', r"not UTF-8 text \(line 2\)"),
        ("region_descriptions.json", b"[" * 60_000 + b"]" * 60_000, "nesting limit of 64"),
        ("splits.json", b'{"train":' * 60_000, "nesting limit of 64"),
        ("splits.json", b'{"train": [1,,]}', "line 1 column 14"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_malformed_json_gives_one_line_with_the_cause(tmp_path, name, content, cause):
    (tmp_path / "region_descriptions.json").write_text("[]")
    (tmp_path / name).write_bytes(content)
    with pytest.raises(CagnetError, match=f"{name} .*{cause}") as error:
        read_annotations(tmp_path, "train")
    assert "\n" not in str(error.value)


def create_region(phrase, x=10, y=10, width=20, height=20):
    return {"x": x, "y": y, "width": width, "height": height, "phrase": phrase}


@pytest.mark.parametrize("ids", [{"id": 5, "image": 2}, {"region_id": 5, "image_id": 2}], ids=["1.0", "1.2"])
def test_invalid_visual_genome_regions_are_dropped_and_reported(tmp_path, caplog, ids):
    for directory in ("VG_100K", "VG_100K_2"):
        (tmp_path / directory).mkdir()
    Image.new("L", (100, 50)).save(tmp_path / "VG_100K_2" / "2.jpg")
    (tmp_path / "VG_100K" / "3.jpg").touch()
    regions = [
        create_region(" A Cafe\u0301.\u200b "),
        create_region("sky", -5, 40, 200),
        create_region(""),
        create_region("dot", width=0),
        create_region("lost", x="n/a"),
        create_region("a " * 11),
    ]
    photos = [
        {"id": 3, "regions": []},
        {"regions": [ids | region_fields for region_fields in regions], "id": 2},
        {"id": 8, "regions": []},
    ]
    (tmp_path / "region_descriptions.json").write_text(json.dumps(photos, ensure_ascii=False), "utf-8-sig")
    (tmp_path / "densecap_splits.json").write_text('{"train": [2, 3, 4], "test": [8]}')
    (photo,) = read_annotations(tmp_path, "train")
    assert photo.phrases == ["a café", "sky"] and photo.boxes.tolist() == [[10, 10, 30, 30], [0, 40, 100, 50]]
    for message in ("1 photos missing", "1 boxes clipped", "empty phrase", "no size", "more than 10 words"):
        assert message in caplog.text
    assert "1 ids of the split that have no entry" in caplog.text
    assert "1 regions dropped for a box that is not four numbers" in caplog.text


def test_a_coco_style_file(tmp_path):
    Image.new("RGB", (50, 50)).save(tmp_path / "cat.png")
    annotations = [{"image_id": 1, "bbox": [1, 2, 3, 4], "caption": "A cat"}]
    (path := tmp_path / "mine.json").write_text(
        json.dumps({"images": [{"id": 1, "file_name": "cat.png"}], "annotations": annotations})
    )
    (photo,) = read_annotations(path, "train")
    assert (photo.phrases, photo.boxes.tolist()) == (["a cat"], [[1, 2, 4, 6]])


@pytest.mark.parametrize(
    ("text", "cause"),
    [('[{"id": 1, "reg', "not valid"), ('[{"id": 1}]', "lacks 'regions'"), ("[]", "no usable")],
)
def test_bad_annotations_name_the_cause(tmp_path, text, cause):
    (tmp_path / "region_descriptions.json").write_text(text)
    with pytest.raises(CagnetError, match=cause):
        read_annotations(tmp_path)


def test_coco_style_photos_are_distinguished_by_their_full_paths(tmp_path, caplog):
    names = ["a/1.png", "b\\1.png", "2.png", "2.jpg"]
    for index, name in enumerate(names):
        (path := tmp_path / "images" / name.replace("\\", "/")).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (10 + index, 9)).save(path)
    images = [{"id": float(index), "file_name": name} for index, name in enumerate(names)]
    annotations = [{"image_id": index, "bbox": [1, 2, 3, 4], "caption": "a cat"} for index in range(5)]
    (path := tmp_path / "mine.json").write_text(json.dumps({"images": images, "annotations": annotations}))
    assert [(photo.width, len(photo.phrases)) for photo in read_annotations(path)] == [
        (10, 1),
        (11, 1),
        (12, 1),
        (13, 1),
    ]
    assert "1 regions dropped" in caplog.text
    (tmp_path / "region_descriptions.json").write_text('[{"id": 2, "regions": []}]')
    with pytest.raises(CagnetError, match="could be"):
        read_annotations(tmp_path)
