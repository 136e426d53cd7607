"""Run the backbone on photos, and convert boxes between photo pixels and the network's input."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, islice
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional

from cagnet.errors import PhotoError
from cagnet.inference.detection import DetectorOutput, RegionFinder
from cagnet.io.images import Photo, PhotoSource, load_photo
from cagnet.network.backbone import Backbone, BackboneOutput
from cagnet.runtime.compiled import STREAM_COUNT, CompiledFunction
from cagnet.runtime.prefetch import log_skipped, prefetch_batches
from cagnet.settings import BackboneSettings

# Below this standard deviation, of 255, an image is blank. The network would take it for a sky or a wall.
BLANK_CONTRAST = 2
MIN_SIDE = 32
# Up to this aspect ratio, which passes 16:9, a photo is one square. Beyond it, it is tiled with this much
# stretch, up to a length of this many squares.
MAX_SQUARE_ASPECT, TILED_STRETCH, MAX_TILED_LENGTH = 1.85, 1.2, 10


@dataclass(frozen=True)
class Frame:
    width: int  # of the upright original
    height: int
    size: tuple[int, int]  # width and height of the backbone's input
    blank: bool  # all one colour

    def to_photo(self, boxes: np.ndarray) -> np.ndarray:
        """From the network's frame to pixels of the upright original."""
        return boxes.astype(np.float64) / (self.size * 2) * ((self.width, self.height) * 2)

    def from_photo(self, boxes: np.ndarray) -> Tensor:
        return torch.from_numpy(boxes / ((self.width, self.height) * 2) * (self.size * 2)).float()


def compute_input_size(width: int, height: int, settings: BackboneSettings) -> tuple[int, int]:
    size, aspect = settings.size, max(width / height, height / width)
    if settings.resize == "longer-side":
        scale = size / max(width, height)
        return max(MIN_SIDE, round(width * scale)), max(MIN_SIDE, round(height * scale))
    if settings.resize == "square" or aspect <= MAX_SQUARE_ASPECT:
        return size, size
    length = size * round(4 * min(aspect / TILED_STRETCH, MAX_TILED_LENGTH)) // 4
    return (length, size) if width > height else (size, length)


@dataclass(frozen=True)
class ModelInput(Frame):
    """A photo at the size that the backbone takes."""

    pixels: Tensor  # (3, height, width) bytes

    @classmethod
    def load(cls, source: PhotoSource | Photo, settings: BackboneSettings, zoom: int = 1) -> "ModelInput":
        photo = load_photo(source)
        width, height = (zoom * side for side in compute_input_size(*photo.image.size, settings))
        pixels = np.array(photo.image)
        for scale in (settings.detail / settings.size, 1) if settings.detail else (1,):
            pixels = _resize(pixels, round(scale * width), round(scale * height), settings.resampler)
        # In NumPy: each torch call would release the GIL, which the loading threads contend for.
        pixels = pixels.transpose(2, 0, 1)
        samples = np.ascontiguousarray(pixels[:, ::5, ::5], np.float32)
        blank = bool(samples.std(axis=(1, 2)).max() < BLANK_CONTRAST)
        return cls(photo.width, photo.height, (width, height), blank, torch.from_numpy(pixels))


def _resize(pixels: np.ndarray, width: int, height: int, resampler: str) -> np.ndarray:
    """(rows, columns, 3) bytes to (height, width, 3)."""
    if resampler == "pillow":
        return np.array(
            Image.fromarray(pixels).resize((width, height), Image.Resampling.BICUBIC, reducing_gap=3)
        )
    batch = torch.from_numpy(pixels[None].transpose(0, 3, 1, 2))
    resized = functional.interpolate(batch, (height, width), mode="bicubic", antialias=True)
    return resized.numpy()[0].transpose(1, 2, 0)


