"""Where the network runs, and in which precision."""

import logging
import os
from contextlib import AbstractContextManager, nullcontext

import torch

from cagnet.errors import CagnetError, summarize_error

logger = logging.getLogger(__name__)


def choose_device(name: str | None) -> torch.device:
    """The named device or, with None, the best one that this build of torch can run on."""
    best = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    try:
        probe = torch.ones(1, device=name or best)
        probe.add(1).cpu()  # fails on a card that torch has no kernels for
    except (RuntimeError, AssertionError, ImportError) as error:
        if name:
            raise CagnetError(f"cannot use device {name}: {summarize_error(error)}") from None
        logger.warning("Using the CPU, since %s failed: %s", best, summarize_error(error))
        return torch.device("cpu")
    return probe.device


def describe_device(device: torch.device) -> str:
    if device.type == "cpu":
        precision = ", bfloat16" if get_inference_dtype(device) == torch.bfloat16 else ""
        return f"CPU, {torch.get_num_threads()} threads{precision}"
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type


def has_native_bfloat16(device: torch.device) -> bool:
    """Whether it has AVX-512 with bfloat16, as AMD's do from Zen 4 and recent Xeons do."""
    is_enabled = device.type == "cpu" and torch.backends.cpu.get_cpu_capability() == "AVX512"
    return is_enabled and bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def is_float32_forced() -> bool:
    return bool(os.environ.get("CAGNET_FLOAT32"))


def get_inference_dtype(device: torch.device) -> torch.dtype:
    """What a frozen pretrained model runs in. A CPU without bfloat16 instructions would emulate them."""
    if is_float32_forced():
        return torch.float
    if has_native_bfloat16(device):
        return torch.bfloat16
    return torch.half if device.type == "cuda" else torch.float


def autocast_on_cpu(device: torch.device) -> AbstractContextManager[object]:
    """Mixed precision on a CPU that gains from it, and nothing elsewhere."""
    return torch.autocast("cpu") if get_inference_dtype(device) == torch.bfloat16 else nullcontext()
