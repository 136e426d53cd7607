"""Parse JSON from untrusted files, with a limit on nesting depth."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from cagnet.errors import CagnetError, summarize_error

MAX_JSON_DEPTH = 64
_NON_STRUCTURAL_BYTES = bytes(set(range(256)) - set(b'"[]{}'))


class DepthChecker:
    """Tracks nesting depth over consecutive chunks of a JSON file.

    ijson has no depth limit, and its memory use is quadratic in the depth.
    """

    def __init__(self, path: Path) -> None:
        self.path, self.depth, self.in_string, self.pending_escape = path, 0, False, b""

    def check(self, chunk: bytes) -> None:
        unescaped = (self.pending_escape + chunk).replace(b"\\\\", b"").replace(b'\\"', b"")
        self.pending_escape = b"\\" if unescaped.endswith(b"\\") else b""
        symbols = np.frombuffer(unescaped.translate(None, _NON_STRUCTURAL_BYTES), np.uint8)
        if not symbols.size:
            return
        in_string = np.logical_xor.accumulate(symbols == ord('"')) ^ self.in_string
        steps = np.isin(symbols, list(b"[{")).astype(np.int8) - np.isin(symbols, list(b"]}"))
        depths = self.depth + np.cumsum(steps * ~in_string)
        if depths.max() > MAX_JSON_DEPTH:
            raise CagnetError(f"{self.path} exceeds the JSON nesting limit of {MAX_JSON_DEPTH} levels")
        self.depth, self.in_string = int(depths[-1]), bool(in_string[-1])


def parse_json(content: bytes, path: Path) -> Any:
    """Parse `content`. Error messages name `path`."""
    DepthChecker(path).check(content)
    try:
        return json.loads(content)
    except (ValueError, RecursionError) as error:
        raise CagnetError(f"{path} is not valid JSON: {summarize_error(error)}") from None


def read_json(path: Path) -> Any:
    return parse_json(path.read_bytes(), path)
