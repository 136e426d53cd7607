"""The JSON Lines of `cagnet caption`: one `PhotoRecord` on each line."""

import codecs
import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import takewhile
from pathlib import Path
from typing import Any, TextIO

from pydantic import BaseModel, ValidationError

from cagnet.errors import CagnetError, summarize_error
from cagnet.formats.entries import ImageEntry, get_declared_size
from cagnet.io.files import check_utf8
from cagnet.regions import Box, PhotoRecord

# A file is JSON Lines if its first `PREFIX_BYTES` have both of these keys, which COCO does not use.
RECORD_KEY_PATTERNS = (rb'"file"\s*:', rb'"regions"\s*:')
PREFIX_BYTES = 2**20


class _EditedRegion(BaseModel):
    box: Box
    label: str | None = None
    caption: str | None = None


class _EditedRecord(BaseModel):
    """A `PhotoRecord` that a user wrote or corrected, of which only the boxes are required."""

    file: str
    width: float | None = None
    height: float | None = None
    regions: list[_EditedRegion]


def is_jsonl(path: Path) -> bool:
    with path.open("rb") as file:
        check_utf8(prefix := file.read(PREFIX_BYTES), path)
    return all(re.search(pattern, prefix) for pattern in RECORD_KEY_PATTERNS)


def read_jsonl(path: Path) -> Iterator[ImageEntry]:
    """A photo's id is its path. The phrase of a region without a caption is its label."""
    for _, record in read_records(path, _EditedRecord):
        regions = [
            (x0, y0, x1 - x0, y1 - y0, region.caption or region.label)
            for region in record.regions
            for x0, y0, x1, y1 in [region.box]
        ]
        labels = [region.label or "" for region in record.regions]
        yield ImageEntry(record.file, record.file, get_declared_size(dict(record)), regions, labels)


def parse_json_values(text: str) -> Iterator[Any]:
    """One JSON value, or several concatenated as in JSON Lines."""
    decoder, non_whitespace = json.JSONDecoder(), re.compile(r"\S")
    if not (match := non_whitespace.search(text)):
        raise ValueError("it is empty")
    while match:
        value, end = decoder.raw_decode(text, match.start())
        yield value
        match = non_whitespace.search(text, end)


def write_json_array(file: TextIO, items: Iterable[Any]) -> None:
    """Stream a JSON array with one item on each line. It is ASCII, as pycocotools sets no encoding."""
    file.write("[")
    for index, item in enumerate(items):
        file.write(f"{',' if index else ''}\n{json.dumps(item)}")
    file.write("\n]")


def read_records[Record: BaseModel](path: Path, record_type: type[Record]) -> Iterator[tuple[int, Record]]:
    """Stream each record with the number of its first line."""
    for line_number, content in _split_records(path):
        try:
            yield line_number, record_type.model_validate_json(content)
        except ValidationError as error:
            cause = f"not a record of `cagnet caption --json` ({summarize_error(error)})"
            raise CagnetError(f"{path}, line {line_number}: {cause}") from None


def _split_records(path: Path) -> Iterator[tuple[int, bytes]]:
    """A record continues up to the next line that starts with a brace, so it may be indented, as by jq."""
    first_line_number, lines = 0, list[bytes]()
    with path.open("rb") as file:
        check_utf8(file.peek(), path)
        for line_number, line in enumerate(file, 1):
            line = line.removeprefix(codecs.BOM_UTF8)
            if lines and line.startswith(b"{"):
                yield first_line_number, b"".join(lines)
                lines.clear()
            if line.strip():
                first_line_number = first_line_number if lines else line_number
                lines.append(line)
    if lines:
        yield first_line_number, b"".join(lines)


def recover_records(partial_path: Path) -> Iterator[PhotoRecord]:
    """The records of an interrupted job. The file is then truncated at its first incomplete line."""
    valid_bytes = 0
    with partial_path.open("a+b") as file:
        file.seek(0)
        with suppress(ValidationError):
            for line in takewhile(lambda line: line.endswith(b"\n"), file):
                yield PhotoRecord.model_validate_json(line)
                valid_bytes += len(line)
        file.truncate(valid_bytes)


def write_record(file: TextIO, record: PhotoRecord) -> None:
    print(record.model_dump_json(), file=file, flush=True)
