"""`Captioner`, the public entry point: it checks its arguments and runs the pipeline."""

import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import repeat, zip_longest
from pathlib import Path
from threading import Lock

import numpy as np
import torch
from numpy.typing import ArrayLike

from cagnet.errors import CagnetError, PhotoError
from cagnet.inference.deferred_backbone import load_prepared_backbone
from cagnet.inference.detection import RegionFinder
from cagnet.inference.encoding import Encoding, ModelInput, encode, encode_all
from cagnet.inference.explanation import Explanation, explain_box
from cagnet.inference.greedy_decoding import GreedyDecoder
from cagnet.inference.pipeline import Model
from cagnet.inference.preparation import (
    compile_first_stage,
    prepare_backbone,
    prepare_decoder,
    prepare_detector,
)
from cagnet.inference.selection import DEFAULT, Selection
from cagnet.io.images import Photo, PhotoSource, load_photo
from cagnet.io.input_boxes import clip_input_boxes, validate_input_boxes
from cagnet.io.photo_paths import find_photos
from cagnet.language.taxonomy import Taxonomy
from cagnet.network.backbone import Backbone
from cagnet.network.decoder import Intervention
from cagnet.regions import Regions
from cagnet.runtime.devices import choose_device
from cagnet.storage.weights import Variant, Weights

MAX_ZOOM = 2
type Boxes = Sequence[Sequence[float]] | np.ndarray


