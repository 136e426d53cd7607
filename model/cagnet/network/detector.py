"""Neck, proposals and second stage together: from backbone features to region features."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from cagnet.language.taxonomy import Taxonomy
from cagnet.network.backbone import Backbone, BackboneOutput, create_timm_model, fetch_hub_file
from cagnet.network.context import ContextFeatures
from cagnet.network.hourglass import Neck
from cagnet.network.proposals import BoxPredictions, ProposalNetwork
from cagnet.network.region_head import FeatureMaps, RegionHead
from cagnet.settings import DetectorSettings


class Detector(nn.Module):
    def __init__(self, settings: DetectorSettings, backbone: Backbone, taxonomy: Taxonomy) -> None:
        super().__init__()
        self.settings, self.taxonomy, self.tile_size = settings, taxonomy, backbone.settings.size
        self.tile_shape = backbone.tile_shape
        self.neck = Neck(settings.neck, backbone.channels, len(settings.anchor_sizes))
        self.proposals = ProposalNetwork(settings, self.neck.width, backbone.stride)
        self.head = RegionHead(settings, taxonomy, backbone.channels, self.neck.width, backbone.stride)

    def copy_pretrained_layers(self, name: str) -> None:
        """Take VGG's two fully connected layers, which timm keeps as convolutions."""
        pretrained = create_timm_model(name, fetch_hub_file(name)).pre_logits
        for layer, source in ((self.head.fc1, pretrained.fc1), (self.head.fc2, pretrained.fc2)):
            layer.load_state_dict({"weight": source.weight.flatten(1), "bias": source.bias})

    def forward(
        self, encoded: BackboneOutput, sizes: Tensor, outputs: Sequence[Tensor] = ()
    ) -> tuple[FeatureMaps, BoxPredictions]:
        """The first stage, for inputs of (B, 2) width and height: the maps to pool, and scored anchors.

        `outputs` are those of `run_first_stage`, if its compiled form has computed them.
        """
        reduced, projected, *anchors = outputs or self.run_first_stage(encoded.features.permute(0, 2, 3, 1))
        tile_sizes = sizes.clamp(max=self.tile_size)
        maps = FeatureMaps(*encoded, reduced.permute(0, 3, 1, 2), projected, sizes, tile_sizes)
        return maps, BoxPredictions(*anchors)

    def run_first_stage(self, features: Tensor) -> tuple[Tensor, ...]:
        """From (B, rows, columns, channels) features to `FeatureMaps.reduced` in that layout,
        `FeatureMaps.projected`, and the fields of `BoxPredictions`."""
        pyramid = self.neck(features.permute(0, 3, 1, 2))
        reduced, projected = self.head.reduce(pyramid[0]).permute(0, 2, 3, 1), self.head.project(features)
        return reduced.float(), projected.float(), *self.proposals(pyramid)

    def pool_context(self, maps: FeatureMaps, proposals: Tensor, valid_mask: Tensor) -> ContextFeatures:
        """Pool the proposals and, for the global cue, the whole photo."""
        image_boxes = torch.cat([torch.zeros_like(maps.sizes), maps.sizes], dim=-1)
        features = self.head.pool(maps, torch.cat([image_boxes[:, None], proposals], dim=1), global_cue=True)
        return ContextFeatures(proposals, valid_mask, features[:, 1:], features[:, 0])
