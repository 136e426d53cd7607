"""Read region descriptions: Visual Genome's layout (v1.0 and v1.2), a COCO file, or our JSON Lines."""

import logging
import math
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import repeat
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from cagnet.errors import CagnetError, PhotoError, format_names, summarize_error
from cagnet.formats.coco import read_coco
from cagnet.formats.entries import ImageEntry, normalize_id
from cagnet.formats.jsonl import is_jsonl, read_jsonl
from cagnet.formats.visual_genome import read_visual_genome
from cagnet.io.files import compute_digest
from cagnet.io.images import read_photo_size
from cagnet.io.input_boxes import NORMALIZED_HINT, compute_normalized_mask, describe_shape_mismatch
from cagnet.io.json_files import read_json
from cagnet.io.photo_files import PhotoFiles
from cagnet.language.tokens import MAX_WORDS, tokenize

SPLIT_FILES = ("splits.json", "densecap_splits.json")
# What a directory's annotation file is called by Visual Genome, Label Studio, FiftyOne and CVAT.
ANNOTATION_FILES = ("region_descriptions.json", "result.json", "labels.json", "annotations/instances_*.json")
MAX_LOGGED_PHOTOS = 100
logger = logging.getLogger(__name__)


class AnnotatedPhoto(NamedTuple):
    id: str
    path: Path
    width: int
    height: int
    boxes: np.ndarray  # (N, 4): x0, y0, x1, y1 in pixels
    phrases: list[str]  # normalised, one for each box
    labels: Sequence[str] = ()  # each box's class name or "", where the file has any


def read_splits(dataset_path: Path) -> dict[str, set[str]] | None:
    """The ids of each split, or None where the set has no splits."""
    path = next((dataset_path / name for name in SPLIT_FILES if (dataset_path / name).exists()), None)
    if path is None:
        return None
    splits = read_json(path)
    if not isinstance(splits, dict) or not all(isinstance(ids, list) for ids in splits.values()):
        raise CagnetError(f"{path} must map each split's name to a list of ids")
    return {name: set(map(normalize_id, ids)) for name, ids in splits.items()}


def read_annotations(
    dataset_path: Path,
    split: str | None = None,
    max_words: int = MAX_WORDS,
    image_directory: Path | None = None,
) -> list[AnnotatedPhoto]:
    """The photos of a split, or all of them where the set has no splits. Reports what it drops or clips."""
    source = _find_annotation_file(dataset_path)
    splits = read_splits(dataset_path) if split else None
    if split and splits is not None and split not in splits:
        raise CagnetError(f"{dataset_path} has no split {split}: choose from {', '.join(splits)}")
    split_ids = splits[split] if split and splits else None

    files = PhotoFiles(source.parent, _list_extra_directories(source, image_directory))
    problem_counts, photos, dropped = Counter[str](), [], []
    for entry in _read_entries(source):
        if split_ids is not None and entry.id not in split_ids:
            continue
        try:
            size = read_photo_size(path := files[entry.file_name])
        except (PhotoError, OSError) as error:
            problem_counts["photos missing or unreadable"] += 1
            dropped.append(str(error))
            continue
        if mismatch := describe_shape_mismatch(entry.declared_size or size, size):
            problem_counts["photos dropped for a shape that is not the declared one"] += 1
            dropped.append(f"{path}: {mismatch}")
            continue
        boxes, texts = _parse_regions(entry, problem_counts)
        if entry.declared_size not in (None, size):
            problem_counts["photos with boxes scaled from the declared size"] += 1
            boxes *= np.tile(np.divide(size, entry.declared_size or size), 2)
        # Integers can be a valid box of one pixel, which some data sets have.
        if compute_normalized_mask(boxes).all() and (boxes % 1).any():
            raise CagnetError(f"{source}: the boxes of photo {entry.id} have {NORMALIZED_HINT}")
        boxes, phrases, labels = _filter_regions(boxes, texts, size, max_words, problem_counts)
        photos.append(AnnotatedPhoto(entry.id, path, *size, boxes, phrases, labels))

    if split_ids is not None:
        problem_counts["ids of the split that have no entry"] = len(split_ids) - len(photos) - len(dropped)
    report = ", ".join(f"{count:,} {problem}" for problem, count in problem_counts.items() if count)
    if not photos:
        scope = f" in {split}" if split_ids is not None else ""
        example = f", such as {dropped[0]}" if dropped else ""
        raise CagnetError(f"{dataset_path} has no usable photo{scope}. {report}{example}")
    if any(photo.phrases for photo in photos) and all(compute_normalized_mask(p.boxes).all() for p in photos):
        raise CagnetError(f"{source}: the boxes have {NORMALIZED_HINT}")
    for cause in dropped[:MAX_LOGGED_PHOTOS]:
        logger.warning("Dropped %s", cause)
    if report:
        logger.warning("%s: %s", dataset_path, report)
    return photos


