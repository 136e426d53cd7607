"""Parse phrases into noun mentions: a modifier before the noun, and a tail after it."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from cagnet.labelling.lexicon import COLOUR_SYNONYMS, EXCLUDED_MODIFIERS, INTRANSITIVE_VERBS, POSITION_WORDS
from cagnet.language.tagging import find_most_frequent_tags
from cagnet.language.taxonomy import Taxonomy
from cagnet.language.tokens import COLOURS, DETERMINERS, PREPOSITIONS

# A phrase is matched as a string of letters, one per word: Determiner, adJective, Noun, plural Nouns (S),
# participle (V), Preposition, "of" (O), "and" (C), "is" (B), or anything else (X).
MODIFIER_PATTERN = re.compile(r"(?:^|D)(JCJ|J?[JN]?)$")
TAIL_PATTERN = re.compile(r"B?((?:VP*|P+)D?(?:JCJ|J)?N?[NS]|V(?![PD]))(?![NSJO])")
PREDICATE_PATTERN = re.compile(r"B(JCJ|J)(?:$|PN$)")  # "the bus is red", "... in color"
TAG_LETTERS = {"NN": "N", "NNS": "S", "JJ": "J", "VBG": "V", "VBN": "V", "VBD": "V"}
FIXED_LETTERS = (
    dict.fromkeys(DETERMINERS, "D")
    | dict.fromkeys(PREPOSITIONS, "P")
    | dict.fromkeys([*COLOURS, *COLOUR_SYNONYMS, "wooden", "open", "striped", "sliced", "tiled"], "J")
    | {"of": "O", "and": "C", "is": "B", "are": "B", "building": "N", "ceiling": "N"}
)


class Mention(NamedTuple):
    """One noun of a phrase, as in "(red) (bus) (parked on the street)". Either side may be empty."""

    modifier: str
    noun: int  # an index into the taxonomy
    tail: str
    is_first: bool  # nothing but a determiner comes before it


class MentionParser:
    def __init__(self, phrases: list[str], taxonomy: Taxonomy) -> None:
        tags = find_most_frequent_tags(phrases, max_tag_count=8)
        self.letters = {word: TAG_LETTERS.get(tag, "X") for word, tag in tags.items()}
        self.nouns = {text: form.noun for text, form in taxonomy.forms.items() if not form.plural}
        heads = {text.split()[-1] for text in self.nouns}
        self.letters |= {
            word: "N" for word in heads if self.letters.get(word) not in ("V", "S")
        } | FIXED_LETTERS
        self.taxonomy = taxonomy

    def parse_mentions(self, phrase: str) -> Iterator[Mention]:
        words = phrase.replace(" on top of ", " on ").replace("grey", "gray").split()
        letters = "".join(self.letters.get(word, "X") for word in words)
        for end in range(1, len(words) + 1):
            starts = (start for start in (end - 3, end - 2, end - 1) if start >= 0)
            start = next((start for start in starts if " ".join(words[start:end]) in self.nouns), None)
            # A noun before another only modifies it, as in "train tracks".
            if start is None or letters[end : end + 1] in ("N", "S"):
                continue
            if not (prefix_match := MODIFIER_PATTERN.search(letters[:start])):
                continue
            modifier_match = PREDICATE_PATTERN.match(letters, end) or prefix_match
            modifier = [
                word for word in words[slice(*modifier_match.span(1))] if word not in EXCLUDED_MODIFIERS
            ]
            tail_match = TAIL_PATTERN.match(letters, end)
            tail = words[slice(*tail_match.span(1))] if tail_match else []
            if POSITION_WORDS.intersection(tail) or (len(tail) == 1 and tail[0] not in INTRANSITIVE_VERBS):
                tail = []
            yield Mention(
                "" if "and" in (*modifier[:1], *modifier[-1:]) else " ".join(modifier),
                self.nouns[" ".join(words[start:end])],
                " ".join(tail),
                prefix_match.start() == 0,
            )


class Usage(NamedTuple):
    modifiers: Counter[str]
    tails: Counter[str]


def collect_usage(parser: MentionParser, phrases: Mapping[str, int]) -> dict[int, Usage]:
    """Count each noun's modifiers and tails. Only the tails also count for its ancestors."""
    usage: defaultdict[int, Usage] = defaultdict(lambda: Usage(Counter(), Counter()))
    for phrase, count in phrases.items():
        mention, count = (
            next(parser.parse_mentions(phrase), None),
            min(count, 3),
        )  # caps one phrase's influence
        if mention and mention.is_first:
            if mention.modifier:
                usage[mention.noun].modifiers[mention.modifier] += count
            for noun in parser.taxonomy.lineages[mention.noun] if mention.tail else ():
                usage[noun].tails[mention.tail] += count
    return usage
