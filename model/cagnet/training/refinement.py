"""Train the name encoder further on people's boxes, with its own earlier state as the teacher.

SigLIP's patches attend to the whole photo, so a name head distilled from it calls the rocks beside a bear
a bear. It has also seen no tiny box. This corrects both, and leaves the boxes and the decoders as they are.
"""

from collections import defaultdict
from collections.abc import Sequence
from copy import deepcopy
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from tqdm import trange

from cagnet.errors import CagnetError
from cagnet.inference.captioner import Captioner
from cagnet.inference.pipeline import Model
from cagnet.language.taxonomy import PERSON
from cagnet.network.detector import Detector
from cagnet.network.losses import compute_permitted_errors
from cagnet.network.name_head import NameEncoder, NounTable
from cagnet.runtime.devices import autocast_on_cpu
from cagnet.settings import TrainingSettings
from cagnet.storage.bundle import gather_modules
from cagnet.storage.weights import Weights, save_weights
from cagnet.training.loop import compute_learning_rate
from cagnet.training.refinement_inputs import load_refinement_inputs
from cagnet.training.refinement_targets import BoxedSet, compute_targets, read_boxed_sets

BATCH_SIZE, LEARNING_RATE, WARMUP_STEPS, INPUT_DROPOUT = 512, 4e-4, 30, 0.25
# Half of a batch matches a true box. Its weight is the count of its noun's boxes, at least the first
# value, to the power of minus the second. A person counts the third value times, as the worst to misname.
MIN_NOUN_COUNT, BALANCE_EXPONENT, PERSON_WEIGHT = 50, 0.4, 4.0
# The result lies this far from the earlier weights to the trained ones, which forget untrained nouns.
TRAINED_FRACTION = 0.75


class Examples(NamedTuple):
    """N boxes of P photos."""

    patch_features: Tensor  # (N, 2 × channels)
    region_features: Tensor  # (N, width)
    nouns: Tensor  # (N,), as in `NameTargets`
    excluded: Tensor  # (N, K), likewise
    photo_indices: Tensor  # (N,)
    class_tokens: Tensor  # (P, channels)
    absent_nouns: Tensor  # (P, nouns): true for those that an exhaustively boxed photo does not show


def refine_names(
    weights: Weights,
    output_directory: Path,
    exhaustive: Sequence[Path],
    partial: Sequence[Path],
    described: Sequence[Path],
    steps: int,
    device: str | None = None,
) -> None:
    """Write every variant of `weights`, with a refined name encoder in the default variant's detector."""
    captioner, (manifest, modules) = Captioner(weights, device), gather_modules([weights])
    # The captioner's own detector is packed for inference, so this second copy is the one that trains.
    model, detector = captioner.model(), modules[f"detector-{next(iter(manifest.detectors))}"]
    assert isinstance(detector, Detector)
    head = detector.head
    if not (head.name_encoder and head.nouns):
        raise CagnetError(f"the weights in {weights.directory} have no name head to refine")
    sets = read_boxed_sets(model.detector.taxonomy, exhaustive, partial, described)
    examples = gather_examples(model, sets, head.nouns)
    head.to(captioner.device).requires_grad_(False)
    train_encoder(head.name_encoder, head.nouns, examples, steps)
    save_weights(output_directory, manifest, weights.vocabulary, modules)


def gather_examples(model: Model, sets: Sequence[BoxedSet], table: NounTable) -> Examples:
    def get_subtrees(nouns: set[int]) -> Tensor:
        return table.get_subtree_mask(torch.tensor([*nouns], dtype=torch.long)).any(dim=0)

    columns = defaultdict[str, list[Tensor]](list)
    for photos, coverage in sets:
        classes = {noun for photo in photos for noun in photo.present if coverage == "exhaustive"}
        class_mask = get_subtrees(classes)
        for photo, entry in load_refinement_inputs(photos, model.backbone, model.finder):
            targets = compute_targets(photo, entry["boxes"], coverage, table.taxonomy)
            row = entry | targets._asdict()
            row["photo_indices"] = torch.full_like(targets.nouns, len(columns["nouns"]))
            row["class_tokens"] = entry["class_token"][None]
            row["absent_nouns"] = (class_mask & ~get_subtrees(photo.present))[None]
            for name in Examples._fields:
                columns[name].append(row[name])
    if not columns["nouns"]:
        raise CagnetError("there is no readable photo with a box: give --exhaustive, --partial or --data")
    width = max(part.shape[1] for part in columns["excluded"])
    columns["excluded"] = [
        functional.pad(part, (0, width - part.shape[1]), value=-1) for part in columns["excluded"]
    ]
    return Examples(*(torch.cat(columns.pop(name)) for name in Examples._fields))


def compute_sampling_weights(nouns: Tensor, person: int) -> Tensor:
    is_matched = nouns >= 0
    counts = nouns[is_matched].bincount()[nouns].clamp(min=MIN_NOUN_COUNT)
    matched = is_matched * counts**-BALANCE_EXPONENT * torch.where(nouns == person, PERSON_WEIGHT, 1.0)
    return matched / matched.sum() + ~is_matched / (~is_matched).sum().clamp(min=1)


def train_encoder(encoder: NameEncoder, table: NounTable, examples: Examples, steps: int) -> None:
    torch.manual_seed(0)
    device, teacher = table.bias.device, deepcopy(encoder)
    settings = TrainingSettings(steps=steps, learning_rate=LEARNING_RATE, warmup=WARMUP_STEPS)
    optimizer = torch.optim.Adam(encoder.requires_grad_().parameters(), fused=True)
    weights = compute_sampling_weights(examples.nouns, table.taxonomy.indices[PERSON])
    batches = weights.multinomial(steps * BATCH_SIZE, replacement=True).view(steps, -1)
    # The last row, which the index -1 selects, is empty.
    subtrees = functional.pad(table.get_subtree_mask(torch.arange(len(table.bias))).cpu(), (0, 0, 0, 1))
    for step in trange(steps, desc="Refining names", mininterval=1):
        rows = batches[step]
        nouns, photos = examples.nouns[rows], examples.photo_indices[rows]
        ruled_out = subtrees[examples.excluded[rows]].any(dim=1) | examples.absent_nouns[photos]
        forbidden = torch.where(nouns[:, None] >= 0, ~subtrees[nouns], ruled_out).to(device)
        parts = examples.patch_features[rows], examples.class_tokens[photos], examples.region_features[rows]
        inputs = [part.to(device).float() for part in parts]
        with autocast_on_cpu(device):
            teacher_logits = table(teacher.embed_pooled(*inputs))
            logits = table(encoder.embed_pooled(*(functional.dropout(x, INPUT_DROPOUT) for x in inputs)))
        optimizer.zero_grad()
        compute_permitted_errors(logits, forbidden, teacher_logits).mean().backward()
        optimizer.param_groups[0]["lr"] = compute_learning_rate(settings, step + 1)
        optimizer.step()
    for parameter, earlier in zip(encoder.parameters(), teacher.parameters(), strict=True):
        parameter.data.lerp_(earlier, 1 - TRAINED_FRACTION)
