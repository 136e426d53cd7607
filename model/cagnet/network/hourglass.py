"""The neck between backbone and proposals: residual blocks, then hourglasses (hourglass paper, 3.1.2)."""

from torch import Tensor, nn

from cagnet.network.blocks import Block, build_norm_layer
from cagnet.settings import NeckSettings


class Hourglass(nn.Module):
    """Halve the resolution, recurse, and add the result back by sub-pixel convolution (Eq. 1)."""

    def __init__(self, settings: NeckSettings, width: int, scale_count: int) -> None:
        super().__init__()
        self.across = Block(settings.block, width, width, settings.norm)
        self.inner = Hourglass(settings, width, scale_count - 1) if scale_count > 1 else None
        if self.inner:
            self.down = nn.Conv2d(width, width, 3, stride=2, padding=1)
            self.up = nn.Sequential(nn.Conv2d(width, 4 * width, 1), nn.PixelShuffle(2))

    def forward(self, maps: Tensor) -> list[Tensor]:
        """One map for each scale, finest first."""
        if not self.inner:
            return [self.across(maps)]
        coarser = self.inner(self.down(maps))
        height, width = maps.shape[-2:]
        return [self.across(maps) + self.up(coarser[0])[..., :height, :width], *coarser]


class Neck(nn.Module):
    def __init__(self, settings: NeckSettings, in_channels: int, scale_count: int) -> None:
        super().__init__()
        self.width = width = settings.width or in_channels
        reduce = (
            [nn.Conv2d(in_channels, width, 1), build_norm_layer(settings.norm, width)]
            if settings.width
            else []
        )
        blocks = [Block(settings.block, width, width, settings.norm) for _ in range(settings.blocks)]
        self.blocks = nn.Sequential(*reduce, *blocks)
        self.hourglasses = nn.ModuleList(
            Hourglass(settings, width, scale_count) for _ in range(settings.hourglasses)
        )

    def forward(self, features: Tensor) -> list[Tensor]:
        """One map for each scale, finest first. With no hourglass there is one scale."""
        pyramid = [self.blocks(features)]
        for hourglass in self.hourglasses:
            pyramid = hourglass(pyramid[0])
        return pyramid
