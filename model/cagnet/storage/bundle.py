"""Gather the variants of several weights directories in one."""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import nn

from cagnet.errors import CagnetError
from cagnet.network.detector import Detector
from cagnet.storage.weights import Manifest, Variant, Weights, save_weights


def bundle(sources: Sequence[Weights], output_directory: Path) -> None:
    """Gather the variants of several weights directories in one. Equal detectors are stored once."""
    manifest, modules = gather_modules(sources)
    save_weights(output_directory, manifest, sources[0].vocabulary, modules)


def gather_modules(sources: Sequence[Weights]) -> tuple[Manifest, dict[str, nn.Module]]:
    """The manifest of their bundle, and its modules by the names that `save_weights` takes."""
    first = sources[0]
    backbone = first.load_backbone()
    modules, fingerprint = backbone.get_stored_modules(), backbone.compute_fingerprint()
    detectors: dict[str, Detector] = {}
    variants: dict[str, Variant] = {}
    for source in sources:
        manifest = source.manifest
        if source is not first and source.load_backbone().compute_fingerprint() != fingerprint:
            raise CagnetError(f"{source.directory} and {first.directory} have different backbones")
        if source.vocabulary != first.vocabulary:
            raise CagnetError(f"{source.directory} and {first.directory} have different vocabularies")
        source_detectors = {key: source.load_detector(key, backbone) for key in manifest.detectors}
        for name, variant in manifest.variants.items():
            if name.casefold() in map(str.casefold, variants):
                raise CagnetError(f"two of the directories contain a variant named {name}")
            detector = source_detectors[variant.detector]
            key = next((key for key, other in detectors.items() if _are_equal(detector, other)), name)
            detectors[key] = modules[f"detector-{key}"] = detector
            variants[name] = variant.model_copy(update={"detector": key})
            modules[f"decoder-{name}"] = source.load_decoder(name)
    settings = {key: detector.settings for key, detector in detectors.items()}
    return first.manifest.model_copy(update={"detectors": settings, "variants": variants}), modules


def _are_equal(first_detector: Detector, second_detector: Detector) -> bool:
    pairs = zip(first_detector.state_dict().values(), second_detector.state_dict().values(), strict=False)
    return (first_detector.settings, first_detector.taxonomy) == (
        second_detector.settings,
        second_detector.taxonomy,
    ) and all(torch.equal(*pair) for pair in pairs)
