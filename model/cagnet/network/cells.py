"""Recurrent cells: the LSTM and the three variations of the hourglass paper's Table 3."""

from typing import NamedTuple

import torch
from torch import Tensor, nn


class State(NamedTuple):
    hidden: Tensor  # (C, N, H)
    memory: Tensor  # (C, N, H)


class Cells(nn.Module):
    """One independent cell for each cue, stepped together in one batched product."""

    def __init__(self, kind: str, cue_count: int, width: int) -> None:
        super().__init__()
        self.kind, self.width = kind, width
        gate_width, bound = (5 if kind == "highway" else 4) * width, width**-0.5
        self.weight = nn.Parameter(torch.empty(cue_count, 2 * width, gate_width).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.zeros(cue_count, 1, gate_width))
        nn.init.ones_(self.bias[..., width : 2 * width])  # a forget gate bias of 1
        if kind in ("highway", "residual"):
            self.shortcut = nn.Parameter(torch.empty(cue_count, width, width).uniform_(-bound, bound))

    def compute_gates(self, concatenated: Tensor) -> Tensor:
        return torch.baddbmm(self.bias, concatenated, self.weight)

    def forward(self, inputs: Tensor, state: State) -> tuple[Tensor, State]:
        """One step on (C, N, H) inputs: the (C, N, H) outputs and the next state."""
        gates = self.compute_gates(torch.cat([inputs, state.hidden], dim=-1))
        input_gate, forget_gate, candidate, output_gate, *carry_gate = gates.split(self.width, dim=-1)
        memory = forget_gate.sigmoid() * state.memory + input_gate.sigmoid() * candidate.tanh()
        if self.kind == "highway":
            memory = memory + carry_gate[0].sigmoid() * (inputs @ self.shortcut)
        activation = memory.tanh()
        if self.kind == "residual":  # Eq. 8
            activation = activation + inputs @ self.shortcut
        hidden = output_gate.sigmoid() * activation
        return hidden + inputs if self.kind == "reslstm" else hidden, State(hidden, memory)
