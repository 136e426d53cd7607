"""The cached inputs of a name head that trains on a frozen detector, as a CPU can afford to."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch.nn import functional

from cagnet.data.annotations import AnnotatedPhoto
from cagnet.data.dataset import get_true_boxes
from cagnet.errors import PhotoError
from cagnet.inference.detection import CANDIDATE_IOU, RegionFinder, select_best
from cagnet.inference.encoding import Encoding
from cagnet.inference.feature_cache import iterate_encodings
from cagnet.io.files import compute_digest
from cagnet.labelling.teacher import REVISION, Teacher
from cagnet.network.backbone import Backbone, BackboneOutput, compute_state_checksum
from cagnet.network.boxes import clip_boxes
from cagnet.runtime.devices import autocast_on_cpu
from cagnet.storage.cache import Cache, Entry, hash_file

DETECTED_COUNT = 20


class NameInputs:
    """An entry's rows are the whole photo, `DETECTED_COUNT` detected boxes, and the true boxes.

    The teacher embeds them only where `is_labelled`, since `cagnet label` has cached those photos' tokens.
    """

    def __init__(
        self,
        photos: Sequence[AnnotatedPhoto],
        is_labelled: Sequence[bool],
        backbone: Backbone,
        finder: RegionFinder,
        teacher: Teacher,
    ) -> None:
        def compute_entries(indices: list[int]) -> Iterator[tuple[int, Entry]]:
            labelled = [index for index in indices if is_labelled[index]]
            teacher.cache_tokens(
                [photos[index].path for index in labelled], [hashes[index] for index in labelled]
            )
            for batch in iterate_encodings(backbone, [photos[index].path for index in indices]):
                for position, encoding in batch.items():
                    index = indices[position]
                    with autocast_on_cpu(backbone.device):
                        entry = self._pool_boxes(photos[index], encoding, backbone.device)
                        normalized = entry["boxes"] / entry["size"].repeat(2)
                        if is_labelled[index]:
                            tokens = teacher.token_cache[hashes[index]]["tokens"]
                            entry["teacher"] = teacher.embed_boxes(tokens[None], normalized[None])[0].half()
                        else:
                            entry["teacher"] = torch.zeros(len(normalized), len(teacher.offset)).half()
                    yield index, entry

        self.photos, self.finder, detector = photos, finder, finder.detector
        hashes = [hash_file(photo.path) for photo in photos]
        identity = backbone.compute_fingerprint(), detector.settings.model_dump_json(), REVISION
        self.cache = Cache("name-inputs", *identity, compute_state_checksum(detector))
        self.keys = [
            compute_digest(content, photo.boxes.tobytes(), str(flag))
            for content, photo, flag in zip(hashes, photos, is_labelled, strict=True)
        ]
        self.cache.fill(self.keys, compute_entries)

    def _pool_boxes(self, photo: AnnotatedPhoto, encoding: Encoding, device: torch.device) -> Entry:
        detector, size = self.finder.detector, torch.tensor([encoding.size], dtype=torch.float, device=device)
        head, parts = detector.head, (encoding.features, encoding.class_tokens)
        assert head.name_encoder
        maps, anchors = detector(BackboneOutput(*(part[None].to(device).float() for part in parts)), size)
        refined, valid_mask, features = self.finder.refine_proposals(
            maps, anchors, detector.settings.proposal_overlap
        )
        scores = self.finder.namer.compute_protocol_scores(features)
        indices, _ = select_best(refined, scores, valid_mask, CANDIDATE_IOU, DETECTED_COUNT)
        # A photo with too few repeats its best one.
        detected = refined[
            0, functional.pad(indices[0], (0, DETECTED_COUNT - indices.shape[1]), value=int(indices[0, 0]))
        ]
        truth = clip_boxes(get_true_boxes(photo, encoding.size)[0].to(device), size)
        boxes = torch.cat([functional.pad(size, (2, 0)), detected, truth])[None]
        return {
            "size": torch.tensor(encoding.size),
            "boxes": boxes[0].cpu(),
            "region_features": head.pool(maps, boxes, global_cue=True)[
                0, :, : detector.settings.width
            ].half(),
            "patch_features": head.name_encoder.pool_patches(maps.backbone, boxes / head.stride)[0].half(),
            "class_token": encoding.class_tokens.flatten(),
        }

    def __call__(self, index: int, _: np.random.Generator) -> tuple[AnnotatedPhoto, Entry]:
        if self.keys[index] not in self.cache:
            raise PhotoError(f"{self.photos[index].path}: unreadable, or its cached features were deleted")
        return self.photos[index], self.cache[self.keys[index]]
