"""The result of captioning a photo."""

import io
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple, Self

import numpy as np
from pydantic import BaseModel, BeforeValidator, Field

if TYPE_CHECKING:
    from cagnet.io.images import Photo

type Box = tuple[float, float, float, float]
Finite = Annotated[float, Field(allow_inf_nan=False)]

DETECTED = "detected"
MAX_KEYWORDS, MAX_ALT_TEXT_CAPTIONS = 10, 3
# Keywords and alt text ignore the regions that score less than this fraction of the highest score.
MIN_RELATIVE_SCORE = 0.25


class Region(NamedTuple):
    box: Box
    score: float
    caption: str


class RegionRecord(BaseModel):
    box: tuple[Finite, Finite, Finite, Finite]
    # The workbench gives a drawn box no score. As a person chose it, it is read as certain.
    score: Annotated[Finite, BeforeValidator(lambda score: 1.0 if score is None else score)]
    label: str = ""
    caption: str
    # The workbench marks the boxes that a visitor added. Their scores are not exported.
    source: Annotated[str, Field(exclude_if=lambda source: source == DETECTED)] = DETECTED


class PhotoRecord(BaseModel):
    """One line of `cagnet caption --json`."""

    file: str
    width: int = 0
    height: int = 0
    variant: str = ""
    keywords: list[str] = []
    alt_text: str = ""
    regions: list[RegionRecord]


@dataclass(frozen=True, eq=False)
class Regions:
    """Captioned regions of one photo. Iterate for `Region`s; slice, index or mask for a subset."""

    boxes: np.ndarray  # (N, 4): x0, y0, x1, y1 in pixels of the upright original
    scores: np.ndarray  # (N,), 0 to 1
    captions: list[str]
    width: int = 0
    height: int = 0
    variant: str = ""
    labels: list[str] = field(default_factory=list)  # each caption's subject, such as "lion"

    source: "Path | Photo | None" = field(default=None, repr=False)  # the image that a notebook displays

    def __post_init__(self) -> None:
        object.__setattr__(self, "labels", self.labels or [""] * len(self))
        if self.boxes.shape != (len(self), 4) or self.scores.shape != (len(self),):
            raise ValueError(f"{len(self)} captions, boxes {self.boxes.shape} and scores {self.scores.shape}")

    def __len__(self) -> int:
        return len(self.captions)

    def __iter__(self) -> Iterator[Region]:
        return map(Region, map(tuple, self.boxes.tolist()), self.scores.tolist(), self.captions)

    def __getitem__(self, index: int | slice | Sequence[int] | np.ndarray) -> Self:
        indices: Any = np.atleast_1d(np.arange(len(self))[index])
        captions, labels = ([texts[i] for i in indices] for texts in (self.captions, self.labels))
        return replace(
            self, boxes=self.boxes[indices], scores=self.scores[indices], captions=captions, labels=labels
        )

    @property
    def keywords(self) -> list[str]:
        """The distinct labels by descending score, at most `MAX_KEYWORDS`."""
        return [label for label, _ in self._rank_distinct_regions() if label][:MAX_KEYWORDS]

    @property
    def alt_text(self) -> str:
        """One sentence that joins the best captions with distinct subjects, or "" if there is no region."""
        captions: list[str] = []
        for label, caption in self._rank_distinct_regions():
            is_mentioned = any(_contains_phrase(selected, label or caption) for selected in captions)
            if caption and not is_mentioned and len(captions) < MAX_ALT_TEXT_CAPTIONS:
                # "a man in a red shirt" supersedes "a red shirt".
                captions = [selected for selected in captions if not _contains_phrase(caption, selected)]
                captions.append(caption)
        if len(captions) > 2:
            captions = [", ".join(captions[:-1]) + ",", captions[-1]]
        sentence = " and ".join(captions)
        return sentence and f"{sentence[0].upper()}{sentence[1:]}."

    def _rank_distinct_regions(self) -> list[tuple[str, str]]:
        """The label and caption of each label's best region, by descending score."""
        min_score = MIN_RELATIVE_SCORE * self.scores.max(initial=0)
        regions_by_label: dict[str, tuple[str, str]] = {}
        for index in np.argsort(-self.scores, kind="stable").tolist():
            if self.scores[index] >= min_score:
                label, caption = self.labels[index], self.captions[index].strip(" .")
                regions_by_label.setdefault(label or caption, (label, caption))
        return list(regions_by_label.values())

    def _repr_jpeg_(self) -> bytes | None:
        """The annotated image that a notebook displays."""
        from cagnet.io.drawing import draw  # deferred: it imports this module
        from cagnet.io.images import load_photo

        if self.source is None:
            return None
        draw(load_photo(self.source), self).save(buffer := io.BytesIO(), "JPEG", quality=90)
        return buffer.getvalue()

    def to_record(self, file: str) -> PhotoRecord:
        regions = [
            RegionRecord(box=np.round(box, 2).tolist(), score=round(score, 6), label=label, caption=caption)
            for (box, score, caption), label in zip(self, self.labels, strict=True)
        ]
        return PhotoRecord(
            file=file,
            width=self.width,
            height=self.height,
            variant=self.variant,
            keywords=self.keywords,
            alt_text=self.alt_text,
            regions=regions,
        )

    @classmethod
    def from_record(cls, record: PhotoRecord) -> Self:
        return cls(
            np.array([region.box for region in record.regions], dtype=np.float64).reshape(-1, 4),
            np.array([region.score for region in record.regions], dtype=np.float64),
            [region.caption for region in record.regions],
            record.width,
            record.height,
            record.variant,
            [region.label for region in record.regions],
        )


def _contains_phrase(text: str, phrase: str) -> bool:
    """Whether `text` has the whole words of `phrase`, or their regular plural."""
    return phrase in text and bool(re.search(rf"\b{re.escape(phrase)}(e?s)?\b", text))
