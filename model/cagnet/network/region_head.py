"""The second stage: a fixed-length feature for each box, and from it scores, a refined box and a name."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from cagnet.language.taxonomy import Taxonomy
from cagnet.network.boxes import compute_coverage, compute_pooling_logits, get_centres, get_extents
from cagnet.network.name_head import NameEncoder, NounTable
from cagnet.network.proposals import BoxPredictions
from cagnet.network.roi_pooling import align_regions
from cagnet.settings import DetectorSettings


class FeatureMaps(NamedTuple):
    """All that is needed to pool any box of a batch of photos."""

    backbone: Tensor  # (B, channels, rows, columns)
    class_tokens: Tensor  # (B, channels, tile rows, tile columns)
    reduced: Tensor  # (B, pool channels, rows, columns)
    projected: Tensor  # (B, rows × columns, width): `backbone` through `summary`; of width 0 without it
    sizes: Tensor  # (B, 2): width and height of each photo's input
    tile_sizes: Tensor  # (B, 2): those of one tile, which are the same for most photos

    @property
    def tile_count(self) -> int:
        return self.class_tokens.shape[-2:].numel()


class RegionHead(nn.Module):
    """A feature is `settings.width` values, followed by the name embedding where there is a teacher."""

    def __init__(
        self,
        settings: DetectorSettings,
        taxonomy: Taxonomy,
        backbone_channels: int,
        neck_channels: int,
        stride: int,
    ) -> None:
        super().__init__()
        self.settings, self.stride = settings, stride
        width, embedding_size = settings.width, settings.names.embedding_size
        self.reduce = (
            nn.Conv2d(neck_channels, settings.pool_channels, 1) if settings.pool_channels else nn.Identity()
        )
        self.fc1 = nn.Linear((settings.pool_channels or neck_channels) * settings.pool_size**2, width)
        self.fc2 = nn.Linear(width, width)
        self.dropout = nn.Dropout(settings.dropout)
        if settings.summary:
            self.summary = nn.Linear(backbone_channels, width, bias=False)
            self.place = nn.Linear(6, width, bias=False)
            self.norm = nn.LayerNorm(width)
        self.score = nn.Linear(width, len(settings.score_weights))
        self.offsets = nn.Linear(width, 4)
        nn.init.normal_(self.offsets.weight, std=1e-3)
        nn.init.zeros_(self.offsets.bias)
        self.name_encoder = NameEncoder(settings.names, width, backbone_channels) if embedding_size else None
        self.nouns = NounTable(taxonomy, embedding_size or width) if taxonomy.nouns else None

    def project(self, features: Tensor) -> Tensor:
        """`FeatureMaps.projected` of (B, rows, columns, channels) backbone features.

        Averaging commutes with this linear layer, and a photo's cells cost less to project than its boxes.
        """
        cells = features.flatten(1, 2)
        return self.summary(cells) if self.settings.summary else cells[..., :0]

    def pool(self, maps: FeatureMaps, boxes: Tensor, *, global_cue: bool = False) -> Tensor:
        """(B, R, 4) boxes to (B, R, D) features. With `global_cue`, the first box is the whole photo."""
        features = self.pool_features(maps, boxes, global_cue=global_cue)
        if not self.name_encoder:
            return features
        rows, columns = maps.class_tokens.shape[-2:]
        normalized = (boxes / maps.sizes.repeat(1, 2)[:, None]).unflatten(-1, (2, 2))
        in_tiles = torch.stack([normalized[..., 0] * columns, normalized[..., 1] * rows], dim=-1).flatten(-2)
        class_tokens = maps.class_tokens.flatten(2).mT
        if maps.tile_count > 1:
            class_tokens = compute_coverage(in_tiles, rows, columns) @ class_tokens
        embeddings = self.name_encoder(maps.backbone, class_tokens, boxes / self.stride, features)
        return torch.cat([features, embeddings.float()], dim=-1)

    def pool_features(self, maps: FeatureMaps, boxes: Tensor, *, global_cue: bool = False) -> Tensor:
        """The same without name embeddings, which scores and offsets do not read."""
        margin = self.settings.pool_margin * get_extents(boxes)
        widened = boxes + torch.cat([-margin, margin], dim=-1)
        grids = align_regions(maps.reduced.float(), widened / self.stride, self.settings.pool_size)
        hidden = self.fc1(grids.flatten(2))
        if self.settings.summary:
            hidden = (
                hidden.float()
                + self._pool_backbone_features(maps, boxes, global_cue)
                + self._embed_position(maps, boxes)
            )
            return self.norm(hidden + self.fc2(self.dropout(hidden.relu())))
        return self.dropout(self.fc2(self.dropout(hidden.relu())).relu()).float()

    def _pool_backbone_features(self, maps: FeatureMaps, boxes: Tensor, global_cue: bool) -> Tensor:
        """The narrow neck loses detail that captions need, so the backbone's channels are averaged too."""
        weights = compute_pooling_logits(boxes / self.stride, *maps.backbone.shape[-2:]).softmax(dim=-1)
        pooled = weights @ maps.projected
        if global_cue and self.settings.global_pooling == "mean":
            uniform = compute_coverage(boxes[:, :1] / self.stride, *maps.backbone.shape[-2:])
            class_token = self.summary(maps.class_tokens.mean(dim=(2, 3)))
            global_features = uniform @ maps.projected + class_token[:, None]
            pooled = torch.cat([global_features.to(pooled.dtype) / 2, pooled[:, 1:]], dim=1)
        return pooled

    def _embed_position(self, maps: FeatureMaps, boxes: Tensor) -> Tensor:
        sides = (get_extents(boxes) / maps.tile_sizes[:, None]).clamp(max=1)
        return self.place(
            torch.cat([get_centres(boxes) / maps.sizes[:, None], sides, sides.log() / 2], dim=-1)
        )

    def forward(self, features: Tensor, boxes: Tensor) -> BoxPredictions:
        offsets = self.offsets(features[..., : self.settings.width])
        return BoxPredictions(boxes, self.compute_score_logits(features), offsets)

    def compute_score_logits(self, features: Tensor) -> Tensor:
        """(..., D) to (..., score heads): whether each training set's annotators would box the region.

        Each set leaves unboxed what another boxes, so each has its own head, and none trains the others
        to score a cup, or a shirt, as background.
        """
        return self.score(features[..., : self.settings.width]).float()

    def get_embeddings(self, features: Tensor) -> Tensor:
        """The part of (..., D) features that the noun table is multiplied with."""
        return features[..., self.settings.width :] if self.name_encoder else features
