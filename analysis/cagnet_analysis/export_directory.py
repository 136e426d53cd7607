"""Write exported files, replacing only files that an earlier export wrote and nobody has edited."""

from collections.abc import Iterable, Mapping
from pathlib import Path

from cagnet.errors import CagnetError
from cagnet.io.files import compute_digest, write_atomically, write_text
from cagnet.storage.documents import VersionedDocument
from cagnet_analysis.runs import report_read_errors

MANIFEST_FILE = ".cagnet-export.json"


class ExportManifest(VersionedDocument):
    digests: dict[str, list[str]]  # by relative path: the contents that an export may have left there


def check_replaceable(directory: Path, names: Iterable[str]) -> None:
    digests = _read_digests(directory)
    for name in names:
        if (path := directory / name).exists(follow_symlinks=False) and (
            not path.is_file() or compute_digest(path.read_bytes()) not in digests.get(name, ())
        ):
            raise CagnetError(
                f"{path} is not an unedited output of cagnet export: move it, or give another --out"
            )


def write_files(directory: Path, contents: Mapping[str, bytes]) -> None:
    """The manifest is written first and lists old and new contents, so an interrupted export can be rerun."""
    check_replaceable(directory, contents)
    digests = _read_digests(directory)
    for name, content in contents.items():
        existing = [path.read_bytes()] if (path := directory / name).exists() else []
        digests[name] = sorted(set(map(compute_digest, [content, *existing])))
    write_text(directory / MANIFEST_FILE, ExportManifest(digests=digests).model_dump_json(indent=1) + "\n")
    for name, content in contents.items():
        with write_atomically(directory / name) as temporary_path:
            temporary_path.write_bytes(content)


def _read_digests(directory: Path) -> dict[str, list[str]]:
    with report_read_errors(str(directory), MANIFEST_FILE):
        return ExportManifest.read(path).digests if (path := directory / MANIFEST_FILE).exists() else {}
