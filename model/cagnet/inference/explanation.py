"""Why a region got its caption, read from the forward pass that made it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from cagnet.inference.detection import DetectorOutput
from cagnet.inference.encoding import Encoding
from cagnet.inference.pipeline import CaptionedTargets, Model, Spellings
from cagnet.io.images import Photo
from cagnet.language.templates import PLURAL_SLOT, SINGULAR_SLOT
from cagnet.network.decoder import NO_INTERVENTION, OUTPUT_SCALE, DecoderOutput, Intervention
from cagnet.regions import Box

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

RUNNER_UP_COUNT, ATTRIBUTE_COUNT, NAME_COUNT = 3, 6, 6


class Neighbour(NamedTuple):
    id: int  # what `Captioner.explain` takes in `dropped`
    box: Box  # in pixels of the upright photo
    iou: float
    weight: float
    caption: str
    label: str


class Word(NamedTuple):
    text: str
    probability: float  # for the subject, that of a name's coming at this step
    runners_up: dict[str, float]
    logit: float  # less its mean over the vocabulary
    contributions: dict[str, float]  # each branch's part of `logit`, and the bias's; none unless they add
    falls: dict[str, float]  # how far the log-probability falls when a cue is removed at its input


class WordChange(NamedTuple):
    text: str  # a word of the unchanged caption
    before: float  # its probability as trained
    after: float  # and under the change


class Rows[Row: tuple[Any, ...]](list[Row]):
    """A list of named tuples."""

    def to_pandas(self) -> "pd.DataFrame":
        """One column for each field, and for each key of `contributions` and `falls`."""
        import pandas as pd  # captioning does not need it

        records = [row._asdict() for row in self]  # type: ignore[attr-defined]
        for record in records:
            if "runners_up" in record:  # its keys differ from row to row
                record["runners_up"] = list(record["runners_up"].items())
        return pd.json_normalize(records)


@dataclass(frozen=True)
class Explanation:
    caption: str
    label: str
    box: Box
    names: dict[str, float]  # the likeliest nouns; each one's probability includes its hyponyms'
    neighbours: Rows[Neighbour]  # heaviest first
    coefficients: dict[str, dict[str, float]]  # by stage, then by name
    words: Rows[Word]
    attributes: dict[str, dict[str, float]]  # by stage, the likeliest and their probabilities
    word_changes: Rows[WordChange]  # empty unless a change was asked for
    photo: Photo | None = field(default=None, repr=False, compare=False)  # None for an `Encoding`

    def plot(self) -> "Figure":
        """The region with its heaviest neighbours, beside what each cue does for each word."""
        from cagnet.inference.explanation_plot import plot_explanation  # captioning needs no matplotlib

        return plot_explanation(self)


@torch.inference_mode()
def explain_box(
    model: Model, encoding: Encoding, box: Any, spellings: Spellings, change: Intervention
) -> Explanation:
    """Explain the caption of one box, as a (1, 4) array in the photo's pixels, under `change`."""
    detections, decoder = encoding.detect(model.finder), model.decoder
    subjects = model.locate(detections, [encoding.from_photo(box)], spellings)
    captioned = model.describe(detections, subjects, spellings, change)
    output, attributes = captioned.decoded, {}
    for index, (name, stage) in enumerate(zip(decoder.stage_names, decoder.stages, strict=True)):
        if (head := stage.attributes) and not head.pools_over_words:  # else they would repeat the caption
            probabilities = head(output.fused[:, :, index], output.step_mask)[0].sigmoid()
            attributes[name] = _get_likeliest(probabilities, head.names, ATTRIBUTE_COUNT)
    coefficients = {
        name: {key: float(value) for key, value in stage.items()}
        for name, stage in zip(decoder.stage_names, output.coefficients, strict=True)
    }
    word_changes = Rows[WordChange]()
    if change != NO_INTERVENTION:
        original = model.describe(detections, subjects, spellings)
        unchanged = _compute_log_probabilities(model, original, original.decoded.fused)
        before, after = (
            _gather_chosen(log_probabilities[0], original).exp().tolist()
            for log_probabilities in (unchanged, _read_caption(model, detections, original, [change]))
        )
        word_changes.extend(row for row in map(WordChange, original.words[0], before, after) if row.text)
    return Explanation(
        captioned.captions[0],
        captioned.labels[0],
        tuple(box[0].tolist()),
        _list_names(model, captioned),
        _list_neighbours(model, encoding, output),
        coefficients,
        _list_words(model, detections, captioned, change),
        attributes,
        word_changes,
    )


def _list_names(model: Model, captioned: CaptionedTargets) -> dict[str, float]:
    head, taxonomy = model.detector.head, model.detector.taxonomy
    if not head.nouns:
        return {}
    probabilities = model.finder.namer.compute_probabilities(captioned.subjects.targets.features)[0]
    values, indices = probabilities.topk(min(3 * NAME_COUNT, len(probabilities)))
    names: dict[str, float] = {}
    for index, value in zip(indices.tolist(), values.tolist(), strict=True):
        if taxonomy.nouns[index] not in taxonomy.unspoken and len(names) < NAME_COUNT:
            names.setdefault(taxonomy.get_label(index), value)
    return names