class Captioner:
    """Finds and describes the regions of photos. It keeps nothing of a photo, so threads may share it."""

    def __init__(self, weights: Weights, device: str | None = None, backbone: Backbone | None = None) -> None:
        self.weights, self.device = weights, choose_device(device)
        self.backbone = (
            prepare_backbone(backbone, self.device)
            if backbone
            else load_prepared_backbone(weights, self.device)
        )
        self._finders: dict[str, RegionFinder] = {}
        self._models: dict[str, Model] = {}
        self._load_lock = Lock()

    @classmethod
    def load(cls, weights: str | Path | None = None, device: str | None = None) -> "Captioner":
        """Load the shipped weights, or those of a folder or a Hub repository, on the best device present."""
        captioner = cls(Weights.open(weights), device)
        captioner.model()
        return captioner

    @property
    def variants(self) -> list[str]:
        """The names of the variants, the default first."""
        return list(self.weights.manifest.variants)

    @cached_property
    def backbone_id(self) -> str:
        """Equal for captioners that can share an `Encoding`."""
        return self.backbone.compute_fingerprint()

    def get_variant(self, variant: str | None = None) -> Variant:
        """A variant's decoder settings, training sets and validation scores."""
        return self.weights.manifest.variants[self.weights.resolve_variant(variant)]

    def load_taxonomy(self, variant: str | None = None) -> Taxonomy:
        """The nouns that a variant can name. It loads the variant, as its first caption would."""
        return self.model(variant).detector.taxonomy

    def model(self, variant: str | None = None) -> Model:
        """A variant's detector and decoder, loaded on first use."""
        name = self.weights.resolve_variant(variant)
        with self._load_lock, torch.inference_mode(False):
            if name not in self._models:
                key = self.weights.manifest.variants[name].detector
                if key not in self._finders:
                    self._finders[key] = self._load_finder(key)
                decoder = prepare_decoder(self.weights.load_decoder(name), self.device)
                generator = GreedyDecoder(decoder, self.weights.vocabulary, use_cuda_graph=True)
                self._models[name] = Model(
                    name, self._finders[key], generator, self.weights.vocabulary, self.backbone
                )
        return self._models[name]

    def _load_finder(self, name: str) -> RegionFinder:
        compiled = compile_first_stage(self.weights, name, self.backbone)
        detector = prepare_detector(self.weights.load_detector(name, self.backbone), self.device)
        use_cuda_graph = self.device.type == "cuda" and self.backbone.settings.resize != "longer-side"
        return RegionFinder(detector, use_cuda_graph=use_cuda_graph, compiled=compiled)

    def encode(self, photo: PhotoSource | Photo, zoom: int = 1) -> Encoding:
        """Run the backbone, which is most of the work. `caption` takes the result in place of the photo."""
        return encode(self.backbone, {0: ModelInput.load(photo, self.backbone.settings, zoom)})[0]

    def caption(
        self,
        photo: PhotoSource | Photo | Encoding,
        *,
        variant: str | None = None,
        boxes: Boxes | None = None,
        top: int | None = DEFAULT.top,
        threshold: float = DEFAULT.threshold,
        overlap: float = DEFAULT.overlap,
        repeats: bool = DEFAULT.repeats,
        names: Sequence[str] = (),
        zoom: int = 1,
    ) -> Regions:
        """Caption a path, bytes, a binary file, a PIL image, an array, a tensor or an `Encoding`.

        Detected regions come best first: at most `top`, scoring `threshold` or more, and overlapping by an
        IoU of `overlap` or less. One that repeats a better region is left out unless `repeats`.
        Given `boxes` (x0, y0, x1, y1 in pixels of the upright photo) are all captioned, in order.
        With `names`, every label is one of them. With a `zoom` above 1, the photo is searched a second time
        at that magnification, for small objects.
        """
        selection = Selection(top, threshold, overlap, repeats)
        model, names = self.model(variant), split_names(names)
        boxes = None if boxes is None else validate_input_boxes(boxes)
        if zoom not in range(1, MAX_ZOOM + 1):
            raise CagnetError(f"zoom must be a whole number from 1 to {MAX_ZOOM}, not {zoom}")
        if zoom > 1 and (boxes is not None or isinstance(photo, Encoding)):
            raise CagnetError("zoom finds regions in a photo's pixels, so it takes no boxes and no Encoding")
        source = photo if isinstance(photo, Encoding) else load_photo(photo)
        encoding = source if isinstance(source, Encoding) else self.encode(source)
        if zoom > 1 and isinstance(source, Photo):
            regions = model.caption_scales([encoding, self.encode(source, zoom)], selection, names)
        elif boxes is None:
            regions = model.caption([encoding], selection, names).regions[0]
        else:
            regions = model.caption(
                [encoding], [clip_input_boxes(boxes, encoding.width, encoding.height)], names
            ).regions[0]
        return replace(regions, source=_get_path(photo) or (source if isinstance(source, Photo) else None))

    def caption_all(
        self,
        photos: Iterable[PhotoSource | Photo] | str | os.PathLike[str],
        *,
        variant: str | None = None,
        boxes: Iterable[Boxes] | None = None,
        top: int | None = DEFAULT.top,
        threshold: float = DEFAULT.threshold,
        overlap: float = DEFAULT.overlap,
        repeats: bool = DEFAULT.repeats,
        names: Sequence[str] = (),
    ) -> Iterator[Regions]:
        """Caption the photos of an iterable or of a directory, in order, with `boxes` for each if given.

        They are loaded ahead and, on a GPU, captioned in batches. `Regions.source` is a file's path.
        """
        model, selection = self.model(variant), Selection(top, threshold, overlap, repeats)
        sources = find_photos([Path(photos)]) if isinstance(photos, str | os.PathLike) else photos
        pending: dict[int, tuple[Path | None, np.ndarray | None]] = {}

        def enumerate_photos() -> Iterator[tuple[int, PhotoSource | Photo]]:
            pairs = zip(sources, repeat(None), strict=False) if boxes is None else zip_longest(sources, boxes)
            for index, (photo, own_boxes) in enumerate(pairs):
                if boxes is not None and (photo is None or own_boxes is None):
                    raise CagnetError(
                        f"boxes needs one list for each photo, but one of them ends after {index}"
                    )
                pending[index] = (
                    _get_path(photo),
                    None if own_boxes is None else validate_input_boxes(own_boxes),
                )
                yield index, photo

        for batch in encode_all(self.backbone, enumerate_photos(), _raise):
            encodings, (paths, input_boxes) = list(batch.values()), zip(*map(pending.pop, batch), strict=True)
            request: Selection | list[np.ndarray] = selection
            if boxes is not None:
                request = [
                    clip_input_boxes(photo_boxes, e.width, e.height)
                    for photo_boxes, e in zip(input_boxes, encodings, strict=True)
                ]
            results = model.caption(encodings, request, split_names(names)).regions
            yield from (replace(regions, source=path) for regions, path in zip(results, paths, strict=True))

    def explain(
        self,
        photo: PhotoSource | Photo | Encoding,
        box: ArrayLike,
        variant: str | None = None,
        *,
        names: Sequence[str] = (),
        neighbours: int | None = None,
        dropped: Iterable[int] = (),
        coefficients: Mapping[str, Mapping[str, float]] | None = None,
    ) -> Explanation:
        """Why one box gets its caption. The last three arguments are changes for this call alone.

        `neighbours` is another k, `dropped` holds ids of neighbours to leave out, and `coefficients`
        replaces some of `Explanation.coefficients`.
        """
        model, boxes = self.model(variant), validate_input_boxes(box)
        if len(boxes) != 1:
            raise CagnetError(f"explain takes one box, not {len(boxes)}")
        if neighbours is not None and neighbours < 1:
            raise CagnetError(f"neighbours must be at least 1, not {neighbours}")
        change = Intervention(neighbours, tuple(dropped), _index_coefficients(model, coefficients or {}))
        spellings = model.finder.namer.resolve_names(split_names(names))
        source = photo if isinstance(photo, Encoding) else load_photo(photo)
        encoding = source if isinstance(source, Encoding) else self.encode(source)
        boxes = clip_input_boxes(boxes, encoding.width, encoding.height)
        explanation = explain_box(model, encoding, boxes, spellings, change)
        return replace(explanation, photo=source if isinstance(source, Photo) else None)


def _index_coefficients(
    model: Model, coefficients: Mapping[str, Mapping[str, float]]
) -> dict[int, Mapping[str, float]]:
    stages = dict(zip(model.decoder.stage_names, model.decoder.stages, strict=True))
    known = [f"{stage}.{name}" for stage in stages for name in stages[stage].fusion.names]
    for stage, values in coefficients.items():
        for name, value in values.items():
            if f"{stage}.{name}" not in known or not math.isfinite(value):
                choices = ", ".join(known) or "none"
                raise CagnetError(f"cannot set {stage}.{name} to {value}: {model.name} has {choices}")
    return {index: coefficients[stage] for index, stage in enumerate(stages) if coefficients.get(stage)}


def _get_path(photo: object) -> Path | None:
    return Path(photo) if isinstance(photo, str | os.PathLike) else None


def _raise(error: PhotoError) -> None:
    raise error


def split_names(names: Sequence[str]) -> list[str]:
    """One string is a list with commas, not a list of letters."""
    parts = names.split(",") if isinstance(names, str) else names
    return [name for name in map(str.strip, parts) if name]
