"""The attribute-grounded caption generator (CAG-Net, section 3.2). Every variant is a setting of it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from cagnet.language.vocabulary import END, Vocabulary
from cagnet.network.attribute_heads import AttributeHead
from cagnet.network.cells import Cells, State
from cagnet.network.context import ContextFeatures, ContextGraph, Graph, Targets
from cagnet.network.fusion import Fusion
from cagnet.network.location import LocationHead
from cagnet.registry import create_component
from cagnet.settings import Cue, DecoderSettings

# An LSTM's outputs lie between -1 and 1, which with small word vectors would slow the first epochs.
OUTPUT_SCALE = 4


@dataclass(frozen=True)
class Intervention:
    """Overrides for one forward pass. The model is not modified."""

    neighbours: int | None = None  # overrides k
    dropped: tuple[int, ...] = ()  # proposals that may not be neighbours
    coefficients: Mapping[int, Mapping[str, float]] = field(default_factory=dict)  # by stage, then name
    ablated_cue: Cue | None = None  # a cue removed at its input


NO_INTERVENTION = Intervention()


class DecoderOutput(NamedTuple):
    """Captions, and the activations of the pass that produced them. Step t predicts token t."""

    tokens: Tensor  # (N, T), padded with END
    step_mask: Tensor  # (N, T): true for a caption's words and for its END
    branches: Tensor  # (N, T, C, H): the last stage's LSTM outputs
    fused: Tensor  # (N, T, stages, H)
    coefficients: list[dict[str, Tensor]]  # each stage's fusion coefficients
    graph: Graph | None  # where the neighbouring cue is used


class Stage(nn.Module):
    """One contextual cue integrator: an LSTM for each cue, their fusion, and attributes read from it."""

    def __init__(self, settings: DecoderSettings, index: int, vocabulary: Vocabulary) -> None:
        super().__init__()
        shape = len(settings.cues), settings.width
        self.cells = create_component("cell", settings.cell, *shape) or Cells(settings.cell, *shape)
        self.fusion = Fusion(settings.fusion, settings.cues, settings.width)
        levels = settings.attributes
        self.attributes = AttributeHead(levels[index], vocabulary, settings) if levels else None

    def forward(
        self, inputs: Tensor, state: State, coefficients: dict[str, Tensor]
    ) -> tuple[Tensor, Tensor, State]:
        branches, state = self.cells(inputs, state)
        return branches, self.fusion(branches, coefficients), state


class Decoder(nn.Module):
    def __init__(
        self, settings: DecoderSettings, features: int, vocabulary: Vocabulary, name_size: int = 0
    ) -> None:
        """`name_size` is the width of the noun table, which only a `named` decoder reads."""
        super().__init__()
        self.settings = settings
        cues, width = settings.cues, settings.width
        has_graph = "neighbouring" in cues and not settings.local_only
        self.context = ContextGraph(settings.context, features) if has_graph else None
        self.projections = nn.ModuleList(nn.Linear(features, width) for _ in cues)
        self.name_projection = nn.Linear(name_size + 1, width, bias=False) if settings.named else None
        self.embedding = nn.Embedding(len(vocabulary.words), width)
        nn.init.normal_(self.embedding.weight, std=0.5 * width**-0.5)
        self.classifier = None if settings.tied_embeddings else nn.Parameter(self.embedding.weight.clone())
        # Starting from the words' frequencies prevents the LSTMs from saturating to learn them.
        counts = torch.tensor(vocabulary.counts) + 1.0
        self.word_bias = nn.Parameter((counts / counts.sum()).log())
        self.stages: Any = nn.ModuleList(Stage(settings, i, vocabulary) for i in range(settings.stages))
        self.stage_names = ("coarse", "refined") if settings.stages == 2 else ("single",)
        self.location = LocationHead(features, width) if settings.location else None
        self.dropout = nn.Dropout(settings.dropout)

    @property
    def word_vectors(self) -> Tensor:
        """(V, H): the word classifier's weights."""
        return self.embedding.weight if self.classifier is None else self.classifier

    def embed(self, tokens: Tensor) -> Tensor:
        return self.embedding(tokens) * self.settings.width**0.5

    def compute_logits(self, fused: Tensor) -> Tensor:
        """(..., H) outputs of the last stage to (..., V)."""
        return self.classify(OUTPUT_SCALE * self.dropout(fused))

    def classify(self, outputs: Tensor) -> Tensor:
        return nn.functional.linear(outputs, self.word_vectors, self.word_bias)

    def compute_offsets(self, targets: Targets, decoded: DecoderOutput) -> Tensor:
        """(N, 4) box offsets from the location branch."""
        assert self.location
        return self.location(targets.features, self.embed(decoded.tokens), decoded.step_mask.sum(dim=1) - 1)

    def forward(
        self,
        targets: Targets,
        context_features: ContextFeatures,
        tokens: Tensor,
        intervention: Intervention = NO_INTERVENTION,
    ) -> DecoderOutput:
        """Teacher forcing on the (N, T) tokens, each row ending in END."""
        cues, graph = self.compute_cues(targets, context_features, intervention)
        return self.collect_output(tokens, *self.unroll(cues, tokens, intervention), intervention, graph)

    def collect_output(
        self, tokens: Tensor, branches: Tensor, fused: Tensor, intervention: Intervention, graph: Graph | None
    ) -> DecoderOutput:
        step_mask = torch.arange(tokens.shape[1], device=tokens.device) <= (tokens != END).sum(
            dim=1, keepdim=True
        )
        return DecoderOutput(tokens, step_mask, branches, fused, self._get_coefficients(intervention), graph)

    def unroll(
        self,
        cues: Tensor,
        tokens: Tensor,
        intervention: Intervention = NO_INTERVENTION,
        write_tokens: Callable[[Tensor, int, Tensor], None] | None = None,
    ) -> tuple[Tensor, Tensor]:
        """From (C, N, H) cues to the branches and fusions of `DecoderOutput`.

        `write_tokens(rows, position, logits)` fills in `tokens` before each is read.
        """
        region_count, coefficients = cues.shape[1], self._get_coefficients(intervention)
        states = [State(*cues.new_zeros(2, *cues.shape, dtype=self.word_bias.dtype))] * len(self.stages)
        if self.settings.feed == "first":
            *_, states = self._run_step(cues, states, coefficients)
            cues = torch.zeros_like(cues)

        rows = torch.arange(region_count, device=cues.device)
        previous_tokens = torch.full_like(rows, END)  # END is also the start token
        outputs = []
        for position in range(tokens.shape[1]):
            branches, fused, states = self._run_step(
                self.dropout(self.embed(previous_tokens)) + cues, states, coefficients
            )
            if write_tokens:
                write_tokens(rows, position, self.compute_logits(fused[:, -1]))
            outputs.append((rows * tokens.shape[1] + position, branches.transpose(0, 1), fused))
            previous_tokens = tokens[rows, position]
            # Dropping finished captions is faster on a CPU. On a GPU the synchronization costs more.
            if cues.device.type == "cpu":
                active_rows = (previous_tokens != END).nonzero()[:, 0]
                if not len(active_rows):
                    break
                if len(active_rows) < len(rows):
                    rows, previous_tokens, cues = (
                        rows[active_rows],
                        previous_tokens[active_rows],
                        cues.index_select(1, active_rows),
                    )
                    states = [
                        State(*(part.index_select(1, active_rows) for part in state)) for state in states
                    ]

        flat_indices, branches, fused = map(torch.cat, zip(*outputs, strict=True))
        return _scatter_steps(branches, flat_indices, tokens), _scatter_steps(fused, flat_indices, tokens)

    def _get_coefficients(self, intervention: Intervention) -> list[dict[str, Tensor]]:
        return [
            stage.fusion.get_coefficients(intervention.coefficients.get(i))
            for i, stage in enumerate(self.stages)
        ]

    def compute_cues(
        self,
        targets: Targets,
        context_features: ContextFeatures,
        intervention: Intervention = NO_INTERVENTION,
    ) -> tuple[Tensor, Graph | None]:
        """(C, N, H): each cue as its LSTM receives it."""
        features = {
            "local": targets.features,
            "global": context_features.global_features[targets.batch_indices].to(targets.features),
        }
        graph = (
            self.context(targets, context_features, intervention.neighbours, intervention.dropped)
            if self.context
            else None
        )
        if graph:
            features["neighbouring"] = graph.feature
        if self.settings.local_only:
            features = dict.fromkeys(self.settings.cues, targets.features)
        if intervention.ablated_cue:
            features[intervention.ablated_cue] = torch.zeros_like(targets.features)
        pairs = zip(self.settings.cues, self.projections, strict=True)
        cues = [project(self.dropout(features[cue])) for cue, project in pairs]
        if self.name_projection and intervention.ablated_cue != "local":
            cues[0] = cues[0] + self.name_projection(targets.names)
        return torch.stack(cues), graph

    def _run_step(
        self, inputs: Tensor, states: list[State], coefficients: list[dict[str, Tensor]]
    ) -> tuple[Tensor, Tensor, list[State]]:
        """One word through every stage: the last (C, N, H) branches, (N, stages, H) fusions, new states."""
        branches, coarse, state = self.stages[0](inputs, states[0], coefficients[0])
        if self.settings.stages == 1:
            return branches, coarse[:, None], [state]
        # The coarse fusion feeds the refined local LSTM; the other branches feed their own.
        refined_inputs = torch.cat([coarse[None], branches[1:]])
        refined_inputs = refined_inputs + inputs if self.settings.stage_skip else refined_inputs
        branches, refined, refined_state = self.stages[1](refined_inputs, states[1], coefficients[1])
        return branches, torch.stack([coarse, refined], dim=1), [state, refined_state]


def _scatter_steps(values: Tensor, flat_indices: Tensor, tokens: Tensor) -> Tensor:
    """Scatter `values` to their flat `flat_indices` in a zero tensor that is (N, T) like `tokens`."""
    grid = values.new_zeros(tokens.numel(), *values.shape[1:])
    return grid.index_copy(0, flat_indices, values).unflatten(0, tokens.shape)
