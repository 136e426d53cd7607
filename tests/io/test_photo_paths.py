"""Finding the photos under a directory."""

import os
from pathlib import Path

import pytest

from cagnet.io.photo_paths import find_photos


def create_files(directory, *names):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).touch()


def find_names(directory, *exclude_patterns):
    return [path.relative_to(directory).as_posix() for path in find_photos([directory], exclude_patterns)]


def test_system_directories_raw_files_and_fifos_are_skipped(tmp_path, caplog):
    create_files(tmp_path, "a.jpg", "b/@eaDir/a.jpg/t.jpg", "#recycle/a.jpg", "$Recycle.Bin/a.jpg", "a.3FR")
    os.mkfifo(tmp_path / "fifo.jpg")
    assert find_names(tmp_path) == ["a.jpg"]
    assert f"Skipped 1 camera raw files: {tmp_path / 'a.3FR'}" in caplog.text


@pytest.mark.parametrize(
    ("patterns", "expected"),
    [
        (["*.png"], ["a.jpg", "drafts/c.jpg"]),
        (["drafts"], ["a.jpg", "b.png"]),
        (["drafts/"], ["a.jpg", "b.png"]),
        (["**/drafts/**", "a.*"], ["b.png"]),
    ],
)
def test_exclude_patterns_match_files_and_directories(tmp_path, patterns, expected):
    create_files(tmp_path, "a.jpg", "b.png", "drafts/c.jpg", "drafts/old/d.png")
    assert find_names(tmp_path, *patterns) == expected


def test_symlinks_are_followed_and_each_file_is_found_once(tmp_path):
    create_files(tmp_path, "album/z/1.jpg", "external/2.jpg", "unrelated/3.jpg")
    links = {
        "alias": "z",
        "alias.jpg": "z/1.jpg",
        "more": "../external",
        "z/up": "..",
        "out": "..",
        "loop": "loop",
    }
    for name, target in links.items():
        (tmp_path / "album" / name).symlink_to(target)
    assert find_names(tmp_path / "album") == ["more/2.jpg", "z/1.jpg"]
    assert len(find_photos([tmp_path / "album", tmp_path / "external" / "2.jpg"])) == 2


def test_an_unreadable_directory_is_named_and_skipped(tmp_path, monkeypatch, caplog):
    create_files(tmp_path, "lost+found/1.jpg", "z/2.jpg")
    scandir = os.scandir

    def deny_lost_and_found(path):  # a mode of 0 does not stop root
        if Path(path).name == "lost+found":
            raise PermissionError(13, "Permission denied", path)
        return scandir(path)

    monkeypatch.setattr(os, "scandir", deny_lost_and_found)
    assert find_names(tmp_path) == ["z/2.jpg"] and "lost+found: Permission denied" in caplog.text
