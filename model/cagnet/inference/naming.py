"""Choose each region's noun, as specific as the name head is sure of, and score the result."""

from collections import defaultdict
from collections.abc import Sequence
from difflib import get_close_matches
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from cagnet.errors import CagnetError
from cagnet.language.taxonomy import PERSON, Taxonomy
from cagnet.language.tokens import normalize_phrase
from cagnet.network.region_head import RegionHead

# A noun gives way to its likeliest hyponym when that holds this fraction of its probability. A root, such
# as "animal", says little; a basic noun, such as "dog", is what most people want to read.
ROOT_THRESHOLD, DEFAULT_THRESHOLD, BASIC_THRESHOLD, PERSON_THRESHOLD = 0.2, 0.65, 0.8, 0.55
# Calling a person a thing is the worst error, so "person" wins against a root this many times as likely.
PERSON_PRIORITY = 2.0
# score = objectness ** OBJECTNESS_EXPONENT * probability ** NOUN_EXPONENT
OBJECTNESS_EXPONENT, NOUN_EXPONENT = 0.5, 0.75
# The class-agnostic head has seen no background, so it overrates it.
AGNOSTIC_WEIGHT = 0.3


class Names(NamedTuple):
    nouns: Tensor  # (...): indices into the taxonomy; 0 for a detector without one
    scores: Tensor  # (...): the probability that the box is well placed and rightly named
    objectness: Tensor  # (...): the first of those alone

    def scale_scores(self, factors: Tensor) -> "Names":
        return Names(self.nouns, self.scores * factors, self.objectness * factors)


