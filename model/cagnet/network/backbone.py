"""From pixels to a feature map: a pretrained timm model, or the hourglass paper's stem."""

__lazy_modules__ = ["huggingface_hub", "timm"]

import hashlib
from functools import cached_property
from itertools import product
from math import ceil
from pathlib import Path
from typing import Any, NamedTuple, Self

import timm
import torch
from huggingface_hub import hf_hub_download, try_to_load_from_cache
from safetensors import SafetensorError
from safetensors.torch import save
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from cagnet.errors import CagnetError, summarize_error
from cagnet.io.files import compute_digest
from cagnet.network.adapters import attach_adapters, merge_adapters
from cagnet.network.blocks import Block
from cagnet.settings import BackboneSettings

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
# The limits of a batch on a GPU. The shipped weights then use 2.3 GB of its memory.
MAX_BATCH_SIZE, MAX_BATCH_PIXELS = 128, 15_000_000
MAX_TILE_STRIDE = 0.75  # the maximum stride between tiles, as a fraction of their side
# The Hub revisions whose checksums released weights record.
REVISIONS = {"timm/vit_small_patch14_dinov2.lvd142m": "4610ca143709d58a633b6397a74412c2c3842454"}


class BackboneOutput(NamedTuple):
    features: Tensor  # (B, channels, rows, columns), with the channels last in memory
    class_tokens: Tensor  # (B, channels, tile rows, tile columns); a convolutional model's mean feature


