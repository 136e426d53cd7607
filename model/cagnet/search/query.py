"""Parse a phrase into nouns for the name head and other words for the decoder."""

import logging
import re
import unicodedata
from collections.abc import Sequence
from difflib import get_close_matches
from typing import NamedTuple, Self

from cagnet.errors import CagnetError
from cagnet.language.aliases import load_aliases
from cagnet.language.taxonomy import Taxonomy
from cagnet.language.templates import find_subject, match_noun
from cagnet.language.tokens import COLOURS, FUNCTION_WORDS, MAX_WORDS, tokenize
from cagnet.language.vocabulary import Vocabulary

PREAMBLE = re.compile(
    r"^((show|find)( me)? )?(\w+ )?(photo|photograph|picture|pic|image|shot)s? (of|with|showing) "
)
AMERICAN_SPELLINGS = {
    "grey": "gray",
    "coloured": "colored",
    "colourful": "colorful",
    "multicoloured": "multicolored",
    "travelling": "traveling",
}
MAX_WORD_LENGTH = 40
logger = logging.getLogger(__name__)

type Nouns = tuple[int, ...]  # alternatives, as the nouns that "mammal" stands for are


class Query(NamedTuple):
    subject: Nouns  # empty if the phrase names nothing that the name head knows
    context: list[Nouns]  # the other things that it names, as "beach" in "a dog on a beach"
    tokens: list[int]  # its other content words, such as colours and actions
    notes: list[str]  # a sentence on each word that was left out or replaced

    @classmethod
    def parse(cls, text: str, taxonomy: Taxonomy, vocabulary: Vocabulary) -> Self:
        if len(words := _split_words(text)) > MAX_WORDS:
            raise CagnetError(f"a query has at most {MAX_WORDS} words, not {len(words)}")
        words, alternatives, notes = _resolve_words(words, taxonomy, vocabulary)
        start, end, form = find_subject(words, taxonomy)
        nouns, tokens, position = [form.noun] if form else [], [], 0
        while position < len(words):
            word, match = words[position], match_noun(words, position, taxonomy)
            if form and position == start:
                position = end
            elif match and match.form and word not in COLOURS and (position > start or not form):
                nouns.append(match.form.noun)
                position = match.end
            else:
                if word in vocabulary.tokens and word not in FUNCTION_WORDS:
                    tokens.append(vocabulary.tokens[word])
                position += 1
        if not (nouns or tokens):
            raise CagnetError(f"nothing to search for: {'; '.join(notes) or 'the query names nothing'}")
        subject, *context = [alternatives.get(noun, (noun,)) for noun in nouns] or [()]
        return cls(subject, context, tokens, notes)

    def log_notes(self) -> None:
        for note in self.notes:
            logger.warning("Note: %s", note)


def _split_words(text: str) -> list[str]:
    text = re.sub(r"['\u2019]s\b", "", unicodedata.normalize("NFKC", text))
    words = tokenize(re.sub(r"[\W_]+", " ", text))
    return [AMERICAN_SPELLINGS.get(word, word) for word in PREAMBLE.sub("", " ".join(words)).split()]


def _resolve_words(
    words: Sequence[str], taxonomy: Taxonomy, vocabulary: Vocabulary
) -> tuple[list[str], dict[int, Nouns], list[str]]:
    """The words that the model knows, with each alias replaced by the first of its nouns.

    Also returns all the nouns of each alias, by the first, and the notes.
    """
    resolved, alternatives, notes, position = list[str](), dict[int, Nouns](), list[str](), 0
    while position < len(words):
        word, match = words[position], match_noun(words, position, taxonomy)
        is_known = word in FUNCTION_WORDS or word in vocabulary.tokens
        if match:
            resolved += words[position : match.end]
            position = match.end - 1
        elif (nouns := _find_alias(word, taxonomy)) and not (is_known and _has_noun(words, taxonomy)):
            labels = [taxonomy.get_label(noun) for noun in nouns]
            resolved += tokenize(taxonomy.nouns[nouns[0]])
            alternatives[nouns[0]] = nouns
            notes.append(
                f"{word!r} is searched as {', '.join(labels[:3])}{' and others' * (len(labels) > 3)}"
            )
        elif is_known:
            resolved.append(word)
        else:
            word = word[:MAX_WORD_LENGTH]
            similar = get_close_matches(word, [*taxonomy.forms, *vocabulary.words], n=1, cutoff=0.75)
            hint = f" (did you mean {similar[0]!r}?)" if similar else ""
            notes.append(f"the model does not know {word!r}{hint}")
        position += 1
    return resolved, alternatives, notes


def _has_noun(words: Sequence[str], taxonomy: Taxonomy) -> bool:
    return any(match_noun(words, position, taxonomy) for position in range(len(words)))


def _find_alias(word: str, taxonomy: Taxonomy) -> Nouns:
    singulars = word, word.removesuffix("s"), word.removesuffix("es"), re.sub(r"ies$", "y", word)
    nouns = next(filter(None, map(load_aliases().get, singulars)), [])
    return tuple(taxonomy.indices[noun] for noun in nouns if noun in taxonomy.indices)