class Namer:
    def __init__(self, head: RegionHead, taxonomy: Taxonomy) -> None:
        self.head, self.taxonomy = head, taxonomy
        device, count = head.score.weight.device, len(taxonomy.nouns)
        self.protocol_weights = torch.tensor(head.settings.score_weights, device=device)
        self.head_weights = torch.ones_like(self.protocol_weights)
        self.head_weights[-1] = AGNOSTIC_WEIGHT if head.settings.agnostic_score else 1

        # Unspoken nouns are skipped: their hyponyms compete at their level.
        children, unspoken = defaultdict[int, list[int]](list), set(taxonomy.unspoken)
        for lineage in taxonomy.lineages:
            spoken = [count, *(index for index in lineage if taxonomy.nouns[index] not in unspoken)]
            if spoken[-1] == lineage[-1]:
                children[spoken[-2]].append(spoken[-1])
        self.roots = torch.tensor(children[count], dtype=torch.long, device=device)
        self.priorities = torch.where(self.roots == taxonomy.indices.get(PERSON, -1), PERSON_PRIORITY, 1.0)
        rows = [torch.tensor([-1, *children[index]]) for index in range(count + 1)]
        self.children = pad_sequence(rows[:count] or rows, batch_first=True, padding_value=-1).to(device)

        thresholds = {
            noun: DEFAULT_THRESHOLD if parent else ROOT_THRESHOLD for noun, parent in taxonomy.parents.items()
        }
        thresholds |= dict.fromkeys(taxonomy.basic, BASIC_THRESHOLD) | {PERSON: PERSON_THRESHOLD}
        described = set(taxonomy.described)
        self.thresholds, self.score_heads, self.human_style = (
            torch.tensor(values, device=device)
            for values in (
                [thresholds[noun] for noun in taxonomy.nouns],
                [taxonomy.score_heads.get(noun, len(self.head_weights)) for noun in taxonomy.nouns],
                [noun in described for noun in taxonomy.nouns],
            )
        )

    def name(
        self,
        features: Tensor,
        permitted: Sequence[int] = (),
        subjects: Sequence[str] = (),
        probabilities: Tensor | None = None,
    ) -> Names:
        """Name the regions with (..., D) features, from among the `permitted` nouns if there are any.

        With `subjects`, each region takes its own, where the taxonomy has it. `probabilities` are those
        of `compute_probabilities`, if they are known.
        """
        objectness = self.compute_objectness(features)
        if not self.head.nouns:
            scores = objectness[..., -1]
            return Names(torch.zeros_like(scores, dtype=torch.long), scores, scores)
        probabilities = self.compute_probabilities(features) if probabilities is None else probabilities
        nouns = self._choose_among(probabilities, permitted) if permitted else self._descend(probabilities)
        if subjects:
            found = map(self.taxonomy.find_noun, subjects)
            given = nouns.new_tensor([[-1 if noun is None else noun] for noun in found])
            nouns = torch.where(given < 0, nouns, given)
        objectness = objectness.gather(-1, self.score_heads[nouns])
        scores = compute_score(objectness, probabilities.gather(-1, nouns))
        return Names(nouns[..., 0], scores[..., 0], objectness[..., 0])

    def compute_probabilities(self, features: Tensor) -> Tensor:
        """(..., nouns), each including its hyponyms. There are no columns for a detector without nouns."""
        table = self.head.nouns
        return table.compute_probabilities(self.head.get_embeddings(features)) if table else features[..., :0]

    def score_nouns(self, features: Tensor, probabilities: Tensor, nouns: Tensor) -> Tensor:
        """(..., K): the score that each region would have under each of K nouns."""
        objectness = self.compute_objectness(features).index_select(-1, self.score_heads[nouns])
        return compute_score(objectness, probabilities.index_select(-1, nouns))

    def compute_protocol_scores(self, features: Tensor) -> Tensor:
        """The objectness by which the papers rank: that any set's annotators would box the region."""
        probabilities = self.protocol_weights * self.head.compute_score_logits(features).sigmoid()
        return 1 - (1 - probabilities).prod(dim=-1)

    def embed_names(self, nouns: Tensor) -> Tensor:
        assert self.head.nouns
        return self.head.nouns.embed_names(nouns, self.human_style[nouns])

    def resolve_names(self, names: Sequence[str]) -> dict[int, str]:
        """The noun of each of a user's names, with the user's spelling of it."""
        taxonomy, resolved = self.taxonomy, dict[int, str]()
        if names and not taxonomy.nouns:
            raise CagnetError("these weights have no name head, so they cannot be restricted to names")
        for name in names:
            text = normalize_phrase(name.replace("_", " ").replace("-", " "))
            if not (form := taxonomy.forms.get(text)):
                similar = get_close_matches(text, taxonomy.forms, n=3)
                hint = f"; similar names are {', '.join(similar)}" if similar else ""
                raise CagnetError(f"the weights do not know the name {name!r:.80}{hint}")
            label = taxonomy.get_label(form.noun)
            is_synonym = text in taxonomy.synonyms.get(taxonomy.nouns[form.noun], ())
            resolved.setdefault(form.noun, text if is_synonym else label)
        return resolved

    def compute_objectness(self, features: Tensor) -> Tensor:
        """(..., score heads + 1). The last, the greatest, is for nouns that no set boxes exhaustively."""
        probabilities = self.head.compute_score_logits(features).sigmoid()
        return torch.cat([probabilities, (probabilities * self.head_weights).amax(-1, keepdim=True)], dim=-1)

    def _descend(self, probabilities: Tensor) -> Tensor:
        """(..., 1): from the likeliest root, down for as long as a hyponym passes its parent's threshold."""
        assert self.head.nouns
        roots = probabilities.index_select(-1, self.roots) * self.priorities
        nouns = self.roots[roots.argmax(dim=-1, keepdim=True)]
        for _ in range(self.head.nouns.lineages.shape[1] - 1):
            children = self.children[nouns[..., 0]]
            candidates = probabilities.gather(-1, children.clamp(min=0)).masked_fill(children < 0, -1)
            best, position = candidates.max(dim=-1, keepdim=True)
            passes = best >= self.thresholds[nouns] * probabilities.gather(-1, nouns)
            nouns = torch.where(passes, children.gather(-1, position), nouns)
        return nouns

    def _choose_among(self, probabilities: Tensor, permitted: Sequence[int]) -> Tensor:
        """(..., 1). In a list with "dog" and "beagle", the latter needs `DEFAULT_THRESHOLD` of the former."""
        lineages = [self.taxonomy.lineages[noun] for noun in permitted]
        depths = [len(set(lineage) & set(permitted)) for lineage in lineages]
        weights = probabilities.new_tensor([DEFAULT_THRESHOLD**-depth for depth in depths])
        nouns = torch.tensor(permitted, device=probabilities.device)
        return nouns[(probabilities.index_select(-1, nouns) * weights).argmax(dim=-1, keepdim=True)]


def compute_score(objectness: Tensor, probabilities: Tensor) -> Tensor:
    return objectness**OBJECTNESS_EXPONENT * probabilities**NOUN_EXPONENT
