"""Each photo's training input: pixels, or the cached output of the network's frozen modules.

Each class returns tensors by name, among them the width and height of the backbone's input as `size`.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from cagnet.data.annotations import AnnotatedPhoto
from cagnet.data.augmentation import View
from cagnet.data.dataset import Inputs, get_true_boxes
from cagnet.errors import PhotoError
from cagnet.inference.crops import CropEncoder
from cagnet.inference.detection import RegionFinder
from cagnet.inference.encoding import ModelInput, get_detections
from cagnet.inference.feature_cache import FeatureStore, iterate_encodings
from cagnet.io.files import compute_digest
from cagnet.io.images import load_photo
from cagnet.network.backbone import Backbone, compute_state_checksum
from cagnet.network.boxes import clip_boxes
from cagnet.settings import BackboneSettings, DecoderSettings, Recipe
from cagnet.storage.cache import Cache, Entry, hash_file


@dataclass(frozen=True)
class PixelInputs:
    photos: Sequence[AnnotatedPhoto]
    settings: BackboneSettings
    augment: bool

    def __call__(self, index: int, rng: np.random.Generator) -> tuple[AnnotatedPhoto, Entry]:
        photo = self.photos[index]
        image = load_photo(photo.path).image
        if self.augment:
            view = View.sample(rng)
            photo, image = view.transform_annotations(photo), view.transform_image(image)
        model_input = ModelInput.load(image, self.settings)
        return photo, {"pixels": model_input.pixels, "size": torch.tensor(model_input.size)}


class BackboneFeatureInputs:
    def __init__(self, photos: Sequence[AnnotatedPhoto], backbone: Backbone) -> None:
        self.photos, self.store = photos, FeatureStore(backbone, [photo.path for photo in photos])

    def __call__(self, index: int, _: np.random.Generator) -> tuple[AnnotatedPhoto, Entry]:
        encoding = self.store[index]
        features = encoding.features.permute(1, 2, 0)
        size = torch.tensor(encoding.size)
        return self.photos[index], {"features": features, "class_tokens": encoding.class_tokens, "size": size}


class RegionFeatureInputs:
    """A frozen detector's features of the true boxes, and of those that `decoder` takes neighbours from."""

    def __init__(
        self,
        photos: Sequence[AnnotatedPhoto],
        backbone: Backbone,
        finder: RegionFinder,
        decoder: DecoderSettings,
    ) -> None:
        def compute_entries(indices: list[int]) -> Iterator[tuple[int, Entry]]:
            for encoded in iterate_encodings(backbone, [photos[index].path for index in indices]):
                batch = {indices[position]: encoding for position, encoding in encoded.items()}
                detections = get_detections(list(batch.values()), finder)
                truth = [get_true_boxes(photos[index], encoding.size)[0] for index, encoding in batch.items()]
                padded = pad_sequence(truth, batch_first=True).to(detections.maps.sizes.device)
                padded = clip_boxes(padded, detections.maps.sizes[:, None])
                pooled, context = (
                    detector.head.pool(detections.maps, padded),
                    detections.get_context(decoder.context),
                )
                counts = detections.get_boxes(decoder.context).valid_mask.sum(dim=1).tolist()
                if crops:
                    rows = torch.arange(len(padded), device=padded.device).repeat_interleave(padded.shape[1])
                    pooled = crops.encode_boxes(detections.sources, rows, padded.flatten(0, 1)).view_as(
                        pooled
                    )
                    context = crops.encode_context(detections)
                    # A box without a crop must not be substituted for a true one.
                    context = context._replace(boxes=context.boxes * context.valid_mask[..., None])
                boxes, context_mask = context.boxes.cpu(), context.valid_mask.cpu()
                pooled, features, global_features = (
                    part.half().cpu() for part in (pooled, context.features, context.global_features)
                )
                for row, (index, encoding) in enumerate(batch.items()):
                    entry = {
                        "size": torch.tensor(encoding.size),
                        "boxes": boxes[row, : counts[row]],
                        "box_features": features[row, : counts[row]],
                        "context_mask": context_mask[row, : counts[row]],
                        "whole_features": global_features[row],
                        "true_features": pooled[row, : len(truth[row])],
                    }
                    yield index, entry

        self.photos, detector = photos, finder.detector
        crops = CropEncoder(backbone, detector.head, decoder.crop_size) if decoder.crop_size else None
        settings = detector.settings.model_dump_json(), detector.taxonomy.model_dump_json()
        identity = (
            backbone.compute_fingerprint(),
            *settings,
            compute_state_checksum(detector),
            decoder.context.candidates,
            str(decoder.crop_size),
        )
        self.cache = Cache("regions-4", *identity)
        self.keys = [compute_digest(hash_file(photo.path), photo.boxes.tobytes()) for photo in photos]
        self.cache.fill(self.keys, compute_entries)

    def __call__(self, index: int, _: np.random.Generator) -> tuple[AnnotatedPhoto, Entry]:
        if self.keys[index] not in self.cache:
            raise PhotoError(f"{self.photos[index].path}: unreadable, or its cached features were deleted")
        return self.photos[index], self.cache[self.keys[index]]


def create_inputs(
    photos: Sequence[AnnotatedPhoto], backbone: Backbone, finder: RegionFinder, recipe: Recipe
) -> Inputs:
    if recipe.training.augment or backbone.is_trainable:
        return PixelInputs(photos, backbone.settings, recipe.training.augment)
    if recipe.training.trains_decoder_only:
        return RegionFeatureInputs(photos, backbone, finder, recipe.decoder)
    if recipe.uses_teacher:  # which reads the pixels
        return PixelInputs(photos, backbone.settings, augment=False)
    return BackboneFeatureInputs(photos, backbone)
