"""The residual block and its three extensions (hourglass paper, section 3.1.1 and Figure 2)."""

import torch
from torch import Tensor, nn

from cagnet.settings import BlockKind, NormKind

BRANCH_COUNT = 4


def build_norm_layer(kind: NormKind, channels: int) -> nn.Module:
    return nn.BatchNorm2d(channels) if kind == "batch" else nn.GroupNorm(BRANCH_COUNT, channels)


def build_post_activation_layer(
    in_channels: int, out_channels: int, kernel_size: int, norm: NormKind, groups: int = 1
) -> nn.Sequential:
    convolution = nn.Conv2d(
        in_channels, out_channels, kernel_size, padding=kernel_size // 2, groups=groups, bias=False
    )
    return nn.Sequential(convolution, build_norm_layer(norm, out_channels), nn.ReLU())


def build_pre_activation_layer(
    in_channels: int, out_channels: int, kernel_size: int, norm: NormKind, groups: int = 1
) -> nn.Sequential:
    convolution = nn.Conv2d(in_channels, out_channels, kernel_size, padding=kernel_size // 2, groups=groups)
    return nn.Sequential(build_norm_layer(norm, in_channels), nn.ReLU(), convolution)


class Block(nn.Module):
    """A body plus a shortcut, which is a 1×1 projection where the widths differ."""

    def __init__(self, kind: BlockKind, in_channels: int, out_channels: int, norm: NormKind) -> None:
        super().__init__()
        inner_channels = out_channels // 2
        self.body: nn.Module
        if kind == "residual":
            last = build_post_activation_layer(out_channels, out_channels, 3, norm)[:-1]
            self.body = nn.Sequential(build_post_activation_layer(in_channels, out_channels, 3, norm), last)
        elif kind == "resnext":
            # An ungrouped last convolution is the sum of the branches' outputs.
            self.body = nn.Sequential(
                build_post_activation_layer(in_channels, inner_channels, 1, norm),
                build_post_activation_layer(inner_channels, inner_channels, 3, norm, BRANCH_COUNT),
                build_post_activation_layer(inner_channels, out_channels, 1, norm)[:-1],
            )
        else:
            self.body = AggregatedBranches(
                in_channels, inner_channels, out_channels, norm, dense=kind == "dcarb"
            )
        self.shortcut = (
            nn.Identity() if in_channels == out_channels else nn.Conv2d(in_channels, out_channels, 1)
        )
        self.activation = nn.ReLU() if kind in ("residual", "resnext") else nn.Identity()

    def forward(self, maps: Tensor) -> Tensor:
        return self.activation(self.shortcut(maps) + self.body(maps))


class AggregatedBranches(nn.Module):
    """ARB's pre-activated branches, merged by concatenation. In DCARB a branch's last layer reads both
    layers before it."""

    def __init__(
        self, in_channels: int, inner_channels: int, out_channels: int, norm: NormKind, *, dense: bool
    ) -> None:
        super().__init__()
        self.dense = dense
        self.split = build_pre_activation_layer(in_channels, inner_channels, 1, norm)
        self.transform = build_pre_activation_layer(inner_channels, inner_channels, 3, norm, BRANCH_COUNT)
        self.merge = build_pre_activation_layer(
            2 * inner_channels if dense else inner_channels, out_channels, 1, norm, BRANCH_COUNT
        )

    def forward(self, maps: Tensor) -> Tensor:
        split = self.split(maps)
        transformed = self.transform(split)
        if self.dense:
            by_branch = [layer.unflatten(1, (BRANCH_COUNT, -1)) for layer in (split, transformed)]
            transformed = torch.cat(by_branch, dim=2).flatten(1, 2)
        return self.merge(transformed)
