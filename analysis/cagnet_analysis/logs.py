"""Read a run's `log.jsonl` incrementally."""

import io
import json
from contextlib import suppress
from pathlib import Path
from threading import Lock

import pandas as pd
import pyarrow
from pyarrow.json import read_json

# The length of the already parsed suffix that is compared, to detect a log truncated by a resumed run.
TAIL_BYTES = 1024


class LogReader:
    _tail: bytes
    _entries: pd.DataFrame

    def __init__(self, path: Path) -> None:
        self.path, self._lock = path, Lock()
        self._reset_state()

    def read_entries(self) -> pd.DataFrame:
        """A row for each logged step. Only what was appended since the last call is parsed."""
        with self._lock, suppress(FileNotFoundError), self.path.open("rb") as file:
            file.seek(self._offset - len(self._tail))
            if file.read(len(self._tail)) != self._tail:
                self._reset_state()
                file.seek(0)
            appended = file.read()
            if complete_lines := appended[: appended.rfind(b"\n") + 1]:  # the last may be partial
                entries = pd.concat([self._entries, self._parse_lines(complete_lines)], ignore_index=True)
                # Where a resumed run repeats steps, the last occurrence is kept.
                next_steps = entries["step"][::-1].cummin()[::-1].shift(-1)
                self._entries = entries[~(next_steps <= entries["step"])]
                self._offset += len(complete_lines)
                self._tail = (self._tail + complete_lines)[-TAIL_BYTES:]
        return self._entries

    def _reset_state(self) -> None:
        self._offset, self._tail, self.invalid_line_count = 0, b"", 0
        self._entries = pd.DataFrame({"step": []}, dtype=float)

    def _parse_lines(self, lines: bytes) -> pd.DataFrame:
        try:
            entries = read_json(io.BytesIO(lines)).to_pandas()
        except pyarrow.ArrowInvalid:  # the faster parser rejects the whole input for one invalid line
            entries = pd.DataFrame([_parse_line(line) for line in lines.splitlines() if line.strip()])
        entries = entries.reindex(columns=entries.columns.union(["step"], sort=False))
        entries = entries.apply(pd.to_numeric, errors="coerce").astype(float)
        self.invalid_line_count += int(entries["step"].isna().sum())
        return entries.dropna(subset="step")


def _parse_line(line: bytes) -> dict[str, object]:
    with suppress(ValueError):
        if isinstance(entry := json.loads(line), dict):
            return entry
    return {"step": None}
