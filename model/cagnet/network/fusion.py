"""The contextual cue integrator's fusion (CAG-Net, section 3.2 and Figure 9)."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from cagnet.registry import create_component
from cagnet.settings import Cue


class Fusion(nn.Module):
    """Merge the branches' outputs. Adaptive fusion learns one scalar an input, starting as a plain sum.

    With two levels, global and neighbouring are merged first, and `context` weighs that against local.
    """

    def __init__(self, kind: str, cues: tuple[Cue, ...], width: int) -> None:
        super().__init__()
        self.kind, self.cues = kind if len(cues) > 1 else "sum", cues
        self.custom = create_component("fusion", kind, len(cues), width)
        self.is_additive = not self.custom and self.kind != "product"
        self.names: tuple[str, ...] = cues if self.kind in ("adaptive1", "adaptive2") else ()
        if self.kind == "adaptive2" and len(cues) > 2:
            self.names += ("context",)
        if self.names:
            self.learned = nn.Parameter(torch.ones(len(self.names)))
        if self.kind == "concat":
            # A linear layer over the concatenation, held as one block for each branch.
            bound = (len(cues) * width) ** -0.5
            self.blocks = nn.Parameter(torch.empty(len(cues), width, width).uniform_(-bound, bound))

    def get_coefficients(self, overrides: Mapping[str, float] | None = None) -> dict[str, Tensor]:
        """The learned coefficients by name, with `overrides` applied for one pass."""
        return {
            name: self.learned.new_tensor(overrides[name])
            if overrides and name in overrides
            else self.learned[i]
            for i, name in enumerate(self.names)
        }

    def compute_terms(self, branches: Tensor, coefficients: Mapping[str, Tensor]) -> Tensor:
        """Each of the (C, N, H) branches as it enters the sum. Only for a fusion that `is_additive`."""
        if self.kind == "concat":
            return branches @ self.blocks
        if not coefficients:
            return branches
        context = coefficients.get("context", 1)
        weights = [coefficients[cue] * (1 if cue == "local" else context) for cue in self.cues]
        return torch.stack(weights)[:, None, None] * branches

    def forward(self, branches: Tensor, coefficients: Mapping[str, Tensor]) -> Tensor:
        """(C, N, H) to (N, H)."""
        if self.custom:
            return self.custom(branches)
        return (
            branches.prod(dim=0)
            if self.kind == "product"
            else self.compute_terms(branches, coefficients).sum(dim=0)
        )
