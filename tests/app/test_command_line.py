import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from cagnet import Captioner, __version__
from cagnet.inference.folder_job import FolderJob
from cagnet.io.files import lock_for_writing
from support import CAGNET, EXAMPLES, create_file_size_limiter, create_two_process_command

CAT, COFFEE = EXAMPLES / "cat.jpg", EXAMPLES / "coffee.jpg"
EXISTING_OUTPUT = '{"file": "old.jpg", "width": 4, "height": 3, "variant": "L", "regions": []}\n'


@pytest.fixture
def photo_directory(tmp_path):
    for directory_name, photo in (("a", CAT), ("b", COFFEE)):
        (tmp_path / "album" / directory_name).mkdir(parents=True)
        shutil.copy(photo, tmp_path / "album" / directory_name / "1.JPG")
    return tmp_path / "album"


def test_an_unreadable_photo_does_not_stop_the_job(cli, photo_directory):
    (photo_directory / "a" / "0.jpg").write_text("not a photo")
    status, captured = cli("caption", photo_directory, "--top", 2, "--json", "-", "--draw", photo_directory)
    first, second = map(json.loads, captured.out.splitlines())
    assert "1 of 3" in status and "0.jpg: not a readable photo" in captured.err
    assert "cat" in first["regions"][0]["caption"] and (second["width"], second["variant"]) == (
        600,
        "CAG-Net",
    )
    assert (
        len(list(photo_directory.rglob("*.regions.jpg"))) == 2
        and (photo_directory / "a" / "1.JPG").read_bytes() == CAT.read_bytes()
    )


def test_an_interrupted_job_resumes(cli, photo_directory, tmp_path, monkeypatch):
    (output := tmp_path / "out.jsonl").write_text(EXISTING_OUTPUT)
    visited = []

    def interrupt_at_second_photo(job, path, *_):
        visited.append(path.parent.name)
        if visited == ["a", "b"]:
            raise KeyboardInterrupt

    monkeypatch.setattr(FolderJob, "_save_drawing", interrupt_at_second_photo)
    assert cli("caption", photo_directory, "--json", output)[0] != 0 and output.read_text() == EXISTING_OUTPUT
    with next(tmp_path.glob("*.partial")).open("a") as file:
        file.write('{"file": "half a li')
    assert cli("caption", photo_directory, "--json", output)[0] == 0 and visited == ["a", "b", "b"]
    assert output.read_text() == cli("caption", photo_directory, "--json", "-")[1].out


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--variant", "best"], "no variant best"),
        (["--box", "1,2,3"], "four numbers"),
        (["--box", "0.1,0.2,0.8,1.01"], "coordinates from 0 to 1"),
        (["--box", "0,0,9,9"] * 2001 + ["--weights", "nowhere"], "limit of 2000"),
        (["--exclude", ""], "needs a glob"),
        (["--top", "0"], "at least 1"),
        (["--top", "3", "--all"], "exclude"),
        (["--zoom", "2", "--all"], "--zoom excludes"),
        (["--zoom", "2", "--box", "0,0,9,9"], "--zoom excludes"),
        (["--zoom", "2", "--boxes", "boxes.json"], "--zoom excludes"),
        (["--boxes", "boxes.json", "--top", "3"], "exclude each other"),
        (["--boxes", "missing.json"], "existing regular file, not missing.json"),
        (["--names", " , "], "contains no name"),
        (["--json", "out.CSV"], "cagnet convert regions.jsonl --to csv"),
        (["--json", CAT], "is a photo"),
        (["--weights", "nowhere"], "no weights directory"),
        (["--device", "abacus"], "cannot use device"),
    ],
)
def test_an_invalid_option_gives_a_one_line_error(cli, options, cause):
    message, _ = cli("caption", CAT, *options)
    assert cause in message and "\n" not in message


@pytest.mark.skipif(sys.version_info < (3, 15), reason="needs lazy imports")
@pytest.mark.parametrize(
    "arguments", [["--help"], ["convert", "in.jsonl", "--to", "coco", "--out", "out.json"]]
)
def test_help_and_convert_do_not_import_torch(tmp_path, arguments):
    (tmp_path / "in.jsonl").write_text(EXISTING_OUTPUT)
    command = [sys.executable, "-X", "importtime", "-m", "cagnet_app", *arguments]
    result = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, check=True)
    assert "typer" in result.stderr and "torch" not in result.stderr


