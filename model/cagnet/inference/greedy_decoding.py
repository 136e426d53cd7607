"""Greedy decoding, with rules that keep a caption from repeating a word or ending mid-phrase."""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from cagnet.inference.detection import CANDIDATE_COUNT
from cagnet.language.templates import EXCLUDED_WORDS, PERSON_MODIFIERS, SLOTS
from cagnet.language.tokens import FUNCTION_WORDS, MAX_WORDS, NON_FINAL_WORDS
from cagnet.language.vocabulary import END, UNKNOWN, Vocabulary
from cagnet.network.context import ContextFeatures, Graph, Targets
from cagnet.network.decoder import NO_INTERVENTION, Decoder, DecoderOutput, Intervention
from cagnet.runtime.cuda_graph import CudaGraphFunction
from cagnet.settings import DecoderSettings

# A truncated caption ends at the last step where END had this probability.
MIN_END_PROBABILITY = 0.03
# A template's slot comes at this step at the latest.
LAST_SLOT_POSITION = 6
# Many training templates are a bare name, which greedy decoding would then choose far more often still.
# Until a template has a detail, one before the slot gains the first logit, and ending loses the second.
MODIFIER_BONUS, BARE_NAME_PENALTY = 1.7, 3.5
# The bit flags that describe a caption so far. Their sum is a row of `DecodingRules.biases`.
HAS_SLOT, HAS_DETAIL, CANNOT_END, SLOT_IS_DUE = 1, 2, 4, 8


class DecodingState(NamedTuple):
    """Captions being written. `extend` fills the tensors in place."""

    tokens: Tensor  # (N, T)
    end_probabilities: Tensor  # (N, T): the probability of END at each step
    forced: Tensor  # (N, T): true where a rule, not the model, chose END


class DecodingRules(nn.Module):
    """The rules are precomputed as tables, since each tensor operation of a step costs more than its work."""

    is_content: Tensor
    is_slot: Tensor
    history_flags: Tensor  # (V, 2): those that a token sets for the rest of its caption
    last_word_flags: Tensor  # (V,): those that it sets for the next step only
    biases: Tensor  # (sums of flags, V)
    repeat_biases: Tensor  # (V,)

    def __init__(self, settings: DecoderSettings, vocabulary: Vocabulary) -> None:
        super().__init__()
        self.tidy, self.named = settings.tidy, settings.named
        words = vocabulary.words
        is_content = torch.tensor([word not in FUNCTION_WORDS for word in words])
        is_content[END] = False
        penalty = torch.zeros(len(words))
        penalty[END], penalty[UNKNOWN] = settings.end_penalty, torch.inf
        is_slot = torch.tensor([word in SLOTS for word in words])
        is_detail = is_content & ~is_slot & torch.tensor([word not in PERSON_MODIFIERS for word in words])
        if self.named:
            penalty[torch.tensor([word in EXCLUDED_WORDS for word in words])] = torch.inf
        # "of" is penalized as END is, or it would take its place: "a field of water".
        is_ending = torch.tensor([token == END or word == "of" for token, word in enumerate(words)])
        is_open = torch.tensor([self.tidy and word in NON_FINAL_WORDS for word in words])

        biases = -penalty.repeat(2 * SLOT_IS_DUE, 1)
        for flags, bias in enumerate(biases):
            if self.named and self.tidy and not flags & HAS_DETAIL:
                bias += -BARE_NAME_PENALTY * is_ending if flags & HAS_SLOT else MODIFIER_BONUS * is_detail
            if self.named and flags & (HAS_SLOT | SLOT_IS_DUE):  # a template has exactly one slot
                bias[is_slot if flags & HAS_SLOT else ~is_slot] = -torch.inf
            if flags & CANNOT_END or (self.named and not flags & HAS_SLOT):
                bias[END] = -torch.inf
        tables = {
            "is_content": is_content,
            "is_slot": is_slot,
            "history_flags": torch.stack([HAS_SLOT * is_slot, HAS_DETAIL * is_detail], dim=1),
            "last_word_flags": CANNOT_END * is_open,
            "biases": biases,
            "repeat_biases": torch.where(is_content, -torch.inf, 0.0),
        }
        for name, table in tables.items():
            self.register_buffer(name, table, persistent=False)

    def mask_logits(self, logits: Tensor, history: Tensor) -> Tensor:
        """The (N, V) logits that the next word is chosen from, after the (N, t) tokens so far."""
        if not history.shape[1]:
            return logits + self.biases[CANNOT_END]
        flags = self.history_flags[history].amax(dim=1).sum(dim=1) + self.last_word_flags[history[:, -1]]
        if history.shape[1] >= LAST_SLOT_POSITION:
            flags += SLOT_IS_DUE
        logits = logits + self.biases.index_select(0, flags)
        if self.tidy:
            recent = history[:, -2:]  # as in "a white and white dog"
            logits.scatter_add_(1, recent, self.repeat_biases[recent])
        return logits

    def start(self, count: int) -> DecodingState:
        tokens = torch.full((count, MAX_WORDS + 1), END, device=self.biases.device)
        end_probabilities = torch.zeros_like(tokens, dtype=torch.float)
        return DecodingState(tokens, end_probabilities, torch.zeros_like(tokens, dtype=torch.bool))

    def extend(self, state: DecodingState, rows: Tensor, position: int, logits: Tensor) -> None:
        """Choose the next word of the given rows. `finish` discards what follows a caption's end."""
        history = state.tokens[:, :position].index_select(0, rows)
        logits = self.mask_logits(logits, history)
        words = logits.argmax(dim=1)
        if position == MAX_WORDS:
            forced = words != END
        elif self.tidy:
            # Swapping a word that comes back later ("black shirt and black pants") would make it false.
            forced = self.is_content[words] & (history == words[:, None]).any(dim=1)
            if self.named:
                forced &= self.is_slot[history].any(dim=1)
        else:
            forced = torch.zeros_like(words, dtype=torch.bool)
        state.tokens[:, position].index_copy_(0, rows, words.masked_fill(forced, END))
        state.end_probabilities[:, position].index_copy_(0, rows, logits.softmax(dim=1)[:, END])
        state.forced[:, position].index_copy_(0, rows, forced)

    def finish(self, state: DecodingState, ungrounded: Tensor | None = None) -> Tensor:
        """The (N, T) tokens, with each forced stop moved back to where a phrase ends.

        A caption is also stopped before a word after its subject that is true in `ungrounded` (N, V).
        """
        positions = torch.arange(state.tokens.shape[1], device=state.tokens.device)
        lengths = ((state.tokens == END).cumsum(dim=1) == 0).sum(dim=1)
        step_mask = positions <= lengths[:, None]
        tokens = state.tokens.masked_fill(~step_mask, END)
        if not self.tidy:
            return tokens
        end_probabilities, forced = (
            state.end_probabilities.where(step_mask, 0),
            (state.forced & step_mask).any(dim=1),
        )
        slots = self.is_slot[tokens].int()
        if ungrounded is not None:
            invalid = (ungrounded.gather(1, tokens) & (slots.cumsum(dim=1) > 0)).int()
            end_probabilities = end_probabilities * (invalid.cumsum(dim=1) - invalid == 0)
            forced = forced | invalid.any(dim=1).bool()
        priorities = torch.where(end_probabilities >= MIN_END_PROBABILITY, 1 + positions, end_probabilities)
        lengths = torch.where(forced, priorities.argmax(dim=1).maximum(slots.argmax(dim=1) + 1), lengths)
        return tokens.masked_fill(positions >= lengths[:, None], END)


