"""Training examples, and the batches that are sampled from them."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Dataset

from cagnet.data.annotations import AnnotatedPhoto
from cagnet.data.descriptions import DescriptionParser
from cagnet.data.labels import ClassLabels
from cagnet.errors import CagnetError, PhotoError
from cagnet.language.taxonomy import Taxonomy
from cagnet.language.tokens import MAX_WORDS
from cagnet.language.vocabulary import END, Vocabulary
from cagnet.network.boxes import clip_boxes
from cagnet.network.losses import GroundTruth
from cagnet.runtime.prefetch import log_skipped
from cagnet.settings import Recipe, TrainingSettings


class Inputs(Protocol):
    """Returns a photo's annotations, transformed as its pixels were, and its input tensors."""

    @property
    def photos(self) -> Sequence[AnnotatedPhoto]: ...

    def __call__(
        self, index: int, rng: np.random.Generator, /
    ) -> tuple[AnnotatedPhoto, dict[str, Tensor]]: ...


def get_true_boxes(photo: AnnotatedPhoto, size: Sequence[int]) -> tuple[Tensor, np.ndarray]:
    """The distinct boxes in pixels of an input of `size`, and each description's index among them."""
    boxes, indices = np.unique(photo.boxes, axis=0, return_inverse=True)
    scaled = boxes / ((photo.width, photo.height) * 2) * (tuple(size) * 2)
    return torch.from_numpy(scaled).float(), indices.reshape(-1)


class SampleKey(NamedTuple):
    example_index: int
    seed: int  # of every random choice for this sample


class Example(NamedTuple):
    inputs: dict[str, Tensor]  # pixels, backbone features or region features, and the input's `size`
    truth: Tensor  # (G, 4): the distinct true boxes, in the input's pixels
    nouns: Tensor  # (G,): the subject of one of each true box's descriptions, or -1
    absent_nouns: Tensor  # (nouns,): true for those that the labels rule out
    truth_indices: Tensor  # (M,): for each sampled description, its true box
    tokens: Tensor  # (M, T)
    subjects: Tensor  # (M,): each sampled description's noun
    weight: float  # of its descriptions' mean loss, so that one in a crowded photo counts like any other
    source: int  # which training set it comes from
    human_style: bool  # people wrote its descriptions
    partly_boxed: bool  # its set boxes only some of a photo's main objects
    seed: int


class Batch(NamedTuple):
    inputs: dict[str, Tensor]  # each padded and stacked
    truth: GroundTruth
    weights: Tensor  # (B,)
    sources: Tensor  # (B,)
    human_style: Tensor  # (B,)
    partly_boxed: Tensor  # (B,)
    absent_nouns: Tensor  # (B, nouns)
    batch_indices: Tensor  # (N,): each description's photo
    truth_indices: Tensor  # (N,): its index among that photo's true boxes
    tokens: Tensor  # (N, T)
    subjects: Tensor  # (N,)
    region_noise: Tensor  # (B, proposals): uniform noise that selects the proposals to train on
    caption_noise: Tensor  # (N, proposals + 1): and each description's substitute box


class ExampleDataset(Dataset[Example]):
    def __init__(
        self,
        inputs: Inputs,
        sources: Sequence[int],
        labels: Sequence[ClassLabels | None],
        vocabulary: Vocabulary,
        taxonomy: Taxonomy,
        recipe: Recipe,
    ) -> None:
        """`sources` has the index of each photo's training set, and `labels` an item for each set."""
        self.inputs, self.sources, self.labels, self.vocabulary = inputs, sources, labels, vocabulary
        self.parser = DescriptionParser(taxonomy, named=recipe.decoder.named)
        self.max_captions = recipe.training.captions
        self.mean_caption_count = (
            np.mean([min(len(photo.phrases), self.max_captions) for photo in inputs.photos]) or 1
        )
        repeats = recipe.training.repeats or (1,) * len(labels)
        self.indices = [index for index, source in enumerate(sources) for _ in range(repeats[source])]
        # For each set and noun, the exhaustively boxed class that is the noun or its ancestor, or -1.
        self.classes = [
            _find_classes(taxonomy, set_labels.exhaustive if set_labels else []) for set_labels in labels
        ]

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, key: SampleKey) -> Example:
        rng = np.random.default_rng(key.seed)
        index, photo, inputs = self._load_first_readable(self.indices[key.example_index], rng)
        source, labels = self.sources[index], self.labels[self.sources[index]]
        truth, box_indices = get_true_boxes(photo, inputs["size"].tolist())
        descriptions, order = (
            self.parser.parse_photo(photo, labels),
            rng.permutation(len(box_indices)).tolist(),
        )
        sampled_rows = [row for row in order if descriptions[row].text][: self.max_captions]
        tokens = np.full((len(sampled_rows), MAX_WORDS + 1), END)
        for padded, row in zip(tokens, sampled_rows, strict=True):
            encoded = self.vocabulary.encode(descriptions[row].text)
            padded[: len(encoded)] = encoded
        nouns = np.full(len(truth), -1)
        for row in order:
            if descriptions[row].noun >= 0:
                nouns[box_indices[row]] = descriptions[row].noun
        classes = self.classes[source]
        absent = (classes >= 0) & ~np.isin(classes, classes[self.parser.get_present_nouns(photo, labels)])
        subjects = np.array([descriptions[row].noun for row in sampled_rows], dtype=np.int64)
        return Example(
            inputs,
            truth,
            torch.from_numpy(nouns),
            torch.from_numpy(absent),
            torch.from_numpy(box_indices[sampled_rows]),
            torch.from_numpy(tokens),
            torch.from_numpy(subjects),
            len(sampled_rows) / self.mean_caption_count,
            source,
            labels is None,
            bool(labels and labels.present and not labels.exhaustive),
            key.seed,
        )

    def _load_first_readable(
        self, start: int, rng: np.random.Generator
    ) -> tuple[int, AnnotatedPhoto, dict[str, Tensor]]:
        """A truncated file is detected only on decoding; the next photo is then substituted."""
        for photo_index in (index % len(self.sources) for index in range(start, start + len(self.sources))):
            try:
                return photo_index, *self.inputs(photo_index, rng)
            except PhotoError as error:
                log_skipped(error)
        raise CagnetError("none of the training photos can be read")


