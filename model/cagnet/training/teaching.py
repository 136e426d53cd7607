"""Teach a frozen detector names from a few boxes, by adding rows to its noun table.

Nothing that the detector has learned changes, so a region keeps its name unless a new row outscores it.
"""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torchvision.ops import box_area, box_iou

from cagnet.data.annotations import AnnotatedPhoto
from cagnet.data.dataset import Inputs, get_true_boxes
from cagnet.errors import PhotoError
from cagnet.inference.naming import Namer
from cagnet.language.taxonomy import Taxonomy
from cagnet.language.templates import find_subject, get_subject_text
from cagnet.language.tokens import normalize_phrase
from cagnet.network.boxes import compute_intersections
from cagnet.network.name_head import NounTable
from cagnet.network.region_head import RegionHead
from cagnet.runtime.prefetch import log_skipped

# Photos are read until each of their names has this many, which bounds time and memory on a large set.
MAX_PHOTOS_PER_NAME = 24
# A detected box is an example of a true one from this IoU, and a counterexample if it shares under this
# fraction of the smaller box with every true one.
POSITIVE_IOU, NEGATIVE_CONTAINMENT = 0.6, 0.2
# A known name gets a row only if the detector has it right on fewer of its examples than this.
MIN_ACCURACY = 0.8
# The penalty on a row's squared distance from the row that best explains its examples already.
ROW_PENALTY = 2.0


class Examples(NamedTuple):
    features: Tensor  # (N, D)
    targets: Tensor  # (N,): an index into the names, or -1 for a region that the user did not box


def resolve_region_names(photo: AnnotatedPhoto, taxonomy: Taxonomy) -> list[str]:
    """The name that each box teaches: its class, unless its phrase's subject is more informative."""
    names = []
    for phrase, label in zip(photo.phrases, photo.labels or [""] * len(photo.phrases), strict=True):
        subject, noun = get_subject_text(phrase, taxonomy), taxonomy.find_noun(label)
        # A new subject beside a known class is a caption that was corrected without its label.
        is_corrected = (
            noun is not None and taxonomy.find_noun(subject) is None and normalize_phrase(label) not in phrase
        )
        name = subject if is_corrected or not label else label
        noun = taxonomy.find_noun(name)
        names.append(name if noun is None else taxonomy.nouns[noun])
    return names


def select_descriptions(photo: AnnotatedPhoto, taxonomy: Taxonomy) -> AnnotatedPhoto:
    """Without the phrases that are only a class name, or whose subject contradicts it.

    A decoder that trained on bare names would stop describing.
    """
    rows = []
    for row, (phrase, name) in enumerate(
        zip(photo.phrases, resolve_region_names(photo, taxonomy), strict=True)
    ):
        form, noun = find_subject(phrase.split(), taxonomy).form, taxonomy.find_noun(name)
        if (
            form
            and noun is not None
            and taxonomy.are_related(form.noun, noun)
            and taxonomy.find_noun(phrase) is None
        ):
            rows.append(row)
    return photo._replace(boxes=photo.boxes[rows], phrases=[photo.phrases[row] for row in rows], labels=())


def gather_examples(inputs: Inputs, taxonomy: Taxonomy, name_count: int) -> tuple[list[str], Examples]:
    """The `name_count` most frequent names of the photos of `inputs`, and their examples."""
    photo_names = [resolve_region_names(photo, taxonomy) for photo in inputs.photos]
    frequent = Counter(name for names in photo_names for name in names).most_common(name_count)
    indices, photo_counts, parts = (
        {name: index for index, (name, _) in enumerate(frequent)},
        Counter[str](),
        [],
    )
    for index, names in enumerate(photo_names):
        if all(photo_counts[name] >= MAX_PHOTOS_PER_NAME for name in indices.keys() & names):
            continue
        try:
            photo, entry = inputs(index, np.random.default_rng(0))
        except PhotoError as error:
            log_skipped(error)
            continue
        photo_counts.update(set(names))
        true_boxes, box_indices = get_true_boxes(photo, entry["size"].tolist())
        true_boxes, targets = true_boxes[box_indices], torch.tensor([indices.get(name, -1) for name in names])
        ious, nearest = box_iou(true_boxes, entry["boxes"]).max(dim=0)
        intersections = compute_intersections(torch.cat([true_boxes, entry["boxes"]]))[
            : len(names), len(names) :
        ]
        containment = intersections / box_area(true_boxes)[:, None].minimum(box_area(entry["boxes"]))
        is_positive = (ious >= POSITIVE_IOU) & (targets[nearest] >= 0)
        is_used = is_positive | (containment.amax(dim=0) < NEGATIVE_CONTAINMENT)
        parts += [
            (entry["true_features"][box_indices][targets >= 0], targets[targets >= 0]),
            (entry["box_features"][is_used], torch.where(is_positive, targets[nearest], -1)[is_used]),
        ]
    if not parts:
        raise PhotoError("no readable training photo has a region")
    features, targets = map(torch.cat, zip(*parts, strict=True))
    return list(indices), Examples(features.float(), targets)


