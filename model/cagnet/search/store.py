"""The index on disk: immutable, memory-mapped segments of photos' entries, keyed by the photos' content.

A SQLite table maps each file to its key, so that a file is hashed again only when its status changes.
"""

import os
import sqlite3
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from itertools import batched
from pathlib import Path

import torch
from filelock import FileLock
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from tqdm import tqdm

from cagnet.io.files import remove_temporary_files, write_atomically
from cagnet.search.entries import concatenate_entries
from cagnet.storage.cache import Entry, hash_file

SEGMENT_SIZE = 1024  # photos; smaller segments are merged up to it
KEY_BYTES = 16
SCHEMA = "CREATE TABLE IF NOT EXISTS files (path BLOB PRIMARY KEY, status TEXT, key BLOB) WITHOUT ROWID"


def get_keys(segment: Entry) -> list[bytes]:
    content = segment["keys"].numpy().tobytes()
    return [content[start : start + KEY_BYTES] for start in range(0, len(content), KEY_BYTES)]


class Store:
    """Several processes may use one directory at once."""

    def __init__(self, directory: Path) -> None:
        directory.mkdir(parents=True, exist_ok=True)
        self.directory, self.lock = directory, FileLock(directory / ".lock")

    def register_files(self, paths: Sequence[Path], directories: Sequence[Path]) -> list[bytes]:
        """The key of each file, or b"" if it cannot be read. Deleted files are forgotten.

        A file counts as deleted if it lay under `directories` or its content is now at another path, so
        searching one drive does not evict the photos of another that is unplugged.
        """
        with self._open_database() as database:
            stored = {path: (status, key) for path, status, key in database.execute("SELECT * FROM files")}
        keys, changed = list[bytes](), []
        for path in tqdm(paths, "Checking files", delay=2, disable=None, leave=False):
            name = os.fsencode(path.absolute())
            try:
                stat = path.stat()
                status = f"{stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns} {stat.st_ino}"
                stored_status, key = stored.pop(name, ("", b""))
                if status != stored_status:
                    changed.append((name, status, key := bytes.fromhex(hash_file(path))))
                keys.append(key)
            except OSError:
                keys.append(b"")
        prefixes, present = (
            tuple(os.fsencode(f"{path.absolute()}{os.sep}") for path in directories),
            set(keys),
        )
        deleted = [
            (name,)
            for name, (_, key) in stored.items()
            if (key in present or name.startswith(prefixes)) and not os.path.lexists(name)
        ]
        with self._open_database() as database:
            database.executemany("REPLACE INTO files VALUES (?, ?, ?)", changed)
            database.executemany("DELETE FROM files WHERE path = ?", deleted)
        return keys

    def add_entries(self, entries: Mapping[bytes, Entry]) -> None:
        keys = torch.frombuffer(bytearray(b"".join(entries)), dtype=torch.uint8)
        content = save(concatenate_entries(list(entries.values())) | {"keys": keys})
        with (
            self.lock,
            write_atomically(self.directory / f"{uuid.uuid4().hex}.safetensors") as temporary_path,
        ):
            temporary_path.write_bytes(content)

    def load_segments(self) -> list[Entry]:
        """Every segment, after dropping the entries that no file refers to and merging small segments."""
        with self._open_database() as database:
            remove_temporary_files(self.directory)
            unseen = {key for (key,) in database.execute("SELECT key FROM files")}
            outdated, small = dict[Path, set[bytes]](), dict[Path, set[bytes]]()
            for path, segment in self._map_segments().items():
                live = unseen.intersection(keys := get_keys(segment))
                unseen -= live
                if len(live) < len(keys):
                    outdated[path] = live
                elif len(keys) < SEGMENT_SIZE // 2:
                    small[path] = live
            if outdated or len(small) > 1:
                self._rewrite_segments(outdated | small)
            return list(self._map_segments().values())

    def _rewrite_segments(self, live_keys: Mapping[Path, set[bytes]]) -> None:
        def iterate_entries() -> Iterator[tuple[bytes, Entry]]:
            for path, live in live_keys.items():
                keys, counts = get_keys(segment := load_file(path)), segment.pop("counts").tolist()
                parts = {name: values.split(counts) for name, values in segment.items() if name != "keys"}
                for index, key in enumerate(keys):
                    if key in live:
                        yield key, {name: values[index] for name, values in parts.items()}

        for entries in batched(iterate_entries(), SEGMENT_SIZE):
            self.add_entries(dict(entries))
        for path in live_keys:
            with suppress(PermissionError):  # Windows cannot delete a file that is mapped
                path.unlink()

    def _map_segments(self) -> dict[Path, Entry]:
        segments = {}
        for path in sorted(self.directory.glob("*.safetensors")):
            try:
                segments[path] = load_file(path)
            except SafetensorError:  # its photos are then encoded again
                path.unlink()
        return segments

    @contextmanager
    def _open_database(self) -> Iterator[sqlite3.Connection]:
        with self.lock, closing(sqlite3.connect(self.directory / "files.sqlite")) as database, database:
            database.execute(SCHEMA)
            yield database
