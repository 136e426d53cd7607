"""Compare fine-tuned weights with their starting weights, on photos that did not train them."""

from collections import Counter
from collections.abc import Sequence

import torch
from pydantic import BaseModel
from torchvision.ops import box_iou

from cagnet.data.annotations import AnnotatedPhoto
from cagnet.inference.feature_cache import iterate_encodings
from cagnet.inference.pipeline import Model
from cagnet.inference.selection import DEFAULT
from cagnet.language.taxonomy import Taxonomy, load_builtin_taxonomy
from cagnet.network.losses import POSITIVE_IOU
from cagnet.training.teaching import resolve_region_names

HOLDOUT_INTERVAL, MAX_HOLDOUT_COUNT = 4, 50
MIN_TRAINING_PHOTOS = 3  # that each name of a held-out photo keeps
LISTED_NAME_COUNT = 20


class Counts(BaseModel):
    found: dict[str, int]  # by name: the true boxes that a default region covers and names
    other_regions: int  # the regions that lie on no true box


class Report(BaseModel):
    photos: list[str]
    true_boxes: dict[str, int]  # by name, the most frequent first
    before: Counts
    after: Counts

    def format_table(self) -> str:
        if not self.photos:
            return "There were too few photos to hold any out, so there is no report."
        rows = [
            (f"{name}: found, of {count}", self.before.found.get(name, 0), self.after.found.get(name, 0))
            for name, count in list(self.true_boxes.items())[:LISTED_NAME_COUNT]
        ]
        lines = [
            (f"On {len(self.photos)} held-out photos", "before", "after"),
            *rows,
            ("other regions", self.before.other_regions, self.after.other_regions),
        ]
        width = max(len(title) for title, _, _ in lines)
        return "\n".join(f"{title:<{width}}  {before:>6}  {after:>6}" for title, before, after in lines)


def split_holdout(photos: Sequence[AnnotatedPhoto]) -> tuple[list[AnnotatedPhoto], list[AnnotatedPhoto]]:
    """The photos to train on, and every fourth one whose names have enough other photos."""
    names = [set(resolve_region_names(photo, load_builtin_taxonomy())) for photo in photos]
    counts, training, holdout = Counter(name for own in names for name in own), [], list[AnnotatedPhoto]()
    for index, (photo, own) in enumerate(zip(photos, names, strict=True)):
        is_due = len(holdout) < min((index + 1) // HOLDOUT_INTERVAL, MAX_HOLDOUT_COUNT)
        if is_due and own and all(counts[name] > MIN_TRAINING_PHOTOS for name in own):
            holdout.append(photo)
            counts.subtract(own)
        else:
            training.append(photo)
    return training, holdout


def create_report(before: Model, after: Model, photos: Sequence[AnnotatedPhoto]) -> Report:
    taxonomy = after.detector.taxonomy
    names = [resolve_region_names(photo, taxonomy) for photo in photos]
    return Report(
        photos=[str(photo.path) for photo in photos],
        true_boxes=dict(Counter(name for own in names for name in own).most_common()),
        before=_count_regions(before, photos, names, taxonomy),
        after=_count_regions(after, photos, names, taxonomy),
    )


def _count_regions(
    model: Model, photos: Sequence[AnnotatedPhoto], names: Sequence[list[str]], taxonomy: Taxonomy
) -> Counts:
    found, other_count = Counter[str](), 0
    for batch in iterate_encodings(model.backbone, [photo.path for photo in photos]):
        for index, regions in zip(batch, model.caption(list(batch.values()), DEFAULT).regions, strict=True):
            matched = box_iou(*map(torch.from_numpy, (photos[index].boxes, regions.boxes))) >= POSITIVE_IOU
            other_count += int((~matched.any(dim=0)).sum())
            for name, mask in zip(names[index], matched.numpy(), strict=True):
                nouns = [taxonomy.find_noun(label) for label in regions[mask].labels]
                found[name] += any(noun is not None and taxonomy.is_descendant(noun, name) for noun in nouns)
    return Counts(found=found, other_regions=other_count)
