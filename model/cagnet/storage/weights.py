"""A weights directory: `manifest.json`, `vocabulary.json`, safetensors files, and detectors' nouns."""

__lazy_modules__ = ["huggingface_hub"]

import json
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from hashlib import sha256
from importlib.resources import files
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import nn

from cagnet.errors import CagnetError, summarize_error
from cagnet.io.files import compute_digest, write_atomically
from cagnet.language.taxonomy import Taxonomy
from cagnet.language.vocabulary import Vocabulary
from cagnet.network.adapters import merge_adapters
from cagnet.network.backbone import Backbone, SkipInitialization
from cagnet.network.decoder import Decoder
from cagnet.network.detector import Detector
from cagnet.settings import BackboneSettings, DecoderSettings, DetectorSettings, Name, Settings
from cagnet.storage.documents import VersionedDocument, parse_vocabulary
from cagnet.storage.migrations import migrate_file, migrate_tensors


class Variant(Settings):
    detector: Name
    decoder: DecoderSettings
    trained_on: tuple[str, ...] = ()
    validation: dict[str, float] = {}  # the run's last scores, on the `val` splits of those sets


class Manifest(VersionedDocument):
    backbone: BackboneSettings
    backbone_checksum: str  # SHA-256 of the Hub's file, if that is used
    detectors: dict[Name, DetectorSettings]
    variants: dict[Name, Variant]  # the first is the default
    files: dict[str, str] = {}  # the SHA-256 of each other file


@dataclass(frozen=True)
class Weights:
    directory: Path
    manifest: Manifest
    vocabulary: Vocabulary

    @classmethod
    def open(cls, source: str | Path | None = None) -> "Weights":
        """The shipped weights, or those of a directory, a training run or a Hub repository."""
        directory = _resolve_directory(source)
        try:
            manifest = Manifest.read(directory / "manifest.json")
            content = _read_verified(directory / "vocabulary.json", manifest)
            return cls(directory, manifest, parse_vocabulary(content))
        except (OSError, ValueError) as error:
            raise CagnetError(f"cannot read the weights in {directory}: {summarize_error(error)}") from None

    def compute_checksum(self) -> str:
        return compute_digest(self.manifest.model_dump_json())

    def resolve_variant(self, name: str | None) -> str:
        """The stored spelling of a variant's name, or the default variant's."""
        for stored_name in self.manifest.variants:
            if name is None or stored_name.casefold() == name.casefold():
                return stored_name
        raise CagnetError(f"no variant {name}: choose from {', '.join(self.manifest.variants)}")

    def load_backbone(self, *, random: bool = False, trainable: bool = False) -> Backbone:
        """A `random` one needs no download and takes the same time, but its features are meaningless.

        A `trainable` one is as training left it, with its adapters not yet merged.
        """
        settings = self.manifest.backbone
        backbone = Backbone(settings, pretrained=settings.is_on_hub and not random)
        if not random and backbone.hub_checksum != self.manifest.backbone_checksum:
            raise CagnetError(f"{backbone.file} is not the backbone that these weights were trained on")
        for name, module in backbone.get_stored_modules().items():
            self._load_state(module, name)
        if trainable:
            return backbone
        merge_adapters(backbone.model)
        return backbone.requires_grad_(False).eval()

    def load_detector(self, name: str, backbone: Backbone) -> Detector:
        with SkipInitialization():
            detector = Detector(self.manifest.detectors[name], backbone, self.read_taxonomy(name))
        return self._load_state(detector, f"detector-{name}")

    def read_taxonomy(self, detector: str) -> Taxonomy:
        stored = json.loads((self.directory / "manifest.json").read_bytes())
        content = migrate_file(
            stored,
            f"nouns-{detector}.json",
            lambda name: _read_verified(self.directory / name, self.manifest),
        )
        return Taxonomy.model_validate_json(content)

    def load_decoder(self, name: str) -> Decoder:
        variant = self.manifest.variants[name]
        with SkipInitialization():
            decoder = build_decoder(
                variant.decoder, self.manifest.detectors[variant.detector], self.vocabulary
            )
        return self._load_state(decoder, f"decoder-{name}")

    def _load_state[Module: nn.Module](self, module: Module, module_name: str) -> Module:
        file = f"{module_name}.safetensors"
        try:
            module.load_state_dict(
                migrate_tensors(load(_read_verified(self.directory / file, self.manifest))), strict=True
            )
        except (RuntimeError, SafetensorError):
            raise CagnetError(f"{self.directory / file} does not fit the settings in manifest.json") from None
        return module.eval()


def build_decoder(settings: DecoderSettings, detector: DetectorSettings, vocabulary: Vocabulary) -> Decoder:
    return Decoder(settings, detector.feature_size, vocabulary, detector.names.embedding_size)


def _read_verified(path: Path, manifest: Manifest) -> bytes:
    try:
        content = path.read_bytes()
    except OSError as error:
        raise CagnetError(f"cannot read {path}: {error.strerror}") from None
    if sha256(content).hexdigest() != manifest.files.get(path.name):
        raise CagnetError(
            f"{path} is damaged, or belongs to other weights: its checksum is not the manifest's"
        )
    return content


def save_weights(
    directory: Path, manifest: Manifest, vocabulary: Vocabulary, modules: Mapping[str, nn.Module]
) -> None:
    """Store each module in half precision. No existing file is replaced until all are written."""
    contents = {
        f"{module_name}.safetensors": save(_convert_to_half(module))
        for module_name, module in modules.items()
    }
    contents["vocabulary.json"] = vocabulary.model_dump_json().encode() + b"\n"
    for module_name, module in modules.items():
        if isinstance(module, Detector):
            name = f"nouns-{module_name.removeprefix('detector-')}.json"
            contents[name] = module.taxonomy.model_dump_json().encode() + b"\n"
    checksums = {name: sha256(content).hexdigest() for name, content in contents.items()}
    manifest_content = (
        manifest.model_copy(update={"files": checksums}).model_dump_json(indent=1).encode() + b"\n"
    )
    with ExitStack() as stack:
        for name, content in ({"manifest.json": manifest_content} | contents).items():
            stack.enter_context(write_atomically(directory / name)).write_bytes(content)


def _convert_to_half(module: nn.Module) -> dict[str, torch.Tensor]:
    """Batch statistics are left as they are, since they can exceed half precision's range."""
    return {
        name: (value.half() if value.is_floating_point() and "running" not in name else value)
        .contiguous()
        .cpu()
        for name, value in module.state_dict().items()
    }


def _resolve_directory(source: str | Path | None) -> Path:
    if source is None:
        return Path(str(files("cagnet_weights")))
    directory = Path(source)
    if directory.is_dir():
        return directory / "weights" if (directory / "run.json").exists() else directory
    if (
        directory.exists()
        or directory.is_absolute()
        or len(directory.parts) != 2
        or directory.parent.is_dir()
    ):
        raise CagnetError(f"no weights directory {source}")
    try:
        return Path(snapshot_download(str(source), allow_patterns=["*.json", "*.safetensors", "README.md"]))
    except Exception as error:
        raise CagnetError(
            f"{source} is neither a directory nor a reachable Hub repository: {summarize_error(error)}"
        ) from None
