"""The regions of one photo under one set of settings, and each compared system's captions for them."""

import time
from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from cagnet import Explanation, Regions
from cagnet.regions import Box
from cagnet_app.workbench.photos import EncodedPhoto
from cagnet_app.workbench.state import AddedBox, CaptionSettings, Intervention
from cagnet_app.workbench.systems import System, get_system, sort_by_context

BOX_TOLERANCE = 0.01  # in pixels
# A region that scores less is more often wrong than right, so it is the default only if it is the first.
DEFAULT_SELECTION_CANDIDATES, MIN_DEFAULT_SCORE = 4, 0.5
EXPLANATION_CACHE_SIZE = 16


class SystemCaptions(NamedTuple):
    system: System
    captions: list[str]
    seconds: float  # for the view's own system, this includes detection


class View:
    """Each system captions each box once. Sessions may share an instance."""

    def __init__(self, photo: EncodedPhoto, systems: Mapping[str, System], settings: CaptionSettings) -> None:
        self.photo, self.settings, self.system = photo, settings, get_system(systems, settings.system)
        self.names = [name for part in settings.names.split(",") if (name := part.strip())]
        start_time = time.perf_counter()
        self.regions = self.system.captioner.caption(
            photo.get_encoding(self.system),
            variant=self.system.variant,
            names=self.names,
            **settings.model_dump(include={"top", "threshold", "overlap"}),
        )
        self.sources = ["detected"] * len(self.regions)
        own_captions = SystemCaptions(self.system, self.regions.captions, time.perf_counter() - start_time)
        labels = {self.system.label, *(get_system(systems, label).label for label in settings.compared)}
        self.comparison = [
            own_captions if system is self.system else self._time_captioning(system)
            for system in sort_by_context(systems)
            if system.label in labels
        ]
        self._explain_cached = lru_cache(EXPLANATION_CACHE_SIZE)(self._explain)

    def add_boxes(self, added_boxes: Sequence[AddedBox]) -> "View":
        """A copy with these boxes after the detected regions, which are not captioned again."""
        added_boxes = [
            added for added in added_boxes if added.source == "drawn" or self.find_index(added.box) is None
        ]
        boxes, view = np.array([added.box for added in added_boxes]), copy(self)
        added_regions = self._caption_boxes(self.system, boxes)
        view.regions = replace(
            self.regions,
            boxes=np.concatenate([self.regions.boxes, added_regions.boxes]),
            scores=np.concatenate([self.regions.scores, added_regions.scores]),
            captions=self.regions.captions + added_regions.captions,
            labels=self.regions.labels + added_regions.labels,
        )
        view.sources = self.sources + [added.source for added in added_boxes]
        view.comparison = []
        for system, captions, seconds in self.comparison:
            regions = added_regions if system is self.system else self._caption_boxes(system, boxes)
            view.comparison.append(SystemCaptions(system, captions + regions.captions, seconds))
        view._explain_cached = lru_cache(EXPLANATION_CACHE_SIZE)(view._explain)
        return view

    def _caption_boxes(self, system: System, boxes: np.ndarray) -> Regions:
        if not len(boxes):
            return Regions(np.empty((0, 4)), np.empty(0), [])
        # Other weights have another noun table, which may lack these names.
        names = self.names if system.captioner is self.system.captioner else ()
        encoding = self.photo.get_encoding(system)
        return system.captioner.caption(encoding, variant=system.variant, boxes=boxes, names=names)

    def _time_captioning(self, system: System) -> SystemCaptions:
        start_time = time.perf_counter()
        captions = self._caption_boxes(system, self.regions.boxes).captions
        return SystemCaptions(system, captions, time.perf_counter() - start_time)

    def explain_region(self, index: int, intervention: Intervention | None = None) -> Explanation:
        return self._explain_cached(index, (intervention or Intervention()).model_dump_json())

    def _explain(self, index: int, intervention_json: str) -> Explanation:
        return self.system.captioner.explain(
            self.photo.get_encoding(self.system),
            self.regions.boxes[index],
            self.system.variant,
            names=self.names,
            **Intervention.model_validate_json(intervention_json).model_dump(),
        )

    def find_index(self, box: Box | None) -> int | None:
        return None if box is None else _find_box(self.regions.boxes, box)

    def get_captions(self, index: int) -> list[str]:
        return [entry.captions[index] for entry in self.comparison]

    def compute_disagreement(self, index: int) -> float:
        """The fraction of the words used for a region that not every compared system used."""
        word_sets = [set(caption.split()) for caption in self.get_captions(index)]
        return 1 - len(set.intersection(*word_sets)) / max(1, len(set.union(*word_sets)))

    def choose_default_index(self) -> int | None:
        """Of the highest-scoring regions, the one that context changes most."""
        scores = self.regions.scores[:DEFAULT_SELECTION_CANDIDATES]
        indices = [index for index, score in enumerate(scores) if not index or score >= MIN_DEFAULT_SCORE]
        return max(indices, key=self.compute_disagreement, default=None)


def _find_box(boxes: np.ndarray, box: Box) -> int | None:
    """The last matching index, so that a drawn box takes precedence over an equal detected one."""
    indices = np.flatnonzero((np.abs(boxes - box) <= BOX_TOLERANCE).all(axis=1))
    return int(indices[-1]) if len(indices) else None
