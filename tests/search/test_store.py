"""The index on disk follows the photos' content."""

import shutil
import subprocess

import pytest
from PIL import Image

from cagnet import Captioner, Index
from cagnet.network.backbone import Backbone
from cagnet.search.store import get_keys
from cagnet.storage.bundle import bundle
from cagnet.storage.weights import Weights
from support import EXAMPLES, create_two_process_command


@pytest.fixture
def photos(tmp_path):
    (directory := tmp_path / "photos").mkdir()
    for name in ("cat.jpg", "coffee.jpg"):
        shutil.copyfile(EXAMPLES / name, directory / name)
    return directory


@pytest.fixture
def count_encodings(captioner, tmp_path, monkeypatch):
    monkeypatch.setenv("CAGNET_CACHE", str(tmp_path / "cache"))
    calls, forward = [], Backbone.forward
    monkeypatch.setattr(Backbone, "forward", lambda *arguments: calls.append(1) or forward(*arguments))

    def count(paths, model=captioner):
        calls.clear()
        Index.of_files(model, paths)
        return len(calls)

    return count


def test_only_new_content_is_encoded(captioner, count_encodings, photos):
    assert [count_encodings(paths) for paths in ([photos / "cat.jpg"], photos, photos)] == [1, 1, 0]
    photos = photos.rename(photos.with_name("renamed"))
    (photos / "cat.jpg").chmod(0o400)
    shutil.copyfile(photos / "cat.jpg", photos / "copy.jpg")
    assert count_encodings(photos) == 0
    Image.open(photos / "coffee.jpg").save(photos / "copy.jpg")
    assert count_encodings(photos) == 1
    index = Index.of_files(captioner, photos)
    assert {index.paths[match.photo].stem for match in index.search("a spoon")} == {"coffee", "copy"}


def test_a_deleted_photo_leaves_the_index_but_an_absent_directory_stays(captioner, count_encodings, photos):
    (drive := photos.with_name("drive")).mkdir()
    shutil.copyfile(EXAMPLES / "photographer.jpg", drive / "a.jpg")
    assert count_encodings([photos, drive]) == 3
    unplugged = drive.rename(drive.with_name("unplugged"))
    (photos / "cat.jpg").unlink()
    assert sum(len(get_keys(segment)) for segment in Index.of_files(captioner, photos).segments) == 2
    assert count_encodings(unplugged.rename(drive)) == 0


def test_a_damaged_segment_is_rebuilt_and_other_weights_have_their_own(count_encodings, photos, tmp_path):
    count_encodings(photos)
    (segment,) = (tmp_path / "cache").rglob("*.safetensors")
    assert segment.stat().st_size < 2 * 10_000
    segment.write_bytes(b"damaged")
    assert count_encodings(photos) == 2
    weights = Weights.open()
    manifest = weights.manifest.model_copy(
        update={"variants": {"CAG-Net": weights.manifest.variants["CAG-Net"]}}
    )
    bundle([Weights(weights.directory, manifest, weights.vocabulary)], tmp_path / "other")
    assert count_encodings(photos, Captioner.load(tmp_path / "other", "cpu")) == 2


def test_two_processes_share_the_indexing(count_encodings, photos):
    command = [*create_two_process_command(), "search", "spoon", photos, "--paths-only", "--device", "cpu"]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert [line for line in output.splitlines() if line.endswith(".jpg")] == [str(photos / "coffee.jpg")]
    assert count_encodings(photos) == 0
