"""Compose one box's phrase. A detail is kept only if the labels, the pixels or the captions support it."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor

from cagnet.labelling.lexicon import find_colours
from cagnet.labelling.mentions import Mention
from cagnet.labelling.phrase_bank import PhraseBank, PhraseCandidate, PhraseSet, create_colour_prompt
from cagnet.language.taxonomy import NounForm
from cagnet.language.tokens import MAX_WORDS

# Margins are in the teacher's cosine, over the plain phrase's.
UNVERIFIED_MARGIN, VERIFIED_MARGIN = 0.016, -0.015
MIN_COLOUR_FRACTION, MIN_SECOND_COLOUR_FRACTION = 0.3, 0.22
USAGE_WEIGHT, LENGTH_PENALTY = 0.003, 0.004  # the teacher favours long phrases


@dataclass(frozen=True)
class Evidence:
    embedding: Tensor  # the teacher's embedding of the box
    colours: dict[str, float]  # fractions of its pixels
    touching: set[int]  # the classes and scenery that it touches
    supporting: set[int]  # those of them that it could be on or in
    mentions: list[Mention]  # of it, in the photo's captions
    is_large: bool  # enough for the teacher to resolve details


class Describer:
    def __init__(self, phrase_bank: PhraseBank, vectors: Mapping[str, Tensor]) -> None:
        self.phrase_bank, self.vectors = phrase_bank, vectors

    def describe(self, form: NounForm, evidence: Evidence) -> str:
        phrase_set = self.phrase_bank.classes[form.noun]
        modifier = self._select_modifier(
            phrase_set, evidence, takes_colour=self.phrase_bank.takes_colour(form.noun)
        )
        tail = self._select_tail(phrase_set, evidence)
        if evidence.mentions:  # which may name it more exactly, as "woman" does a person
            noun = Counter(mention.noun for mention in evidence.mentions).most_common(1)[0][0]
            caption_modifier = _get_most_frequent(
                [mention.modifier for mention in evidence.mentions if mention.noun == noun]
            )
            modifier = caption_modifier if find_colours(caption_modifier) or not modifier else modifier
            tail = _get_most_frequent([mention.tail for mention in evidence.mentions]) or tail
            form = form._replace(noun=noun)
        head, phrase = (
            self.phrase_bank.compose_phrase(form, modifier),
            self.phrase_bank.compose_phrase(form, modifier, tail),
        )
        repeated_words = (set(tail.split()) & set(head.split())) - {"a", "an", "and"}
        return head if repeated_words or len(phrase.split()) > MAX_WORDS else phrase

    def describe_scenery(self, phrase_set: PhraseSet, evidence: Evidence) -> str:
        ranked = [
            (margin + (0.01 if find_colours(candidate.words) else 0), candidate.prompt)
            for candidate in phrase_set.modifiers
            if (margin := self._compute_margin(candidate, phrase_set, evidence))
            > (VERIFIED_MARGIN if find_colours(candidate.words) else -0.003)
            and _has_colours(candidate.words, evidence)
        ]
        return max(ranked)[1] if ranked else phrase_set.plain

    def _compute_margin(self, candidate: PhraseCandidate, phrase_set: PhraseSet, evidence: Evidence) -> float:
        return float(evidence.embedding @ (self.vectors[candidate.prompt] - self.vectors[phrase_set.plain]))

    def _select_modifier(self, phrase_set: PhraseSet, evidence: Evidence, *, takes_colour: bool) -> str:
        ranked = []
        for candidate in phrase_set.modifiers:
            margin, colours = (
                self._compute_margin(candidate, phrase_set, evidence),
                find_colours(candidate.words),
            )
            if (
                takes_colour
                and colours
                and _has_colours(candidate.words, evidence)
                and margin > VERIFIED_MARGIN
            ):
                ranked.append(
                    (margin + 0.02 * sum(evidence.colours[colour] for colour in colours), candidate.words)
                )
            elif not colours and evidence.is_large and margin > UNVERIFIED_MARGIN:
                ranked.append((margin, candidate.words))
        if ranked or not takes_colour:
            return max(ranked)[1] if ranked else ""
        # No phrase may have this class in this colour. The pixels and the teacher must then agree.
        ranked_colours = sorted(
            evidence.colours,
            key=lambda colour: -float(evidence.embedding @ self.vectors[create_colour_prompt(colour)]),
        )
        return next(
            (colour for colour in ranked_colours[:2] if evidence.colours[colour] >= MIN_COLOUR_FRACTION), ""
        )

    def _select_tail(self, phrase_set: PhraseSet, evidence: Evidence) -> str:
        ranked = []
        for candidate in phrase_set.tails:
            margin, words = (
                self._compute_margin(candidate, phrase_set, evidence),
                set(candidate.words.split()),
            )
            if candidate.required_noun is not None:
                support_words = words & {"on", "in", "down", "riding"}
                is_supported = (
                    candidate.required_noun in (evidence.supporting if support_words else evidence.touching)
                    and margin > VERIFIED_MARGIN
                )
            elif find_colours(candidate.words):
                is_supported = (
                    evidence.is_large and margin > -0.005 and _has_colours(candidate.words, evidence)
                )
            else:
                is_supported = evidence.is_large and margin > UNVERIFIED_MARGIN
            if is_supported:
                ranked.append(
                    (
                        margin
                        + USAGE_WEIGHT * math.log(candidate.frequency)
                        + 0.01 * (candidate.required_noun is not None)
                        - LENGTH_PENALTY * len(words),
                        candidate.words,
                    )
                )
        return max(ranked)[1] if ranked else ""


def _has_colours(words: str, evidence: Evidence) -> bool:
    colours = find_colours(words)
    min_fraction = MIN_COLOUR_FRACTION if len(colours) == 1 else MIN_SECOND_COLOUR_FRACTION
    return all(evidence.colours[colour] >= min_fraction for colour in colours)


def _get_most_frequent(options: list[str]) -> str:
    counts = Counter(filter(None, options))
    return max(counts, key=lambda option: (counts[option], len(option.split())), default="")
