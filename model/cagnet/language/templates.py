"""Captions as templates: the subject is a slot that a name fills, as in "a brown <name> in the grass"."""

from collections.abc import Sequence
from typing import NamedTuple

from cagnet.language.taxonomy import PERSON, NounForm, Taxonomy
from cagnet.language.tokens import COLOURS, DETERMINERS, MAX_WORDS, PREPOSITIONS

SINGULAR_SLOT, PLURAL_SLOT = SLOTS = "<name>", "<names>"
MAX_NOUN_WORDS = 4
NUMERALS = frozenset("one two three four five six seven eight several many".split())
# The words that end the first noun phrase, besides participles.
BOUNDARIES = (PREPOSITIONS - {"of"}) | {"is", "are", "has", "have", "who", "that", "while"}
# The only words allowed before a person's name. Any other word there may be a guess at race, build or health.
PERSON_MODIFIERS = DETERMINERS | NUMERALS | set("group of young little small smiling".split())
# No template holds these: they judge a person, guess at origin, religion or health, or are brands.
EXCLUDED_WORDS = frozenset(
    """african africanamerican american arab arabic asian caucasian chinese darkskinned eastern ethnic
    european french hispanic indian irish japanese korean mexican middleeastern native oriental amish
    christian jewish muslim blind crippled disabled handicapped pregnant sick drunk homeless gay chubby fat
    heavyset obese overweight skinny attractive beautiful pretty sexy ugly naked nude topless scantily
    religious skimpy obama adidas batman bmw miami nike sooners speedo spiderman superman wii""".split()
)


class Subject(NamedTuple):
    start: int  # the span of words
    end: int
    form: NounForm | None  # None for a noun that the taxonomy lacks


def match_noun(words: Sequence[str], start: int, taxonomy: Taxonomy) -> Subject | None:
    """The longest noun that begins at `start`."""
    for end in range(min(start + MAX_NOUN_WORDS, len(words)), start, -1):
        if form := taxonomy.forms.get(" ".join(words[start:end])):
            return Subject(start, end, form)
    return None


def find_subject(words: Sequence[str], taxonomy: Taxonomy) -> Subject:
    """The head of the first noun phrase: "tennis racket" in "a red tennis racket on a bench"."""
    for start, word in enumerate(words):
        ends_phrase = start + 1 == len(words) or _is_boundary(words[start + 1])
        subject = match_noun(words, start, taxonomy)
        if subject and (word not in COLOURS or ends_phrase or subject.end > start + 1):
            return _extend_compound(words, subject, taxonomy)
        # A participle before a noun is a modifier, as in "a red climbing rope".
        continues = not BOUNDARIES.intersection(words[start + 1 : start + 2]) and any(
            match_noun(words, index, taxonomy) for index in (start + 1, start + 2)
        )
        if ends_phrase and not continues and word not in DETERMINERS | NUMERALS | {"of", "and"}:
            return Subject(start, start + 1, None)
    return Subject(0, len(words), None)


def _is_boundary(word: str) -> bool:
    return word in BOUNDARIES or word.endswith("ing")


def _extend_compound(words: Sequence[str], subject: Subject, taxonomy: Taxonomy) -> Subject:
    """In "a dog toy" the last noun is the head; in "a dog swings" and "a man painting" a verb follows."""
    while (
        subject.form and not subject.form.plural and (following := match_noun(words, subject.end, taxonomy))
    ):
        is_animate = any(taxonomy.is_descendant(subject.form.noun, root) for root in (PERSON, "animal"))
        may_be_verb = following.form and following.form.plural and (is_animate or words[0] in ("a", "an"))
        if may_be_verb or (is_animate and words[following.start].endswith("ing")):
            break
        subject = following
    return subject


def get_subject_text(phrase: str, taxonomy: Taxonomy) -> str:
    subject = find_subject(words := phrase.split(), taxonomy)
    return " ".join(words[subject.start : subject.end])


def make_template(phrase: str, taxonomy: Taxonomy) -> tuple[str, int] | None:
    """A normalised phrase with a slot for its subject, and the subject's index, if the taxonomy has it."""
    start, end, form = find_subject(words := phrase.split(), taxonomy)
    if form is None:
        return None
    modifiers, tail = words[:start], list[str]()
    if "of" in modifiers and taxonomy.is_descendant(form.noun, PERSON):  # a crowd, a team, a line of them
        modifiers = ["a", "group", *modifiers[modifiers.index("of") :]] if form.plural else ["a"]
    modifiers = _filter_modifiers(modifiers, form.noun, taxonomy)
    for index, word in enumerate(words[end:], end):
        following = match_noun(words, index + 1, taxonomy)
        before_person = following and following.form and taxonomy.is_descendant(following.form.noun, PERSON)
        tail += [] if word in COLOURS and before_person else [word]
    kept = [word for word in (*modifiers, SLOTS[form.plural], *tail) if word and word not in EXCLUDED_WORDS]
    return " ".join(kept[:MAX_WORDS]), form.noun


def fill_template(words: Sequence[str], noun: int, taxonomy: Taxonomy, label: str = "") -> list[str]:
    """Each displayed word, or "" where agreement drops it. `label` is another spelling of the noun."""
    slot = next((index for index, word in enumerate(words) if word in SLOTS), None)
    if slot is None:
        return list(words)
    entry, name = taxonomy.nouns[noun], label or taxonomy.get_label(noun)
    modifiers = _filter_modifiers(words[:slot], noun, taxonomy)
    filled = ["" if word in name.split() else word for word in modifiers]
    if entry in taxonomy.uncountable:
        # "a pair of <name>" keeps its article.
        first = max((index + 1 for index, word in enumerate(filled) if word == "of"), default=0)
        filled[first:] = ["" if word in NUMERALS | {"a", "an"} else word for word in filled[first:]]
        is_plural = entry in taxonomy.plural_only
    else:
        is_plural = words[slot] == PLURAL_SLOT
        name = taxonomy.pluralize(name, label or entry) if is_plural else name
    filled += [name, *words[slot + 1 :]]
    if "of" not in filled[:slot] and filled[slot + 1 : slot + 2] in (["is"], ["are"]):
        filled[slot + 1] = "are" if is_plural else "is"
    for index, word in enumerate(filled):
        if word in ("a", "an"):
            filled[index] = choose_article(" ".join(filter(None, filled[index + 1 :])))
    return filled


def _filter_modifiers(words: Sequence[str], noun: int, taxonomy: Taxonomy) -> list[str]:
    is_person = taxonomy.is_descendant(noun, PERSON)
    return [word if not is_person or word in PERSON_MODIFIERS else "" for word in words]


def choose_article(text: str) -> str:
    """By the sound that `text` starts with."""
    if text.startswith(("eu", "ewe", "one", "uni", "uk", "us", "ut")):
        return "a"
    return "an" if text.startswith((*"aeiou", "hour", "suv", "rv", "x-ray")) else "a"
