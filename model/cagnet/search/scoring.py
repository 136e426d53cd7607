"""Score the regions of one segment. A score is on the scale of a caption's, whatever the query."""

import numpy as np
import torch
from torch import Tensor

from cagnet.inference.naming import Namer, compute_score
from cagnet.search.entries import EMBEDDING_SCALE
from cagnet.search.query import Nouns, Query
from cagnet.storage.cache import Entry

# A word or a second noun of probability p multiplies the subject's by floor + (1 - floor) × p ** exponent.
# It reorders the matches, and seldom rejects one: the decoder gives any single word a low probability.
DETAIL_FLOOR, DETAIL_EXPONENT = 0.5, 0.3
# The cosine with an example, raised to this power, stands in for a probability.
SIMILARITY_EXPONENT = 4
# Among regions of probability zero, the best placed come first.
MIN_PROBABILITY = 1e-9


def score_query(segment: Entry, query: Query, namer: Namer) -> tuple[Tensor, Tensor]:
    """Each region's score, and the probability that the query describes it."""
    details = [_gather_probabilities(segment, "word", (token,)) for token in query.tokens]
    details += [_compute_photo_maxima(segment, nouns) for nouns in query.context]
    if not query.subject:
        return _score_probabilities(segment, torch.stack(details).prod(dim=0) ** (1 / len(details)), -1)
    probabilities = _gather_probabilities(segment, "noun", query.subject)
    if details:
        agreement = (torch.stack(details) ** DETAIL_EXPONENT).mean(dim=0)
        probabilities *= DETAIL_FLOOR + (1 - DETAIL_FLOOR) * agreement
    heads = set(namer.score_heads[list(query.subject)].tolist())
    return _score_probabilities(segment, probabilities, heads.pop() if len(heads) == 1 else -1)


def score_example(segment: Entry, embedding: Tensor) -> tuple[Tensor, Tensor]:
    # `einsum` converts the bytes in small buffers, where a matrix product would copy them all.
    products = np.einsum("ij,j->i", segment["embeddings"].numpy(), embedding.numpy())
    cosines = torch.from_numpy(products) / EMBEDDING_SCALE
    return _score_probabilities(segment, cosines.clamp(0, 1) ** SIMILARITY_EXPONENT, -1)


def _score_probabilities(segment: Entry, probabilities: Tensor, score_head: int) -> tuple[Tensor, Tensor]:
    scores = compute_score(segment["objectness"][:, score_head].float(), probabilities + MIN_PROBABILITY)
    return scores * segment["stability"], probabilities


def _gather_probabilities(segment: Entry, kind: str, indices: tuple[int, ...]) -> Tensor:
    """Each region's total for `indices`. One that is not among its likeliest counts as zero."""
    stored, values = segment[f"{kind}_indices"].numpy(), segment[f"{kind}_probabilities"].numpy()
    positions = np.flatnonzero(
        stored == indices[0] if len(indices) == 1 else np.isin(stored, indices, kind="table")
    )
    totals = np.bincount(positions // stored.shape[1], values.ravel()[positions], len(stored))
    return torch.from_numpy(totals).float().clamp(max=1)


def _compute_photo_maxima(segment: Entry, nouns: Nouns) -> Tensor:
    """For each region, the greatest probability of `nouns` in its photo."""
    photo_indices = torch.repeat_interleave(segment["counts"])
    maxima = torch.zeros(len(segment["counts"]))
    return maxima.scatter_reduce(0, photo_indices, _gather_probabilities(segment, "noun", nouns), "amax")[
        photo_indices
    ]