def _find_classes(taxonomy: Taxonomy, exhaustive: Sequence[str]) -> np.ndarray:
    classes = {taxonomy.indices[noun] for noun in exhaustive if noun in taxonomy.indices}
    class_indices = [
        next((index for index in lineage[::-1] if index in classes), -1) for lineage in taxonomy.lineages
    ]
    return np.array(class_indices, dtype=np.int64)


def collate_examples(examples: list[Example], noise_size: int) -> Batch:
    counts = torch.tensor([len(example.tokens) for example in examples])
    # Each photo's noise comes from its own seed, so that it does not depend on how a batch is split.
    noise = [
        torch.rand(
            1 + len(example.tokens), noise_size + 1, generator=torch.Generator().manual_seed(example.seed)
        )
        for example in examples
    ]
    inputs = {
        name: _stack_padded([example.inputs[name] for example in examples]) for name in examples[0].inputs
    }
    inputs["size"] = inputs["size"].float()
    # One more row of padding keeps matching defined for a batch without regions.
    boxes = functional.pad(_stack_padded([example.truth for example in examples]), (0, 0, 0, 1))
    nouns = pad_sequence([example.nouns for example in examples], batch_first=True, padding_value=-1)
    return Batch(
        inputs,
        GroundTruth(
            clip_boxes(boxes, inputs["size"][:, None]),
            boxes[..., 2] > 0,
            functional.pad(nouns, (0, 1), value=-1),
        ),
        torch.tensor([example.weight for example in examples], dtype=torch.float32),
        torch.tensor([example.source for example in examples]),
        torch.tensor([example.human_style for example in examples]),
        torch.tensor([example.partly_boxed for example in examples]),
        torch.stack([example.absent_nouns for example in examples]),
        torch.arange(len(examples)).repeat_interleave(counts),
        torch.cat([example.truth_indices for example in examples]),
        torch.cat([example.tokens for example in examples]),
        torch.cat([example.subjects for example in examples]),
        torch.stack([rows[0, 1:] for rows in noise]),
        torch.cat([rows[1:] for rows in noise]),
    )


def _stack_padded(tensors: list[Tensor]) -> Tensor:
    """Stack, padding with zeros at the end of each axis."""
    if all(tensor.shape == tensors[0].shape for tensor in tensors):
        return torch.stack(tensors)
    if all(tensor.shape[1:] == tensors[0].shape[1:] for tensor in tensors):
        return pad_sequence(tensors, batch_first=True)
    shape = map(max, zip(*(tensor.shape for tensor in tensors), strict=True))
    stacked = tensors[0].new_zeros(len(tensors), *shape)
    for slot, tensor in zip(stacked, tensors, strict=True):
        slot[tuple(map(slice, tensor.shape))] = tensor
    return stacked


def iterate_batches(
    example_count: int, settings: TrainingSettings, seed: int, start: int, rank: int, process_count: int
) -> Iterator[list[SampleKey]]:
    """One process's batches from step `start` on. They depend only on `seed`, so a run can resume."""
    batch_size = settings.batch // (process_count * settings.accumulation)
    epoch = -1
    for first_position in range(
        start * settings.batch + rank * batch_size,
        settings.steps * settings.batch,
        process_count * batch_size,
    ):
        batch = []
        for position in range(first_position, first_position + batch_size):
            if position // example_count != epoch:
                epoch = position // example_count
                rng = np.random.default_rng([seed, epoch])
                order, seeds = rng.permutation(example_count), rng.integers(2**32, size=example_count)
            batch.append(
                SampleKey(int(order[position % example_count]), int(seeds[position % example_count]))
            )
        yield batch
