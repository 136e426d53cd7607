"""A decoder's words, and the attribute of each."""

from collections.abc import Iterable
from functools import cached_property
from itertools import takewhile

from pydantic import BaseModel, ConfigDict

from cagnet.settings import AttributeLevel

END, UNKNOWN = 0, 1
SPECIAL_WORDS = ("<end>", "<unknown>")


class Vocabulary(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    words: tuple[str, ...]  # in token order, the special ones first
    counts: tuple[int, ...]  # in the training descriptions
    attributes: dict[AttributeLevel, dict[str, str]]  # for each level, from a word to its attribute

    @cached_property
    def tokens(self) -> dict[str, int]:
        return {word: token for token, word in enumerate(self.words)}

    def encode(self, phrase: str) -> list[int]:
        """The tokens of a normalised phrase, then END."""
        return [*(self.tokens.get(word, UNKNOWN) for word in phrase.split()), END]

    def decode(self, tokens: Iterable[int]) -> list[str]:
        """The words before the first END."""
        return [self.words[token] for token in takewhile(lambda token: token != END, tokens)]

    def get_attribute_names(self, level: AttributeLevel) -> list[str]:
        return list(dict.fromkeys(self.attributes[level].values()))

    def add_words(self, other: "Vocabulary") -> "Vocabulary":
        """With the words of `other` added at the end, so that every token keeps its meaning."""
        added = [pair for pair in zip(other.words, other.counts, strict=True) if pair[0] not in self.tokens]
        return Vocabulary(
            words=(*self.words, *(word for word, _ in added)),
            counts=(*self.counts, *(count for _, count in added)),
            attributes=self.attributes,
        )
