"""From a phrase to its words, as in DenseCap: lower case, without ASCII punctuation."""

import string
import unicodedata

MAX_WORDS = 10

DETERMINERS = frozenset("a an the this that these those its his her their some another".split())
PREPOSITIONS = frozenset(
    "of in on at by to for from with near next behind under over above below beside inside into onto "
    "through along across against up down".split()
)
COLOURS = ("black", "white", "gray", "red", "orange", "yellow", "green", "blue", "purple", "pink", "brown")
# These may occur twice in one caption.
FUNCTION_WORDS = DETERMINERS | PREPOSITIONS | {"and", "is", "are", "has", "have", "it", "there"}
# A caption cannot end on these.
NON_FINAL_WORDS = (FUNCTION_WORDS - {"up", "down", "it", "inside", "another"}) | {
    "wearing",
    "holding",
    "while",
}

# ASCII punctuation, and the invisible characters that pasted text often contains.
_REMOVED_CHARACTERS = str.maketrans("", "", string.punctuation + "\0\u00ad\u200b\u200e\u200f\ufeff")


def tokenize(phrase: str) -> list[str]:
    return unicodedata.normalize("NFC", phrase).lower().translate(_REMOVED_CHARACTERS).split()


def normalize_phrase(phrase: str) -> str:
    return " ".join(tokenize(phrase))
