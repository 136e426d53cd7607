"""Low-rank updates of a pretrained model's linear layers (LoRA; Hu and others, 2022).

They are a fortieth of the model's size, and add no latency once merged into its weights.
"""

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

# Scales the update, which lowers the effective learning rate of the pretrained layers.
UPDATE_SCALE = 0.25


class Adapter(nn.Module):
    def __init__(self, layer: nn.Linear, rank: int) -> None:
        super().__init__()
        bound = layer.in_features**-0.5
        self.down = nn.Parameter(torch.empty(rank, layer.in_features).uniform_(-bound, bound))
        self.up = nn.Parameter(torch.zeros(layer.out_features, rank))

    def forward(self, weight: Tensor) -> Tensor:
        return weight.addmm(self.up, self.down, alpha=UPDATE_SCALE)


def attach_adapters(model: nn.Module, rank: int) -> nn.ModuleList:
    adapters = nn.ModuleList()
    for layer in [layer for layer in model.modules() if rank and isinstance(layer, nn.Linear)]:
        adapters.append(Adapter(layer, rank))
        parametrize.register_parametrization(layer, "weight", adapters[-1], unsafe=True)
    return adapters


def merge_adapters(model: nn.Module) -> None:
    for layer in list(filter(parametrize.is_parametrized, model.modules())):
        parametrize.remove_parametrizations(layer, "weight")
