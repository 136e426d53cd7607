"""Replay many small GPU kernels as one CUDA graph: for one photo, their launches cost more than they do."""

from collections.abc import Callable
from threading import Lock
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

# Torch captures on one stream for the whole process, so only one thread may capture at a time.
_capture_lock = Lock()


class CudaGraphFunction[Output]:
    """Wraps a function from rows, and from `shared` inputs that every row may read, to rows.

    Inputs and outputs are tensors or None, which may be nested in tuples and named tuples.
    No row may depend on another. Each call is padded to `max_rows`. One with more rows runs eagerly, since
    it has enough work to hide its launches, and so does one whose other sizes differ from the first call's.
    """

    def __init__(self, function: Callable[..., Output], max_rows: int) -> None:
        self.function, self.max_rows, self.lock = function, max_rows, Lock()
        self.graph: torch.cuda.CUDAGraph | None = None

    def __call__(self, *rows: Any, shared: tuple[Any, ...] = ()) -> Output:
        inputs = _list_tensors((rows, shared))
        row_count = len(inputs[0])
        if 0 < row_count <= self.max_rows and torch.is_inference_mode_enabled():
            with self.lock, torch.cuda.device(inputs[0].device):
                graph = self.graph or self._capture(rows, shared)
                buffers = [buffer[:row_count] for buffer in _list_tensors(self.rows)]
                buffers += _list_tensors(self.shared)
                if [buffer.shape for buffer in buffers] == [values.shape for values in inputs]:
                    for buffer, values in zip(buffers, inputs, strict=True):
                        buffer.copy_(values)
                    graph.replay()
                    return tree_map_only(Tensor, lambda output: output[:row_count].clone(), self.outputs)
        return self.function(*rows, *shared)

    def _capture(self, rows: tuple[Any, ...], shared: tuple[Any, ...]) -> torch.cuda.CUDAGraph:
        self.rows = tree_map_only(Tensor, lambda values: torch.cat([values[:1]] * self.max_rows), rows)
        self.shared = tree_map_only(Tensor, Tensor.clone, shared)
        self.function(*self.rows, *self.shared)  # libraries initialize on a first call, which is not captured
        graph = torch.cuda.CUDAGraph()
        with _capture_lock, torch.cuda.graph(graph, capture_error_mode="thread_local"):
            self.outputs = self.function(*self.rows, *self.shared)
        self.graph = graph
        return graph


def _list_tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if leaf is not None]


def is_capturing(tensor: Tensor) -> bool:
    """Whether a graph is being captured, in which no shape and no branch may depend on a tensor's values."""
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()
