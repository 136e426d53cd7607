"""The nouns that a detector can name, as a tree from general to specific, with their inflections."""

import re
from collections.abc import Iterable
from functools import cache, cached_property
from pathlib import Path
from typing import NamedTuple, Self

from pydantic import BaseModel, ConfigDict

from cagnet.io.files import read_toml
from cagnet.language.tokens import normalize_phrase

PERSON = "person"


class NounForm(NamedTuple):
    noun: int  # an index into `Taxonomy.nouns`
    plural: bool


class Taxonomy(BaseModel):
    """A noun may end in a qualifier, as "crane (bird)" does, which is never part of a caption."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    parents: dict[str, str] = {}  # in the order of the name head's rows; "" for a root
    synonyms: dict[str, list[str]] = {}
    plurals: dict[str, str] = {}  # the irregular ones
    synsets: dict[str, str] = {}  # for data sets' classes whose names are ambiguous
    mass: tuple[str, ...] = ()
    plural_only: tuple[str, ...] = ()
    unspoken: tuple[str, ...] = ()  # groups, such as "scenery", that are too vague to be a label
    places: tuple[str, ...] = ()  # whole scenes, such as "kitchen"
    # Training fills in the rest.
    teacher_count: int = 0  # the first nouns have the teacher's embeddings; the others' are learned
    basic: tuple[str, ...] = ()  # annotators' usual level: "dog", between "animal" and "beagle"
    described: tuple[str, ...] = ()  # people wrote enough descriptions of these to set their style
    score_heads: dict[str, int] = {}  # the score head of the set that boxes every instance of a noun

    @cached_property
    def nouns(self) -> list[str]:
        return list(self.parents)

    @cached_property
    def indices(self) -> dict[str, int]:
        return {noun: index for index, noun in enumerate(self.parents)}

    @cached_property
    def lineages(self) -> list[tuple[int, ...]]:
        """For each noun, the indices from its root down to itself."""

        def trace(noun: str) -> tuple[int, ...]:
            return (*trace(self.parents[noun]), self.indices[noun]) if noun else ()

        return list(map(trace, self.parents))

    @cached_property
    def uncountable(self) -> frozenset[str]:
        """The nouns that take no article and have one form."""
        return frozenset((*self.mass, *self.plural_only))

    @cached_property
    def forms(self) -> dict[str, NounForm]:
        """Every normalised spelling. A noun's own name wins over a synonym, and both over a homonym."""
        spellings = [(noun, noun) for noun in self.parents if "(" not in noun]
        spellings += [(word, noun) for noun, words in self.synonyms.items() for word in words]
        spellings += [(noun, noun) for noun in self.parents if "(" in noun]
        forms: dict[str, NounForm] = {}
        for plural in (False, True):
            for word, noun in spellings:
                form = NounForm(self.indices[noun], plural)
                for text in dict.fromkeys((word, strip_qualifier(word))):
                    text = self.pluralize(text, word) if plural else text
                    for spelling in dict.fromkeys((text, text.replace("-", " "))):
                        forms.setdefault(normalize_phrase(spelling), form)
        return forms

    def pluralize(self, text: str, noun: str = "") -> str:
        """The plural of `text`, which is a spelling of `noun`."""
        noun = noun or text
        if noun in self.uncountable:
            return text
        if irregular := self.plurals.get(noun) or self.plurals.get(text):
            return strip_qualifier(irregular)
        if re.search(r"[^aeiou]y$", text):
            return f"{text[:-1]}ies"
        return f"{text}es" if text.endswith(("s", "x", "z", "ch", "sh")) else f"{text}s"

    def find_noun(self, text: str) -> int | None:
        """The index of the noun that `text` spells, as a name, a synonym or a plural."""
        form = self.forms.get(normalize_phrase(text.replace("_", " ")))
        return form.noun if form else None

    def get_label(self, index: int) -> str:
        return strip_qualifier(self.nouns[index])

    def is_descendant(self, index: int, ancestor: str) -> bool:
        return self.indices.get(ancestor) in self.lineages[index]

    def are_related(self, first: int, second: int) -> bool:
        """Whether both nouns can be true of one object, as "bird" and "penguin" can."""
        return first in self.lineages[second] or second in self.lineages[first]

    def add_roots(self, nouns: Iterable[str]) -> Self:
        """A copy with the unknown `nouns` appended, so that every index keeps its meaning."""
        return self.add_nouns({noun: "" for noun in nouns if self.find_noun(noun) is None})

    def add_nouns(self, parents: dict[str, str]) -> Self:
        """The same for nouns with their parents, whose score heads they inherit."""
        heads = {
            noun: self.score_heads[parent] for noun, parent in parents.items() if parent in self.score_heads
        }
        return self.model_validate(
            self.model_dump() | {"parents": self.parents | parents, "score_heads": self.score_heads | heads}
        )


def strip_qualifier(noun: str) -> str:
    return noun.partition(" (")[0]


@cache
def load_builtin_taxonomy() -> Taxonomy:
    table = read_toml(Path(__file__).with_name("nouns.toml"))
    hyponyms, parents = table.pop("hyponyms"), dict[str, str]()

    def visit(noun: str, parent: str) -> None:
        parents[noun] = parent
        for child in hyponyms.get(noun, ()):
            visit(child, noun)

    for root in table.pop("roots"):
        visit(root, "")
    return Taxonomy(parents=parents, **table)