class GreedyDecoder:
    """Writes captions with a `Decoder` that is already on its device."""

    def __init__(self, decoder: Decoder, vocabulary: Vocabulary, *, use_cuda_graph: bool = False) -> None:
        self.decoder, device = decoder, decoder.word_bias.device
        self.rules = DecodingRules(decoder.settings, vocabulary).to(device)
        use_cuda_graph &= device.type == "cuda"
        self.cuda_graph = CudaGraphFunction(self._decode, CANDIDATE_COUNT) if use_cuda_graph else None

    def __call__(
        self,
        targets: Targets,
        context: ContextFeatures,
        change: Intervention = NO_INTERVENTION,
        ungrounded: Tensor | None = None,
    ) -> DecoderOutput:
        """`ungrounded` (B, V) is true for the words that name something which a photo does not show."""
        photo_count, box_count = context.valid_mask.shape
        if (
            self.cuda_graph
            and change == NO_INTERVENTION
            and photo_count == 1
            and box_count <= CANDIDATE_COUNT
        ):
            tokens, branches, fused, graph = self.cuda_graph(targets, shared=(context, ungrounded))
        else:
            tokens, branches, fused, graph = self._decode(targets, context, ungrounded, change)
        return self.decoder.collect_output(tokens, branches, fused, change, graph)

    def _decode(
        self,
        targets: Targets,
        context: ContextFeatures,
        ungrounded: Tensor | None,
        change: Intervention = NO_INTERVENTION,
    ) -> tuple[Tensor, Tensor, Tensor, Graph | None]:
        """The fields of `DecoderOutput` that have a row for each target, which a CUDA graph can return."""
        ungrounded = None if ungrounded is None else ungrounded[targets.batch_indices]
        cues, graph = self.decoder.compute_cues(targets, context, change)
        state = self.rules.start(cues.shape[1])
        branches, fused = self.decoder.unroll(cues, state.tokens, change, partial(self.rules.extend, state))
        return self.rules.finish(state, ungrounded), branches, fused, graph
