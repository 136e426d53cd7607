"""Match the entries of a prediction file to the photos of a data set."""

import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

from cagnet.data.annotations import AnnotatedPhoto
from cagnet.errors import CagnetError
from cagnet.io.photo_files import normalize_name


class _PathKey(NamedTuple):
    stem: str
    directories: tuple[str, ...]  # innermost first
    suffix: str


def match_by_id(image_ids: Sequence[str], photos: Sequence[AnnotatedPhoto]) -> dict[int, int]:
    """Entry index by photo index. The ids are read as file stems only if that matches more photos."""
    entry_indices = {image_id: index for index, image_id in enumerate(image_ids)}
    matches = {
        index: entry_indices[photo.id] for index, photo in enumerate(photos) if photo.id in entry_indices
    }
    stems = {photo.path.stem for photo in photos}
    if len(stems & entry_indices.keys()) > len(matches):
        return match_by_path([f"{image_id}.jpg" for image_id in image_ids], photos)
    return matches


def match_by_path(files: Sequence[str], photos: Sequence[AnnotatedPhoto]) -> dict[int, int]:
    """Entry index by photo index: among equal stems, by equal parent directories, then by suffix."""
    indices_by_key: defaultdict[_PathKey, list[int]] = defaultdict(list)
    for photo_index, photo in enumerate(photos):
        indices_by_key[_create_key(photo.path.absolute())].append(photo_index)
    keys_by_stem = defaultdict(list)
    for key in indices_by_key:
        keys_by_stem[key.stem].append(key)
    parent_names = {key.directories[:1] for key in indices_by_key}

    entries_by_key: defaultdict[_PathKey, dict[int, tuple[int, bool]]] = defaultdict(dict)
    for entry_index, file in enumerate(files):
        entry_key = _create_key(file)
        scores = {key: _score_match(entry_key, key) for key in keys_by_stem[entry_key.stem]}
        if entry_key.directories[:1] in parent_names:  # cam2/1.jpg is not cam1/1.jpg in a set with both
            scores = {key: score for key, score in scores.items() if score[0]}
        if len(best_keys := _select_best(scores)) > 1:
            first, second = (photos[indices_by_key[key][0]].path for key in best_keys[:2])
            raise CagnetError(f"{file} could be {first} or {second}: give its directory too")
        for key in best_keys:
            entries_by_key[key][entry_index] = scores[key]

    matches: dict[int, int] = {}
    for key, entry_scores in entries_by_key.items():
        if len(best_entries := _select_best(entry_scores)) > 1:
            photo = photos[indices_by_key[key][0]]
            first_file, second_file = (files[index] for index in best_entries[:2])
            raise CagnetError(
                f"{len(best_entries)} entries for photo {photo.id}: {first_file}, {second_file}"
            )
        matches |= dict.fromkeys(indices_by_key[key], best_entries[0])
    return matches


def _create_key(file: str | Path) -> _PathKey:
    # `caption --json` writes the bytes of a name that are not UTF-8 as escapes.
    text = os.fsencode(file).decode(errors="backslashreplace") if isinstance(file, Path) else file
    path = PureWindowsPath(normalize_name(text))  # it accepts both path separators
    return _PathKey(path.stem, path.parent.parts[::-1], path.suffix.lower())


def _score_match(first: _PathKey, second: _PathKey) -> tuple[int, bool]:
    pairs = list(zip(first.directories, second.directories, strict=False))
    equal_count = next((index for index, (one, other) in enumerate(pairs) if one != other), len(pairs))
    return equal_count, first.suffix == second.suffix


def _select_best[Key](scores: dict[Key, tuple[int, bool]]) -> list[Key]:
    best_score = max(scores.values(), default=None)
    return [key for key, score in scores.items() if score == best_score]