@torch.no_grad()
def teach_names(head: RegionHead, names: Sequence[str], examples: Examples) -> NounTable:
    """A copy of the noun table of `head`, with a row for each name that it lacks or gets wrong."""
    assert head.nouns
    table, taxonomy, parents = head.nouns, head.nouns.taxonomy, dict[str, str]()
    predicted, taught = Namer(head, taxonomy).name(examples.features).nouns, list[int]()
    for index, name in enumerate(names):
        nouns, noun = predicted[examples.targets == index].tolist(), taxonomy.indices.get(name)
        if not nouns:
            continue
        if noun is None:  # it joins the root of its examples, so that a search for "animal" finds it
            root, count = Counter(taxonomy.lineages[other][0] for other in nouns).most_common(1)[0]
            parents[name] = taxonomy.nouns[root] if count == len(nouns) else ""
            taught.append(index)
        elif np.mean([noun in taxonomy.lineages[other] for other in nouns]) < MIN_ACCURACY:
            # A qualifier is never displayed, so this hyponym reads as the name itself.
            parents[f"{taxonomy.get_label(noun)} (taught {len(taxonomy.nouns) + len(taught)})"] = name
            taught.append(index)
    extended = NounTable(taxonomy.add_nouns(parents), table.rows.shape[1])
    rows, biases = _fit_rows(table, head.get_embeddings(examples.features), examples.targets, taught)
    state = {"teacher_rows": table.teacher_rows, "bias": torch.cat([table.bias, biases])}
    if len(learned_rows := torch.cat([table.rows[taxonomy.teacher_count :], rows])):
        state["learned_rows"] = learned_rows
    extended.load_state_dict(state)
    return extended


def _fit_rows(
    table: NounTable, embeddings: Tensor, targets: Tensor, taught: list[int]
) -> tuple[Tensor, Tensor]:
    """Multinomial logistic regression of the `taught` targets against all the existing nouns together."""
    if not taught:
        return table.rows[:0], table.bias[:0]
    logits, embeddings = table(embeddings).double(), embeddings.double()
    membership = (targets[:, None] == torch.tensor(taught)).double()
    weights = membership / membership.sum(dim=0)
    # The expected row under the present distribution has about the present total logit on the examples.
    initial_rows = weights.T @ logits.softmax(dim=1) @ table.rows.double()
    existing = logits.logsumexp(dim=1, keepdim=True)
    initial_biases = (weights * (existing - embeddings @ initial_rows.T)).sum(dim=0)
    is_negative = membership.sum(dim=1, keepdim=True) == 0
    weights = torch.cat([len(taught) * is_negative / is_negative.sum().clamp(min=1), weights], dim=1)
    changes = torch.zeros_like(initial_rows, requires_grad=True)
    optimizer = torch.optim.LBFGS([changes], max_iter=100, line_search_fn="strong_wolfe")

    def compute_loss() -> Tensor:
        optimizer.zero_grad()
        added = embeddings @ (initial_rows + changes).T + initial_biases
        log_probabilities = torch.cat([existing, added], dim=1).log_softmax(dim=1)
        loss = ROW_PENALTY * changes.square().sum() - (weights * log_probabilities).sum()
        loss.backward()
        return loss

    optimizer.step(compute_loss)
    return (initial_rows + changes).float(), initial_biases.float()
