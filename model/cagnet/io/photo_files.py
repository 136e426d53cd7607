"""Find the image file that an annotation refers to."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path, PureWindowsPath

from cagnet.errors import CagnetError, PhotoError
from cagnet.io.images import RAW_SUFFIXES, SUFFIXES, is_photo

PHOTO_DIRECTORIES = ("images", "VG_100K", "VG_100K_2", "data")
# Label Studio prefixes the name of each upload.
UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}-(?=.)")


def normalize_name(name: str) -> str:
    """macOS tools often store file names in NFD, and annotation files have them in NFC."""
    return unicodedata.normalize("NFC", name)


class PhotoFiles:
    """The images in a data set's directory, by id, file name or relative path."""

    def __init__(self, directory: Path, preferred_directories: Sequence[Path] = ()) -> None:
        self.directories = [*preferred_directories, *(directory / name for name in (*PHOTO_DIRECTORIES, "."))]
        self._listings: dict[Path, dict[str, list[Path]]] = {}
        self._names_by_path: dict[Path, PureWindowsPath] = {}

    def __getitem__(self, name: str) -> Path:
        """Raises `PhotoError` if no file matches `name`, and `CagnetError` if the match is ambiguous."""
        annotated = PureWindowsPath(name)  # it accepts both path separators
        path = self._find_exact(annotated) or self._find_by_stem(annotated)
        if path is None and UPLOAD_PREFIX.match(annotated.name):
            path = self._find_by_stem(PureWindowsPath(UPLOAD_PREFIX.sub("", annotated.name)))
        if path is None:
            raise PhotoError(f"{name}: no such photo")
        if (other := self._names_by_path.setdefault(path, annotated)) != annotated:
            raise CagnetError(f"photos {other.as_posix()} and {annotated.as_posix()} both match {path}")
        return path

    def _find_exact(self, annotated: PureWindowsPath) -> Path | None:
        for directory in self.directories:
            path = self._join_path(directory, annotated.parts)
            if path.is_file() and (path.suffix.lower() in RAW_SUFFIXES or is_photo(path)):
                return path
        return None

    def _find_by_stem(self, annotated: PureWindowsPath) -> Path | None:
        """The file may have been converted to another format, or moved out of its subdirectory."""
        has_suffix = annotated.suffix.lower() in SUFFIXES | RAW_SUFFIXES
        stem = normalize_name(annotated.stem if has_suffix else annotated.name)
        subdirectories = [
            self._join_path(directory, annotated.parent.parts) for directory in self.directories
        ]
        for directory in dict.fromkeys([*subdirectories, *self.directories]):
            paths = self._list_by_stem(directory).get(stem, [])
            matches = [path for path in paths if path.suffix.lower() in SUFFIXES]
            matches = matches or list(filter(is_photo, paths))
            if len(matches) > 1:
                raise CagnetError(f"photo {stem} could be {matches[0]} or {matches[1]}: remove one")
            if matches:
                return matches[0]
        return None

    def _join_path(self, directory: Path, parts: Sequence[str]) -> Path:
        """`directory` joined with `parts`, each in the Unicode normal form that it has on disk."""
        for part in parts:
            path = directory / part.replace("\\", "/")  # a root is spelled as a backslash
            if not part.isascii() and not path.exists():
                name = normalize_name(part)
                siblings = self._list_by_stem(directory).get(Path(name).stem, [])
                path = next((sibling for sibling in siblings if normalize_name(sibling.name) == name), path)
            directory = path
        return directory

    def _list_by_stem(self, directory: Path) -> dict[str, list[Path]]:
        if directory not in self._listings:
            listing = self._listings[directory] = defaultdict(list)
            for path in sorted(directory.glob("*")):
                listing[normalize_name(path.stem)].append(path)
        return self._listings[directory]
