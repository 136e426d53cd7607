import csv
import json
from pathlib import Path
from xml.etree import ElementTree

import pytest

from cagnet import CagnetError
from cagnet.data.annotations import read_annotations
from cagnet.formats.conversion import convert_regions


def read_files(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


def test_coco_has_classes_and_captions_and_can_be_trained_on(write_regions):
    convert_regions(write_regions(), "coco", output := Path("photos/coco.json"))
    coco = json.loads(output.read_text("ascii"))
    assert [(category["id"], category["name"]) for category in coco["categories"]] == [
        (1, "ball"),
        (2, "dog"),
    ]
    assert [image["file_name"] for image in coco["images"]] == ["a/1.jpg", "b/1.jpg", "猫 #1.png"]
    keys = ("id", "image_id", "category_id", "bbox", "area")
    assert [[annotation[key] for key in keys] for annotation in coco["annotations"]] == [
        [1, 1, 2, [20, 10, 100, 50], 5000],
        [2, 1, 1, [150, 50, 50, 50], 2500],
        [3, 3, 2, [20, 10, 100, 50], 5000],
    ]
    photo = read_annotations(output)[0]
    assert photo.phrases == ["a brown dog", "a red ball"] and photo.boxes[0].tolist() == [20, 10, 120, 60]


def test_yolo_has_normalized_centres_in_the_order_of_names(write_regions):
    convert_regions(write_regions(), "yolo", "set", names=["no", "Dogs", "ball"])
    assert Path("set/labels/a_1.txt").read_text().splitlines() == [
        "1 0.350000 0.350000 0.500000 0.500000",
        "2 0.875000 0.750000 0.250000 0.500000",
    ]
    assert Path("set/labels/b_1.txt").read_text() == ""
    assert Path("set/images/a_1.jpg").read_bytes() == Path("photos/a/1.jpg").read_bytes()
    assert 'names: ["no", "Dogs", "ball"]' in Path("set/data.yaml").read_text()


def test_yolo_gives_colliding_and_long_paths_distinct_stems(write_regions):
    names = ["a/1.jpg", "a/1.png", "A_1.jpg", f"{'猫' * 80}/{'猫' * 80}.jpg"]
    convert_regions(write_regions({f"photos/{name}": [{}] for name in names}), "yolo", "set")
    image_stems, label_stems = (
        {path.stem.lower() for path in Path("set", name).iterdir()} for name in ("images", "labels")
    )
    assert len(image_stems) == 4 and image_stems == label_stems


def test_label_studio_results_are_in_percent_and_match_the_configuration(write_regions):
    convert_regions(write_regions(), "label-studio", "tasks.json")
    tasks = json.loads(Path("tasks.json").read_text())
    assert tasks[2]["data"]["image"] == "/data/local-files/?d=photos/%E7%8C%AB%20%231.png"
    rectangle, caption, other, _ = tasks[0]["predictions"][0]["result"]
    geometry = {"x": 10, "y": 10, "width": 50, "height": 50, "rotation": 0}
    assert rectangle["value"] == geometry | {"rectanglelabels": ["dog"]}
    assert caption["value"] == geometry | {"text": ["a brown dog"]}
    assert rectangle["id"] == caption["id"] != other["id"]
    view = ElementTree.parse("tasks.config.xml")
    for result in (rectangle, caption):
        control = view.find(f"*[@name='{result['from_name']}']")
        assert (control.tag.lower(), control.get("toName")) == (result["type"], result["to_name"])
    assert [label.get("value") for label in view.iter("Label")] == ["ball", "dog"]

    convert_regions("regions.jsonl", "label-studio", "tasks.json", images=".", url_prefix="s3://bucket/")
    assert json.loads(Path("tasks.json").read_text())[0]["data"]["image"] == "s3://bucket/photos/a/1.jpg"


@pytest.mark.parametrize("text", ["=1+1", "+1", "-1", "@SUM(A1)", '=a,"b"\n;猫'])
def test_csv_cells_are_not_formulas(write_regions, text):
    convert_regions(write_regions({"=1.jpg": [{"caption": text, "label": "=label"}]}), "csv", "out.csv")
    with Path("out.csv").open(encoding="utf-8-sig", newline="") as file:
        (row,) = csv.DictReader(file)
    assert (row["file"], row["label"], row["caption"]) == ("'=1.jpg", "'=label", f"'{text}")
    assert (row["keywords"], row["alt_text"], row["x1"]) == ("'=label", f"'{text}.", "120.0")


@pytest.mark.parametrize(
    ("output_format", "output", "written_file"),
    [
        ("coco", "out/coco.json", "out/coco.json"),
        ("csv", "out/table.csv", "out/table.csv"),
        ("label-studio", "out/tasks.json", "out/tasks.config.xml"),
        ("yolo", "out", "out/labels/1.txt"),
    ],
)
def test_only_unmodified_output_is_replaced(write_regions, output_format, output, written_file):
    def convert_label(label):
        convert_regions(write_regions({"1.jpg": [{"label": label}]}), output_format, output)

    def assert_rejected(cause):
        expected = read_files("out")
        with pytest.raises(CagnetError, match=cause):
            convert_label("bird")
        assert read_files("out") == expected

    (path := Path(written_file)).parent.mkdir(parents=True)
    path.write_text("written by another program")
    assert_rejected("not an earlier output")
    path.unlink()
    convert_label("dog")
    convert_label("cat")
    content = b"".join(read_files("out").values())
    assert b"cat" in content and b'"dog"' not in content
    path.write_bytes(path.read_bytes() + b"\n")
    assert_rejected("was modified")


def test_an_input_is_not_replaced(write_regions):
    regions_file, expected = write_regions(), read_files(".")
    for output in (regions_file, "photos/a/1.jpg"):
        with pytest.raises(CagnetError, match="not an earlier output"):
            convert_regions(regions_file, "coco", output)
    assert read_files(".") == expected


def test_yolo_keeps_photos_that_are_already_in_place_and_rejects_stale_labels(write_regions):
    regions_file = write_regions({"set/images/1.jpg": [{}], "set/images/2.jpg": [{}]})
    inode = Path("set/images/1.jpg").stat().st_ino
    convert_regions(regions_file, "yolo", "set")
    assert Path("set/images/1.jpg").stat().st_ino == inode and Path("set/labels/1.txt").exists()
    with pytest.raises(CagnetError, match=r"labels/2\.txt from a conversion of other photos"):
        convert_regions(write_regions({"set/images/1.jpg": [{}]}), "yolo", "set")


@pytest.mark.parametrize(
    ("output_format", "output", "options", "cause"),
    [
        ("voc", "out", {}, "must be one of coco"),
        ("coco", "photos", {}, "writes a regular file"),
        ("csv", "-", {}, "writes a regular file"),
        ("xmp", "regions.jsonl", {}, "writes a directory"),
        ("coco", "out", {"images": "photos/a"}, "does not contain .*b/1.jpg"),
        ("yolo", "out", {"names": ["dog"]}, "--names lacks ball"),
        ("csv", "out", {"url_prefix": "s3://bucket"}, "applies to label-studio"),
    ],
)
def test_an_invalid_argument_writes_nothing(write_regions, output_format, output, options, cause):
    regions_file, expected = write_regions(), read_files(".")
    with pytest.raises(CagnetError, match=cause):
        convert_regions(regions_file, output_format, output, **options)
    assert read_files(".") == expected
