"""Distribute work over the processes of `accelerate launch` or `torchrun`, if there are several."""

__lazy_modules__ = ["accelerate", "accelerate.utils", "torch"]

import os
from collections.abc import Callable, Iterator, Sequence
from itertools import batched, islice

import torch
from accelerate import PartialState
from accelerate.utils import gather_object


class ProcessGroup:
    def __init__(self, device: str | None = None) -> None:
        self.rank, self.size, self.device = 0, 1, device
        if int(os.environ.get("WORLD_SIZE", 1)) > 1:  # else Accelerate is not worth its import
            state = PartialState(cpu=device == "cpu" or not torch.accelerator.is_available())
            self.rank, self.size, self.device = state.process_index, state.num_processes, str(state.device)

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def broadcast[Item](self, items: list[Item]) -> list[Item]:
        return self._gather(items if self.is_main else [])

    def map_chunks[Item, Result](
        self,
        function: Callable[[Sequence[Item]], Iterator[tuple[int, Result]]],
        items: Sequence[Item],
        chunk_size: int,
    ) -> Iterator[Result | None]:
        """One result for each item, in order, or None where `function` skipped its index.

        Processes take whole chunks in turn, so that the batches are those that one process would make.
        """
        own_chunks = islice(batched(items, chunk_size), self.rank, None, self.size)
        own_items = [item for own_chunk in own_chunks for item in own_chunk]
        results = _fill_gaps(function(own_items), len(own_items))
        for _ in range(0, len(items), chunk_size * self.size):
            yield from self._gather(list(islice(results, chunk_size)))

    def _gather[Item](self, items: list[Item]) -> list[Item]:
        return items if self.size == 1 else gather_object(items)


def _fill_gaps[Result](results: Iterator[tuple[int, Result]], count: int) -> Iterator[Result | None]:
    next_index = 0
    for index, result in results:
        yield from [*[None] * (index - next_index), result]
        next_index = index + 1
    yield from [None] * (count - next_index)
