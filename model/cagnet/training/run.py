"""A run directory: `run.json`, `log.jsonl`, `checkpoint.pt` and `weights/`."""

import io
import json
import pickle
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from cagnet.errors import CagnetError, summarize_error
from cagnet.io.files import name_path_in_errors, require_empty_directory, write_atomically, write_text
from cagnet.storage.migrations import migrate_tensors
from cagnet.training.record import RunRecord


@dataclass(frozen=True)
class Run:
    directory: Path

    def read_record(self) -> RunRecord | None:
        path = self.directory / "run.json"
        try:
            return RunRecord.read(path) if path.exists() else None
        except ValueError as error:
            raise CagnetError(f"cannot read {path}: {summarize_error(error)}") from None

    def initialize(self, record: RunRecord) -> None:
        """Write `record` to a new directory, or check that it equals the stored record."""
        if not (stored_record := self.read_record()):
            require_empty_directory(self.directory)
            write_text(self.directory / "run.json", record.model_dump_json(indent=1) + "\n")
            return
        for field, label in (("recipe", "recipe"), ("data", "training set"), ("start", "starting point")):
            if getattr(stored_record, field) != getattr(record, field):
                raise CagnetError(
                    f"{self.directory} holds a run with another {label}: give --out a new directory"
                )

    def append_log(self, entry: dict[str, Any]) -> None:
        path = self.directory / "log.jsonl"
        with name_path_in_errors(path), path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(entry) + "\n")

    def save_checkpoint(self, state: dict[str, Any]) -> None:
        log_path = self.directory / "log.jsonl"
        # Serialized in memory, since torch would replace a full disk's `OSError` with its own error.
        torch.save(
            state | {"log_bytes": log_path.stat().st_size if log_path.exists() else 0},
            content := io.BytesIO(),
        )
        with write_atomically(self.directory / "checkpoint.pt") as temporary_path:
            temporary_path.write_bytes(content.getbuffer())

    def load_checkpoint(self) -> dict[str, Any]:
        """The last checkpoint, or an empty dict for a new run."""
        path = self.directory / "checkpoint.pt"
        if not path.exists():
            return {}
        try:
            checkpoint = torch.load(path, map_location="cpu", weights_only=True)
        except (RuntimeError, EOFError, pickle.UnpicklingError):
            raise CagnetError(f"{path} is damaged: delete it to start the run again") from None
        return checkpoint | {"network": migrate_tensors(checkpoint["network"])}

    def rewind_log(self, checkpoint: dict[str, Any]) -> None:
        """Truncate the log to the checkpoint, since the later steps will be repeated."""
        with (self.directory / "log.jsonl").open("ab") as file:
            file.truncate(min(file.tell(), checkpoint.get("log_bytes", 0)))
