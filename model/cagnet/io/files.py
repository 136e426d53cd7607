"""Atomic writes, directory locks, reading text and TOML, and the cache directory."""

import hashlib
import json
import os
import re
import tomllib
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from cagnet.errors import CagnetError

TEMPORARY_PREFIX, MAX_SUFFIX_LENGTH = ".cagnet-tmp-", 16
# The second form is that of version 0.1.0.
TEMPORARY_NAME = re.compile(rf"{re.escape(TEMPORARY_PREFIX)}.+|\.\d+\.(checkpoint\.pt|.+\.safetensors)")


def get_cache_directory() -> Path:
    return Path(os.environ.get("CAGNET_CACHE") or Path.home() / ".cache" / "cagnet")


def compute_digest(*parts: bytes | str) -> str:
    hasher = hashlib.sha256()
    for part in parts:
        hasher.update(part.encode() if isinstance(part, str) else part)
        hasher.update(b"\0")
    return hasher.hexdigest()[:32]


def get_file_version(path: Path) -> str:
    """Text that changes whenever the file does, without reading it."""
    try:
        status = path.stat()
    except OSError:
        return repr(path)
    return repr((path.resolve(), status.st_size, status.st_mtime_ns, status.st_ctime_ns))


def check_utf8(first_bytes: bytes, path: Path) -> None:
    """Refuse UTF-16 and UTF-32, which PowerShell and Excel write, by name."""
    if not (encoding := json.detect_encoding(first_bytes)).startswith("utf-8"):
        raise CagnetError(f"{path} is {encoding[:6].upper()} text: save it as UTF-8")


def read_text(path: Path) -> str:
    """Read UTF-8, with or without a byte order mark."""
    check_utf8(content := path.read_bytes(), path)
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line_number = error.object.count(b"\n", 0, error.start) + 1
        raise CagnetError(f"{path} is not UTF-8 text (line {line_number}): save it as UTF-8") from None


def read_toml(path: Path) -> dict[str, Any]:
    return parse_toml(read_text(path), str(path))


def parse_toml(text: str, origin: str) -> dict[str, Any]:
    try:
        return tomllib.loads(text)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise CagnetError(f"{origin} is not valid TOML: {error}") from None


@contextmanager
def name_path_in_errors(path: Path, temporary_path: Path | None = None) -> Iterator[None]:
    """Attribute to `path` an `OSError` that names no file, as on a full disk, or names `temporary_path`."""
    try:
        yield
    except OSError as error:
        if error.strerror and error.filename in (None, str(temporary_path)):
            raise OSError(error.errno, error.strerror, str(path)) from error
        raise


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path with the suffix of `path`, which it atomically replaces on success."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f"{TEMPORARY_PREFIX}{uuid.uuid4().hex}{path.suffix[:MAX_SUFFIX_LENGTH]}")
    try:
        with name_path_in_errors(path, temporary_path):
            yield temporary_path
            temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def remove_temporary_files(directory: Path) -> None:
    """Remove the files of a killed `write_atomically`. The caller must hold the lock of `directory`."""
    for path in directory.glob(".*"):
        if TEMPORARY_NAME.fullmatch(path.name):
            path.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8")


def claim_directory(marker: Path, text: str, conflict_description: str) -> None:
    """Write `text` to `marker` in an empty directory, or check that an existing `marker` equals it."""
    if not marker.exists():
        require_empty_directory(marker.parent)
        write_text(marker, text + "\n")
    elif marker.read_text(encoding="utf-8").strip() != text:
        raise CagnetError(f"{marker.parent} holds a {conflict_description}: give a new directory")


def require_empty_directory(directory: Path) -> None:
    if any(directory.glob("[!.]*")):
        raise CagnetError(f"{directory} holds other files: give a new directory")


@contextmanager
def lock_for_writing(directory: Path, file: str = "") -> Iterator[None]:
    """Lock `directory` and remove its stale temporary files, or lock only `file` in it."""
    directory.mkdir(parents=True, exist_ok=True)
    lock = FileLock(directory / (f".{file}.lock" if file else ".lock"))
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise CagnetError(f"{directory / file} is being written by another process") from None
    try:
        if not file:
            remove_temporary_files(directory)
            remove_temporary_files(directory / "weights")
        yield
    finally:
        lock.release()
