"""Sets in the layouts that labelling tools export."""

import json

import pytest
from PIL import Image

from cagnet.data.annotations import read_annotations


def write_export(directory, annotation_file, photo_file, file_name, **annotation):
    for path in (directory / annotation_file, directory / photo_file):
        path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", (40, 30)).save(directory / photo_file)
    annotations = [
        {"id": 0, "image_id": 0, "category_id": 0, "bbox": [2, 3, 10.5, 20], "iscrowd": 0} | annotation,
        {"id": 1, "image_id": 0, "category_id": None, "bbox": [1, 1, 5, 5]},
        {"id": 2, "image_id": 0, "category_id": 0, "caption": "a label of the whole photo"},
    ]
    images = [{"id": 0, "file_name": file_name, "width": 40, "height": 30}]
    content = {"categories": [{"id": 0, "name": "sea_otter"}], "images": images, "annotations": annotations}
    (directory / annotation_file).write_text(json.dumps(content))


@pytest.mark.parametrize(
    ("layout", "annotation", "expected_phrase"),
    [
        pytest.param(
            ("annotations/instances_default.json", "images/default/a.jpg", "a.jpg"),
            {"attributes": {"occluded": False, "caption": "A wet otter"}},
            "a wet otter",
            id="CVAT",
        ),
        pytest.param(
            ("result.json", "images/0f3a9c21-a.jpg", "../../media/upload/1/0f3a9c21-a.jpg"),
            {"ignore": 0, "segmentation": []},
            "sea otter",
            id="Label Studio",
        ),
        pytest.param(
            ("labels.json", "data/a.jpg", "a.jpg"), {"caption": "an otter"}, "an otter", id="FiftyOne"
        ),
    ],
)
def test_an_export_is_read_from_its_directory_or_its_file(tmp_path, layout, annotation, expected_phrase):
    write_export(tmp_path, *layout, **annotation)
    for path in (tmp_path, tmp_path / layout[0]):
        (photo,) = read_annotations(path)
        assert (photo.phrases, photo.labels) == ([expected_phrase], ["sea otter"])
        assert photo.boxes.tolist() == [[2, 3, 12.5, 23]] and photo.path.samefile(tmp_path / layout[1])


def test_the_originals_of_label_studios_uploads_are_found_in_the_image_directory(tmp_path):
    write_export(tmp_path, "export/result.json", "originals/a.jpg", "images\\1/0f3a9c21-a.jpg")
    (photo,) = read_annotations(tmp_path / "export", image_directory=tmp_path / "originals")
    assert photo.path == tmp_path / "originals" / "a.jpg"


def test_our_json_lines_are_read_where_they_were_written(tmp_path, monkeypatch):
    write_export(tmp_path, "out/unused.json", "holiday/a.jpg", "")
    regions = [
        {"box": [2, 3, 12, 23], "label": "otter", "caption": "A wet otter"},
        {"box": [1, 1, 5, 5], "label": "crab"},
    ]
    (tmp_path / "out" / "regions.jsonl").write_text(json.dumps({"file": "holiday/a.jpg", "regions": regions}))
    monkeypatch.chdir(tmp_path)
    (photo,) = read_annotations(tmp_path / "out" / "regions.jsonl")
    assert (photo.phrases, photo.labels) == (["a wet otter", "crab"], ["otter", "crab"])
    assert photo.boxes.tolist() == [[2, 3, 12, 23], [1, 1, 5, 5]]
