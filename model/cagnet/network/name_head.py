"""The name head: from a box to an embedding, and from that to a distribution over a table of nouns."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from cagnet.language.taxonomy import Taxonomy
from cagnet.network.boxes import compute_coverage, get_centres, get_extents
from cagnet.settings import NameSettings


class NameEncoder(nn.Module):
    """An MLP from the backbone's features to the teacher's space."""

    def __init__(self, settings: NameSettings, region_width: int, backbone_channels: int) -> None:
        super().__init__()
        self.channels, width = min(settings.channels, backbone_channels), settings.width
        self.patches = nn.Linear(2 * self.channels, width)
        self.class_token = nn.Linear(self.channels, width, bias=False)
        self.gate = nn.Linear(region_width, 1)  # the class token describes a photo's main object only
        self.region = nn.Linear(region_width, width, bias=False)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, width), nn.GELU(), nn.Linear(width, width)
        )
        self.output = nn.Linear(width, settings.embedding_size)

    def forward(self, maps: Tensor, class_tokens: Tensor, boxes: Tensor, features: Tensor) -> Tensor:
        """(B, R, E) embeddings of (B, R, 4) boxes in cells of `maps`, with (B, R, D) region features.

        `class_tokens` is (B, R, channels): that of the tile which each box lies in.
        """
        return self.embed_pooled(self.pool_patches(maps, boxes), class_tokens, features)

    def pool_patches(self, maps: Tensor, boxes: Tensor) -> Tensor:
        """(B, R, 2 × channels): the mean of each box, and of its inner half. It has no parameters."""
        centres, quarter = get_centres(boxes), get_extents(boxes) / 4
        inner_boxes = torch.cat([centres - quarter, centres + quarter], dim=-1)
        weights = compute_coverage(torch.stack([boxes, inner_boxes], dim=2), *maps.shape[-2:]).flatten(1, 2)
        return (weights @ maps[:, -self.channels :].flatten(2).mT).unflatten(1, (-1, 2)).flatten(2)

    def embed_pooled(self, pooled: Tensor, class_tokens: Tensor, features: Tensor) -> Tensor:
        global_term = self.gate(features).sigmoid() * self.class_token(class_tokens[..., -self.channels :])
        hidden = self.patches(pooled) + global_term + self.region(features)
        return self.output(hidden + self.mlp(hidden))


class NounTable(nn.Module):
    """One row for each noun of a taxonomy: first the teacher's, which are fixed, then the learned ones."""

    teacher_rows: Tensor
    lineages: Tensor
    preorder: Tensor
    spans: Tensor

    def __init__(self, taxonomy: Taxonomy, width: int) -> None:
        super().__init__()
        self.taxonomy, lineages = taxonomy, taxonomy.lineages
        # With a teacher, the nouns share a softmax. Without one, few nouns are known, they may be synonyms,
        # and most boxes show none of them, so each has its own sigmoid.
        self.is_multilabel = not taxonomy.teacher_count
        learned_count = len(lineages) - taxonomy.teacher_count
        self.learned_rows = nn.Parameter(torch.zeros(learned_count, width)) if learned_count else None
        self.bias = nn.Parameter(torch.full((len(lineages),), -7.0 * self.is_multilabel))
        teacher_rows = torch.zeros(taxonomy.teacher_count, width)
        self.register_buffer("teacher_rows", teacher_rows, persistent=taxonomy.teacher_count > 0)
        depth = max(map(len, lineages))
        padded = torch.tensor([[*lineage, *lineage[-1:] * (depth - len(lineage))] for lineage in lineages])
        # In preorder, a noun's subtree is one span of rows.
        preorder = torch.tensor(sorted(range(len(lineages)), key=lineages.__getitem__))
        starts = preorder.argsort()
        sizes = torch.tensor([index for lineage in lineages for index in lineage]).bincount()
        buffers = {"lineages": padded, "preorder": preorder, "spans": torch.stack([starts, starts + sizes])}
        for name, buffer in buffers.items():
            self.register_buffer(name, buffer, persistent=False)

    @property
    def rows(self) -> Tensor:
        """(nouns, E)."""
        if self.learned_rows is None:
            return self.teacher_rows
        return torch.cat([self.teacher_rows, self.learned_rows])

    def forward(self, embeddings: Tensor) -> Tensor:
        """(..., E) to (..., nouns) logits."""
        return functional.linear(embeddings, self.rows, self.bias).float()

    def compute_probabilities(self, embeddings: Tensor) -> Tensor:
        """(..., nouns): the probability of each noun, including its descendants."""
        logits = _take_columns(self(embeddings), self.preorder)
        ordered = logits.sigmoid() if self.is_multilabel else logits.softmax(dim=-1)
        cumulative = functional.pad(ordered.cumsum(dim=-1), (1, 0))
        starts, ends = self.spans
        return (_take_columns(cumulative, ends) - _take_columns(cumulative, starts)).clamp(0, 1)

    def get_subtree_mask(self, nouns: Tensor) -> Tensor:
        """(...) indices to (..., nouns): true for each noun and for its descendants."""
        starts, ends = self.spans
        return (starts >= starts[nouns, None]) & (starts < ends[nouns, None])

    def embed_names(self, nouns: Tensor, human_style: Tensor) -> Tensor:
        """(N, E + 1): the decoder's subject embedding, and a flag for the style of human descriptions.

        A noun is averaged with its ancestors, so that one without training captions inherits theirs.
        """
        embeddings = functional.normalize(self.rows.detach()[self.lineages[nouns]].mean(dim=1), dim=-1)
        return torch.cat([embeddings * embeddings.shape[1] ** 0.5, 4.0 * human_style[:, None]], dim=1)


def _take_columns(values: Tensor, indices: Tensor) -> Tensor:
    """`values[..., indices]`, in a third of its time on a CPU."""
    return values.gather(-1, indices.expand(*values.shape[:-1], -1))
