"""Stream values from a JSON file that may be too large to parse at once."""

import codecs
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import ijson

from cagnet.errors import CagnetError, summarize_error
from cagnet.io.files import check_utf8, read_text
from cagnet.io.json_files import DepthChecker


@dataclass(frozen=True)
class _DepthLimitedReader:
    file: BinaryIO
    checker: DepthChecker

    def read(self, size: int) -> bytes:
        self.checker.check(chunk := self.file.read(size))
        return chunk


def stream_json(path: Path, prefix: str) -> Iterator[Any]:
    """The values under an ijson prefix, without holding the file in memory."""
    try:
        with path.open("rb") as file:
            check_utf8(file.peek(), path)
            file.seek(len(codecs.BOM_UTF8) if file.peek().startswith(codecs.BOM_UTF8) else 0)
            yield from ijson.items(_DepthLimitedReader(file, DepthChecker(path)), prefix, use_float=True)
    except (ijson.JSONError, UnicodeError) as error:
        raise CagnetError(f"{path} is not valid JSON: {_locate_syntax_error(path, error)}") from None


def _locate_syntax_error(path: Path, stream_error: Exception) -> str:
    """ijson reports no position, so the file is parsed again by `json`, with every object discarded."""
    try:
        json.loads(read_text(path), object_pairs_hook=lambda _: None)
    except (ValueError, RecursionError) as error:
        return summarize_error(error)
    # `json` also accepts NaN, Infinity and integers above 64 bits. ijson quotes the text around them.
    return " ".join(" ".join(str(stream_error).splitlines()[:2]).split())
