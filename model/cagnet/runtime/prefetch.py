"""Load photos ahead of the network, and hand them over in batches of one shape."""

import logging
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import groupby, islice
from typing import Protocol

from cagnet.errors import PhotoError

MAX_THREADS = 4  # more would speed up large photos, but contend for the GIL on small ones
logger = logging.getLogger(__name__)


def log_skipped(error: PhotoError) -> None:
    logger.warning("Left out %s", error)


class Sized2D(Protocol):
    @property
    def size(self) -> tuple[int, int]: ...


def prefetch_batches[Item, Loaded: Sized2D](
    load: Callable[[Item], Loaded],
    items: Iterable[tuple[int, Item]],
    size: int,
    failed: Callable[[PhotoError], None] = log_skipped,
    min_threads: int = 1,
) -> Iterator[dict[int, Loaded]]:
    """What `load` makes of each item, by its index, in order. It works one batch ahead, in flat memory."""
    remaining, pending = iter(items), deque[tuple[int, Future[Loaded]]]()
    with ThreadPoolExecutor(max(min_threads, min(size, MAX_THREADS, os.cpu_count() or 1))) as pool:
        while True:
            for key, item in islice(remaining, 2 * size - len(pending)):
                pending.append((key, pool.submit(load, item)))
            if not pending:
                return
            ready = {}
            for key, future in [pending.popleft() for _ in range(min(size, len(pending)))]:
                try:
                    ready[key] = future.result()
                except PhotoError as error:
                    failed(error)
            yield from (dict(group) for _, group in groupby(ready.items(), lambda item: item[1].size))
