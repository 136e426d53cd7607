"""Fine and coarse attributes."""

from cagnet.language.attributes import build_vocabulary
from cagnet.settings import LanguageSettings


def test_attributes_follow_the_papers_example(nltk_data):
    phrases = [
        "a young girl is talking",
        "the man talks to a person",
        "a person behind the cloth",
        "two persons",
    ]
    attributes = build_vocabulary(dict.fromkeys(phrases, 1), LanguageSettings(min_count=1)).attributes
    coarse, fine = attributes["coarse"], attributes["fine"]
    assert {"girl", "young", "talking", "behind"} <= fine.keys() and not {"a", "the", "two"} & fine.keys()
    assert coarse["girl"] == coarse["man"] == coarse["persons"] == "person"
    assert coarse["talks"] == coarse["talking"] == "talk" and coarse["cloth"] == "cloth"
