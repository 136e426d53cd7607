"""Expand the paths into a list of photos."""

import logging
import os
from collections import deque
from collections.abc import Iterator, Sequence
from pathlib import Path

from cagnet.errors import CagnetError, format_names
from cagnet.io.images import RAW_SUFFIXES, is_photo

DRAWING_SUFFIX = ".regions.jpg"
# Thumbnails, deleted files and snapshots of Synology, QNAP, Windows and macOS archives, in lower case.
SYSTEM_DIRECTORIES = frozenset(
    [
        *("@eadir", "#recycle", "#snapshot"),
        *("@recycle", "@recently-snapshot"),
        *("$recycle.bin", "recycler", "system volume information"),
        "__macosx",
    ]
)
logger = logging.getLogger(__name__)


def find_photos(paths: Sequence[str | Path], exclude_patterns: Sequence[str] = ()) -> list[Path]:
    """The given files and the photos under the given directories, each file once."""
    if not all(Path(pattern).parts for pattern in exclude_patterns):
        raise CagnetError("--exclude needs a glob pattern, such as '*.png' or drafts")
    photos_by_target: dict[str, Path] = {}
    raw_paths = []
    for path in map(Path, paths):
        if _is_excluded(path, exclude_patterns):
            continue
        if not path.is_dir():
            photos_by_target.setdefault(os.path.realpath(path), path)
            continue
        paths_by_target: dict[str, Path] = {}
        for file_path in _walk_files(path, exclude_patterns):
            if file_path.suffix.lower() in RAW_SUFFIXES:
                raw_paths.append(file_path)
            elif not file_path.name.endswith(DRAWING_SUFFIX) and is_photo(file_path):
                paths_by_target.setdefault(os.path.realpath(file_path), file_path)
        for target in sorted(paths_by_target, key=paths_by_target.__getitem__):
            photos_by_target.setdefault(target, paths_by_target[target])
    if raw_paths:
        logger.warning("Skipped %d camera raw files: %s", len(raw_paths), format_names(sorted(raw_paths)))
    if not photos_by_target:
        raise CagnetError(f"no photos in {format_names(paths)}")
    return list(photos_by_target.values())


def _walk_files(root: Path, exclude_patterns: Sequence[str]) -> Iterator[Path]:
    """Symlinks are followed last, so that a file is first yielded under its own path."""
    # A symlink to an ancestor of `root` is a loop too.
    visited, pending = set(root.resolve().parents), deque([root])

    def is_included(path: Path) -> bool:
        is_system = path.name.startswith(".") or path.name.lower() in SYSTEM_DIRECTORIES
        return not is_system and not _is_excluded(path, exclude_patterns)

    while pending:
        top = pending.popleft()
        # Unlike `Path`'s, the predicates of `os.path` raise no `PermissionError` on Python 3.12.
        if not os.path.isdir(top):  # noqa: PTH112
            yield from [] if _is_special_file(top) else [top]
            continue
        for directory, subdirectory_names, file_names in top.walk(on_error=_log_unreadable):
            if (target := Path(os.path.realpath(directory))) in visited:
                subdirectory_names.clear()
                continue
            visited.add(target)
            subdirectory_names[:] = sorted(
                name for name in subdirectory_names if is_included(directory / name)
            )
            for path in filter(is_included, map(directory.joinpath, sorted(file_names))):
                if os.path.islink(path):  # noqa: PTH114
                    pending.append(path)
                elif not _is_special_file(path):
                    yield path


def _is_excluded(path: Path, patterns: Sequence[str]) -> bool:
    return any(path.absolute().match(pattern) for pattern in patterns)


def _is_special_file(path: Path) -> bool:
    """Opening a FIFO or a device can block. A broken symlink is kept, to be reported as unreadable."""
    return os.path.exists(path) and not os.path.isfile(path)  # noqa: PTH110, PTH113


def _log_unreadable(error: OSError) -> None:
    logger.warning("Skipped %s: %s", error.filename, error.strerror)


def format_path(path: Path) -> str:
    """A path as text, also where its bytes are not UTF-8."""
    return os.fsencode(path).decode(errors="backslashreplace")
