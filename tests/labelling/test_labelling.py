import json
import shutil

import pytest
import torch
from PIL import Image

from cagnet.data.annotations import read_annotations
from cagnet.labelling.colours import compute_colour_fractions, compute_colour_map
from cagnet.labelling.describe import Describer, Evidence
from cagnet.labelling.phrase_bank import PhraseBank
from cagnet.language.taxonomy import NounForm, load_builtin_taxonomy
from cagnet.language.tokens import COLOURS
from support import EXAMPLES

PHRASES = {
    "a blue boat": 3,
    "the boat is yellow": 3,
    "a boat in the water": 3,
    "a boat next to a dog": 3,
    "five boats": 9,
}


TAXONOMY = load_builtin_taxonomy()
NOUNS = TAXONOMY.indices


@pytest.fixture(scope="module")
def phrase_bank(nltk_data):
    classes = [NOUNS[noun] for noun in ("boat", "canoe", "dog", "train")]
    phrases = PHRASES | {f"a {colour} boat in the water": 3 for colour in COLOURS}
    captions = ["a red train on the tracks near the train station"]
    return PhraseBank(TAXONOMY, classes, phrases, captions, exhaustive=True)


def test_a_mention_has_a_modifier_a_noun_and_a_tail(phrase_bank):
    mention = next(phrase_bank.parser.parse_mentions("a red train on the tracks near the train station"))
    assert mention == ("red", NOUNS["train"], "on the tracks", True)


@pytest.mark.parametrize(
    ("noun", "colour", "nearby_nouns", "phrase"),
    [
        ("boat", "yellow", ["water"], "a yellow boat in the water"),
        ("boat", "blue", ["dog"], "a blue boat next to a dog"),
        ("boat", "", [], "a boat"),
        ("canoe", "blue", ["water"], "a blue canoe in the water"),  # in its ancestor's words
    ],
)
def test_a_detail_needs_evidence(phrase_bank, noun, colour, nearby_nouns, phrase):
    describer = Describer(phrase_bank, dict.fromkeys(phrase_bank.get_prompts(), torch.ones(1)))
    fractions, nearby_indices = (
        {name: float(name == colour) for name in COLOURS},
        {NOUNS[noun] for noun in nearby_nouns},
    )
    evidence = Evidence(torch.ones(1), fractions, nearby_indices, nearby_indices, [], True)
    assert describer.describe(NounForm(NOUNS[noun], False), evidence) == phrase


@pytest.mark.parametrize("colour", COLOURS)
def test_colours_are_named(colour):
    image = Image.new("RGB", (90, 90), "white")
    image.paste(
        {"brown": "saddlebrown", "orange": "darkorange", "pink": "hotpink"}.get(colour, colour),
        (20, 20, 70, 70),
    )
    (fractions,) = compute_colour_fractions(
        compute_colour_map(image), torch.tensor([[0.25, 0.25, 0.75, 0.75]]), torch.zeros(1, 1)
    )
    assert fractions[colour] > 0.9


def test_label_writes_a_set_that_trains(cli, nltk_data, tmp_path):
    for name in ("cat.jpg", "coffee.jpg"):
        shutil.copy(EXAMPLES / name, tmp_path)
    images = [
        {"id": 1, "file_name": "cat.jpg", "width": 451, "height": 300},
        {"id": 2, "file_name": "coffee.jpg", "width": 600, "height": 400},
        {"id": 3, "file_name": "absent.jpg", "width": 10, "height": 10},
    ]
    boxes = [(1, 1, [0, 0, 400, 300]), (2, 2, [170, 15, 240, 290]), (2, 3, [0, 0, 600, 400])]
    files = {
        "instances.json": {
            "images": images,
            "categories": [
                {"id": i, "name": name} for i, name in enumerate(["cat", "cup", "dining table"], 1)
            ],
            "annotations": [{"image_id": i, "category_id": c, "bbox": box} for i, c, box in boxes],
        },
        "captions.json": {"annotations": [{"image_id": 1, "caption": "A striped cat looking at a bird."}]},
    }
    for name, content in files.items():
        (tmp_path / name).write_text(json.dumps(content))
    (tmp_path / "phrases.txt").write_text("a cup on the table\t5\r\na purple cup\t5\r\na wooden table\t5\r\n")
    options = [
        "--images",
        tmp_path,
        "--phrases",
        tmp_path / "phrases.txt",
        "--captions",
        tmp_path / "captions.json",
    ]
    assert cli("label", tmp_path / "instances.json", *options, "--out", tmp_path / "set")[0] == 0
    cat, coffee = read_annotations(tmp_path / "set", "train")
    assert cat.phrases[0].endswith("cat looking at a bird") and cat.boxes[0].tolist() == [0, 0, 400, 300]
    assert "cup" in coffee.phrases[0] and "purple" not in coffee.phrases[0]
    assert "model-labelled" in (tmp_path / "set" / "region_descriptions.json").read_text()
    assert "other files" in cli("label", tmp_path / "instances.json", *options, "--out", tmp_path)[0]