def test_version_is_printed_without_a_command(cli):
    status, captured = cli("--version")
    assert (status, captured.out) == (0, f"cagnet {__version__}\n")


@pytest.fixture
def jobs(monkeypatch, captioner):
    """The jobs that the command creates. They are not run."""
    created = []
    monkeypatch.setattr(Captioner, "load", lambda *_: captioner)
    monkeypatch.setattr(FolderJob, "run", lambda job, *_: created.append(job))
    return created


def test_names_are_read_from_a_list_or_a_file(cli, jobs, tmp_path):
    (path := tmp_path / "names.txt").write_bytes(b'\xef\xbb\xbfcat\r\n\r\n"coffee cup",dog\r\n')
    for value in ("cat, coffee cup,dog,", path):
        assert cli("caption", CAT, "--names", value)[0] == 0
    assert [job.names for job in jobs] == [["cat", "coffee cup", "dog"]] * 2


def test_zoom_is_passed_to_the_job_and_limited(cli, jobs):
    statuses = [
        cli("caption", CAT, *options)[0] for options in ([], ["--zoom", 2], ["--zoom", 0], ["--zoom", 3])
    ]
    assert statuses == [0, 0, 2, 2] and [job.zoom for job in jobs] == [1, 2]


def test_boxes_are_matched_by_path_and_scaled(cli, photo_directory, tmp_path, caplog):
    for name in ("empty", "rotated", "unlisted"):
        shutil.copy(COFFEE, photo_directory / f"{name}.jpg")
    images = [
        {"id": 1, "file_name": "b/1.JPG", "width": 300, "height": 200},
        {"id": 2, "file_name": "a\\1.JPG"},
        {"id": 3, "file_name": "empty.jpg"},
        {"id": 4, "file_name": "rotated.jpg", "width": 400, "height": 600},
    ]
    boxes = [(1, [100, 50, 20, 30]), (2, [5, 6, 70, 80]), (1, [0, 0, 999, 100]), (4, [1, 2, 30, 40])]
    annotations = [{"image_id": image_id, "bbox": box} for image_id, box in boxes]
    (box_file := tmp_path / "coco.json").write_text(
        json.dumps({"images": images, "annotations": annotations})
    )
    output = tmp_path / "out.jsonl"
    status, captured = cli("caption", photo_directory, "--boxes", box_file, "--json", output)
    assert "1 of 4" in status and "rotated.jpg: declared as 400×600" in captured.err
    assert "unlisted.jpg" in caplog.text
    records = [json.loads(line) for line in output.read_text().splitlines()]
    assert [[region["box"] for region in record["regions"]] for record in records] == [
        [[5, 6, 75, 86]],
        [[200, 100, 240, 160], [0, 0, 600, 200]],
        [],
    ]
    assert records[0]["keywords"] == [records[0]["regions"][0]["label"]] and records[0]["alt_text"].endswith(
        "."
    )
    assert cli("caption", photo_directory, "--boxes", output, "--json", "-")[1].out == output.read_text()
    assert "an input" in cli("caption", photo_directory, "--boxes", output, "--json", output)[0]
    assert "names none of the photos" in cli("caption", CAT, "--boxes", box_file)[0]


def test_convert_fails_after_writing_the_other_sidecars(cli, photo_directory, tmp_path):
    records = [
        {"file": str(photo_directory / name / "1.JPG"), "width": width, "height": height, "regions": []}
        for name, width, height in (("a", 451, 300), ("b", 600, 400))
    ]
    (regions_file := tmp_path / "regions.jsonl").write_text("\n".join(map(json.dumps, records)))
    (photo_directory / "a" / "1.JPG.xmp").write_text("<x:xmpmeta/>")
    status, captured = cli("convert", regions_file, "--to", "XMP", "--out", photo_directory)
    assert "1 of 2 photos" in status and not captured.out and (photo_directory / "b" / "1.JPG.xmp").exists()