@dataclass(frozen=True)
class Encoding(Frame):
    """A photo that has been through the backbone. It can be captioned any number of times."""

    features: Tensor  # (channels, rows, columns)
    class_tokens: Tensor  # (channels, tile rows, tile columns)
    source: Tensor | Path = field(repr=False)  # the backbone's input or, for a cached encoding, the file
    detections: dict[RegionFinder, DetectorOutput] = field(default_factory=dict, repr=False)

    def detect(self, finder: RegionFinder) -> DetectorOutput:
        if finder not in self.detections:
            self.detections[finder] = _detect([self], finder)
        return self.detections[finder]

    def cpu(self) -> "Encoding":
        """A copy for a captioner on the CPU."""
        return replace(
            self, features=self.features.cpu(), class_tokens=self.class_tokens.cpu(), detections={}
        )


@torch.inference_mode()
def encode[Key](backbone: Backbone, inputs: Mapping[Key, ModelInput]) -> dict[Key, Encoding]:
    """Run the backbone on inputs of one size."""
    # Stacked on the device: on the host, torch's thread pool would compete with the loading threads.
    outputs = backbone(
        _stack([image.pixels.to(backbone.device, non_blocking=True) for image in inputs.values()])
    )
    if not backbone.is_trainable:  # as in the cache, so that `evaluate` scores exactly what a user gets
        outputs = [part.half() for part in outputs]
    return {
        key: Encoding(
            image.width, image.height, image.size, image.blank, features, class_tokens, image.pixels
        )
        for (key, image), features, class_tokens in zip(inputs.items(), *outputs, strict=True)
    }


def get_detections(encodings: Sequence[Encoding], finder: RegionFinder) -> DetectorOutput:
    """The detections for encodings of one size. A single photo keeps its own, for later calls."""
    return encodings[0].detect(finder) if len(encodings) == 1 else _detect(encodings, finder)


def _detect(encodings: Sequence[Encoding], finder: RegionFinder) -> DetectorOutput:
    device = finder.detector.head.fc1.weight.device
    features = _stack([encoding.features for encoding in encodings]).to(device)
    class_tokens = torch.stack([encoding.class_tokens for encoding in encodings]).to(device)
    sizes = torch.tensor([encoding.size for encoding in encodings], dtype=torch.float32)
    detections = finder.find(BackboneOutput(features, class_tokens), sizes.to(device))
    return replace(detections, sources=[encoding.source for encoding in encodings])


def _stack(maps: list[Tensor]) -> Tensor:
    """(channels, rows, columns) maps as a batch, with the channels still last in memory."""
    if len(maps) == 1 and maps[0].stride(0) == 1:  # a view, with the strides that `stack` gives
        return maps[0].permute(1, 2, 0)[None].permute(0, 3, 1, 2)
    return torch.stack([tensor.permute(1, 2, 0) for tensor in maps]).permute(0, 3, 1, 2)


def encode_all(
    backbone: Backbone,
    photos: Iterable[tuple[int, PhotoSource | Photo]],
    on_error: Callable[[PhotoError], None] = log_skipped,
) -> Iterator[dict[int, Encoding]]:
    """Batches of encodings, by the index that comes with each photo. `photos` is read one batch ahead."""
    remaining = iter(photos)
    first_photos = list(islice(remaining, STREAM_COUNT))
    photos, load = chain(first_photos, remaining), partial(ModelInput.load, settings=backbone.settings)
    stream_count = min(len(first_photos), torch.get_num_threads())
    if not isinstance(backbone.compiled, CompiledFunction) or stream_count < STREAM_COUNT:
        loaded = prefetch_batches(load, photos, backbone.batch_size, on_error)
        return (encode(backbone, inputs) for inputs in loaded)
    # The backbone encodes the next photos in the loading threads, while the caller works on this one.
    concurrent = copy(backbone)
    concurrent.compiled = backbone.compiled.concurrent
    return prefetch_batches(
        lambda photo: encode(concurrent, {0: load(photo)})[0], photos, 1, on_error, STREAM_COUNT
    )
