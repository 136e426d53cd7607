"""From encoded photos to captioned regions, a batch at a time: detect, name, select, decode."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from cagnet.inference.crops import CropEncoder
from cagnet.inference.detection import DetectorOutput, RegionFinder, select_best
from cagnet.inference.encoding import Encoding, get_detections
from cagnet.inference.greedy_decoding import GreedyDecoder
from cagnet.inference.naming import Names
from cagnet.inference.selection import Candidate, Selection
from cagnet.language.taxonomy import load_builtin_taxonomy
from cagnet.language.templates import fill_template, get_subject_text
from cagnet.language.tokens import COLOURS
from cagnet.language.vocabulary import Vocabulary
from cagnet.network.backbone import Backbone
from cagnet.network.boxes import apply_offsets, clip_boxes
from cagnet.network.context import ContextFeatures, Targets
from cagnet.network.decoder import NO_INTERVENTION, Decoder, DecoderOutput, Intervention
from cagnet.network.detector import Detector
from cagnet.regions import Regions

PAPER_PROPOSAL_IOU = 0.7
# After its subject, a caption names only what some region of the photo would score this much as.
MIN_GROUNDING_SCORE = 0.35

type Spellings = Mapping[int, str]  # from `Namer.resolve_names`; empty permits every noun


class NamedTargets(NamedTuple):
    targets: Targets
    names: Names

    def take(self, rows: list[int]) -> "NamedTargets":
        indices = self.targets.batch_indices.new_tensor(rows)
        return NamedTargets(
            Targets(*(part[indices] for part in self.targets)), Names(*(part[indices] for part in self.names))
        )


class CaptionedTargets(NamedTuple):
    """Captions, and the forward pass that made them."""

    subjects: NamedTargets
    decoded: DecoderOutput
    words: list[list[str]]  # what is shown for each token: a name for the slot, "" for a dropped article
    labels: list[str]

    @property
    def captions(self) -> list[str]:
        return [" ".join(filter(None, words)) for words in self.words]


class CaptionBatch(NamedTuple):
    regions: list[Regions]  # for each photo
    captioned: CaptionedTargets  # of the whole batch, photo after photo


@dataclass(frozen=True)
class Model:
    """One variant: a detector, which others may share, and a decoder."""

    name: str
    finder: RegionFinder
    generator: GreedyDecoder
    vocabulary: Vocabulary
    backbone: Backbone

    @property
    def detector(self) -> Detector:
        return self.finder.detector

    @property
    def decoder(self) -> Decoder:
        return self.generator.decoder

    @cached_property
    def crop_encoder(self) -> CropEncoder | None:
        crop_size = self.decoder.settings.crop_size
        return CropEncoder(self.backbone, self.detector.head, crop_size) if crop_size else None

    def get_decoder_inputs(
        self, detections: DetectorOutput, targets: Targets
    ) -> tuple[Targets, ContextFeatures]:
        if not (crops := self.crop_encoder):
            return targets, detections.get_context(self.decoder.settings.context)
        features = crops.encode_boxes(detections.sources, targets.batch_indices, targets.boxes)
        return targets._replace(features=features), crops.encode_context(detections)

    @torch.inference_mode()
    def caption(
        self,
        encodings: Sequence[Encoding],
        selection: Selection | Sequence[np.ndarray],
        names: Sequence[str] = (),
    ) -> CaptionBatch:
        """Caption the detected regions of photos of one size, or the (N, 4) input boxes of each."""
        detections, spellings = get_detections(encodings, self.finder), self.finder.namer.resolve_names(names)
        if isinstance(selection, Selection):
            subjects = self.detect(
                detections, selection, spellings, [encoding.blank for encoding in encodings]
            )
        else:
            subjects = self.locate(
                detections, list(map(Encoding.from_photo, encodings, selection)), spellings
            )
        captioned = self.describe(detections, subjects, spellings)
        batch_indices, boxes, scores = (
            part.cpu().numpy() for part in (*subjects.targets[:2], subjects.names.scores)
        )
        captions, regions = captioned.captions, []
        for photo, encoding in enumerate(encodings):
            rows = slice(*batch_indices.searchsorted([photo, photo + 1]))
            photo_boxes = (
                encoding.to_photo(boxes[rows]) if isinstance(selection, Selection) else selection[photo]
            )
            size, labels = (encoding.width, encoding.height), captioned.labels[rows]
            regions.append(Regions(photo_boxes, scores[rows], captions[rows], *size, self.name, labels))
        return CaptionBatch(regions, captioned)

    def caption_scales(
        self, encodings: Sequence[Encoding], selection: Selection, names: Sequence[str]
    ) -> Regions:
        """The regions of one photo at several magnifications, selected together."""
        results = [self.caption([encoding], replace(selection, top=None), names) for encoding in encodings]
        parts = [result.regions[0] for result in results]
        merged = replace(
            parts[0],
            boxes=np.concatenate([part.boxes for part in parts]),
            scores=np.concatenate([part.scores for part in parts]),
            captions=[caption for part in parts for caption in part.captions],
            labels=[label for part in parts for label in part.labels],
        )
        candidates = [
            candidate._replace(box=region.box)
            for (regions,), captioned in results
            for region, candidate in zip(
                regions, self._list_candidates(captioned.subjects, captioned), strict=True
            )
        ]
        return merged[np.array(selection.choose(candidates), dtype=int)]

    def detect(
        self, detections: DetectorOutput, selection: Selection, spellings: Spellings, is_blank: Sequence[bool]
    ) -> NamedTargets:
        """The regions that `selection` keeps, best first in each photo."""
        if selection.paper_protocol:
            return self._detect_as_published(detections, selection, spellings)
        subjects, captioned = self.name_candidates(detections, spellings)
        candidates, valid_mask = self._list_candidates(subjects, captioned), detections.candidates.valid_mask
        rows, start = list[int](), 0
        for count, blank in zip(valid_mask.sum(dim=1).tolist(), is_blank, strict=True):
            if not (blank and selection.threshold):
                rows += [start + index for index in selection.choose(candidates[start : start + count])]
            start += count
        return subjects.take(rows)

    def name_candidates(
        self, detections: DetectorOutput, spellings: Spellings
    ) -> tuple[NamedTargets, CaptionedTargets | None]:
        """A decoder without a slot chooses its own subjects, so its candidates are captioned first."""
        boxes, valid_mask, features, _ = detections.candidates
        if self.decoder.settings.named and not (self.decoder.location or spellings):
            indices = valid_mask.nonzero(as_tuple=True)
            names = Names(*(part[indices] for part in detections.names))
            return self._create_targets(indices[0], boxes[indices], features[indices], names), None
        if self.decoder.location:
            boxes = self._relocate(detections, boxes, valid_mask)
            features = self.detector.head.pool(detections.maps, boxes)
        subjects = self.name_boxes(detections, boxes, valid_mask, spellings, features)
        (targets, names), captioned = subjects, None
        if not (self.decoder.settings.named or spellings):
            captioned = self.describe(detections, subjects)
            names = self.finder.namer.name(targets.features, subjects=captioned.labels)
        stability = self.finder.compute_stability(targets.features, targets.boxes)
        return NamedTargets(targets, names.scale_scores(stability)), captioned

    def _list_candidates(self, subjects: NamedTargets, captioned: CaptionedTargets | None) -> list[Candidate]:
        (targets, names), taxonomy = subjects, self.detector.taxonomy
        if captioned and not self.decoder.settings.named:
            lineages: list[tuple[Hashable, ...]] = [(label,) for label in captioned.labels]
        else:
            lineages = [taxonomy.lineages[noun] for noun in names.nouns.tolist()]
        rows = torch.column_stack([targets.boxes, names.scores, names.objectness]).tolist()
        return [
            Candidate(row[:4], row[4], row[5], lineage) for row, lineage in zip(rows, lineages, strict=True)
        ]

    def _detect_as_published(
        self, detections: DetectorOutput, selection: Selection, spellings: Spellings
    ) -> NamedTargets:
        boxes, valid_mask, features = self.finder.refine_proposals(
            detections.maps, detections.anchors, PAPER_PROPOSAL_IOU
        )
        scores = self.finder.namer.compute_protocol_scores(features)
        if self.decoder.location:
            boxes = self._relocate(detections, boxes, valid_mask)
        indices, valid_mask = select_best(boxes, scores, valid_mask, selection.overlap, selection.top)
        boxes = boxes.take_along_dim(indices[..., None], dim=1)
        targets, names = self.name_boxes(detections, boxes, valid_mask, spellings)
        return NamedTargets(targets, names._replace(scores=scores.gather(1, indices)[valid_mask]))

    def _relocate(self, detections: DetectorOutput, boxes: Tensor, valid_mask: Tensor) -> Tensor:
        """T-LSTM's boxes, which depend on their captions."""
        targets, _ = self.name_boxes(detections, boxes, valid_mask, {})
        decoded = self.generator(*self.get_decoder_inputs(detections, targets))
        moved = apply_offsets(self.decoder.compute_offsets(targets, decoded), targets.boxes)
        return boxes.index_put((valid_mask,), clip_boxes(moved, detections.maps.sizes[targets.batch_indices]))

    def locate(self, detections: DetectorOutput, boxes: list[Tensor], spellings: Spellings) -> NamedTargets:
        """From each photo's (N, 4) input boxes in the network's frame. Their score is their objectness."""
        padded = pad_sequence(boxes, batch_first=True, padding_value=torch.nan).to(
            detections.maps.sizes.device
        )
        clipped = clip_boxes(padded.nan_to_num(), detections.maps.sizes[:, None])
        targets, names = self.name_boxes(detections, clipped, ~padded[..., 0].isnan(), spellings)
        scores = self.finder.namer.compute_protocol_scores(targets.features)
        return NamedTargets(targets, names._replace(scores=scores))

    def name_boxes(
        self,
        detections: DetectorOutput,
        boxes: Tensor,
        valid_mask: Tensor,
        spellings: Spellings,
        features: Tensor | None = None,
    ) -> NamedTargets:
        """Name the valid ones of (B, R, 4) boxes, pooling them unless their `features` are known."""
        indices = valid_mask.nonzero(as_tuple=True)
        features = self.detector.head.pool(detections.maps, boxes) if features is None else features
        names = self.finder.namer.name(features[indices], list(spellings))
        return self._create_targets(indices[0], boxes[indices], features[indices], names)

    def _create_targets(
        self, batch_indices: Tensor, boxes: Tensor, features: Tensor, names: Names
    ) -> NamedTargets:
        is_named = self.decoder.settings.named
        embedded = self.finder.namer.embed_names(names.nouns) if is_named else features[:, :0]
        return NamedTargets(Targets(batch_indices, boxes, features, embedded), names)

    def describe(
        self,
        detections: DetectorOutput,
        subjects: NamedTargets,
        spellings: Spellings | None = None,
        change: Intervention = NO_INTERVENTION,
    ) -> CaptionedTargets:
        inputs, taxonomy = self.get_decoder_inputs(detections, subjects.targets), self.detector.taxonomy
        decoded = self.generator(*inputs, change, self._find_ungrounded_words(detections))
        words, nouns = (
            list(map(self.vocabulary.decode, decoded.tokens.tolist())),
            subjects.names.nouns.tolist(),
        )
        if not (self.decoder.settings.named or spellings):
            labels = [get_subject_text(" ".join(caption), load_builtin_taxonomy()) for caption in words]
            return CaptionedTargets(subjects, decoded, words, labels)
        labels = [(spellings or {}).get(noun) or taxonomy.get_label(noun) for noun in nouns]
        filled = [
            fill_template(template, noun, taxonomy, label)
            for template, noun, label in zip(words, nouns, labels, strict=True)
        ]
        return CaptionedTargets(subjects, decoded, filled, labels)

    def _find_ungrounded_words(self, detections: DetectorOutput) -> Tensor | None:
        """(B, V): true for each word that names something which no candidate region shows."""
        if not self.decoder.settings.named:
            return None
        tokens, nouns = self._noun_tokens
        scores = self.finder.namer.score_nouns(
            detections.candidates.features, detections.noun_probabilities, nouns
        )
        evidence = (scores * detections.candidates.valid_mask[..., None]).amax(dim=1)
        ungrounded = evidence.new_zeros(len(evidence), len(self.vocabulary.words), dtype=torch.bool)
        return ungrounded.index_copy(1, tokens, evidence < MIN_GROUNDING_SCORE)

    @cached_property
    def _noun_tokens(self) -> Tensor:
        """(2, K): the tokens that spell an exhaustively boxed noun, and those nouns.

        Other nouns, such as clothes, often have no candidate region although the photo shows them.
        """
        taxonomy = self.detector.taxonomy
        pairs = [
            (token, form.noun)
            for token, word in enumerate(self.vocabulary.words)
            if (form := taxonomy.forms.get(word))
            and taxonomy.nouns[form.noun] in taxonomy.score_heads
            and word not in COLOURS
        ]
        return torch.tensor(pairs, dtype=torch.long, device=self.decoder.word_bias.device).view(-1, 2).T