def test_two_processes_write_the_same_output_as_one(cli, photo_directory, tmp_path):
    (photo_directory / "a" / "0.jpg").touch()
    shutil.copy(COFFEE, photo_directory / "c.jpg")
    result = subprocess.run(
        [*create_two_process_command(), "caption", photo_directory, "--json", tmp_path / "two.jsonl"],
        capture_output=True,
        text=True,
    )
    assert result.returncode and "1 of 4 photos" in result.stderr
    expected = [
        json.loads(line) for line in cli("caption", photo_directory, "--json", "-")[1].out.splitlines()
    ]
    actual = [json.loads(line) for line in (tmp_path / "two.jsonl").read_text().splitlines()]
    assert [photo["file"] for photo in actual] == [photo["file"] for photo in expected] and len(expected) == 3
    regions = ([region for photo in records for region in photo["regions"]] for records in (actual, expected))
    for actual_region, expected_region in zip(*regions, strict=True):
        assert actual_region["caption"] == expected_region["caption"] and actual_region[
            "box"
        ] == pytest.approx(expected_region["box"], abs=0.1)


def test_a_full_disk_preserves_the_existing_output_and_the_job_resumes(cli, photo_directory, tmp_path):
    (output := tmp_path / "out.jsonl").write_text(EXISTING_OUTPUT)
    expected = cli("caption", photo_directory, "--json", "-")[1].out
    result = subprocess.run(
        [*CAGNET, "caption", photo_directory, "--json", output],
        preexec_fn=create_file_size_limiter(len(expected) - 20),
        capture_output=True,
        text=True,
    )
    assert result.returncode == 1 and "too large" in result.stderr and "Traceback" not in result.stderr
    assert f"cagnet: {output}" in result.stderr
    assert output.read_text() == EXISTING_OUTPUT
    assert cli("caption", photo_directory, "--json", output)[0] == 0 and output.read_text() == expected


def test_a_locked_output_is_rejected(cli, tmp_path):
    with lock_for_writing(tmp_path, "out.jsonl"):
        assert "another process" in cli("caption", CAT, "--json", tmp_path / "out.jsonl")[0]


def test_photos_are_detected_by_content_regardless_of_suffix(cli, captioner, tmp_path):
    image = Image.open(CAT)
    (tmp_path / ".thumbnails").mkdir()
    (tmp_path / "notes.txt").write_text("no photo")
    names = {"no suffix": "PNG", "wrong.JPG": "BMP", "猫 (1).dat": "TIFF", ".thumbnails/hidden.png": "PNG"}
    for name, image_format in names.items():
        image.save(tmp_path / name, image_format)
    status, captured = cli("caption", tmp_path, "--json", "-")
    records, expected = list(map(json.loads, captured.out.splitlines())), captioner.caption(image)
    assert status == 0 and [photo["file"] for photo in records] == [
        str(tmp_path / name) for name in list(names)[:3]
    ]
    assert all([region["caption"] for region in photo["regions"]] == expected.captions for photo in records)
    assert "is a photo" in cli("caption", CAT, "--json", tmp_path / "no suffix")[0]


@pytest.mark.parametrize("size", [(1, 1), (70_000, 3), (2, 3000)])
def test_extreme_shapes_are_captioned_and_drawn(cli, tmp_path, size):
    Image.open(COFFEE).resize(size).save(tmp_path / "odd.png")
    status, captured = cli(
        "caption", tmp_path / "odd.png", "--all", "--json", "-", "--draw", tmp_path / "drawings"
    )
    boxes = np.array([region["box"] for region in json.loads(captured.out)["regions"]])
    assert (
        status == 0 and (boxes <= size * 2).all() and (tmp_path / "drawings" / "odd.png.regions.jpg").exists()
    )


def test_a_box_outside_one_photo_fails_that_photo_alone(cli):
    status, captured = cli("caption", CAT, COFFEE, "--box", "590,390,460,310", "--json", "-")
    assert "1 of 2" in status and "covers none of the 451×300 photo" in captured.err
    assert json.loads(captured.out)["regions"][0]["box"] == [460, 310, 590, 390]


def test_with_no_network_a_missing_backbone_says_how_to_get_it(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setenv("CAGNET_CACHE", str(tmp_path))  # a compiled backbone would need no download
    result = subprocess.run([*CAGNET, "caption", CAT], capture_output=True, text=True)
    assert result.returncode == 1 and result.stderr.count("\n") == 1 and "hf download timm/" in result.stderr


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("thesis.docx", b"PK\x03\x04\xff"),
        ("notes.txt", b"\nnotes"),
        ("instances.json", b'{"images": [], "annotations": []}'),
        ("scores.json", b'{"mAP": 26.2, "box_AP": 43.4}'),
        ("nested.json", b"[" * 60_000),
    ],
    ids=lambda value: str(value)[:20],
)
def test_json_replaces_only_the_commands_own_output(cli, tmp_path, name, content):
    (path := tmp_path / name).write_bytes(content)
    for command in (["caption"], ["search", "a cat"], ["benchmark"]):
        assert "not an earlier output" in cli(*command, CAT, "--json", path)[0]
    assert path.read_bytes() == content


