"""Stage the files of a conversion, and let them replace only this program's own unmodified output."""

import filecmp
import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from cagnet.errors import CagnetError, format_names
from cagnet.io.files import TEMPORARY_PREFIX, name_path_in_errors, write_text
from cagnet.io.images import is_photo
from cagnet.io.json_files import read_json


@contextmanager
def stage_outputs(manifest_path: Path) -> Iterator[Path]:
    """Yield an empty directory. On success, its files move to the directory of `manifest_path`.

    The manifest maps each output's relative path to its checksum. If any existing file would be lost,
    nothing is moved. A photo is never entered in the manifest, and so is never replaced.
    """
    output_directory = manifest_path.parent
    output_directory.mkdir(parents=True, exist_ok=True)
    checksums = _read_manifest(manifest_path)
    with TemporaryDirectory(prefix=TEMPORARY_PREFIX, dir=output_directory) as directory_name:
        staging_directory = Path(directory_name)
        with name_path_in_errors(output_directory):
            yield staging_directory
        staged = {
            path.relative_to(staging_directory).as_posix(): path
            for path in sorted(staging_directory.rglob("*"))
            if path.is_file()
        }
        changed = [name for name, path in staged.items() if not _are_equal(path, output_directory / name)]
        for name in changed:
            _check_replaceable(output_directory / name, checksums.get(name))
        # Their class ids would refer to the previous class list.
        if stale := [name for name in checksums if name not in staged and (output_directory / name).exists()]:
            cause = f"has {format_names(stale)} from a conversion of other photos"
            raise CagnetError(f"{output_directory} {cause}: give --out a new directory")
        manifest = {name: _compute_checksum(path) for name, path in staged.items() if not is_photo(path)}
        for name in changed:
            (output_directory / name).parent.mkdir(exist_ok=True)
            staged[name].replace(output_directory / name)
        write_text(manifest_path, json.dumps(manifest))


def _read_manifest(path: Path) -> dict[str, str]:
    if not isinstance(manifest := read_json(path) if path.exists() else {}, dict):
        raise CagnetError(f"{path} must map file names to checksums")
    return manifest


def _are_equal(staged_path: Path, path: Path) -> bool:
    return path.is_file() and filecmp.cmp(staged_path, path, shallow=False)


def _check_replaceable(path: Path, expected_checksum: str | None) -> None:
    if not os.path.lexists(path):
        return
    if not path.is_file():
        raise CagnetError(f"{path} exists and is not a regular file: give --out another path")
    if expected_checksum is None and path.stat().st_size:
        raise CagnetError(f"{path} is not an earlier output of this command: give --out another path")
    if expected_checksum not in (None, _compute_checksum(path)):
        raise CagnetError(f"{path} was modified after it was converted: give --out another path")


def _compute_checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
