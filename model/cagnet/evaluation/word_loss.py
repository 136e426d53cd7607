"""The loss of a true word: a measure of a decoder that is far less noisy than mAP."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from cagnet.data.annotations import AnnotatedPhoto
from cagnet.data.descriptions import DescriptionParser
from cagnet.inference.encoding import Encoding, get_detections
from cagnet.inference.pipeline import Model
from cagnet.language.vocabulary import END


class DescriptionLoss(NamedTuple):
    photo_index: int
    region_index: int  # into the photo's `boxes` and `phrases`
    loss_sum: float  # cross-entropy in nats, summed over the tokens
    token_count: int


def compute_word_loss(losses: Sequence[DescriptionLoss]) -> float:
    """The mean cross-entropy of a token, in nats."""
    return sum(loss.loss_sum for loss in losses) / max(sum(loss.token_count for loss in losses), 1)


@torch.inference_mode()
def compute_description_losses(
    model: Model, photos: Sequence[AnnotatedPhoto], batch: Mapping[int, Encoding]
) -> list[DescriptionLoss]:
    """The loss of each description on its true box, for the `photos` whose indices key `batch`.

    A named decoder is given each true subject, so its losses compare only with other named ones'.
    """
    decoder, table = model.decoder, model.detector.head.nouns
    parser = DescriptionParser(model.detector.taxonomy, named=decoder.settings.named)
    boxes, descriptions, indices = [], [], []
    for index, encoding in batch.items():
        parsed = parser.parse_photo(photos[index], None)
        rows = [row for row, description in enumerate(parsed) if description.text]
        boxes.append(encoding.from_photo(photos[index].boxes[rows]))
        descriptions += [parsed[row] for row in rows]
        indices += [(index, row) for row in rows]
    if not descriptions:
        return []
    detections = get_detections(list(batch.values()), model.finder)
    targets = model.locate(detections, boxes, {}).targets
    if decoder.settings.named and table:
        nouns = targets.batch_indices.new_tensor([description.noun for description in descriptions])
        targets = targets._replace(names=table.embed_names(nouns, torch.ones_like(nouns)))
    encoded = [targets.batch_indices.new_tensor(model.vocabulary.encode(text)) for text, _ in descriptions]
    tokens = pad_sequence(encoded, batch_first=True, padding_value=END)
    decoded = decoder(*model.get_decoder_inputs(detections, targets), tokens)
    logits = decoder.compute_logits(decoded.fused[decoded.step_mask][:, -1]).float()
    losses = logits.new_zeros(tokens.shape)
    losses[decoded.step_mask] = functional.cross_entropy(logits, tokens[decoded.step_mask], reduction="none")
    totals = zip(losses.sum(dim=1).tolist(), decoded.step_mask.sum(dim=1).tolist(), strict=True)
    return [DescriptionLoss(*index, *total) for index, total in zip(indices, totals, strict=True)]
