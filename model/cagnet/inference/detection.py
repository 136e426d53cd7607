"""From backbone features to candidate regions, and the context that captions draw on.

Training and inference both detect here, so a decoder meets the same graph in each.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from torchvision.ops import box_area, box_iou

from cagnet.inference.naming import Namer, Names
from cagnet.inference.selection import DUPLICATE_OVERLAP
from cagnet.network.backbone import BackboneOutput
from cagnet.network.boxes import clip_boxes, compute_intersections, compute_nms_mask, gather_kept_indices
from cagnet.network.context import ContextFeatures
from cagnet.network.decoder import Decoder
from cagnet.network.detector import Detector
from cagnet.network.proposals import BoxPredictions
from cagnet.network.region_head import FeatureMaps
from cagnet.runtime.compiled import CompiledFunction
from cagnet.runtime.cuda_graph import CudaGraphFunction
from cagnet.runtime.devices import autocast_on_cpu
from cagnet.settings import ContextSettings

# For each tile: the best proposals are refined, and NMS at the IoU leaves at most this many of those boxes,
# which are then pooled and named.
REFINED_COUNT = 150
CANDIDATE_IOU, CANDIDATE_COUNT = 0.6, 64
# Likewise, the distinct regions among those, which are the nodes of the context graph.
DISTINCT_IOU, DISTINCT_COUNT, MIN_DISTINCT_SCORE = 0.3, 20, 0.05
STABILITY_EXPONENT = 1.5


@dataclass(frozen=True, eq=False)
class DetectorOutput:
    """A batch of photos, encoded once. Any number of boxes and variants can then be captioned."""

    detector: Detector
    maps: FeatureMaps
    anchors: BoxPredictions
    candidates: ContextFeatures  # refined proposals, pooled again, best first
    names: Names  # (B, C): of the candidates, scored with their stability
    noun_probabilities: Tensor  # (B, C, nouns)
    distinct_mask: Tensor  # (B, C), over the candidates
    sources: Sequence[Tensor | Path] = ()  # each photo's `Encoding.source`
    # For one photo: each decoder's caption and label of the context boxes that it has explained, by index.
    context_captions: dict[Decoder, dict[int, tuple[str, str]]] = field(default_factory=dict)

    @cached_property
    def proposals(self) -> ContextFeatures:
        """The nodes of the paper's literal context graph."""
        detector, maps = self.detector, self.maps
        with autocast_on_cpu(maps.sizes.device):
            selected = detector.proposals.select_proposals(
                self.anchors, maps.sizes, detector.settings.proposal_overlap, maps.tile_count
            )
            return detector.pool_context(maps, *selected)

    def get_boxes(self, settings: ContextSettings) -> ContextFeatures:
        """The boxes that a context graph of these settings is built among."""
        return self.proposals if settings.candidates == "proposals" else self.candidates

    def get_context(self, settings: ContextSettings) -> ContextFeatures:
        """The same, with only those valid that may be neighbours."""
        boxes = self.get_boxes(settings)
        return boxes._replace(valid_mask=self.distinct_mask) if boxes is self.candidates else boxes


# The tensors of a `DetectorOutput`, in the order of its fields.
type DetectedTensors = tuple[FeatureMaps, BoxPredictions, ContextFeatures, Names, Tensor, Tensor]


class RefinedProposals(NamedTuple):
    boxes: Tensor  # (B, P, 4)
    valid_mask: Tensor  # (B, P)
    features: Tensor  # (B, P, D): of the proposals before refinement, without name embeddings


