"""The candidate phrases for each noun and each category of scenery."""

from collections import Counter
from collections.abc import Collection, Mapping
from functools import cache
from typing import NamedTuple

from cagnet.labelling.lexicon import (
    COLOURLESS_NOUNS,
    DISTRACTORS,
    EXCLUDED_TAILS,
    LOCATIONS,
    SCENERY,
    find_colours,
)
from cagnet.labelling.mentions import MentionParser, Usage, collect_usage
from cagnet.language.taxonomy import PERSON, NounForm, Taxonomy
from cagnet.language.templates import SLOTS, fill_template, find_subject, match_noun
from cagnet.language.tokens import COLOURS

# Each candidate costs a pass of the teacher's text tower, so only the most frequent are used.
MODIFIER_COUNT, TAIL_COUNT, PERSON_TAIL_COUNT = 8, 12, 70
# A noun whose phrases have fewer tails than this inherits the phrases of its nearest ancestor with as many.
MIN_TAIL_USES = 25


class PhraseCandidate(NamedTuple):
    words: str
    prompt: str  # the whole phrase that the teacher embeds
    frequency: float  # among the noun's modifiers, or among its tails
    required_noun: int | None = None  # the class or scenery that it names, which must be present


class PhraseSet(NamedTuple):
    plain: str
    modifiers: list[PhraseCandidate]
    tails: list[PhraseCandidate]

    def get_prompts(self) -> list[str]:
        return [self.plain, *(candidate.prompt for candidate in (*self.modifiers, *self.tails))]


