"""A backbone's encodings of photo files. Those of a frozen backbone are made once, and cached."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from cagnet.errors import PhotoError
from cagnet.inference.encoding import Encoding, encode_all
from cagnet.network.backbone import Backbone
from cagnet.runtime.prefetch import prefetch_batches
from cagnet.storage.cache import Cache, Entry, hash_file


class FeatureStore:
    """The cached encodings of some photos. Building one fills the cache."""

    def __init__(self, backbone: Backbone, paths: Sequence[Path]) -> None:
        def compute_entries(indices: list[int]) -> Iterator[tuple[int, Entry]]:
            for batch in encode_all(backbone, ((index, paths[index]) for index in indices)):
                for index, encoding in batch.items():
                    frame = torch.tensor([encoding.width, encoding.height, *encoding.size, encoding.blank])
                    yield (
                        index,
                        {
                            "features": encoding.features.permute(1, 2, 0),
                            "class_tokens": encoding.class_tokens,
                            "frame": frame,
                        },
                    )

        self.paths, self.keys = paths, list(map(hash_file, paths))
        self.cache = Cache("features-2", backbone.compute_fingerprint())
        self.cache.fill(self.keys, compute_entries)

    def __contains__(self, index: int) -> bool:
        return self.keys[index] in self.cache

    def __getitem__(self, index: int) -> Encoding:
        if index not in self:
            raise PhotoError(f"{self.paths[index]}: unreadable, or its cached features were deleted")
        entry = self.cache[self.keys[index]]
        width, height, input_width, input_height, blank = entry["frame"].tolist()
        features, size = entry["features"].permute(2, 0, 1), (input_width, input_height)
        return Encoding(width, height, size, bool(blank), features, entry["class_tokens"], self.paths[index])


def iterate_encodings(backbone: Backbone, paths: Sequence[Path]) -> Iterator[dict[int, Encoding]]:
    """Batches of encodings by their indices in `paths`. An unreadable photo is reported and left out."""
    if (
        backbone.is_trainable or backbone.device.type == "cuda"
    ):  # a GPU makes them faster than a disk stores them
        return encode_all(backbone, enumerate(paths))
    store = FeatureStore(backbone, paths)
    cached = ((index, index) for index in range(len(paths)) if index in store)
    return prefetch_batches(store.__getitem__, cached, backbone.batch_size)
