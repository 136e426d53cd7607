import numpy as np
import pytest

from cagnet import Regions


def create_regions(*rows):
    scores, labels, captions = ([row[index] for row in rows] for index in range(3))
    return Regions(np.zeros((len(rows), 4)), np.array(scores), captions, labels=labels)


@pytest.mark.parametrize(
    ("rows", "keywords", "alt_text"),
    [
        ([], [], ""),
        ([(0.9, "", "a cat"), (0.8, "", "a cat")], [], "A cat."),
        (
            [(0.5, "dog", "a dog"), (0.6, "cat", "a cat"), (0.9, "dog", "a brown dog")],
            ["dog", "cat"],
            "A brown dog and a cat.",
        ),
        ([(0.9, "dog", "a dog"), (0.1, "cat", "a cat")], ["dog"], "A dog."),
        (
            [(0.9, "man", "a man with two dogs"), (0.8, "dog", "a white dog")],
            ["man", "dog"],
            "A man with two dogs.",
        ),
        (
            [(0.9, "hat", "a red hat"), (0.8, "man", "a man in a red hat")],
            ["hat", "man"],
            "A man in a red hat.",
        ),
        ([(0.9, "woman", "a woman"), (0.8, "man", "a man")], ["woman", "man"], "A woman and a man."),
    ],
)
def test_keywords_and_alt_text_use_the_best_distinct_regions(rows, keywords, alt_text):
    record = create_regions(*rows).to_record("1.jpg")
    assert (record.keywords, record.alt_text) == (keywords, alt_text)


def test_keywords_and_alt_text_are_limited():
    regions = create_regions(*((0.5, letter, f"one {letter}") for letter in "abcdefghijkl"))
    assert regions.keywords == list("abcdefghij") and regions.alt_text == "One a, one b, and one c."
