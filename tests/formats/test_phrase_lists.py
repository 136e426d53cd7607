"""Phrase lists as other tools write them."""

import pytest

from cagnet import CagnetError
from cagnet.data.instances import read_phrases
from cagnet.formats.phrase_lists import read_phrase_list


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("A red, old bus\t1,250\na dog\tn/a\na cat\n", {"a red old bus": 1250, "a dog": 1, "a cat": 1}),
        ('"A red, old bus","1,250"\na dog,n/a\na cat,2', {"a red old bus": 1250, "a dog": 1, "a cat": 2}),
        ("a bus,n/a\na dog,N/A\na cat,2", {"a bus": 1, "a dog": 1, "a cat": 2}),
        ("phrase\tcount\na bus\t2", {"a bus": 2}),
        ("A red, old bus,3\r\n\r\na dog", {"a red old bus": 3, "a dog": 1}),
        ("A red, old bus;1.250;note\na dog;3,0\na cat;#N/A", {"a red old bus": 1250, "a dog": 3, "a cat": 1}),
        ("1 250\ta bus\nn/a\ta dog\n1e2\ta cat", {"a bus": 1250, "a dog": 1, "a cat": 100}),
        ('"stop sign\t"2"\n2 dogs\t3.0', {"stop sign": 2, "2 dogs": 3}),
        ("a red, old bus\na dog; asleep\n42", {"a red old bus": 1, "a dog asleep": 1, "42": 1}),
    ],
)
def test_counts_never_become_part_of_a_phrase(tmp_path, text, expected):
    (path := tmp_path / "phrases.txt").write_text(text, encoding="utf-8-sig")
    assert read_phrase_list(path) == expected


@pytest.mark.parametrize(("content", "cause"), [(b"", "no phrases"), ("a dog".encode("utf-16"), "is UTF-16")])
def test_an_unusable_phrase_list_is_refused(tmp_path, content, cause):
    (path := tmp_path / "phrases.txt").write_bytes(content)
    with pytest.raises(CagnetError, match=cause):
        read_phrase_list(path)


@pytest.mark.parametrize(
    "row", ["A red, old bus\t3", '"A red, old bus","3"', "A red, old bus;3.0;note", "3\tA red, old bus"]
)
def test_spreadsheet_exports_are_read_as_phrase_lists(tmp_path, row):
    (tmp_path / "phrases.txt").write_text(f"{row}\r\n\r\na dog\r\n", encoding="utf-8-sig")
    assert read_phrases(tmp_path / "phrases.txt") == {"a red old bus": 3, "a dog": 1}


def test_a_title_above_a_table_is_no_phrase(tmp_path, caplog):
    (path := tmp_path / "phrases.tsv").write_text(
        "My phrases\n\nphrase\tcount\na dog\t3\na cat\t2\nthe sky\t1\n"
    )
    assert read_phrase_list(path) == {"a dog": 3, "a cat": 2, "the sky": 1} and "My phrases" in caplog.text
