"""Run a frozen module through OpenVINO, which is about twice as fast as eager torch on a CPU.

The module is defined once, in PyTorch. Its compiled form is derived with `torch.export` and cached on disk.
"""

import sys
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import cache, cached_property
from importlib import import_module
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from queue import SimpleQueue
from threading import Lock, Thread
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from cagnet.io.files import compute_digest, get_cache_directory, write_atomically
from cagnet.runtime.devices import get_inference_dtype, is_float32_forced
from cagnet.runtime.quantization import quantize_linear_layers

STREAM_COUNT = 2
# Part of every cache key. Raise it when a compiled method or a rewrite of its graph changes.
CACHE_FORMAT = 2


class Precision(NamedTuple):
    float_type: str  # OpenVINO's name for it
    int8: bool  # of the linear layers


def can_compile(device: torch.device) -> bool:
    return device.type == "cpu" and find_spec("openvino") is not None


def choose_precision(*, allow_int8: bool) -> Precision:
    """`allow_int8` is for a module whose accuracy in int8 has been measured."""
    is_bfloat16 = get_inference_dtype(torch.device("cpu")) == torch.bfloat16
    return Precision("bf16" if is_bfloat16 else "f32", allow_int8 and not is_float32_forced())


class CompiledFunction:
    """A method of the float32 module from `get_module`, from a batch of one shape to a tuple of tensors.

    `identity` must differ between functions that compute different results, since it keys the cache.
    Up to `stream_count` threads can call it at once, each on an equal share of the cores.
    """

    def __init__(
        self,
        get_module: Callable[[], nn.Module],
        function: Callable[[Tensor], tuple[Tensor, ...]],
        identity: str,
        precision: Precision,
        stream_count: int = 1,
    ) -> None:
        self.get_module, self.function = get_module, function
        self.identity, self.precision = identity, precision
        self.options = {
            "INFERENCE_PRECISION_HINT": precision.float_type,
            "INFERENCE_NUM_THREADS": torch.get_num_threads(),
            "NUM_STREAMS": stream_count,
            "ENABLE_CPU_PINNING": False,  # pinned threads of several processes would share the first cores
        }
        self.stream_count, self.lock, self.is_loaded = stream_count, Lock(), False
        self.idle_requests: SimpleQueue[Any] = SimpleQueue()

    @cached_property
    def concurrent(self) -> "CompiledFunction":
        """The same function with `STREAM_COUNT` streams: a call takes longer, and many calls less."""
        return CompiledFunction(self.get_module, self.function, self.identity, self.precision, STREAM_COUNT)

    def __call__(self, batch: Tensor) -> tuple[Tensor, ...]:
        """Rows run one at a time, so that the activations fit the processor's caches."""
        with self.lock:
            if not self.is_loaded:
                example = batch[:1]
                self._create_requests(self._import_cached(example.shape) or self._compile(example))
        request = self.idle_requests.get()
        try:
            arrays = (row.contiguous().numpy() for row in batch.split(1))
            results = [request.infer(array, share_inputs=True).to_tuple() for array in arrays]
        finally:
            self.idle_requests.put(request)
        outputs = [list(map(torch.from_numpy, parts)) for parts in zip(*results, strict=True)]
        return tuple(rows[0] if len(rows) == 1 else torch.cat(rows) for rows in outputs)

    def preload_in_background(self, shape: torch.Size) -> None:
        """Import the compiled form for one row of `shape`, if it is cached. The import releases the GIL."""
        Thread(target=self._preload, args=(shape,)).start()

    def _preload(self, shape: torch.Size) -> None:
        with self.lock:
            if not self.is_loaded and (compiled := self._import_cached(shape)):
                self._create_requests(compiled)

    def _create_requests(self, compiled: Any) -> None:
        for _ in range(self.stream_count):
            self.idle_requests.put(compiled.create_infer_request())
        self.is_loaded = True

    def _get_cache_path(self, shape: torch.Size) -> Path:
        name = _get_core().get_property("CPU", "FULL_DEVICE_NAME")
        processor = name, torch.backends.cpu.get_cpu_capability()
        key = compute_digest(
            self.identity, version("openvino"), repr((CACHE_FORMAT, self.precision, shape, processor))
        )
        return get_cache_directory() / "compiled" / f"{key}.blob"

    def _import_cached(self, shape: torch.Size) -> Any:
        """None if the entry is missing or damaged."""
        with suppress(OSError, RuntimeError, ValueError):
            content = _import_openvino().Tensor(np.memmap(self._get_cache_path(shape), mode="c"))
            return _get_core().import_model(content, "CPU", self.options)

    def _compile(self, example: Tensor) -> Any:
        with (
            torch.inference_mode(False),
            torch.no_grad(),
            torch.autocast("cpu", enabled=False),
            warnings.catch_warnings(action="ignore"),
        ):
            exportable = _Exportable(self.get_module(), self.function)
            program = torch.export.export(exportable, (example.contiguous().clone(),))
            model = _import_openvino().convert_model(program)
        model.reshape(list(example.shape))  # the converter leaves the input's shape dynamic
        ops = import_module("openvino.opset13")
        if self.precision.int8:
            quantize_linear_layers(model, ops)
        if self.precision.float_type == "bf16":
            _decompose_attention(model, ops)
        compiled = _get_core().compile_model(model, "CPU", self.options)
        # Without a writable cache, each process compiles for itself.
        with suppress(OSError), write_atomically(self._get_cache_path(example.shape)) as temporary_path:
            temporary_path.write_bytes(compiled.export_model().getvalue())
        return compiled


class _Exportable(nn.Module):
    def __init__(self, module: nn.Module, function: Callable[[Tensor], tuple[Tensor, ...]]) -> None:
        super().__init__()
        self.module, self.function = module, function

    def forward(self, inputs: Tensor) -> tuple[Tensor, ...]:
        return tuple(self.function(inputs))


def _decompose_attention(model: Any, ops: Any) -> None:
    """Rewrite unmasked attention in place. OpenVINO's decomposition would transpose the keys in a copy."""
    for node in model.get_ordered_ops():
        is_attention = node.get_type_name() == "ScaledDotProductAttention"
        if is_attention and node.get_input_size() == 3 and not node.get_attributes()["causal"]:
            queries, keys, values = node.input_values()
            logits = ops.multiply(ops.matmul(queries, keys, False, True), np.float32(keys.shape[-1] ** -0.5))
            node.output(0).replace(ops.matmul(ops.softmax(logits, -1), values, False, False).output(0))


@cache
def _get_core() -> Any:
    return _import_openvino().Core()


def _import_openvino() -> Any:
    # Importing OpenVINO sends a usage event, unless importing its telemetry package fails.
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
    import openvino

    return openvino
