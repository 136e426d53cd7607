"""NLTK's tagger and WordNet. Only training and labelling need them."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from functools import cache
from typing import Any

from cagnet.errors import CagnetError

RESOURCES = {
    "averaged_perceptron_tagger_eng": "taggers/averaged_perceptron_tagger_eng/",
    "wordnet": "corpora/wordnet/",
}


@cache
def require_nltk_data() -> None:
    """Find NLTK's data, in `NLTK_DATA` or its default paths, or else download it."""
    import nltk

    for name, resource in RESOURCES.items():
        try:
            nltk.data.find(resource)
        except LookupError:
            if not nltk.download(name, quiet=True):
                raise CagnetError(
                    f"NLTK's {name} is missing and its download failed; set NLTK_DATA to a directory with it"
                ) from None


def load_wordnet() -> Any:
    require_nltk_data()
    from nltk.corpus import wordnet

    return wordnet


def find_most_frequent_tags(phrases: Iterable[str], max_tag_count: int = 25) -> dict[str, str]:
    """Each word's most frequent Penn tag. A phrase is skipped once each word has `max_tag_count` tags."""
    require_nltk_data()
    from nltk.tag import PerceptronTagger

    tagger = PerceptronTagger()
    tags: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for words in map(str.split, phrases):
        if any(tags[word].total() < max_tag_count for word in words):
            for word, tag in tagger.tag(words):
                tags[word][tag] += 1
    return {word: counts.most_common(1)[0][0] for word, counts in tags.items()}
