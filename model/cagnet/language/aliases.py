"""Nouns that the built-in taxonomy lacks, mapped to the nearest that it has, for search queries.

`aliases.json` is derived from WordNet 3.0 (Princeton University), so that a query needs no download.
After a change to `nouns.toml`, `python -m cagnet.language.aliases` writes it again.
"""

import json
import math
from collections import defaultdict
from functools import cache
from pathlib import Path
from typing import Any

from cagnet.io.files import write_text
from cagnet.language.tagging import load_wordnet
from cagnet.language.taxonomy import PERSON, Taxonomy, load_builtin_taxonomy, strip_qualifier

ALIAS_FILE = Path(__file__).with_suffix(".json")
# A hypernym of more known nouns than this, such as "artifact", is too vague to search for.
MAX_HYPONYM_COUNT = 80
# WordNet's lexicographer files of visible things. Words for people are left out: they would guess at who
# someone is.
VISIBLE_CATEGORIES = frozenset(
    f"noun.{name}" for name in "animal artifact body food location object plant".split()
)


@cache
def load_aliases() -> dict[str, list[str]]:
    table = json.loads(ALIAS_FILE.read_bytes())
    return {alias: nouns.split(",") for nouns, aliases in table.items() for alias in aliases.split(",")}


def build_alias_table(taxonomy: Taxonomy) -> dict[str, str]:
    """From comma-separated nouns to the comma-separated words that stand for them."""
    wordnet = load_wordnet()
    known, hyponyms = dict[Any, str](), defaultdict[Any, list[int]](list)
    for index, noun in enumerate(taxonomy.nouns):
        is_named = noun not in taxonomy.unspoken and not taxonomy.is_descendant(index, PERSON)
        if is_named and (synset := _find_synset(wordnet, taxonomy, index)):
            known.setdefault(synset, noun)
            for hypernym in synset.closure(lambda child: child.hypernyms()):
                hyponyms[hypernym].append(index)

    def find_nearest_nouns(synset: Any) -> tuple[float, list[str]]:
        """The distance and the nouns: a synonym, else the hyponyms, else a hypernym that is not a root."""
        if synset in known:
            return 0, [known[synset]]
        if indices := hyponyms[synset]:
            topmost = [i for i in indices if set(indices).isdisjoint(taxonomy.lineages[i][:-1])]
            return 0.5, [taxonomy.nouns[index] for index in topmost if len(topmost) <= MAX_HYPONYM_COUNT]
        hypernyms = [(distance, known.get(other)) for other, distance in synset.hypernym_distances()]
        specific = [(distance, [noun]) for distance, noun in hypernyms if noun and taxonomy.parents[noun]]
        return min(specific, default=(math.inf, []))

    table = defaultdict[str, list[str]](list)
    for word in sorted(filter(str.isalpha, wordnet.all_lemma_names("n"))):
        senses = [
            lemma.synset() for lemma in wordnet.lemmas(word, "n") if lemma.name() == word
        ]  # not proper nouns
        if len(word) > 2 and word not in taxonomy.forms and senses and _is_visible(senses[0]):
            nearest = list(map(find_nearest_nouns, filter(_is_visible, senses)))
            nouns = [noun for distance, nouns in nearest if distance == min(nearest)[0] for noun in nouns]
            if nouns:
                table[",".join(dict.fromkeys(nouns))].append(word)
    return {nouns: ",".join(aliases) for nouns, aliases in sorted(table.items())}


def _find_synset(wordnet: Any, taxonomy: Taxonomy, index: int) -> Any:
    """The visible sense of a noun whose hypernyms agree most with its lineage; the commonest on a tie."""
    lineage = {taxonomy.get_label(ancestor).replace(" ", "_") for ancestor in taxonomy.lineages[index][:-1]}

    def count_shared_hypernyms(synset: Any) -> int:
        hypernyms = synset.closure(lambda child: child.hypernyms())
        return len(lineage & {name for hypernym in hypernyms for name in hypernym.lemma_names()})

    senses = wordnet.synsets(strip_qualifier(taxonomy.nouns[index]).replace(" ", "_"), "n")
    return max(filter(_is_visible, senses), key=count_shared_hypernyms, default=None)


def _is_visible(synset: Any) -> bool:
    return synset.lexname() in VISIBLE_CATEGORIES


if __name__ == "__main__":
    write_text(ALIAS_FILE, json.dumps(build_alias_table(load_builtin_taxonomy()), indent=0) + "\n")