class PhraseBank:
    def __init__(
        self,
        taxonomy: Taxonomy,
        classes: Collection[int],
        phrases: Mapping[str, int],
        captions: list[str],
        *,
        exhaustive: bool,
    ) -> None:
        self.taxonomy, self.parser = taxonomy, MentionParser([*phrases, *captions], taxonomy)
        self.boxed = set(classes) if exhaustive else set()
        self.scenery = {
            taxonomy.indices[noun]: _build_scenery_phrase_set(text)
            for noun, text in SCENERY.items()
            if taxonomy.indices[noun] not in self.boxed
        }
        # "in a field" needs grass, since "a grassy field" is one of its phrases.
        self.scenery_of_noun = {
            form.noun: category
            for category, phrase_set in self.scenery.items()
            for prompt in phrase_set.get_prompts()
            if (form := find_subject(prompt.split(), taxonomy).form)
        } | {category: category for category in self.scenery}
        usage = collect_usage(self.parser, Counter(phrases) + Counter(captions))
        sources = {noun: self._find_phrase_source(noun, usage) for noun in classes}
        build_phrase_set = cache(
            lambda source, is_inherited: self._build_phrase_set(source, usage[source], is_inherited)
        )
        self.classes = {noun: build_phrase_set(source, source != noun) for noun, source in sources.items()}

    def get_prompts(self) -> list[str]:
        phrase_sets = (*self.classes.values(), *self.scenery.values())
        prompts = {prompt for phrase_set in phrase_sets for prompt in phrase_set.get_prompts()}
        return sorted(prompts | {*map(create_colour_prompt, COLOURS), *DISTRACTORS})

    def compose_phrase(self, form: NounForm, modifier: str = "", tail: str = "") -> str:
        template = [*([] if form.plural else ["a"]), *modifier.split(), SLOTS[form.plural], *tail.split()]
        return " ".join(filter(None, fill_template(template, form.noun, self.taxonomy)))

    def takes_colour(self, noun: int) -> bool:
        """Whether `noun` takes a colour modifier."""
        excluded = any(self.taxonomy.is_descendant(noun, ancestor) for ancestor in COLOURLESS_NOUNS)
        return not excluded and not find_colours(self.taxonomy.get_label(noun))

    def _create_tail_candidate(self, form: NounForm, tail: str, frequency: float) -> PhraseCandidate | None:
        """None for a tail that ends on a person or on the subject's own class, which cannot be verified."""
        words = tail.split()
        matches = (match_noun(words, start, self.taxonomy) for start in range(len(words)))
        last = next((match.form for match in matches if match and match.end == len(words)), None)
        lineage = self.taxonomy.lineages[last.noun] if last else ()
        if {form.noun, self.taxonomy.indices[PERSON]}.intersection(lineage):
            return None
        known = [noun for noun in lineage if noun in self.boxed or noun in self.scenery_of_noun]
        required = self.scenery_of_noun.get(known[-1], known[-1]) if known else None
        return PhraseCandidate(tail, self.compose_phrase(form, tail=tail), frequency, required)

    def _find_phrase_source(self, noun: int, usage: Mapping[int, Usage]) -> int:
        lineage = self.taxonomy.lineages[noun]
        usable = [index for index in lineage if self.taxonomy.nouns[index] not in self.taxonomy.unspoken]
        return next((index for index in usable[::-1] if usage[index].tails.total() >= MIN_TAIL_USES), -1)

    def _build_phrase_set(self, noun: int, usage: Usage, is_inherited: bool) -> PhraseSet:
        """`noun` is -1 where a class and all its ancestors have under `MIN_TAIL_USES` tails."""
        form = NounForm(self.taxonomy.indices["object"] if noun < 0 else noun, plural=False)
        is_person = self.taxonomy.is_descendant(form.noun, PERSON)
        # People are described by what they wear and do, never by colour, build or age.
        modifiers = [
            PhraseCandidate(words, self.compose_phrase(form, words), frequency)
            for words, frequency in _get_frequencies(usage.modifiers, 0 if is_person else MODIFIER_COUNT)
        ]
        frequencies = _get_frequencies(
            _merge_articles(usage.tails), PERSON_TAIL_COUNT if is_person else TAIL_COUNT
        )
        # The colour of a part cannot be checked, except for that of a person's top.
        frequencies = [
            (words, frequency)
            for words, frequency in frequencies
            if not find_colours(words) and words not in EXCLUDED_TAILS
        ]
        if is_person:
            frequencies += [
                (f"in a {colour} {top}", 0.01) for colour in COLOURS for top in ("shirt", "jacket")
            ]
        elif is_inherited:
            ancestors = [self.taxonomy.nouns[index] for index in self.taxonomy.lineages[form.noun]]
            locations = [LOCATIONS[key] for key in ("", *ancestors) if key in LOCATIONS][-1]
            frequencies += [(tail, 0.1) for tail in locations.split(", ")]
        candidates = (
            self._create_tail_candidate(form, tail, frequency)
            for tail, frequency in dict(frequencies).items()
        )
        return PhraseSet(self.compose_phrase(form), modifiers, list(filter(None, candidates)))


def create_colour_prompt(colour: str) -> str:
    return f"the color {colour}"


def _build_scenery_phrase_set(text: str) -> PhraseSet:
    plain, *alternatives = text.split(", ")
    return PhraseSet(plain, [PhraseCandidate(phrase, phrase, 1) for phrase in alternatives], [])


def _get_frequencies(counts: Counter[str], limit: int) -> list[tuple[str, float]]:
    total = counts.total()
    return [(words, count / total) for words, count in counts.most_common(limit) if count >= 2]


def _merge_articles(tails: Counter[str]) -> Counter[str]:
    """Count "on table", "on a table" and "on the table" as the most frequent one with an article."""
    spellings: dict[str, list[str]] = {}
    for tail, _ in tails.most_common():
        if tail.endswith((" a pants", " a jeans", " a shorts")):
            continue
        bare = " ".join(word for word in tail.split() if word not in ("a", "an", "the"))
        spellings.setdefault(bare, []).append(tail)
    return Counter(
        {
            next((tail for tail in variants if tail != bare), bare): sum(tails[tail] for tail in variants)
            for bare, variants in spellings.items()
        }
    )