class Backbone(nn.Module):
    mean: Tensor
    std: Tensor

    def __init__(self, settings: BackboneSettings, *, pretrained: bool) -> None:
        """With `pretrained` false the weights are random, ready to be replaced by stored ones."""
        super().__init__()
        self.settings = settings
        self.file = fetch_hub_file(settings.name) if pretrained else None
        if settings.kind == "stem":
            self.model: Any = _build_stem(settings, self.file)
            self.channels, self.stride = settings.stem_widths[-1], 16
        elif settings.kind == "transformer":
            # Its position embeddings are resized once, here, and again only for inputs of another shape.
            size_options = {"img_size": settings.size, "dynamic_img_size": True, "dynamic_img_pad": True}
            self.model = create_timm_model(settings.name, self.file, num_classes=0, **size_options)
            self.channels = self.model.embed_dim * len(settings.layers)
            self.stride = self.model.patch_embed.patch_size[0]
        else:
            self.model = create_timm_model(
                settings.name, self.file, features_only=True, out_indices=settings.layers
            )
            self.channels = sum(self.model.feature_info.channels())
            self.stride = self.model.feature_info.reduction()[0]
        config = getattr(self.model, "pretrained_cfg", {"mean": IMAGENET_MEAN, "std": IMAGENET_STD})
        for name in ("mean", "std"):
            self.register_buffer(name, 255 * torch.tensor(config[name]).view(3, 1, 1), persistent=False)
        self.requires_grad_(not settings.frozen)
        self.adapters = attach_adapters(self.model, settings.adapter_rank)
        # A faster equivalent of `encode_tile`, which `prepare_backbone` may set.
        self.compiled: Any = None

    @property
    def device(self) -> torch.device:
        return self.mean.device

    @property
    def dtype(self) -> torch.dtype:
        return next(self.model.parameters()).dtype

    @property
    def is_trainable(self) -> bool:
        # Each child is frozen as a whole, and visiting every parameter would take a millisecond.
        first_parameters = (next(child.parameters(), None) for child in self.children())
        return any(parameter is not None and parameter.requires_grad for parameter in first_parameters)

    @property
    def tile_shape(self) -> tuple[int, int]:
        """The rows and columns of one tile's features."""
        cell_count = ceil(self.settings.size / self.stride)
        return cell_count, cell_count

    @property
    def batch_size(self) -> int:
        """The photo count per forward pass. A CPU is fastest with one, which fits its caches."""
        limit = min(MAX_BATCH_SIZE, MAX_BATCH_PIXELS // self.settings.size**2)
        return 1 if self.device.type == "cpu" else max(1, limit)

    def freeze(self) -> Self:
        merge_adapters(self.model)
        if not self.settings.frozen:  # its weights now differ from the Hub's
            self.settings = self.settings.model_copy(update={"frozen": True, "pretrained": False})
        return self.requires_grad_(False).eval()

    def get_stored_modules(self) -> dict[str, nn.Module]:
        """The modules that a weights directory must store, because the Hub does not have them."""
        modules: dict[str, nn.Module] = {} if self.settings.is_on_hub else {"backbone": self.model}
        return modules | ({"adapters": self.adapters} if self.adapters else {})

    @cached_property
    def hub_checksum(self) -> str:
        """SHA-256 of the Hub's file, where its weights are used as they are."""
        if not (self.file and self.settings.is_on_hub):
            return ""
        with self.file.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    def compute_fingerprint(self) -> str:
        """A digest that is equal for backbones that compute equal features."""
        checksums = map(compute_state_checksum, self.get_stored_modules().values())
        settings = self.settings.model_dump_json(exclude={"training_size"})
        precision = repr(getattr(self.compiled, "precision", None) or self.dtype)
        return compute_digest(settings, self.hub_checksum, precision, *checksums)

    def forward(self, pixels: Tensor) -> BackboneOutput:
        """Encode (B, 3, height, width) bytes, in overlapping tiles where a side exceeds `settings.size`."""
        if max(pixels.shape[-2:]) > self.settings.size:
            return self._encode_tiles(pixels)
        features, class_tokens = (self.compiled or self.encode_tile)(pixels.float())
        return BackboneOutput(features.permute(0, 3, 1, 2), class_tokens[..., None, None])

    def _encode_tiles(self, pixels: Tensor) -> BackboneOutput:
        """Blend the tiles' features into one map. A tile's weight peaks at its centre."""
        size, stride = self.settings.size, self.stride
        tile_cells, shape = self.tile_shape[0], [ceil(side / stride) for side in pixels.shape[-2:]]
        counts = [ceil((cells - tile_cells) / (MAX_TILE_STRIDE * tile_cells)) + 1 for cells in shape]
        starts = [
            torch.linspace(0, cells - tile_cells, count).round().int().tolist()
            for cells, count in zip(shape, counts, strict=True)
        ]
        padded = nn.functional.pad(pixels.float(), (0, stride, 0, stride), mode="replicate")
        ramp = tile_cells / 2 - (torch.arange(tile_cells, device=pixels.device) - (tile_cells - 1) / 2).abs()
        window = (ramp[:, None] * ramp)[..., None]
        weighted_sum = window.new_zeros(len(pixels), *shape, self.channels)
        weights, class_tokens = window.new_zeros(*shape, 1), []
        for row, column in product(*starts):
            tile = padded[..., row * stride : row * stride + size, column * stride : column * stride + size]
            features, class_token = (self.compiled or self.encode_tile)(tile)
            weighted_sum[:, row : row + tile_cells, column : column + tile_cells] += window * features
            weights[row : row + tile_cells, column : column + tile_cells] += window
            class_tokens.append(class_token)
        tokens = torch.stack(class_tokens, dim=-1).unflatten(-1, counts)
        return BackboneOutput((weighted_sum / weights).permute(0, 3, 1, 2), tokens)

    def encode_tile(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """(B, rows, columns, channels) features and (B, channels) class tokens."""
        inputs = ((pixels - self.mean) / self.std).to(self.dtype)
        if self.settings.kind != "transformer":
            maps = self.model(inputs)
            features = (maps if self.settings.kind == "stem" else torch.cat(maps, dim=1)).permute(0, 2, 3, 1)
            return features, features.mean(dim=(1, 2))
        has_class_token = self.model.num_prefix_tokens > 0
        layers = self.model.forward_intermediates(
            inputs,
            list(self.settings.layers),
            return_prefix_tokens=has_class_token,
            norm=True,
            stop_early=True,
            output_fmt="NLC",
            intermediates_only=True,
        )
        if not has_class_token:
            layers = [(patches, patches.mean(dim=1, keepdim=True)) for patches in layers]
        patches, prefixes = (torch.cat(parts, dim=-1) for parts in zip(*layers, strict=True))
        return patches.unflatten(1, (ceil(pixels.shape[-2] / self.stride), -1)), prefixes[:, 0]

    def encode_tile_to_half(self, pixels: Tensor) -> tuple[Tensor, ...]:
        """`encode_tile` in the dtype of an `Encoding`, so that its compiled form includes the conversion."""
        return tuple(part.half() for part in self.encode_tile(pixels))


def compute_state_checksum(module: nn.Module) -> str:
    # In half precision, as stored, so that saving and loading do not change it.
    state = {name: tensor.half().cpu().contiguous() for name, tensor in module.state_dict().items()}
    return hashlib.sha256(save(state)).hexdigest()


def fetch_hub_file(name: str) -> Path:
    """A timm model's weights. A cached copy is used without a network request."""
    repository, file = f"timm/{name}", "model.safetensors"
    revision = REVISIONS.get(repository)
    if isinstance(cached := try_to_load_from_cache(repository, file, revision=revision), str):
        return Path(cached)
    try:
        return Path(hf_hub_download(repository, file, revision=revision))
    except Exception as error:
        raise CagnetError(
            f"the backbone is not cached and could not be downloaded; when online, run "
            f"`hf download {repository} {file} --revision {revision or 'main'}` ({summarize_error(error)})"
        ) from None


def create_timm_model(name: str, file: Path | None, **options: Any) -> Any:
    try:
        if not file:
            return timm.create_model(name, **options)
        with SkipInitialization():
            return timm.create_model(
                name, pretrained=True, pretrained_cfg_overlay={"file": str(file)}, **options
            )
    except (RuntimeError, SafetensorError) as error:
        raise CagnetError(
            f"cannot build the backbone {name} from {file or 'its name'}: {summarize_error(error)}"
        ) from None


class SkipInitialization(TorchFunctionMode):
    """Skips the random initialization that loaded weights replace, which is half of their load time."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in (nn.init.kaiming_uniform_, Tensor.uniform_, Tensor.erfinv_):
            return args[0] if args else kwargs["tensor"]
        return function(*args, **(kwargs or {}))


def _build_stem(settings: BackboneSettings, file: Path | None) -> nn.Sequential:
    """Conv1 and blocks 1 to 4, down to a sixteenth of the input."""
    conv1 = nn.Conv2d(3, 64, 7, stride=2, padding=3, bias=False)
    if file:
        conv1.load_state_dict(create_timm_model(settings.name, file).conv1.state_dict())
    layers: list[nn.Module] = [conv1, nn.BatchNorm2d(64), nn.ReLU()]
    for in_channels, out_channels in zip((64, *settings.stem_widths), settings.stem_widths, strict=False):
        layers += [
            Block(settings.stem_block, in_channels, out_channels, "batch"),
            nn.MaxPool2d(2, ceil_mode=True),
        ]
    return nn.Sequential(*layers[:-1])
