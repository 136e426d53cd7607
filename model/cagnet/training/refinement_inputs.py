"""The cached inputs of the name encoder, for a photo's true boxes and for its detected candidates."""

from collections.abc import Iterator, Sequence

import torch

from cagnet.data.instances import BoxedPhoto
from cagnet.inference.detection import MIN_DISTINCT_SCORE, RegionFinder
from cagnet.inference.encoding import Encoding, encode_all
from cagnet.inference.preparation import prepare_training_backbone
from cagnet.io.files import compute_digest
from cagnet.network.backbone import Backbone, compute_state_checksum
from cagnet.network.boxes import clip_boxes
from cagnet.storage.cache import Cache, Entry, hash_file


def load_refinement_inputs(
    photos: Sequence[BoxedPhoto], backbone: Backbone, finder: RegionFinder
) -> Iterator[tuple[BoxedPhoto, Entry]]:
    """An entry's rows are the photo's true boxes, then its candidates. An unreadable photo is left out."""

    def compute_entries(indices: list[int]) -> Iterator[tuple[int, Entry]]:
        items = ((index, photos[index].path) for index in indices)
        for batch in encode_all(prepare_training_backbone(backbone), items):
            for index, encoding in batch.items():
                yield index, _pool_boxes(photos[index], encoding, finder)

    identity = backbone.compute_fingerprint(), compute_state_checksum(finder.detector)
    cache = Cache("refinement-inputs", *identity)
    keys = [compute_digest(hash_file(photo.path), photo.boxes.numpy().tobytes()) for photo in photos]
    cache.fill(keys, compute_entries)
    return ((photo, cache[key]) for photo, key in zip(photos, keys, strict=True) if key in cache)


def _pool_boxes(photo: BoxedPhoto, encoding: Encoding, finder: RegionFinder) -> Entry:
    head, detections = finder.detector.head, encoding.detect(finder)
    assert head.name_encoder
    maps, candidates = detections.maps, detections.candidates
    scale = maps.sizes.repeat(1, 2)
    true_boxes = clip_boxes(photo.boxes.to(scale) * scale, maps.sizes)
    kept_mask = candidates.valid_mask & (detections.names.scores >= MIN_DISTINCT_SCORE)
    boxes = torch.cat([true_boxes, candidates.boxes[kept_mask]])
    region_features = torch.cat(
        [
            head.pool_features(maps, true_boxes[None])[0],
            candidates.features[kept_mask][:, : head.settings.width],
        ]
    )
    return {
        "boxes": boxes / scale,
        "patch_features": head.name_encoder.pool_patches(maps.backbone, boxes[None] / head.stride)[0].half(),
        "class_token": encoding.class_tokens.flatten()[-head.name_encoder.channels :],
        "region_features": region_features.half(),
    }
