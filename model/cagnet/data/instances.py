"""Read the inputs of labelling: a COCO instances file, its captions, and a list of phrases."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

import numpy as np
import torch
from pydantic import FiniteFloat, TypeAdapter
from torch import Tensor

from cagnet.errors import CagnetError, PhotoError, format_names, summarize_error
from cagnet.formats.entries import ImageEntry, get_declared_size, normalize_id
from cagnet.formats.phrase_lists import read_phrase_list
from cagnet.io.images import read_photo_size
from cagnet.io.input_boxes import NORMALIZED_HINT, compute_normalized_mask, describe_shape_mismatch
from cagnet.io.json_stream import stream_json
from cagnet.io.photo_files import PhotoFiles
from cagnet.language.taxonomy import NounForm, Taxonomy, load_builtin_taxonomy
from cagnet.language.tokens import normalize_phrase

type Box = tuple[FiniteFloat, FiniteFloat, FiniteFloat, FiniteFloat]  # x, y, width, height

# Both accept strings, which some exporters write for every value.
_BOX, _BOOLEAN = TypeAdapter[Box](Box), TypeAdapter(bool)
logger = logging.getLogger(__name__)


class BoxedPhoto(NamedTuple):
    id: str
    path: Path
    classes: list[NounForm]
    boxes: Tensor  # (N, 4): x0, y0, x1, y1 as fractions of the photo
    present: set[int]  # the nouns of its boxes, crowds included
    captions: list[str]


class Instances(NamedTuple):
    photos: list[BoxedPhoto]
    taxonomy: Taxonomy  # the built-in one, and the classes that it lacks
    classes: set[int]


def read_instances(path: Path, image_directory: Path, captions: Path | None) -> Instances:
    """Crowd boxes are excluded, since no phrase about one object is true of them."""
    with _report_layout_errors(path):
        taxonomy, forms = _read_categories(path)
        annotations = _read_annotations(path, forms)
        images = _read_images(path)
    captions_by_id = _read_captions(captions) if captions else {}
    photos, files, problems = [], PhotoFiles(image_directory), []
    for image_id, entry in images.items():
        try:
            size = read_photo_size(file := files[entry.file_name])
            if mismatch := describe_shape_mismatch(entry.declared_size or size, size):
                raise PhotoError(f"{file}: {mismatch}")
        except PhotoError as error:
            problems.append(str(error))
            continue
        objects = [(form, box) for form, box in annotations.get(image_id, ()) if box]
        xywh = np.array([box for _, box in objects]).reshape(-1, 4)
        if len(xywh) and compute_normalized_mask(xywh).all():
            raise CagnetError(f"{path}: the boxes of image {image_id} have {NORMALIZED_HINT}")
        corners = torch.from_numpy(np.hstack([xywh[:, :2], xywh[:, :2] + xywh[:, 2:]])).float()
        boxes = (corners / torch.tensor((entry.declared_size or size) * 2)).clamp(0, 1)
        classes = [form for form, _ in objects]
        present = {form.noun for form, _ in annotations.get(image_id, ())}
        photos.append(BoxedPhoto(image_id, file, classes, boxes, present, captions_by_id.get(image_id, [])))
    if problems and not photos:
        raise CagnetError(f"{image_directory} holds none of the photos of {path}. {problems[0]}")
    if problems:
        logger.warning("%s: %d photos are dropped, first %s", path, len(problems), problems[0])
    if orphan_ids := sorted(annotations.keys() - images.keys()):
        message = "%s: annotations are dropped for ids that are not under `images`: %s"
        logger.warning(message, path, format_names(orphan_ids))
    if not any(photo.classes for photo in photos):
        raise CagnetError(f"{path} holds no class boxes")
    return Instances(photos, taxonomy, {noun for photo in photos for noun in photo.present})


@contextmanager
def _report_layout_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        cause = f"an entry lacks {error}" if isinstance(error, KeyError) else summarize_error(error)
        raise CagnetError(f"{path} is not in COCO's layout: {cause}") from None


def _read_categories(path: Path) -> tuple[Taxonomy, dict[str, NounForm]]:
    """The built-in taxonomy with the file's unknown classes added, and each category id's noun."""
    taxonomy, names = load_builtin_taxonomy(), dict[str, str]()
    for category in stream_json(path, "categories.item"):
        category_id = normalize_id(category["id"])
        name = taxonomy.synsets.get(category.get("synset"), category["name"])
        if not isinstance(name, str) or not (name := normalize_phrase(name.replace("_", " "))):
            raise ValueError(f"the name of category {category_id} is empty or not a string")
        if names.setdefault(category_id, name) != name:
            raise ValueError(f"two categories have the id {category_id}")
    taxonomy = taxonomy.add_roots(names.values())
    return taxonomy, {category_id: taxonomy.forms[name] for category_id, name in names.items()}


def _read_annotations(path: Path, forms: dict[str, NounForm]) -> dict[str, list[tuple[NounForm, Box | None]]]:
    """By image id. A crowd has no box."""
    annotations = defaultdict(list)
    for annotation in stream_json(path, "annotations.item"):
        if (category_id := normalize_id(annotation["category_id"])) not in forms:
            raise ValueError(f"category_id {category_id} is not under `categories`")
        is_crowd = _BOOLEAN.validate_python(annotation.get("iscrowd") or False)
        box = None if is_crowd else _parse_box(annotation["bbox"])
        annotations[normalize_id(annotation["image_id"])].append((forms[category_id], box))
    return annotations


def _parse_box(bbox: Any) -> Box:
    try:
        return _BOX.validate_python(bbox)
    except ValueError:
        raise ValueError(f"a bbox is four finite numbers, not {bbox!r:.60}") from None


def _read_images(path: Path) -> dict[str, ImageEntry]:
    images = {}
    for image in stream_json(path, "images.item"):
        image_id = normalize_id(image["id"])
        if PureWindowsPath(image_id).name != image_id:  # the new set names each photo by its id
            raise CagnetError(f"{path}: the id {image_id!r} cannot be a file's name")
        if image_id in images:
            raise CagnetError(f"{path}: two images have the id {image_id}")
        images[image_id] = ImageEntry(image_id, str(image["file_name"]), get_declared_size(image), [])
    return images


def _read_captions(path: Path) -> dict[str, list[str]]:
    captions = defaultdict(list)
    with _report_layout_errors(path):
        for annotation in stream_json(path, "annotations.item"):
            captions[normalize_id(annotation["image_id"])].append(normalize_phrase(annotation["caption"]))
    return captions


def read_phrases(path: Path) -> Counter[str]:
    """A `region_descriptions.json`, or text with a phrase a line and perhaps a column of counts."""
    if path.suffix.lower() != ".json":
        return read_phrase_list(path)
    phrases = Counter(
        normalize_phrase(str(phrase)) for phrase in stream_json(path, "item.regions.item.phrase")
    )
    del phrases[""]
    if not phrases:
        raise CagnetError(f"{path} holds no phrases")
    return phrases
