"""What the index keeps of a photo: under 400 bytes for each of its regions."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from cagnet.inference.encoding import Encoding
from cagnet.inference.pipeline import Model
from cagnet.inference.selection import Selection
from cagnet.storage.cache import Entry

MAX_REGION_COUNT = 24
INDEXED = Selection(top=MAX_REGION_COUNT, threshold=0.05, overlap=0.6, repeats=True)
LIKELY_COUNT = 24  # of a region's likeliest nouns, and of its likeliest words
EMBEDDING_SIZE = 128  # the leading components; those of a noun table are in order of variance
EMBEDDING_SCALE = 127


@torch.inference_mode()
def create_entries(model: Model, encodings: Sequence[Encoding]) -> Iterator[Entry]:
    """For each photo, columns with a row for each region."""
    results, captioned = model.caption(encodings, INDEXED)
    (targets, names), decoded, head = captioned.subjects, captioned.decoded, model.detector.head
    word_probabilities = model.decoder.compute_logits(decoded.fused[:, :, -1]).softmax(dim=-1)
    probabilities = {"word": (word_probabilities * decoded.step_mask[..., None]).amax(dim=1)}
    if head.nouns:
        probabilities["noun"] = model.finder.namer.compute_probabilities(targets.features)
    index_dtype = (
        torch.int16 if max(values.shape[1] for values in probabilities.values()) < 2**15 else torch.int32
    )
    columns = {
        "tokens": decoded.tokens.to(index_dtype),
        "labels": names.nouns.to(index_dtype),
        "objectness": model.finder.namer.compute_objectness(targets.features).half(),
        "stability": model.finder.compute_stability(targets.features, targets.boxes).half(),
        "embeddings": (EMBEDDING_SCALE * embed_regions(model, targets.features)).round().to(torch.int8),
    }
    for kind, values in probabilities.items():
        best = values.topk(min(LIKELY_COUNT, values.shape[1]))
        columns |= {
            f"{kind}_indices": best.indices.to(index_dtype),
            f"{kind}_probabilities": best.values.half(),
        }
    parts = {name: values.cpu().split(list(map(len, results))) for name, values in columns.items()}
    for photo_index, regions in enumerate(results):
        entry = {name: values[photo_index].clone() for name, values in parts.items()}
        yield entry | {"boxes": torch.from_numpy(regions.boxes).float()}


def embed_regions(model: Model, features: Tensor) -> Tensor:
    """Unit vectors, for search by example."""
    return functional.normalize(model.detector.head.get_embeddings(features)[:, :EMBEDDING_SIZE].float())


def concatenate_entries(entries: Sequence[Entry]) -> Entry:
    """A segment: the rows of several photos, and `counts`, the number of each one's."""
    columns = {name: torch.cat([entry[name] for entry in entries]) for name in entries[0]}
    return columns | {"counts": torch.tensor([len(entry["boxes"]) for entry in entries])}
