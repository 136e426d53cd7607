"""SigLIP 2 as the teacher: it embeds phrases, and any box of a photo from one pass over that photo."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import batched
from math import ceil
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from cagnet.errors import CagnetError, summarize_error
from cagnet.inference.encoding import ModelInput
from cagnet.io.files import compute_digest
from cagnet.language.taxonomy import Taxonomy
from cagnet.language.templates import choose_article
from cagnet.network.boxes import compute_coverage
from cagnet.runtime.compiled import CompiledFunction, can_compile, choose_precision
from cagnet.runtime.devices import get_inference_dtype
from cagnet.runtime.prefetch import prefetch_batches
from cagnet.settings import BackboneSettings
from cagnet.storage.cache import Cache, Entry

MODEL, REVISION = "google/siglip2-base-patch16-224", "75de2d55ec2d0b4efc50b3e9ad70dba96a7b2fa2"
INPUT_SIZE, GRID_SIZE = 224, 14
# The text tower was trained on this padded length, and gives poor embeddings without it.
TEXT_LENGTH = 64
BATCH_SIZE, OFFSET_SAMPLE_SIZE = 8, 256
LOGIT_SCALE = 100  # from its cosines to logits


class Teacher:
    """Each tower is loaded on first use. Its outputs for photo files and phrases are cached on disk."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.offset = device, torch.zeros((), device=device)
        self.token_cache = Cache("teacher-tokens", MODEL, REVISION)
        self.phrase_cache = Cache("teacher-phrases", MODEL, REVISION)

    @cached_property
    def vision_tower(self) -> Any:
        tower = _load_pretrained("SiglipVisionModel").requires_grad_(False).to(self.device, torch.float)
        tower = getattr(tower, "vision_model", tower)
        tower.use_head = False  # `embed_boxes` runs the head, once for each box
        return tower

    @cached_property
    def compiled_tower(self) -> CompiledFunction:
        identity, precision = f"{MODEL}@{REVISION}", choose_precision(allow_int8=False)
        return CompiledFunction(lambda: self.vision_tower, self._run_vision_tower, identity, precision)

    def _run_vision_tower(self, inputs: Tensor) -> tuple[Tensor]:
        return (self.vision_tower(pixel_values=inputs).last_hidden_state,)

    @torch.no_grad()
    def encode_pixels(self, pixels: Tensor) -> Tensor:
        """(B, 3, height, width) bytes to (B, patches, channels) tokens."""
        inputs = pixels.to(self.device) / 127.5 - 1
        inputs = functional.interpolate(inputs, (INPUT_SIZE, INPUT_SIZE), mode="bilinear", antialias=True)
        if can_compile(self.device):
            return self.compiled_tower(inputs)[0].half()
        dtype = get_inference_dtype(self.device)
        with torch.autocast(self.device.type, dtype, enabled=dtype != torch.float):
            return self._run_vision_tower(inputs)[0].half()

    def cache_tokens(self, paths: Sequence[Path], keys: Sequence[str]) -> None:
        """Store the tokens of each photo in `token_cache`, under its key."""

        def encode(indices: list[int]) -> Iterator[tuple[int, Entry]]:
            for batch, tokens in self._encode_files(paths, indices):
                yield from ((index, {"tokens": row}) for index, row in zip(batch, tokens, strict=True))

        self.token_cache.fill(keys, encode)

    def _encode_files(
        self, paths: Sequence[Path], indices: Iterable[int]
    ) -> Iterator[tuple[list[int], Tensor]]:
        settings, items = BackboneSettings(size=INPUT_SIZE), ((index, paths[index]) for index in indices)
        for batch in prefetch_batches(lambda path: ModelInput.load(path, settings), items, BATCH_SIZE):
            yield (
                list(batch),
                self.encode_pixels(torch.stack([model_input.pixels for model_input in batch.values()])),
            )

    @torch.no_grad()
    def embed_boxes(self, tokens: Tensor, boxes: Tensor) -> Tensor:
        """(B, R, channels) unit embeddings of (B, R, 4) boxes, normalized to the photo's size.

        Two poolings are summed. The head's attention, masked to the box, is better on a photo's main
        object; the plain mean over the box is better on small ones.
        """
        head, tokens = self.vision_tower.head, tokens.to(self.device).float()
        attention, head_count = head.attention, head.attention.num_heads
        weights, biases = attention.in_proj_weight.chunk(3), attention.in_proj_bias.chunk(3)
        query = functional.linear(head.probe[0, 0], weights[0], biases[0]).unflatten(-1, (head_count, -1))
        # The probe is constant, so it folds into the key projection; the key bias cancels in the softmax.
        probes = torch.einsum("hd,hdc->hc", query, weights[1].unflatten(0, (head_count, -1)))
        logits = (tokens @ probes.T).mT.float() / query.shape[-1] ** 0.5  # (B, heads, patches)
        values = functional.linear(tokens, weights[2], biases[2]).unflatten(-1, (head_count, -1))
        coverage = compute_coverage(boxes.to(self.device) * GRID_SIZE, GRID_SIZE, GRID_SIZE)
        log_coverage = coverage.log()[:, None].expand(-1, head_count, -1, -1)
        poolings = torch.stack([logits[:, :, None] + log_coverage, log_coverage]).softmax(dim=-1)
        pooled = attention.out_proj(torch.einsum("kbhrp,bphd->kbrhd", poolings, values).flatten(-2))
        embeddings = functional.normalize((pooled + head.mlp(head.layernorm(pooled))).float(), dim=-1)
        return functional.normalize(embeddings.sum(dim=0), dim=-1)

    def estimate_offset(self, paths: Sequence[Path]) -> None:
        """Set `offset` to half the mean embedding. Unless it is subtracted, a few nouns dominate."""
        sample = paths[:: ceil(len(paths) / OFFSET_SAMPLE_SIZE)]
        boxes = torch.tensor([[0, 0, 1, 1], [0.25, 0.25, 0.75, 0.75], [0, 0.5, 0.5, 1], [0.5, 0, 1, 0.5]])
        embeddings = [
            self.embed_boxes(tokens, boxes.expand(len(tokens), -1, -1)).flatten(0, 1)
            for _, tokens in self._encode_files(sample, range(len(sample)))
        ]
        self.offset = torch.cat(embeddings).mean(dim=0) / 2

    def embed_nouns(self, taxonomy: Taxonomy) -> Tensor:
        """(nouns, channels) unit embeddings. A homonym's qualifier is part of its prompt."""
        nouns = taxonomy.nouns[: taxonomy.teacher_count or None]
        noun_phrases = [
            noun if noun in taxonomy.uncountable else f"{choose_article(noun)} {noun}" for noun in nouns
        ]
        return self.embed_phrases([f"a photo of {name}." for name in noun_phrases])

    def embed_phrases(self, phrases: Sequence[str]) -> Tensor:
        """(phrases, channels) unit embeddings, on the CPU."""

        def encode(indices: list[int]) -> Iterator[tuple[int, Entry]]:
            tokenizer = _load_pretrained("AutoTokenizer")
            tower = _load_pretrained("SiglipTextModel").to(self.device, get_inference_dtype(self.device))
            for batch in batched(indices, BATCH_SIZE):
                texts = [phrases[index] for index in batch]
                tokens = tokenizer(
                    texts, padding="max_length", max_length=TEXT_LENGTH, truncation=True, return_tensors="pt"
                )
                vectors = tower(input_ids=tokens["input_ids"].to(self.device)).pooler_output
                for index, vector in zip(batch, functional.normalize(vectors.float(), dim=-1), strict=True):
                    yield index, {"vector": vector}

        keys = list(map(compute_digest, phrases))
        self.phrase_cache.fill(keys, encode)
        return torch.stack([self.phrase_cache[key]["vector"] for key in keys])


def _load_pretrained(class_name: str) -> Any:
    try:
        import transformers
    except ImportError:
        raise CagnetError('the teacher needs the label extra: pip install ".[label]"') from None
    transformers.logging.set_verbosity_error()  # it lists the other tower's tensors as unexpected
    transformers.logging.disable_progress_bar()
    try:
        return getattr(transformers, class_name).from_pretrained(MODEL, revision=REVISION)
    except OSError as error:
        raise CagnetError(f"{MODEL} could not be loaded: {summarize_error(error)}") from None
