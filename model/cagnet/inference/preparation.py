"""Move frozen modules to a device, with the engine, precision and weight layout that are fastest there."""

from copy import copy
from functools import cache

import torch
from torch import nn

from cagnet.io.files import compute_digest
from cagnet.network.backbone import Backbone
from cagnet.network.cells import Cells
from cagnet.network.decoder import Decoder
from cagnet.network.detector import Detector
from cagnet.runtime.compiled import CompiledFunction, Precision, can_compile, choose_precision
from cagnet.runtime.cuda_graph import CudaGraphFunction
from cagnet.runtime.devices import get_inference_dtype, has_native_bfloat16
from cagnet.runtime.packing import HalfBatchLinear, HalfLinear, PackedLinear, can_pack_half, pack_layers
from cagnet.settings import BackboneSettings
from cagnet.storage.weights import Weights

# Those whose scores were compared with float32. The outlier channels of larger models may not quantize.
INT8_BACKBONES = {"vit_small_patch14_dinov2.lvd142m"}


def is_compilable(settings: BackboneSettings, device: torch.device) -> bool:
    return settings.is_on_hub and settings.resize != "longer-side" and can_compile(device)


def choose_backbone_precision(settings: BackboneSettings) -> Precision:
    return choose_precision(allow_int8=settings.name in INT8_BACKBONES)


def prepare_backbone(backbone: Backbone, device: torch.device) -> Backbone:
    settings = backbone.to(device).settings
    if backbone.is_trainable or backbone.compiled:
        return backbone
    if is_compilable(settings, device):
        precision = choose_backbone_precision(settings)
        backbone.compiled = CompiledFunction(
            lambda: backbone.model, backbone.encode_tile_to_half, "", precision
        )
        backbone.compiled.identity = backbone.compute_fingerprint()  # which includes that precision
    # Weights that a run stores again must not be rounded more coarsely than their file.
    elif settings.is_on_hub or get_inference_dtype(device) == torch.half:
        backbone.model.to(get_inference_dtype(device))
        if device.type == "cuda" and settings.resize != "longer-side":
            backbone.compiled = CudaGraphFunction(backbone.encode_tile, max_rows=1)
    return backbone


def prepare_training_backbone(backbone: Backbone) -> Backbone:
    """Its counterpart for the training inputs, which may be smaller and are never tiled."""
    resize = "square" if backbone.settings.resize == "tiles" else backbone.settings.resize
    if size := backbone.settings.training_size:
        settings = backbone.settings.model_copy(update={"size": size, "training_size": 0, "resize": resize})
        return prepare_backbone(Backbone(settings, pretrained=True).eval(), backbone.device)
    untiled = copy(backbone)
    untiled.settings = backbone.settings.model_copy(update={"resize": resize})
    return untiled


def compile_first_stage(weights: Weights, name: str, backbone: Backbone) -> CompiledFunction | None:
    """`run_first_stage` of the detector `name`, from float16 features, where OpenVINO can run it."""
    if not is_compilable(backbone.settings, backbone.device):
        return None
    # A second copy, loaded only if the cache has no compiled form: packed layers cannot be exported.
    load_detector, manifest = cache(lambda: weights.load_detector(name, backbone)), weights.manifest
    checksum = manifest.files.get(f"detector-{name}.safetensors", "")
    compiled = CompiledFunction(
        load_detector,
        lambda features: load_detector().run_first_stage(features.float()),
        compute_digest(manifest.detectors[name].model_dump_json(), checksum, str(backbone.stride)),
        choose_precision(allow_int8=False),
    )
    compiled.preload_in_background(torch.Size([1, *backbone.tile_shape, backbone.channels]))
    return compiled


def prepare_detector(detector: Detector, device: torch.device) -> Detector:
    detector.to(device)
    if has_native_bfloat16(device):
        pack_layers(detector)
        if table := detector.head.nouns:
            table.forward = PackedLinear(table.rows, table.bias)  # type: ignore[assignment]
        for layer in detector.modules():
            if isinstance(layer, nn.Conv2d):  # autocast would otherwise convert them for each photo
                layer.to(device, get_inference_dtype(device), memory_format=torch.channels_last)  # type: ignore[call-overload]
    return detector


def prepare_decoder(decoder: Decoder, device: torch.device) -> Decoder:
    decoder.to(device)
    if has_native_bfloat16(device):
        pack_layers(decoder)
    if can_pack_half(device):
        decoder.classify = HalfLinear(decoder.word_vectors, decoder.word_bias)  # type: ignore[assignment]
        for cells in decoder.modules():
            if isinstance(cells, Cells):
                cells.compute_gates = HalfBatchLinear(cells.weight, cells.bias)  # type: ignore[assignment]
    return decoder
