"""`fine-tune` teaches the shipped weights names, and leaves the rest as it was."""

import json

import numpy as np
import pytest
from PIL import Image

from cagnet import Captioner
from cagnet.data.annotations import AnnotatedPhoto
from cagnet.language.taxonomy import load_builtin_taxonomy
from cagnet.training.report import split_holdout
from cagnet.training.teaching import resolve_region_names, select_descriptions
from support import EXAMPLES

CAT, COFFEE = EXAMPLES / "cat.jpg", EXAMPLES / "coffee.jpg"


def create_photo(phrase, label=""):
    return AnnotatedPhoto(phrase, CAT, 9, 9, np.array([[0.0, 0, 9, 9]]), [phrase], [label])


@pytest.mark.parametrize(
    ("phrase", "label", "expected_name", "trains_decoder"),
    [
        ("a brown dog running", "", "dog", True),
        ("dogs", "Dogs", "dog", False),
        ("a man on a bench", "person", "person", True),
        ("a brown dog", "cat", "cat", False),  # the class was corrected
        ("a brown quokka", "dog", "quokka", False),  # the caption was
        ("acme cup holder", "ACME cup holder", "ACME cup holder", False),
    ],
)
def test_a_region_teaches_its_corrected_name(phrase, label, expected_name, trains_decoder):
    photo, taxonomy = create_photo(phrase, label), load_builtin_taxonomy()
    assert resolve_region_names(photo, taxonomy) == [expected_name]
    assert select_descriptions(photo, taxonomy).phrases == [phrase] * trains_decoder


def test_a_rare_name_is_never_held_out():
    training, holdout = split_holdout([create_photo(name) for name in [*["dog"] * 3, "cat", *["dog"] * 4]])
    assert [photo.id for photo in holdout] == ["dog", "dog"] and len(training) == 6


def test_a_new_and_a_misapplied_name_are_learned_without_forgetting(captioner, cli, tmp_path):
    cat, coffee = captioner.caption(CAT), captioner.caption(COFFEE)
    lines = []
    for path, regions, old, new in (
        (CAT, cat, cat.labels[0], "Mister Tibbs"),
        (COFFEE, coffee, "spoon", "ladle"),
    ):
        box = regions.boxes[regions.labels.index(old)]
        for margin in range(2, 10, 2):
            image = Image.open(path)
            image.crop((margin, margin, *image.size)).save(tmp_path / (name := f"{old}{margin}.png"))
            lines.append({"file": name, "regions": [{"box": (box - margin).tolist(), "label": new}]})
    (data := tmp_path / "corrected.jsonl").write_text("\n".join(map(json.dumps, lines)))

    status, printed = cli("train", "fine-tune", "--data", data, "--out", tmp_path / "run", "--cpu")
    report = json.loads((tmp_path / "run" / "report.json").read_text())
    assert status == 0 and "On 2 held-out photos" in printed.out
    assert report["before"]["found"] == {"Mister Tibbs": 0, "ladle": 0}
    assert report["after"]["found"] == {"Mister Tibbs": 1, "ladle": 1}
    tuned = Captioner.load(tmp_path / "run", "cpu")
    assert "Mister Tibbs" in tuned.caption(CAT).captions[0] and "ladle" in tuned.caption(COFFEE).labels
    photographer = EXAMPLES / "photographer.jpg"
    assert tuned.caption(photographer, top=5).captions == captioner.caption(photographer, top=5).captions
    assert cli("train", "fine-tune", "--data", data, "--out", tmp_path / "run", "--cpu")[1].out == printed.out