class RegionFinder:
    def __init__(
        self, detector: Detector, *, use_cuda_graph: bool = False, compiled: CompiledFunction | None = None
    ) -> None:
        """`use_cuda_graph` is for a frozen detector on CUDA, whose untiled inputs have one size.

        `compiled` is `Detector.run_first_stage` for the float16 features of one tile.
        """
        self.detector, self.compiled = detector, compiled
        self.namer = Namer(detector.head, detector.taxonomy)
        self.cuda_graph = CudaGraphFunction(self._compute_detections, max_rows=1) if use_cuda_graph else None

    def find(self, encoded: BackboneOutput, sizes: Tensor) -> DetectorOutput:
        """The detections for inputs of (B, 2) width and height."""
        cuda_graph = self.cuda_graph if encoded.class_tokens.shape[-2:] == (1, 1) else None
        return DetectorOutput(self.detector, *(cuda_graph or self._compute_detections)(encoded, sizes))

    def select_candidates(self, maps: FeatureMaps, anchors: BoxPredictions) -> DetectorOutput:
        """The detections for the output of the detector's first stage."""
        return DetectorOutput(self.detector, *self._run_second_stage(maps, anchors))

    def _compute_detections(self, encoded: BackboneOutput, sizes: Tensor) -> DetectedTensors:
        features, outputs = encoded.features.permute(0, 2, 3, 1), tuple[Tensor, ...]()
        # Before any conversion: after a parallel torch operator, its threads spin and slow OpenVINO's.
        if self.compiled and features.dtype == torch.half and features.shape[1:3] == self.detector.tile_shape:
            outputs = self.compiled(features)
        with autocast_on_cpu(sizes.device):
            maps, anchors = self.detector(BackboneOutput(*map(Tensor.float, encoded)), sizes, outputs)
        return self._run_second_stage(maps, anchors)

    def _run_second_stage(self, maps: FeatureMaps, anchors: BoxPredictions) -> DetectedTensors:
        overlap, tile_count = self.detector.settings.proposal_overlap, maps.tile_count
        with torch.no_grad():
            refined = self.refine_proposals(maps, anchors, overlap, REFINED_COUNT * tile_count)
            scores = self.namer.compute_objectness(refined.features)[..., -1]
        indices, valid_mask = select_best(
            refined.boxes, scores, refined.valid_mask, CANDIDATE_IOU, CANDIDATE_COUNT * tile_count
        )
        boxes = refined.boxes.take_along_dim(indices[..., None], dim=1)
        # In full precision, as input boxes are, so that a detected box gets the same caption as one.
        candidates = self.detector.pool_context(maps, boxes, valid_mask)
        with torch.no_grad():
            probabilities = self.namer.compute_probabilities(candidates.features)
            names = self.namer.name(candidates.features, probabilities=probabilities)
            names = names.scale_scores(self.compute_stability(candidates.features, boxes))
        distinct_mask = compute_nms_mask(boxes, DISTINCT_IOU) & valid_mask
        distinct_mask &= ~self._find_fragments(boxes, names, distinct_mask)
        distinct_mask &= distinct_mask.cumsum(dim=1) <= DISTINCT_COUNT * tile_count
        return maps, anchors, candidates, names, probabilities, distinct_mask

    def _find_fragments(self, boxes: Tensor, names: Names, distinct_mask: Tensor) -> Tensor:
        """(B, C): true for a candidate with a low score, or on a better distinct one of a compatible name."""
        if not (table := self.detector.head.nouns):
            return torch.zeros_like(distinct_mask)
        areas, scores = box_area(boxes), names.scores
        is_hyponym = table.get_subtree_mask(names.nouns).take_along_dim(names.nouns[:, None], dim=2)
        containment = compute_intersections(boxes) / areas[:, None].minimum(areas[..., None])
        covers = (is_hyponym | is_hyponym.mT) & (containment > DUPLICATE_OVERLAP) & distinct_mask[..., None]
        is_covered = (covers & (scores[..., None] > scores[:, None])).any(dim=1)
        return is_covered | (scores < MIN_DISTINCT_SCORE)

    def compute_stability(self, features: Tensor, boxes: Tensor) -> Tensor:
        """A factor for the scores of (..., 4) boxes, from the IoU of each with its own refinement.

        Objectness rates the box that the head would regress to, and a candidate is not regressed again.
        """
        refined = self.detector.head(features, boxes).decode_boxes()
        return box_iou(boxes[..., None, :], refined[..., None, :])[..., 0, 0] ** STABILITY_EXPONENT

    def refine_proposals(
        self, maps: FeatureMaps, anchors: BoxPredictions, overlap: float, limit: int | None = None
    ) -> RefinedProposals:
        """Refine the best `limit` of the proposals that NMS at `overlap` leaves."""
        head = self.detector.head
        with autocast_on_cpu(maps.sizes.device):
            selected = self.detector.proposals.select_proposals(anchors, maps.sizes, overlap, maps.tile_count)
            proposals, valid_mask = (part[:, :limit] for part in selected)
            features = head.pool_features(maps, proposals)
        boxes = clip_boxes(head(features, proposals).decode_boxes(), maps.sizes[:, None])
        return RefinedProposals(boxes, valid_mask, features)


def select_best(
    boxes: Tensor, scores: Tensor, valid_mask: Tensor, overlap: float, limit: int | None
) -> tuple[Tensor, Tensor]:
    """NMS of (B, N, 4) boxes: the (B, K) indices of those kept, best first and padded, and their mask."""
    order = scores.masked_fill(~valid_mask, -1).argsort(descending=True, stable=True)
    kept = compute_nms_mask(boxes.take_along_dim(order[..., None], dim=1), overlap) & valid_mask.gather(
        1, order
    )
    positions, kept_mask = gather_kept_indices(kept, limit)
    return order.gather(1, positions), kept_mask
