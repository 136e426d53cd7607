"""Atomic writes after a kill or on a full disk."""

import errno
import subprocess
import sys

import pytest

from cagnet.io.files import lock_for_writing, write_atomically


def test_the_next_writer_removes_the_temporary_files_of_a_killed_one(tmp_path):
    script = """
import os, pathlib, sys
from cagnet.io.files import write_atomically
run = pathlib.Path(sys.argv[1])
with write_atomically(run / "checkpoint.pt") as first, write_atomically(run / "weights" / "a.json") as second:
    first.touch(), second.touch(), os._exit(1)
"""
    subprocess.run([sys.executable, "-c", script, tmp_path])
    for name in (".4242.checkpoint.pt", ".2024.notes.txt"):
        (tmp_path / name).touch()
    assert len(list(tmp_path.rglob(".*"))) == 4
    with lock_for_writing(tmp_path):
        assert {path.name for path in tmp_path.rglob(".*")} == {".lock", ".2024.notes.txt"}


def test_a_full_disk_names_the_destination(tmp_path):
    with pytest.raises(OSError) as error, write_atomically(tmp_path / "checkpoint.pt"):
        raise OSError(errno.ENOSPC, "No space left on device")
    assert (error.value.errno, error.value.filename) == (errno.ENOSPC, str(tmp_path / "checkpoint.pt"))
