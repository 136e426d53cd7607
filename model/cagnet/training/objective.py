"""One batch to its loss terms, and the papers' weighted total."""

from contextlib import nullcontext
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torchvision.ops import box_iou

from cagnet.data.dataset import Batch
from cagnet.inference.detection import CANDIDATE_COUNT, RegionFinder
from cagnet.labelling.teacher import LOGIT_SCALE, Teacher
from cagnet.network import losses
from cagnet.network.backbone import Backbone, BackboneOutput
from cagnet.network.boxes import get_extents
from cagnet.network.context import ContextFeatures, Targets
from cagnet.network.decoder import Decoder
from cagnet.network.detector import Detector
from cagnet.network.proposals import BoxPredictions
from cagnet.settings import Recipe
from cagnet.storage.cache import Entry
from cagnet.training.name_inputs import DETECTED_COUNT

# A detected box with this IoU may be substituted for a true one, since inference has detected boxes only.
MIN_SUBSTITUTE_IOU = 0.6
# A proposal's probability of training the second stage is proportional to 1 / (its rank + this).
RANK_OFFSET = 20
# Where a missing box is not background, only the boxes that overlap a true one this much train a score.
NEAR_TRUTH_IOU = 0.2
# Subtracted from the teacher's logits of whole scenes, for a box under this fraction of the photo.
SCENE_NOUN_PENALTY, MIN_SCENE_AREA = 6.0, 0.5
# Cached features cannot be augmented, so the name head reads them through dropout.
INPUT_DROPOUT = 0.15

type Terms = dict[str, Tensor]


class RegionInputs(NamedTuple):
    """What the decoder trains on."""

    detected: ContextFeatures  # the possible substitutes for the true boxes
    context_mask: Tensor  # (B, P): those of them that may be neighbours
    true_features: Tensor  # (B, G, D)