@pytest.mark.parametrize("command", [["caption"], ["search", "a cat", "--threshold", 0]])
def test_json_replaces_an_empty_file_and_then_its_own_output(cli, tmp_path, command):
    (path := tmp_path / "out.jsonl").touch()
    for photo in (CAT, COFFEE):
        assert cli(*command, photo, "--json", path)[0] == 0
        assert json.loads(path.read_text().splitlines()[0])["file"] == str(photo)


def test_bundle_keeps_a_foreign_manifest_and_copies_the_terms(cli, tmp_path):
    source = shutil.copytree(Path(__file__).parents[1] / "fixtures/format1/weights", tmp_path / "source")
    (source / "README.md").write_text("# Card\n\n**Terms: research only.**\n\nScores.\n")
    (output_directory := tmp_path / "site").mkdir()
    (manifest := output_directory / "manifest.json").write_text('{"name": "my web app"}')
    (output_directory / "README.md").write_text("My notes.\n")
    assert "not part of cagnet weights" in cli("bundle", source, "--out", output_directory)[0]
    assert manifest.read_text() == '{"name": "my web app"}'
    manifest.unlink()
    for _ in range(2):
        assert cli("bundle", source, "--out", output_directory)[0] == 0
    assert (output_directory / "README.md").read_text() == "My notes.\n\n**Terms: research only.**\n"


def test_the_longest_file_names_get_distinct_drawing_paths(cli, tmp_path):
    (tmp_path / "photos").mkdir()
    for name in ("a" * 238, "猫" * 83 + "1", "猫" * 83 + "2"):
        shutil.copy(CAT, tmp_path / "photos" / f"{name}.jpg")
    assert cli("caption", tmp_path / "photos", "--draw", tmp_path / "drawings")[0] == 0
    drawing_names = sorted(path.name for path in (tmp_path / "drawings").glob("*.regions.jpg"))
    assert len(drawing_names) == 3 and drawing_names[0] == "a" * 238 + ".jpg.regions.jpg"


def test_a_resumed_job_saves_its_missing_drawings(cli, photo_directory, tmp_path, monkeypatch):
    command = ["caption", photo_directory, "--json", tmp_path / "out.jsonl", "--draw", tmp_path / "drawings"]
    save_drawing = FolderJob._save_drawing

    def interrupt_at_second_photo(job, path, *arguments):
        if path.parent.name == "b":
            raise KeyboardInterrupt
        save_drawing(job, path, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(FolderJob, "_save_drawing", interrupt_at_second_photo)
        assert cli(*command)[0] != 0
    shutil.rmtree(tmp_path / "drawings")
    assert cli(*command)[0] == 0
    assert [Image.open(path).size for path in sorted(tmp_path.glob("drawings/*/*"))] == [
        (900, 599),
        (900, 600),
    ]


def test_control_characters_in_names_are_escaped(tmp_path):
    shutil.copy(CAT, tmp_path / "cat\x1b[2J\n.jpg")
    (tmp_path / "empty\x1b[2J.jpg").touch()
    (tmp_path / "raw\x1b[2J.nef").touch()
    result = subprocess.run([*CAGNET, "caption", tmp_path], capture_output=True, text=True)
    assert result.stdout.splitlines()[0] == rf"{tmp_path}/cat\x1b[2J\n.jpg"
    assert r"empty\x1b[2J.jpg" in result.stderr and r"raw\x1b[2J.nef" in result.stderr
    assert "\x1b" not in result.stdout + result.stderr


def test_exclude_applies_to_caption_and_search(cli, photo_directory):
    for command in (["caption"], ["search", "a spoon"]):
        captured = cli(*command, photo_directory, "--exclude", "a", "--json", "-")[1].out
        assert {json.loads(line)["file"] for line in captured.splitlines()} == {
            str(photo_directory / "b" / "1.JPG")
        }
