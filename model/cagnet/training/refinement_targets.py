"""What people's boxes say about the name of any box: its noun, or nouns that it cannot have."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

import torch
from torch import Tensor
from torchvision.ops import box_area, box_iou

from cagnet.data.annotations import read_annotations
from cagnet.data.descriptions import DescriptionParser
from cagnet.data.instances import BoxedPhoto, read_instances
from cagnet.errors import CagnetError, format_names
from cagnet.language.taxonomy import NounForm, Taxonomy
from cagnet.network.boxes import compute_intersections
from cagnet.network.losses import POSITIVE_IOU

# A box with less than this fraction of its area on every instance of a class does not show that class.
MIN_COVERAGE = 0.3

type Coverage = Literal["exhaustive", "partial", "described"]


class BoxedSet(NamedTuple):
    photos: list[BoxedPhoto]  # with the nouns of the weights' taxonomy
    coverage: Coverage


class NameTargets(NamedTuple):
    nouns: Tensor  # (N,): that of the true box which each box matches, or -1
    excluded: Tensor  # (N, K): the photo's nouns that an unmatched box does not show, padded with -1


def read_boxed_sets(
    taxonomy: Taxonomy, exhaustive: Sequence[Path], partial: Sequence[Path], described: Sequence[Path]
) -> list[BoxedSet]:
    return [
        *(BoxedSet(_read_class_boxes(path, taxonomy), "exhaustive") for path in exhaustive),
        *(BoxedSet(_read_class_boxes(path, taxonomy), "partial") for path in partial),
        *(BoxedSet(list(_read_subjects(path, taxonomy)), "described") for path in described),
    ]


def _read_class_boxes(path: Path, taxonomy: Taxonomy) -> list[BoxedPhoto]:
    instances = read_instances(path, path.parent, None)
    names = {noun: instances.taxonomy.nouns[noun] for noun in instances.classes}
    if unknown := sorted(set(names.values()) - taxonomy.indices.keys()):
        raise CagnetError(f"{path}: the weights lack the classes {format_names(unknown)}; teach them first")
    indices = {noun: taxonomy.indices[name] for noun, name in names.items()}
    return [
        photo._replace(
            classes=[form._replace(noun=indices[form.noun]) for form in photo.classes],
            present={indices[noun] for noun in photo.present},
        )
        for photo in instances.photos
        if photo.classes
    ]


def _read_subjects(path: Path, taxonomy: Taxonomy) -> Iterator[BoxedPhoto]:
    parser = DescriptionParser(taxonomy, named=False)
    for photo in read_annotations(path, "train"):
        nouns = [description.noun for description in parser.parse_photo(photo, None)]
        if rows := [row for row, noun in enumerate(nouns) if noun >= 0]:
            boxes = torch.from_numpy(photo.boxes[rows] / ((photo.width, photo.height) * 2)).float()
            forms = [NounForm(nouns[row], False) for row in rows]
            yield BoxedPhoto(photo.id, photo.path, forms, boxes, {form.noun for form in forms}, [])


def compute_targets(photo: BoxedPhoto, boxes: Tensor, coverage: Coverage, taxonomy: Taxonomy) -> NameTargets:
    """For (N, 4) `boxes` that start with the photo's own."""
    true_nouns, true_count = torch.tensor([form.noun for form in photo.classes]), len(photo.classes)
    ious, nearest = box_iou(boxes, boxes[:true_count]).max(dim=1)
    nearest[:true_count] = torch.arange(true_count)  # one box may have several descriptions
    nouns = torch.where(ious >= POSITIVE_IOU, true_nouns[nearest], -1)
    if coverage == "described":  # people describe some of the men in a photo, and not others
        return NameTargets(nouns, nouns.new_empty(len(boxes), 0))
    classes = true_nouns.unique()
    fractions = compute_intersections(boxes)[:, :true_count] / box_area(boxes)[:, None]
    is_off = (fractions[..., None] * (true_nouns[:, None] == classes)).amax(dim=1) < MIN_COVERAGE
    if coverage == "partial":  # else the background of a polar bear would become a brown bear
        classes = torch.tensor([taxonomy.lineages[noun][0] for noun in classes.tolist()])
    return NameTargets(nouns, torch.where(is_off, classes, -1))
