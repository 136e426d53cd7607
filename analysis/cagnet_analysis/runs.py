"""Find and read run directories. An unreadable file is reported, and everything else is still returned."""

import json
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple
from zipfile import BadZipFile
from zlib import error as ZlibError

import numpy as np

from cagnet.errors import CagnetError, summarize_error
from cagnet.io.files import get_file_version
from cagnet.training.record import RunRecord
from cagnet_analysis.records import ARRAYS_FILE, OUTCOME_KEYS, SCORES_FILE, BoxSource, Outcomes, Record
from cagnet_analysis.studies import DEFAULT_STUDY, find_definition_files, load_catalogue

RECORDED = Path(__file__).parent / "recorded"
RUN_FILE, LOG_FILE = "run.json", "log.jsonl"
MAX_SEARCH_DEPTH = 3
MAX_DEFAULT_RUNS = 15  # every row and seed of the default study


@dataclass(frozen=True)
class Run:
    name: str
    directory: Path
    metadata: RunRecord
    record: Record | None = field(hash=False)  # None until the run is scored

    @property
    def variant(self) -> str:
        return self.metadata.recipe.variant

    @property
    def seedless_name(self) -> str:
        return re.sub(r"-seed\d+$", "", self.name)

    def get_settings(self) -> dict[str, Any]:
        """Each setting by its dotted key."""
        datasets = " + ".join(f"{data.name} ({data.photos:,} photos)" for data in self.metadata.data)
        settings = dict(_flatten_table(self.metadata.recipe.model_dump()))
        return settings | {"data": datasets, "start": self.metadata.start[:12]}

    def read_arrays(self, prefix: str) -> dict[str, np.ndarray]:
        """The arrays whose keys start with `prefix`, by the last component of their keys."""
        with self.report_read_errors(ARRAYS_FILE) as path, path.open("rb") as file, np.load(file) as stored:
            return {key.split("/")[-1]: stored[key] for key in stored.files if key.startswith(prefix)}

    def read_outcomes(self, source: BoxSource) -> Outcomes:
        arrays = self.read_arrays(f"{source}/")
        with self.report_read_errors(ARRAYS_FILE):
            return Outcomes._make(arrays[key] for key in OUTCOME_KEYS)

    @contextmanager
    def report_read_errors(self, file_name: str) -> Iterator[Path]:
        with report_read_errors(self.name, file_name):
            yield self.directory / file_name


class RunSearchResult(NamedTuple):
    runs: dict[str, Run]
    errors: list[str]


def find_runs(directories: Sequence[Path]) -> RunSearchResult:
    """The runs in and under `directories` or, if that is empty, the project's recorded runs."""
    names: dict[Path, str] = {}
    errors = []
    for directory in directories or sorted(RECORDED.iterdir()):
        root = directory.resolve()
        if not (paths := list(_find_run_directories(root))):
            cause = f"holds no run: a run has a {RUN_FILE}" if root.is_dir() else "is not a directory"
            errors.append(f"{directory} {cause}")
        base = root if len(directories) == 1 and paths != [root] else root.parent
        names |= {path: _decode_path(path.relative_to(base)) for path in paths}
    name_counts, runs = Counter(names.values()), {}
    for path, name in names.items():
        name = name if name_counts[name] == 1 else _decode_path(path)
        try:
            with report_read_errors(name, RUN_FILE):
                metadata = RunRecord.read(path / RUN_FILE)
            runs[name] = Run(name, path, metadata, None)  # kept if only the scores are unreadable
            if (path / SCORES_FILE).exists():
                with report_read_errors(name, SCORES_FILE):
                    runs[name] = Run(name, path, metadata, Record.read(path / SCORES_FILE))
        except CagnetError as error:
            errors.append(str(error))
    return RunSearchResult(runs, errors)


def get_run_file_versions(directories: Sequence[Path]) -> list[str]:
    """A value that changes when a run or study under `directories` is created, scored or deleted."""
    paths = [path for directory in directories for path in _find_run_directories(directory)]
    files = [path / name for path in paths for name in (RUN_FILE, SCORES_FILE)]
    files += [
        file for parent in sorted({path.parent for path in paths}) for file in find_definition_files(parent)
    ]
    return list(map(get_file_version, files))


def select_default_runs(runs: Sequence[Run]) -> list[Run]:
    """At most `MAX_DEFAULT_RUNS` runs. If there are more, those of `DEFAULT_STUDY` take precedence."""
    study_runs = [
        run
        for row in load_catalogue().studies[DEFAULT_STUDY].rows
        for run in runs
        if run.seedless_name != run.name and run.seedless_name.rpartition("/")[2] == row.name
    ]
    study_runs.sort(key=lambda run: run.directory.parent)
    return list(study_runs if study_runs and len(runs) > MAX_DEFAULT_RUNS else runs)[:MAX_DEFAULT_RUNS]


def select_default_pair(runs: Iterable[Run]) -> list[Run]:
    """Up to two recorded runs to compare. They differ in more than their seed, if any two do."""
    if not (recorded := select_default_runs([run for run in runs if run.record])):
        return []
    first, *others = recorded
    return [first, *sorted(others, key=lambda run: run.seedless_name == first.seedless_name)[:1]]


@contextmanager
def report_read_errors(owner_name: str, file_name: str) -> Iterator[None]:
    """Convert a failure to read or parse a file into a `CagnetError` that names it."""
    try:
        yield
    except (CagnetError, OSError, ValueError, TypeError, KeyError, EOFError, BadZipFile, ZlibError) as error:
        cause = getattr(error, "strerror", None) or summarize_error(error)
        raise CagnetError(f"{owner_name}: cannot read {file_name}: {cause}") from None


def _find_run_directories(directory: Path, depth: int = MAX_SEARCH_DEPTH) -> Iterator[Path]:
    if any((directory / name).exists() for name in (RUN_FILE, LOG_FILE)):
        yield directory
    elif depth:
        for child in sorted(filter(Path.is_dir, directory.glob("[!.]*"))):
            yield from _find_run_directories(child, depth - 1)


def _decode_path(path: Path) -> str:
    return os.fsencode(path.as_posix()).decode(errors="backslashreplace")


def _flatten_table(table: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in table.items():
        if isinstance(value, dict):
            yield from _flatten_table(value, f"{prefix}{key}.")
        else:
            yield prefix + key, json.dumps(value) if isinstance(value, tuple) else value
