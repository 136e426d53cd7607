"""Checks that an output replaces nothing but this program's own earlier output."""

__lazy_modules__ = ["cagnet.io.contact_sheet"]

from collections.abc import Sequence, Set
from pathlib import Path

from cagnet.errors import CagnetError
from cagnet.io.contact_sheet import is_contact_sheet
from cagnet.io.images import SUFFIXES, is_photo
from cagnet.io.json_files import parse_json

# The keys that identify each command's JSON output, and a weights manifest.
CAPTION_KEYS = frozenset({"file", "width", "height", "regions"})
SEARCH_KEYS = frozenset({"file", "box", "score", "caption"})
EVALUATE_KEYS = frozenset({"mAP", "box_AP"})
NAMING_KEYS = frozenset({"true_boxes", "exact"})
BENCHMARK_KEYS = frozenset({"device"})
MANIFEST_KEYS = frozenset({"format", "backbone", "variants", "files"})
WEIGHTS_FILE_PATTERNS = ("manifest.json", "vocabulary.json", "nouns-*.json", "*.safetensors")
PICTURE_SUFFIXES = (".jpg", ".jpeg", ".png", ".webp")
MAX_RECORD_BYTES = 2**24


def check_output(output: Path | None, record_keys: Set[str], inputs: Sequence[Path | None] = ()) -> None:
    """`output` must be new, empty, or JSON Lines whose first record has `record_keys`, and not an input."""
    if output is None or str(output) == "-":
        return
    is_input = output.exists() and any(path and path.exists() and output.samefile(path) for path in inputs)
    if output.suffix.lower() in SUFFIXES or output.is_dir() or is_input or is_photo(output):
        raise CagnetError(f"--json needs a file of its own, and {output} is a photo, a directory or an input")
    if not output.exists():
        return
    if not output.is_file():
        raise CagnetError(f"--json needs a regular file, or - for standard output, not {output}")
    with output.open("rb") as file:
        first_line = file.readline(MAX_RECORD_BYTES)
    if first_line and not _is_record(first_line, record_keys, output):
        raise CagnetError(f"{output} is not an earlier output of this command: give --json another path")


def check_picture_output(output: Path) -> None:
    """`output` must be new, or a contact sheet that this program drew."""
    if output.suffix.lower() not in PICTURE_SUFFIXES:
        raise CagnetError(f"--draw needs a file that ends in {', '.join(PICTURE_SUFFIXES)}, not {output}")
    if output.exists() and not is_contact_sheet(output):
        raise CagnetError(f"{output} is not an earlier output of this command: give --draw another path")


def check_weights_output(output_directory: Path) -> None:
    """Weights files in `output_directory` may be replaced only if it holds a cagnet manifest."""
    manifest = output_directory / "manifest.json"
    if manifest.is_file() and _is_record(manifest.read_bytes(), MANIFEST_KEYS, manifest):
        return
    if existing := [path for pattern in WEIGHTS_FILE_PATTERNS for path in output_directory.glob(pattern)]:
        raise CagnetError(f"{existing[0]} is not part of cagnet weights: give --out another directory")


def _is_record(content: bytes, keys: Set[str], path: Path) -> bool:
    try:
        record = parse_json(content, path)
    except CagnetError:
        return False
    return isinstance(record, dict) and record.keys() >= keys
