"""Find the regions of one photo that a phrase describes."""

from typing import NamedTuple

from cagnet import Encoding, Index, Match
from cagnet_app.workbench.systems import System

MATCH_COUNT = 5


class SearchResult(NamedTuple):
    phrase: str
    notes: list[str]  # on the words that were left out or replaced
    matches: list[Match]  # best first


def search_photo(system: System, encoding: Encoding, phrase: str) -> SearchResult:
    index = Index.of_encodings(system.captioner, [encoding], system.variant)
    query = index.parse_query(phrase)
    return SearchResult(phrase.strip(), query.notes, index.search(query, MATCH_COUNT))
