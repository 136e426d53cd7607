"""Choose a detector's nouns from the training data, and initialize their table from the teacher."""

from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor

from cagnet.data.descriptions import DescriptionParser, TrainingData
from cagnet.language.taxonomy import PERSON, Taxonomy, load_builtin_taxonomy
from cagnet.language.templates import get_subject_text

# The minimum counts of human descriptions for `Taxonomy.basic` and `Taxonomy.described`.
MIN_BASIC_COUNT, MIN_DESCRIBED_COUNT = 40, 150


def build_teacher_taxonomy(sets: Sequence[TrainingData]) -> Taxonomy:
    """The built-in nouns, with usage statistics from the training sets."""
    taxonomy = load_builtin_taxonomy()
    parser, nouns = DescriptionParser(taxonomy, named=False), taxonomy.nouns
    counts = Counter(
        description.noun
        for data in sets
        if data.labels is None
        for photo in data.photos
        for description in parser.parse_photo(photo, None)
    )
    exhaustive = {
        noun: head for head, data in enumerate(sets) if data.labels for noun in data.labels.exhaustive
    }
    basic, described, score_heads = [], [], {}
    for noun, lineage in zip(nouns, taxonomy.lineages, strict=True):
        if noun in exhaustive or (len(lineage) > 1 and counts[lineage[-1]] >= MIN_BASIC_COUNT):
            basic.append(noun)
        # A root's descriptions are of objects that annotators could not name, except those of a person.
        ancestors = lineage if nouns[lineage[0]] == PERSON else lineage[1:]
        if any(counts[index] >= MIN_DESCRIBED_COUNT for index in ancestors):
            described.append(noun)
        if classes := [nouns[index] for index in lineage if nouns[index] in exhaustive]:
            score_heads[noun] = exhaustive[classes[-1]]
    usage = {"basic": basic, "described": described, "score_heads": score_heads}
    return Taxonomy.model_validate(taxonomy.model_dump() | usage | {"teacher_count": len(nouns)})


def add_subjects(taxonomy: Taxonomy, sets: Sequence[TrainingData], count: int) -> Taxonomy:
    """A copy of `taxonomy` that includes the `count` most frequent subjects."""
    phrases = Counter(phrase for data in sets for photo in data.photos for phrase in photo.phrases)
    subjects = Counter[str]()
    for phrase, frequency in phrases.items() if count else ():
        subjects[get_subject_text(phrase, taxonomy)] += frequency
    return taxonomy.add_roots(subject for subject, _ in subjects.most_common(count))


def reduce_embeddings(embeddings: Tensor, size: int) -> Tensor:
    """(nouns, size): the principal components of the centred rows, scaled to a mean norm of 1."""
    centred = (embeddings - embeddings.mean(dim=0)).double()
    reduced = centred @ torch.linalg.svd(centred, full_matrices=False).Vh[:size].T
    return (reduced / reduced.norm(dim=1).mean()).float()
