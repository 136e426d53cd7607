"""T-LSTM's location branch: a third LSTM reads the region and then its caption, and regresses the box."""

import torch
from torch import Tensor, nn


class LocationHead(nn.Module):
    def __init__(self, features: int, width: int) -> None:
        super().__init__()
        self.project = nn.Linear(features, width)
        self.lstm = nn.LSTM(width, width, batch_first=True)
        self.offsets = nn.Linear(width, 4)
        nn.init.normal_(self.offsets.weight, std=1e-3)
        nn.init.zeros_(self.offsets.bias)

    def forward(self, features: Tensor, words: Tensor, lengths: Tensor) -> Tensor:
        """(N, 4) offsets at each caption's end, from (N, D) features and (N, T, H) embedded words."""
        outputs, _ = self.lstm(torch.cat([self.project(features)[:, None], words], dim=1))
        return self.offsets(outputs.take_along_dim(lengths[:, None, None], dim=1)[:, 0])