def _list_neighbours(model: Model, encoding: Encoding, output: DecoderOutput) -> Rows[Neighbour]:
    if not (graph := output.graph):
        return Rows()
    detections, valid_mask = encoding.detect(model.finder), graph.valid_mask[0]
    context, indices = detections.get_context(model.decoder.settings.context), graph.neighbours[0, valid_mask]
    ids, known = indices.tolist(), detections.context_captions.setdefault(model.decoder, {})
    if missing := [index for index in ids if index not in known]:
        boxes, mask, features = (part[:, missing] for part in context[:3])
        captioned = model.describe(detections, model.name_boxes(detections, boxes, mask, {}, features))
        known.update(zip(missing, zip(captioned.captions, captioned.labels, strict=True), strict=True))
    photo_boxes = map(tuple, encoding.to_photo(context.boxes[0, indices].cpu().numpy()).tolist())
    rows = zip(
        ids,
        photo_boxes,
        graph.ious[0, valid_mask].tolist(),
        graph.weights[0, valid_mask].tolist(),
        strict=True,
    )
    neighbours = (Neighbour(*row, *known[row[0]]) for row in rows)
    return Rows(sorted(neighbours, key=lambda neighbour: -neighbour.weight))


def _read_caption(
    model: Model, detections: DetectorOutput, captioned: CaptionedTargets, changes: Sequence[Intervention]
) -> Tensor:
    """(changes, words, V): the log-probabilities that each word of one caption is chosen from.

    The `changes` run as one batch, so they must have the same coefficients.
    """
    inputs = model.get_decoder_inputs(detections, captioned.subjects.targets)
    cues = torch.cat([model.decoder.compute_cues(*inputs, change)[0] for change in changes], dim=1)
    tokens = captioned.decoded.tokens.expand(len(changes), -1)
    return _compute_log_probabilities(model, captioned, model.decoder.unroll(cues, tokens, changes[0])[1])


def _compute_log_probabilities(model: Model, captioned: CaptionedTargets, fused: Tensor) -> Tensor:
    """(N, words, V), from the `fused` outputs of N passes over the first caption."""
    length, rules = len(captioned.words[0]), model.generator.rules
    logits = model.decoder.compute_logits(fused[:, :length, -1])
    tokens = captioned.decoded.tokens.expand(len(fused), -1)
    steps = [rules.mask_logits(logits[:, step], tokens[:, :step]) for step in range(length)]
    return torch.stack(steps, dim=1).log_softmax(dim=-1)


def _gather_chosen(values: Tensor, captioned: CaptionedTargets) -> Tensor:
    return values.gather(1, captioned.decoded.tokens[0, : len(values), None])[:, 0]


def _list_words(
    model: Model, detections: DetectorOutput, captioned: CaptionedTargets, change: Intervention
) -> Rows[Word]:
    decoder, output, length = model.decoder, captioned.decoded, len(captioned.words[0])
    slots = {SINGULAR_SLOT: captioned.labels[0], PLURAL_SLOT: f"{captioned.labels[0]} (plural)"}
    spellings, tokens = [slots.get(word, word) for word in model.vocabulary.words], output.tokens[0, :length]
    (log_probabilities,) = _compute_log_probabilities(model, captioned, output.fused)
    cues = decoder.settings.cues
    ablated = _read_caption(model, detections, captioned, [replace(change, ablated_cue=cue) for cue in cues])
    falls = {
        str(cue): _gather_chosen(log_probabilities - values, captioned)
        for cue, values in zip(cues, ablated, strict=True)
    }
    logits = decoder.compute_logits(output.fused[0, :length, -1])
    centred = _gather_chosen(logits, captioned) - logits.mean(dim=1)

    fusion, contributions = decoder.stages[-1].fusion, {}
    if fusion.is_additive:
        terms = fusion.compute_terms(output.branches[0, :length].transpose(0, 1), output.coefficients[-1])
        directions = OUTPUT_SCALE * (decoder.word_vectors[tokens] - decoder.word_vectors.mean(dim=0))
        contributions = dict(zip(fusion.cues, (terms * directions).sum(dim=-1), strict=True))
        contributions["bias"] = decoder.word_bias[tokens] - decoder.word_bias.mean()

    def get_step(step: int, series: Mapping[str, Tensor]) -> dict[str, float]:
        return {name: float(values[step]) for name, values in series.items()}

    words = Rows[Word]()
    for step, (token, text) in enumerate(zip(tokens.tolist(), captioned.words[0], strict=True)):
        probabilities = log_probabilities[step].exp()
        probability, probabilities[token] = float(probabilities[token]), 0
        runners_up = _get_likeliest(probabilities, spellings, RUNNER_UP_COUNT)
        if text:
            parts = get_step(step, contributions), get_step(step, falls)
            words.append(Word(text, probability, runners_up, float(centred[step]), *parts))
    return words


def _get_likeliest(probabilities: Tensor, names: Sequence[str], count: int) -> dict[str, float]:
    values, indices = probabilities.topk(min(count, len(names)))
    return {names[index]: value for index, value in zip(indices.tolist(), values.tolist(), strict=True)}
