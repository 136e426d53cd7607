"""A disk cache for the outputs of frozen models.

An entry is named by the content of its inputs and its directory by the model, so a changed photo or model
simply misses. Entries are written atomically, and any of them may be deleted between runs.
"""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import torch
from filelock import FileLock
from safetensors.torch import load, save
from torch import Tensor
from tqdm import tqdm

from cagnet.io.files import compute_digest, get_cache_directory, remove_temporary_files, write_atomically

Entry = dict[str, Tensor]


class Cache:
    def __init__(self, kind: str, *model_identity: str) -> None:
        self.kind, self.directory = kind, get_cache_directory() / kind / compute_digest(*model_identity)

    def __contains__(self, key: str) -> bool:
        return (self.directory / key).exists()

    def __getitem__(self, key: str) -> Entry:
        return load((self.directory / key).read_bytes())

    def __setitem__(self, key: str, entry: Entry) -> None:
        with write_atomically(self.directory / key) as temporary_path:
            temporary_path.write_bytes(
                save({name: tensor.contiguous().cpu() for name, tensor in entry.items()})
            )

    @torch.inference_mode()
    def fill(
        self, keys: Sequence[str], compute_entries: Callable[[list[int]], Iterable[tuple[int, Entry]]]
    ) -> None:
        """`compute_entries` takes the indices of the missing `keys`, and yields the entries that it can."""
        if all(key in self for key in keys):
            return
        self.directory.mkdir(parents=True, exist_ok=True)
        with FileLock(self.directory / ".lock"):  # a second process waits, and then finds the work done
            remove_temporary_files(self.directory)
            missing = [index for index, key in enumerate(keys) if key not in self]
            for index, entry in tqdm(
                compute_entries(missing),
                f"Caching {self.kind}",
                len(missing),
                disable=not missing,
                mininterval=1,
            ):
                self[keys[index]] = entry


def hash_file(path: Path) -> str:
    return compute_digest(path.read_bytes())