class Objective(nn.Module):
    """The network with its losses. A frozen module's outputs come from the cache."""

    def __init__(
        self,
        recipe: Recipe,
        backbone: Backbone,
        detector: Detector,
        decoder: Decoder,
        set_count: int,
        teacher: Teacher | None = None,
        frozen_head_count: int = 0,
    ) -> None:
        """Under `training.freeze_detector`, the first `frozen_head_count` score heads are frozen too."""
        super().__init__()
        self.frozen_head_count = frozen_head_count
        self.recipe, self.set_count, self.teacher = recipe, set_count, teacher
        self.backbone, self.detector, self.decoder = backbone, detector, decoder
        self.detector_frozen = recipe.training.trains_decoder_only
        detector.requires_grad_(not (self.detector_frozen or recipe.training.freeze_detector))
        if recipe.training.freeze_detector and not self.detector_frozen:
            head = detector.head
            nn.ModuleList(filter(None, (head.name_encoder, head.nouns, head.score))).requires_grad_()

    @cached_property
    def finder(self) -> RegionFinder:
        """Built on first use, when the detector is on its device."""
        return RegionFinder(self.detector)

    @cached_property
    def teacher_table(self) -> Tensor:
        assert self.teacher
        return LOGIT_SCALE * self.teacher.embed_nouns(self.detector.taxonomy).to(self.backbone.device)

    @cached_property
    def scene_noun_mask(self) -> Tensor:
        taxonomy = self.detector.taxonomy
        scene_nouns = {taxonomy.indices[noun] for noun in taxonomy.places}
        mask = [not scene_nouns.isdisjoint(lineage) for lineage in taxonomy.lineages]
        return torch.tensor(mask, device=self.backbone.device)

    @property
    def noise_size(self) -> int:
        """The maximum count of boxes that are sampled from for one photo."""
        uses_regions = self.decoder.settings.context.candidates == "regions"
        return max(self.recipe.detector.proposals, CANDIDATE_COUNT * uses_regions)

    def get_trainable_modules(self) -> nn.ModuleDict:
        """The modules that the optimizer updates."""
        modules = self.backbone.get_stored_modules() if self.backbone.is_trainable else {}
        modules |= {} if self.detector_frozen else {"detector": self.detector}
        return nn.ModuleDict(modules | {"decoder": self.decoder})

    def forward(self, batch: Batch) -> Terms:
        """Each loss term, as a mean over the batch's photos, and `loss`, their weighted total."""
        terms: Terms = {}
        if self.detector_frozen:
            regions = self._get_frozen_regions(batch)
        elif self.recipe.training.freeze_detector:
            terms, regions = self._compute_head_losses(batch)
        else:
            terms, regions = self._compute_detection_losses(batch)
        terms = {
            name: term.mean() for name, term in (terms | self._compute_caption_losses(batch, regions)).items()
        }
        # A term's name ends in that of its weight.
        total = sum(getattr(self.recipe.loss, name.split("_")[-1]) * term for name, term in terms.items())
        return {"loss": torch.as_tensor(total), **terms}

    def _encode_inputs(self, inputs: Entry) -> BackboneOutput:
        """From pixels or from cached features."""
        if "features" in inputs:
            return BackboneOutput(
                inputs["features"].float().permute(0, 3, 1, 2), inputs["class_tokens"].float()
            )
        # A frozen backbone runs as it does in captioning.
        with (
            nullcontext()
            if self.backbone.is_trainable
            else torch.autocast(self.backbone.device.type, enabled=False)
        ):
            return BackboneOutput(*(part.float() for part in self.backbone(inputs["pixels"])))

    @torch.no_grad()
    def _get_frozen_regions(self, batch: Batch) -> RegionInputs:
        """A frozen detector's outputs for the batch."""
        inputs, context = batch.inputs, self.decoder.settings.context
        if "boxes" in inputs:
            boxes = inputs["boxes"]
            detected = ContextFeatures(
                boxes, boxes[..., 2] > 0, inputs["box_features"], inputs["whole_features"]
            )
            return RegionInputs(detected, inputs["context_mask"], inputs["true_features"])
        detections = self.finder.find(self._encode_inputs(inputs), inputs["size"])
        true_features = self.detector.head.pool(detections.maps, batch.truth.boxes)
        return RegionInputs(
            detections.get_boxes(context), detections.get_context(context).valid_mask, true_features
        )

    def _compute_detection_losses(self, batch: Batch) -> tuple[Terms, RegionInputs]:
        detector, truth, sizes = self.detector, batch.truth, batch.inputs["size"]
        uses_quality_loss = self.recipe.loss.detection == "quality"
        compute_losses = (
            losses.compute_quality_losses if uses_quality_loss else losses.compute_faster_rcnn_losses
        )
        maps, anchors = detector(self._encode_inputs(batch.inputs), sizes)
        terms: Terms = {}
        near_truth = truth.compute_ious(anchors.references).amax(dim=1) >= NEAR_TRUTH_IOU
        loss_mask = (near_truth | ~batch.partly_boxed[:, None])[..., None]
        score, terms["proposal_box"] = compute_losses(anchors, truth, loss_mask, anchors=True)
        # An anchor weighs the same in every photo, however many are left out.
        terms["proposal_score"] = score * loss_mask.float().mean(dim=(1, 2))

        iou_threshold = self.recipe.training.proposal_overlap or detector.settings.proposal_overlap
        proposals, valid_mask = detector.proposals.select_proposals(anchors, sizes, iou_threshold)
        ranks = torch.arange(valid_mask.shape[1], device=valid_mask.device)
        sampling_keys = -batch.region_noise[:, : len(ranks)].log() * (ranks + RANK_OFFSET)
        sampled_indices = sampling_keys.masked_fill(~valid_mask, torch.inf).argsort()[
            :, : self.recipe.training.regions
        ]
        proposals, valid_mask = (
            proposals.take_along_dim(sampled_indices[..., None], dim=1),
            valid_mask.gather(1, sampled_indices),
        )
        sampled = detector.pool_context(maps, proposals, valid_mask)
        true_features = detector.head.pool(maps, truth.boxes)

        features = torch.cat([sampled.features, true_features], dim=1)
        boxes = torch.cat([proposals, truth.boxes], dim=1)
        # True boxes supply positives in the first steps, but would bias an IoU-aware score upwards.
        loss_mask = torch.cat([valid_mask, truth.valid_mask & (not uses_quality_loss)], dim=1)[..., None]
        loss_mask = loss_mask & self._compute_score_head_mask(batch, boxes)
        terms["region_score"], terms["region_box"] = compute_losses(
            detector.head(features, boxes), truth, loss_mask, anchors=False
        )
        if detector.head.nouns:
            image_boxes = torch.cat([torch.zeros_like(sizes), sizes], dim=-1)[:, None]
            terms |= self._compute_name_losses(
                batch,
                torch.cat([features, sampled.global_features[:, None]], dim=1),
                torch.cat([boxes, image_boxes], dim=1),
                torch.cat([valid_mask, truth.valid_mask, torch.ones_like(valid_mask[:, :1])], dim=1),
            )
        context = self.decoder.settings.context
        if not self.decoder.context or context.candidates == "proposals":
            return terms, RegionInputs(sampled, valid_mask, true_features)
        detections = self.finder.select_candidates(maps, anchors)
        return terms, RegionInputs(detections.candidates, detections.distinct_mask, true_features)

    def _compute_head_losses(self, batch: Batch) -> tuple[Terms, RegionInputs]:
        """The losses of the name head and the new score heads, from `NameInputs`."""
        inputs, head, detected = batch.inputs, self.detector.head, slice(1, 1 + DETECTED_COUNT)
        assert head.name_encoder
        boxes, valid_mask = inputs["boxes"], inputs["boxes"][..., 2] > 0
        rows, region_features = valid_mask.nonzero(as_tuple=True), inputs["region_features"].float()
        parts = inputs["patch_features"][rows], inputs["class_token"][rows[0]], region_features[rows]
        embedded = head.name_encoder.embed_pooled(
            *(functional.dropout(part.float(), INPUT_DROPOUT) for part in parts)
        )
        embeddings = region_features.new_zeros(*valid_mask.shape, embedded.shape[1]).index_put(
            rows, embedded.float()
        )
        features = torch.cat([region_features, embeddings], dim=-1)

        logits = head.compute_score_logits(features[:, detected])
        loss_mask = self._compute_score_head_mask(batch, boxes[:, detected]).clone()
        loss_mask[..., : self.frozen_head_count] = False
        unmoved = BoxPredictions(boxes[:, detected], logits, torch.zeros_like(boxes[:, detected]))
        score_loss, _ = losses.compute_quality_losses(unmoved, batch.truth, loss_mask, anchors=False)

        # A true box is twice as likely to be sampled as a detected one.
        keys = torch.rand_like(boxes[..., 0]).masked_fill(~valid_mask, torch.inf)
        keys[:, detected.stop :] /= 2
        sampled = keys.argsort()[:, : self.recipe.training.regions, None]
        terms = self._compute_name_losses(
            batch,
            features.take_along_dim(sampled, dim=1),
            boxes.take_along_dim(sampled, dim=1),
            valid_mask.gather(1, sampled[..., 0]),
            inputs["teacher"].take_along_dim(sampled, dim=1).float(),
        )
        context = ContextFeatures(
            boxes[:, detected], valid_mask[:, detected], features[:, detected], features[:, 0]
        )
        true_features = functional.pad(features[:, detected.stop :], (0, 0, 0, 1))
        return terms | {"region_score": score_loss}, RegionInputs(context, context.valid_mask, true_features)

    def _compute_score_head_mask(self, batch: Batch, boxes: Tensor) -> Tensor:
        """(B, R, score heads): each set trains its own head or, if it has none, every head."""
        settings = self.detector.settings
        set_heads = torch.arange(len(settings.score_weights) - settings.agnostic_score, device=boxes.device)
        head_mask = (set_heads == batch.sources[:, None, None]) | (len(set_heads) != self.set_count)
        head_mask = head_mask.expand(-1, boxes.shape[1], -1)
        if not settings.agnostic_score:
            return head_mask
        return torch.cat(
            [head_mask, batch.truth.compute_ious(boxes).amax(dim=1)[..., None] >= NEAR_TRUTH_IOU], dim=-1
        )

    def _compute_name_losses(
        self,
        batch: Batch,
        features: Tensor,
        boxes: Tensor,
        valid_mask: Tensor,
        embeddings: Tensor | None = None,
    ) -> Terms:
        """`embeddings` are the teacher's, if they were cached; zeros stand for none."""
        head, teacher_logits = self.detector.head, None
        teacher_mask = None if embeddings is None else embeddings.flatten(1).any(dim=1)
        assert head.nouns
        logits = head.nouns(head.get_embeddings(features))
        if self.teacher:
            normalized = boxes / batch.inputs["size"].repeat(1, 2)[:, None]
            if embeddings is None:
                embeddings = self.teacher.embed_boxes(
                    self.teacher.encode_pixels(batch.inputs["pixels"]), normalized
                )
            with torch.autocast(boxes.device.type, enabled=False):
                teacher_logits = (embeddings - self.teacher.offset) @ self.teacher_table.T
            # The teacher's patches attend to the whole photo, so it labels any part of a kitchen a kitchen.
            is_small = get_extents(normalized).prod(dim=-1, keepdim=True) < MIN_SCENE_AREA
            teacher_logits = teacher_logits - SCENE_NOUN_PENALTY * (is_small & self.scene_noun_mask)
        return losses.compute_name_losses(
            head.nouns,
            logits,
            boxes,
            valid_mask,
            batch.truth,
            batch.absent_nouns,
            teacher_logits,
            teacher_mask,
        )

    def _compute_caption_losses(self, batch: Batch, regions: RegionInputs) -> Terms:
        batch_indices, batch_size, decoder = batch.batch_indices, len(batch.weights), self.decoder
        detected, true_boxes = regions.detected, batch.truth.boxes[batch_indices, batch.truth_indices]
        match_mask = box_iou(true_boxes[:, None], detected.boxes[batch_indices])[:, 0] >= MIN_SUBSTITUTE_IOU
        match_mask, noise = match_mask & detected.valid_mask[batch_indices], batch.caption_noise
        substitutes = (noise[:, 1 : 1 + match_mask.shape[1]] * match_mask).argmax(dim=1)
        use_substitute = (match_mask.any(dim=1) & (noise[:, 0] < 2 / 3))[:, None]
        true_features = regions.true_features[batch_indices, batch.truth_indices]
        features = torch.where(
            use_substitute, detected.features[batch_indices, substitutes], true_features
        ).float()
        names = features[:, :0]
        if decoder.settings.named and self.recipe.training.start == "variant":
            names = self.finder.namer.embed_names(batch.subjects)  # in the style that captioning will ask for
        elif decoder.settings.named and (table := self.detector.head.nouns):
            names = table.embed_names(batch.subjects, batch.human_style[batch_indices])
        targets = Targets(
            batch_indices,
            torch.where(use_substitute, detected.boxes[batch_indices, substitutes], true_boxes),
            features,
            names,
        )
        decoded = decoder(targets, detected._replace(valid_mask=regions.context_mask), batch.tokens)
        terms = {"sentence": losses.compute_sentence_loss(decoder, decoded, batch_indices, batch_size)}
        for stage, term in zip(
            decoder.stage_names,
            losses.compute_attribute_losses(decoder, decoded, batch_indices, batch_size),
            strict=False,
        ):
            terms[f"{stage}_attribute"] = term
        if decoder.location:
            errors = losses.compute_offset_errors(
                decoder.compute_offsets(targets, decoded), targets.boxes, true_boxes
            )
            terms["caption_box"] = losses.average_per_photo(errors, batch_indices, batch_size)
        return {name: batch.weights * term for name, term in terms.items()}
