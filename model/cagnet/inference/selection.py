"""Which of a photo's candidate regions are returned."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from cagnet.errors import CagnetError

# A region duplicates a better one of a compatible name if they share this much of the smaller box.
DUPLICATE_OVERLAP = 0.5
# Except that a well-placed box under this fraction of the other's area is a second object, as a calf in
# front of a cow is. Most parts of the first object have less objectness.
NESTED_AREA, NESTED_OBJECTNESS = 0.25, 0.3


class Candidate(NamedTuple):
    box: Sequence[float]
    score: float
    objectness: float
    lineage: tuple[Hashable, ...]  # its name, preceded by the more general ones


@dataclass(frozen=True)
class Selection:
    top: int | None = 20  # regions at most
    threshold: float = 0.12  # least score
    overlap: float = 0.6  # greatest IoU of two regions
    repeats: bool = False  # keep a region that lies on a better one and names the same thing
    paper_protocol: bool = False  # the papers' proposals, ranked by objectness alone

    def __post_init__(self) -> None:
        if self.top is not None and self.top < 1:
            raise CagnetError(f"top must be at least 1, not {self.top}")
        for name in ("threshold", "overlap"):
            if not 0 <= getattr(self, name) <= 1:
                raise CagnetError(f"{name} must lie between 0 and 1, not {getattr(self, name)}")

    def choose(self, candidates: Sequence[Candidate]) -> list[int]:
        """The indices of those to keep, best first.

        A region that `overlap` removes still counts against worse ones. Unlike greedy NMS, that makes the
        result monotonic: a looser `overlap`, `threshold` or `top` only adds regions.
        """
        kept, distinct = list[int](), list[Candidate]()
        for index, candidate in sorted(enumerate(candidates), key=lambda pair: -pair[1].score):
            if candidate.score < self.threshold or len(kept) == self.top:
                break
            x0, y0, x1, y1 = candidate.box
            touching = [
                better
                for better in distinct
                if (box := better.box)[0] < x1 and box[1] < y1 and box[2] > x0 and box[3] > y0
            ]
            if self.repeats or not any(_is_duplicate(candidate, better) for better in touching):
                if all(compute_iou(candidate.box, better.box) <= self.overlap for better in touching):
                    kept.append(index)
                distinct.append(candidate)
        return kept


def _is_duplicate(candidate: Candidate, better: Candidate) -> bool:
    if candidate.lineage[: len(better.lineage)] != better.lineage[: len(candidate.lineage)]:
        return False
    if _area(candidate.box) < NESTED_AREA * _area(better.box) and candidate.objectness > NESTED_OBJECTNESS:
        return False
    return compute_containment(candidate.box, better.box) > DUPLICATE_OVERLAP


def compute_containment(first: Sequence[float], second: Sequence[float]) -> float:
    """The fraction of the smaller of two boxes that lies on the other."""
    return _intersection(first, second) / min(_area(first), _area(second))


def compute_iou(first: Sequence[float], second: Sequence[float]) -> float:
    intersection = _intersection(first, second)
    return intersection / (_area(first) + _area(second) - intersection)


def _intersection(first: Sequence[float], second: Sequence[float]) -> float:
    width = min(first[2], second[2]) - max(first[0], second[0])
    height = min(first[3], second[3]) - max(first[1], second[1])
    return max(width, 0) * max(height, 0)


def _area(box: Sequence[float]) -> float:
    return (box[2] - box[0]) * (box[3] - box[1])


DEFAULT = Selection()
# Of search. The best of thousands of regions passes a caption's threshold for almost any noun.
DEFAULT_MATCH_THRESHOLD = 0.35
# The papers' inference settings, on which mAP is measured.
PAPER_PROTOCOL = Selection(top=None, threshold=0, overlap=0.3, repeats=True, paper_protocol=True)
