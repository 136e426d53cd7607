"""Search by phrase and by example, and the command."""

import json
import shutil

import pytest
from PIL import Image

from cagnet import CagnetError, Index
from cagnet.language.aliases import ALIAS_FILE, build_alias_table
from cagnet.language.taxonomy import load_builtin_taxonomy
from support import EXAMPLES

CAT = EXAMPLES / "cat.jpg"


@pytest.fixture(scope="module")
def index(captioner):
    return Index.of_files(captioner, EXAMPLES)


@pytest.mark.parametrize(
    ("query", "photo"), [("cats", "cat"), ("A silver spoon!", "coffee"), ("the man", "photographer")]
)
def test_a_phrase_finds_its_photo(index, query, photo):
    assert index.paths[index.search(query, threshold=0.25)[0].photo].stem == photo


def test_an_absent_thing_matches_only_below_the_threshold(index):
    assert index.search("a christmas tree") == []
    matches = index.search("a christmas tree", threshold=0)
    assert len(matches) > 3 and matches[0].score < index.search("a cat")[0].score / 4


def test_details_refine_the_score(index):
    def get_score(query):
        return index.search(query, threshold=0)[0].score

    assert get_score("cup") >= get_score("a white cup") > get_score("a green cup") > 0
    assert get_score("a spoon next to a cup") > get_score("a spoon next to a zebra")


@pytest.mark.parametrize(
    ("text", "equivalent"),
    [
        ("Photo of a grey cat", "gray cat"),
        ("\u201cgiraffes\u201d", "giraffe"),
        ("fire-truck", "fire truck"),
        ("the dog\u2019s ball", "the dog ball"),
        ("tyres", "tire"),
        ("an aubergine on a plate", "eggplant on plate"),
    ],
)
def test_spellings_of_one_query_are_equivalent(index, text, equivalent):
    query = index.parse_query(text)
    assert query.subject and query[:3] == index.parse_query(equivalent)[:3]


def test_a_general_noun_stands_for_its_hyponyms(index, caplog):
    assert index.paths[index.search("a feline")[0].photo].stem == "cat"
    assert "'feline' is searched as cat" in caplog.text


def test_unknown_words_are_named_with_a_suggestion(index, caplog):
    assert index.search("a strpied cat") == index.search("cat")
    assert "'strpied' (did you mean 'striped'?)" in caplog.text
    for text, cause in (
        ("pengiun", "did you mean 'penguin'"),
        ("", "names nothing"),
        ("dog " * 11, "at most"),
    ):
        with pytest.raises(CagnetError, match=cause):
            index.search(text)


def test_the_alias_file_is_up_to_date(nltk_data):
    assert json.loads(ALIAS_FILE.read_bytes()) == build_alias_table(load_builtin_taxonomy())


def test_an_example_finds_its_kind(index):
    mirrored = Image.open(CAT).transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    assert {index.paths[match.photo].stem for match in index.search_like(mirrored)} == {"cat"}
    (spoon,) = index.search("spoon", top=1)
    assert index.search_like(index.paths[spoon.photo], spoon.box)[0].box == spoon.box


def test_one_match_for_each_photo(index):
    photos = [match.photo for match in index.search("object", 50, threshold=0, one_per_photo=True)]
    assert sorted(photos) == list(range(len(index.paths)))


def test_the_command_reports_matches_unknown_words_and_bad_photos(cli, tmp_path):
    shutil.copy(CAT, tmp_path)
    for name in ("empty.png", "empty too.png"):
        (tmp_path / name).touch()
    Image.new("RGB", (60, 60), "white").save(tmp_path / "blank.png")
    status, printed = cli("search", "a sleepyish cat", tmp_path, "--top", 1, "--json", "-")
    match = json.loads(printed.out)
    assert match["file"] == str(tmp_path / "cat.jpg") and 0.5 < match["score"] <= match["chance"] <= 1
    assert "2 of 4" in status


def test_the_command_prints_paths_draws_and_succeeds_without_a_match(cli, tmp_path, caplog):
    sheet = tmp_path / "sheet.png"
    status, printed = cli("search", "--like", CAT, EXAMPLES, "--paths-only", "--draw", sheet)
    assert (status, printed.out) == (0, f"{CAT}\n") and len(Image.open(sheet).getcolors(2**20)) > 1000
    status, printed = cli("search", "penguin", EXAMPLES, "--draw", sheet)
    assert (status, printed.out) == (0, "") and "no match" in caplog.text
    photo = shutil.copy(CAT, tmp_path)
    assert "not an earlier output" in cli("search", "cat", EXAMPLES, "--draw", photo)[0]
