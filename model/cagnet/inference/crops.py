"""Region features that have seen only their own box, for the `aperture` study.

A transformer's pooled feature has already attended to the whole photo, which hides what context adds.
"""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional
from torchvision.ops import roi_align

from cagnet.inference.detection import DetectorOutput
from cagnet.inference.encoding import ModelInput
from cagnet.io.files import compute_digest
from cagnet.network.backbone import Backbone
from cagnet.network.context import ContextFeatures
from cagnet.network.region_head import RegionHead
from cagnet.storage.cache import Cache, hash_file

# Each crop costs a pass of the backbone, so only this many of the best distinct regions are context.
CONTEXT_COUNT = 8


class CropEncoder:
    def __init__(self, backbone: Backbone, head: RegionHead, crop_size: int) -> None:
        self.backbone, self.head, self.crop_size = backbone, head, crop_size
        self.cache = Cache("crops", backbone.compute_fingerprint(), str(crop_size))

    def encode_boxes(self, sources: Sequence[Tensor | Path], batch_indices: Tensor, boxes: Tensor) -> Tensor:
        """(N, D) features of (N, 4) boxes, each in the photo of `sources` that `batch_indices` names."""
        pooled = boxes.new_zeros(len(boxes), self.backbone.channels)
        for index in batch_indices.unique().tolist():
            distinct_boxes, inverse = boxes[batch_indices == index].unique(dim=0, return_inverse=True)
            pooled[batch_indices == index] = self._pool_crops(sources[index], distinct_boxes).to(boxes)[
                inverse
            ]
        features = functional.layer_norm(self.head.summary(pooled), [self.head.settings.width])
        return functional.pad(features, (0, self.head.settings.names.embedding_size))

    def encode_context(self, detections: DetectorOutput) -> ContextFeatures:
        """The candidates with their crops' features. The global cue still sees the whole photo."""
        context, distinct_mask = detections.candidates, detections.distinct_mask
        valid_mask = distinct_mask & (distinct_mask.cumsum(dim=1) <= CONTEXT_COUNT)
        features = torch.zeros_like(context.features)
        features[valid_mask] = self.encode_boxes(
            detections.sources, valid_mask.nonzero()[:, 0], context.boxes[valid_mask]
        )
        return context._replace(valid_mask=valid_mask, features=features)

    def _pool_crops(self, source: Tensor | Path, boxes: Tensor) -> Tensor:
        """(N, channels). A path comes from the feature cache, so its crops are cached too."""
        if isinstance(source, Tensor):
            pixels = source[None].to(boxes)
            crops = roi_align(pixels, [boxes], self.crop_size, sampling_ratio=2, aligned=True)
            features, class_tokens = self.backbone.encode_tile(crops)
            return ((features.mean(dim=(1, 2)) + class_tokens) / 2).half()
        key = compute_digest(hash_file(source), boxes.round(decimals=1).cpu().numpy().tobytes())
        if key not in self.cache:
            pixels = ModelInput.load(source, self.backbone.settings).pixels
            self.cache[key] = {"features": self._pool_crops(pixels, boxes)}
        return self.cache[key]["features"]