def compute_checksum(photos: Sequence[AnnotatedPhoto]) -> str:
    """Of the annotations, independent of their file paths."""
    return compute_digest(
        *(compute_digest(photo.id, photo.boxes.tobytes(), *photo.phrases) for photo in photos)
    )


def _find_annotation_file(dataset_path: Path) -> Path:
    if dataset_path.is_file():
        return dataset_path
    paths = next(filter(None, (sorted(dataset_path.glob(pattern)) for pattern in ANNOTATION_FILES)), [])
    if not paths:
        raise CagnetError(
            f"{dataset_path} is neither an annotation file nor a directory with {', '.join(ANNOTATION_FILES)}"
        )
    if len(paths) > 1:
        raise CagnetError(f"{dataset_path} has several annotation files: give one of {format_names(paths)}")
    return paths[0]


def _list_extra_directories(source: Path, image_directory: Path | None) -> list[Path]:
    """Where photos may be besides the usual directories next to the annotation file `source`."""
    if image_directory and not image_directory.is_dir():
        raise CagnetError(f"--images {image_directory} is not a directory")
    directories = [image_directory] if image_directory else []
    if (parent := source.absolute().parent).name == "annotations":  # as CVAT and COCO itself lay it out
        subset = source.stem.partition("_")[2]
        directories += [parent.parent / "images" / subset, parent.parent / "images", parent.parent / subset]
    if source.suffix == ".jsonl":  # its paths are relative to where `cagnet caption` ran
        directories.append(Path())
    return directories


def _read_entries(path: Path) -> Iterator[ImageEntry]:
    is_visual_genome = path.name == "region_descriptions.json"
    read = read_visual_genome if is_visual_genome else read_jsonl if is_jsonl(path) else read_coco
    seen_ids = set()
    try:
        for entry in read(path):
            if entry.id in seen_ids:
                raise CagnetError(f"{path} has two images with the id {entry.id}")
            seen_ids.add(entry.id)
            yield entry
    except (KeyError, TypeError, AttributeError) as error:
        cause = f"an entry lacks {error}" if isinstance(error, KeyError) else summarize_error(error)
        raise CagnetError(f"{path} does not hold region descriptions: {cause}") from None


def _parse_regions(
    entry: ImageEntry, problem_counts: Counter[str]
) -> tuple[np.ndarray, list[tuple[Any, str]]]:
    """(N, 4) boxes as x, y, width and height, and each one's phrase and label."""
    boxes, texts = [], []
    for (*coordinates, phrase), label in zip(entry.regions, entry.labels or repeat(""), strict=False):
        try:
            box = list(map(float, coordinates))
            if not math.isfinite(sum(box)):
                raise ValueError
        except (TypeError, ValueError):
            problem_counts["regions dropped for a box that is not four numbers"] += 1
        else:
            boxes.append(box)
            texts.append((phrase, label))
    return np.array(boxes, dtype=np.float64).reshape(-1, 4), texts


def _filter_regions(
    raw_boxes: np.ndarray,
    texts: list[tuple[Any, str]],
    size: tuple[int, int],
    max_words: int,
    problem_counts: Counter[str],
) -> tuple[np.ndarray, list[str], list[str]]:
    boxes, phrases, labels = [], [], []
    for (x, y, w, h), (phrase, label) in zip(raw_boxes.tolist(), texts, strict=True):
        words = tokenize(phrase) if isinstance(phrase, str) else []
        box = (max(x, 0), max(y, 0), min(x + w, size[0]), min(y + h, size[1]))
        if not (box[2] > box[0] and box[3] > box[1]):
            problem_counts["regions dropped for a box of no size"] += 1
        elif not words:
            problem_counts["regions dropped for an empty phrase"] += 1
        elif len(words) > max_words:
            problem_counts[f"regions dropped for more than {max_words} words"] += 1
        else:
            problem_counts["boxes clipped to their photo"] += box != (x, y, x + w, y + h)
            boxes.append(box)
            phrases.append(sys.intern(" ".join(words)))
            labels.append(" ".join(label.split()))
    return np.array(boxes, dtype=np.float64).reshape(-1, 4), phrases, labels if any(labels) else []
