"""Load a backbone from its compiled form alone, since importing timm doubles the start-up time."""

import json
from contextlib import suppress
from functools import cached_property
from typing import override

import torch
from torch import Tensor, nn

from cagnet.inference.preparation import choose_backbone_precision, is_compilable, prepare_backbone
from cagnet.io.files import compute_digest, get_cache_directory, write_text
from cagnet.network.backbone import Backbone
from cagnet.runtime.compiled import CompiledFunction
from cagnet.storage.weights import Weights


class DeferredBackbone(Backbone):
    """A frozen backbone on a CPU. Its PyTorch module is loaded only if the compiled form cannot serve."""

    def __init__(self, weights: Weights, channels: int, stride: int, fingerprint: str) -> None:
        nn.Module.__init__(self)
        self.weights, self.settings, self.fingerprint = weights, weights.manifest.backbone, fingerprint
        self.channels, self.stride = channels, stride
        precision = choose_backbone_precision(self.settings)
        self.compiled = CompiledFunction(
            lambda: self.loaded.model, self.encode_tile_to_half, fingerprint, precision
        )
        self.compiled.preload_in_background(torch.Size([1, 3, self.settings.size, self.settings.size]))

    @cached_property
    def loaded(self) -> Backbone:
        with torch.inference_mode(False):
            return self.weights.load_backbone()

    @property
    @override
    def device(self) -> torch.device:
        return torch.device("cpu")

    @override
    def compute_fingerprint(self) -> str:
        return self.fingerprint

    @override
    def encode_tile(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        return self.loaded.encode_tile(pixels)


def load_prepared_backbone(weights: Weights, device: torch.device) -> Backbone:
    """The backbone of `weights`, ready for inference. From its second use on, it is deferred."""
    manifest = weights.manifest
    if not is_compilable(manifest.backbone, device):
        return prepare_backbone(weights.load_backbone(), device)
    checksums = manifest.backbone_checksum, manifest.files.get("adapters.safetensors", "")
    precision = choose_backbone_precision(manifest.backbone)
    key = compute_digest(manifest.backbone.model_dump_json(), *checksums, repr(precision))
    path = get_cache_directory() / "compiled" / f"{key}.json"
    with suppress(OSError, ValueError, TypeError):
        return DeferredBackbone(weights, **json.loads(path.read_bytes()))
    backbone = prepare_backbone(weights.load_backbone(), device)
    description = {
        "channels": backbone.channels,
        "stride": backbone.stride,
        "fingerprint": backbone.compute_fingerprint(),
    }
    with suppress(OSError):  # without a writable cache, each process loads the module
        write_text(path, json.dumps(description))
    return backbone
