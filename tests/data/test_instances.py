"""COCO instances files."""

import json

import pytest
from PIL import Image

from cagnet import CagnetError
from cagnet.data.instances import read_instances
from cagnet.language.taxonomy import load_builtin_taxonomy


def test_ids_of_any_json_type_join_and_path_ids_are_refused(tmp_path):
    def read_photo(image_id):
        image = {"id": image_id, "file_name": "day\\a.jpg", "width": 10, "height": 10}
        box = {"image_id": "7", "category_id": 1.0, "bbox": [0, 0, 5, 5], "caption": "A cat."}
        content = {"images": [image], "categories": [{"id": 1, "name": "cat"}], "annotations": [box]}
        (path := tmp_path / "instances.json").write_text(json.dumps(content))
        return read_instances(path, tmp_path, path).photos[0]

    (tmp_path / "day").mkdir()
    Image.new("RGB", (20, 20)).save(tmp_path / "day" / "a.jpg")
    photo = read_photo(7.0)
    assert (photo.path, photo.present, photo.captions) == (
        tmp_path / "day" / "a.jpg",
        {load_builtin_taxonomy().indices["cat"]},
        ["a cat"],
    )
    with pytest.raises(CagnetError, match="cannot be a file's name"):
        read_photo("../7")


def write_instances(directory, images, box=(20, 10, 100, 40)):
    """Each image is a 200×100 file with one cat, unless its entry overrides a field."""
    entries = []
    for index, fields in enumerate(images):
        Image.new("RGB", (200, 100)).save(directory / f"{index}.png")
        entries.append({"id": index, "file_name": f"{index}.png", "width": 200, "height": 100} | fields)
    annotations = [{"image_id": entry["id"], "category_id": 1, "bbox": box} for entry in entries]
    content = {"images": entries, "categories": [{"id": 1, "name": "cat"}], "annotations": annotations}
    (path := directory / "instances.json").write_text(json.dumps(content))
    return path


def test_boxes_are_normalized_by_the_declared_size(tmp_path):
    path = write_instances(tmp_path, [{}, {"width": 400, "height": 200}])
    original, resized = read_instances(path, tmp_path, None).photos
    assert original.boxes.tolist() == [pytest.approx([0.1, 0.1, 0.6, 0.5])]
    assert resized.boxes.tolist() == [pytest.approx([0.05, 0.05, 0.3, 0.25])]


@pytest.mark.parametrize("duplicate_id", [5, 5.0, "5"])
def test_a_duplicate_image_id_is_refused(tmp_path, duplicate_id):
    with pytest.raises(CagnetError, match=r"two images have the id 5$"):
        read_instances(write_instances(tmp_path, [{"id": 5}, {"id": duplicate_id}]), tmp_path, None)


@pytest.mark.parametrize("box", [(0.1, 0.2, 0.5, 0.5), (0, 0, 1, 1), (0.7, 0.6, 0.5, 0.6)])
def test_normalized_boxes_are_refused(tmp_path, box):
    with pytest.raises(CagnetError, match="image 0 have coordinates from 0 to 1"):
        read_instances(write_instances(tmp_path, [{}], box), tmp_path, None)


@pytest.mark.parametrize(("width", "height", "cause"), [(100, 200, "swapped"), (200, 150, "aspect ratio")])
def test_a_photo_of_another_shape_is_dropped_and_named(tmp_path, caplog, width, height, cause):
    mismatched = {"width": width, "height": height}
    photos = read_instances(write_instances(tmp_path, [mismatched, {}]), tmp_path, None).photos
    assert [photo.id for photo in photos] == ["1"]
    assert f"0.png: declared as {width}×{height} but is 200×100" in caplog.text
    with pytest.raises(CagnetError, match=f"none of the photos.*{cause}"):
        read_instances(write_instances(tmp_path, [mismatched]), tmp_path, None)


@pytest.mark.parametrize("side", [None, 0, -1, 1])
def test_a_placeholder_size_is_replaced_by_the_photos(tmp_path, side):
    path = write_instances(tmp_path, [{"width": side, "height": side}])
    assert read_instances(path, tmp_path, None).photos[0].boxes[0].tolist() == pytest.approx(
        [0.1, 0.1, 0.6, 0.5]
    )


def test_numbers_written_as_strings_are_parsed(tmp_path, caplog):
    path = write_instances(tmp_path, [{"width": "400", "height": "200"}], ["20", "10", "100", "40.0"])
    content = json.loads(path.read_text())
    (annotation,) = content["annotations"]
    content["annotations"] = [
        annotation | fields for fields in ({"iscrowd": "0"}, {"iscrowd": "1"}, {"image_id": 9})
    ]
    path.write_text(json.dumps(content))
    (photo,) = read_instances(path, tmp_path, None).photos
    assert photo.boxes.tolist() == [pytest.approx([0.05, 0.05, 0.3, 0.25])]
    assert "not under `images`: 9" in caplog.text


@pytest.mark.parametrize(
    ("table", "entry", "cause"),
    [
        ("categories", {"id": 1, "name": "dog"}, "two categories have the id 1"),
        ("categories", {"id": 2, "name": None}, "name of category 2 is empty"),
        ("annotations", {"category_id": 2}, "category_id 2 is not under `categories`"),
        ("annotations", {"category_id": 1, "bbox": [1, 2, 3]}, r"four finite numbers, not \[1, 2, 3\]"),
        ("annotations", {"category_id": 1, "bbox": [1, 2, 3, "nan"]}, "four finite numbers"),
        ("images", {"id": 1}, "lacks 'file_name'"),
    ],
)
def test_an_invalid_entry_is_named(tmp_path, table, entry, cause):
    content = json.loads((path := write_instances(tmp_path, [{}])).read_text())
    path.write_text(json.dumps(content | {table: [*content[table], entry]}))
    with pytest.raises(CagnetError, match=cause):
        read_instances(path, tmp_path, None)
