"""Linguistic attributes, read from each stage's fusion (CAG-Net, section 3.2 and Figure 5b)."""

import torch
from torch import Tensor, nn

from cagnet.language.vocabulary import Vocabulary
from cagnet.settings import AttributeLevel, DecoderSettings


class AttributeHead(nn.Module):
    attribute_of_word: Tensor

    def __init__(self, level: AttributeLevel, vocabulary: Vocabulary, settings: DecoderSettings) -> None:
        super().__init__()
        self.level, self.pools_over_words = level, settings.attribute_source == "words"
        self.names = vocabulary.get_attribute_names(level)
        self.linear = nn.Linear(settings.width, len(self.names))
        nn.init.constant_(self.linear.bias, -5)  # a low prior: a caption has few attributes
        indices = {name: index for index, name in enumerate(self.names)}
        attributes = vocabulary.attributes[level]
        attribute_indices = [
            indices.get(attributes.get(word, ""), len(self.names)) for word in vocabulary.words
        ]
        self.register_buffer("attribute_of_word", torch.tensor(attribute_indices), persistent=False)

    def forward(self, fused: Tensor, step_mask: Tensor) -> Tensor:
        """(N, attributes) logits from (N, T, H) fused outputs, averaged over the (N, T) valid steps.

        Later outputs depend on the caption's words; the first depends on the image only.
        """
        if not self.pools_over_words:
            return self.linear(fused[:, 0])
        return self.linear((fused * step_mask[..., None]).sum(dim=1) / step_mask.sum(dim=1, keepdim=True))

    def compute_targets(self, tokens: Tensor) -> Tensor:
        """(N, attributes): 1 where a caption of (N, T) tokens contains the attribute."""
        multi_hot = torch.zeros(len(tokens), len(self.names) + 1, device=tokens.device)
        return multi_hot.scatter(1, self.attribute_of_word[tokens], 1)[:, :-1]
