"""`Index`: find regions by a phrase or by an example."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import batched
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from tqdm import tqdm

from cagnet.errors import CagnetError, PhotoError
from cagnet.inference.captioner import Captioner
from cagnet.inference.encoding import Encoding, encode_all
from cagnet.inference.pipeline import Model
from cagnet.inference.selection import DEFAULT_MATCH_THRESHOLD, compute_containment
from cagnet.io.files import compute_digest, get_cache_directory
from cagnet.io.images import PhotoSource
from cagnet.io.input_boxes import clip_input_boxes, validate_input_boxes
from cagnet.io.photo_paths import find_photos
from cagnet.language.templates import fill_template
from cagnet.regions import Box
from cagnet.runtime.distributed import ProcessGroup
from cagnet.runtime.prefetch import log_skipped
from cagnet.search.entries import (
    INDEXED,
    MAX_REGION_COUNT,
    concatenate_entries,
    create_entries,
    embed_regions,
)
from cagnet.search.query import Query
from cagnet.search.scoring import score_example, score_query
from cagnet.search.store import Store, get_keys
from cagnet.storage.cache import Entry

FORMAT = 2
# A match that shares this much of its box, or of a better match's, is left out.
MAX_CONTAINMENT = 0.5
SAVE_INTERVAL = 64  # photos, which is all that an interruption can lose


class Match(NamedTuple):
    photo: int  # its index in `Index.paths`
    box: Box  # in pixels of the upright photo
    score: float  # from 0 to 1, comparable between queries
    chance: float  # the probability that the query describes the region, however well its box is placed
    caption: str  # the region's own


class Index:
    """The regions of some photos, ready to be searched."""

    def __init__(
        self,
        captioner: Captioner,
        variant: str | None,
        segments: Sequence[Entry],
        entry_indices: Sequence[int],
        paths: Sequence[Path] = (),
    ) -> None:
        """`entry_indices` has each photo's position among the entries of all `segments`."""
        self.captioner, self.model, self.segments, self.paths = (
            captioner,
            captioner.model(variant),
            segments,
            paths,
        )
        self.segment_starts = np.cumsum([0, *(len(segment["boxes"]) for segment in segments)])
        counts = torch.cat([segment["counts"] for segment in segments]).numpy()
        starts, counts = (counts.cumsum() - counts)[list(entry_indices)], counts[list(entry_indices)]
        # For each region to search, its photo and its row among those of all segments.
        self.photo_indices = np.repeat(np.arange(len(counts), dtype=np.int32), counts)
        self.rows = torch.from_numpy(
            np.arange(counts.sum()) + np.repeat(starts - counts.cumsum() + counts, counts)
        )

    @classmethod
    def of_encodings(
        cls, captioner: Captioner, encodings: Sequence[Encoding], variant: str | None = None
    ) -> Self:
        """An index in memory."""
        entries = [next(create_entries(captioner.model(variant), [encoding])) for encoding in encodings]
        return cls(captioner, variant, [concatenate_entries(entries)], range(len(entries)))

    @classmethod
    def of_files(
        cls,
        captioner: Captioner,
        paths: Sequence[str | Path] | str | Path,
        variant: str | None = None,
        failed: Callable[[PhotoError], None] = log_skipped,
        *,
        exclude: Sequence[str] = (),
    ) -> Self:
        """An index of photos and directories, kept on disk, so that only new content is encoded.

        Under `accelerate launch` or `torchrun`, the processes share the encoding.
        """

        roots = [Path(paths)] if isinstance(paths, str | Path) else list(map(Path, paths))
        model, photos = captioner.model(variant), find_photos(roots, exclude)
        identity = compute_digest(captioner.weights.compute_checksum(), model.name, repr(INDEXED))
        store = Store(get_cache_directory() / f"index-{FORMAT}" / identity)
        keys = store.register_files(photos, list({root if root.is_dir() else root.parent for root in roots}))
        _index_new_photos(store, model, list(zip(keys, photos, strict=True)), failed)

        present = set(keys)
        segments = [segment for segment in store.load_segments() if not present.isdisjoint(get_keys(segment))]
        stored_keys = (key for segment in segments for key in get_keys(segment))
        indices = {key: index for index, key in enumerate(stored_keys)}
        indexed = {path: indices[key] for path, key in zip(photos, keys, strict=True) if key in indices}
        if not indexed:
            raise CagnetError("none of the photos can be read")
        return cls(captioner, variant, segments, list(indexed.values()), list(indexed))

    def parse_query(self, text: str) -> Query:
        return Query.parse(text, self.model.detector.taxonomy, self.model.vocabulary)

    def search(
        self,
        query: str | Query,
        top: int = 10,
        *,
        threshold: float = DEFAULT_MATCH_THRESHOLD,
        one_per_photo: bool = False,
    ) -> list[Match]:
        """The regions that a phrase describes, best first. A word that is left out or replaced is logged."""
        if isinstance(query, str):
            query = self.parse_query(query)
            query.log_notes()
        score = partial(score_query, query=query, namer=self.model.finder.namer)
        return self._select_matches(score, top, threshold, one_per_photo)

    @torch.inference_mode()
    def search_like(
        self,
        photo: PhotoSource | Encoding,
        box: ArrayLike | None = None,
        top: int = 10,
        *,
        threshold: float = DEFAULT_MATCH_THRESHOLD,
        one_per_photo: bool = False,
    ) -> list[Match]:
        """The regions that resemble a box of `photo`: by default its best region, or else all of it."""
        encoding = photo if isinstance(photo, Encoding) else self.captioner.encode(photo)
        if box is None:
            best = self.captioner.caption(encoding, variant=self.model.name, top=1)
            box = best.boxes[0] if len(best) else (0, 0, encoding.width, encoding.height)
        if len(boxes := clip_input_boxes(validate_input_boxes(box), encoding.width, encoding.height)) != 1:
            raise CagnetError(f"an example is one box, not {len(boxes)}")
        targets, _ = self.model.locate(encoding.detect(self.model.finder), [encoding.from_photo(boxes)], {})
        score = partial(score_example, embedding=embed_regions(self.model, targets.features)[0].cpu())
        return self._select_matches(score, top, threshold, one_per_photo)

    def _select_matches(
        self,
        score_segment: Callable[[Entry], tuple[Tensor, Tensor]],
        top: int,
        threshold: float,
        one_per_photo: bool,
    ) -> list[Match]:
        if top < 1 or not 0 <= threshold <= 1:
            raise CagnetError(f"top must be at least 1 and threshold from 0 to 1, not {top} and {threshold}")
        scores, probabilities = map(torch.cat, zip(*map(score_segment, self.segments), strict=True))
        # This many regions span at least `top` photos.
        best = scores[self.rows].topk(min(top * MAX_REGION_COUNT, len(self.rows)))
        matches, boxes_by_photo = list[Match](), dict[int, list[Box]]()
        for score, position in zip(best.values.tolist(), best.indices.tolist(), strict=True):
            if score < threshold or len(matches) == top:
                break
            row, photo = int(self.rows[position]), int(self.photo_indices[position])
            box, caption = self._read_region(row)
            better = boxes_by_photo.setdefault(photo, [])
            if not any(
                one_per_photo or compute_containment(box, other) > MAX_CONTAINMENT for other in better
            ):
                better.append(box)
                matches.append(Match(photo, box, score, float(probabilities[row]), caption))
        return matches

    def _read_region(self, row: int) -> tuple[Box, str]:
        index = int(self.segment_starts.searchsorted(row, side="right")) - 1
        segment, row = self.segments[index], row - self.segment_starts[index]
        template = self.model.vocabulary.decode(segment["tokens"][row].tolist())
        words = fill_template(template, int(segment["labels"][row]), self.model.detector.taxonomy)
        return tuple(segment["boxes"][row].tolist()), " ".join(filter(None, words))


def _index_new_photos(
    store: Store, model: Model, photos: Sequence[tuple[bytes, Path]], failed: Callable[[PhotoError], None]
) -> None:
    """Encode those of the keyed `photos` that `store` lacks. Each unreadable one is reported."""

    def compute_entries(items: Sequence[tuple[bytes, Path]]) -> Iterator[tuple[int, Entry]]:
        for batch in encode_all(model.backbone, enumerate(path for _, path in items), failed):
            yield from zip(batch, create_entries(model, list(batch.values())), strict=True)

    group = ProcessGroup(str(model.backbone.device))
    stored = {key for segment in store.load_segments() for key in get_keys(segment)}
    pending = group.broadcast([(key, path) for key, path in photos if key not in stored])
    entries = group.map_chunks(compute_entries, pending, model.backbone.batch_size)
    progress = tqdm(
        entries, "Indexing", len(pending), unit="photo", delay=1, disable=not group.is_main or None
    )
    for chunk in batched(zip(pending, progress, strict=True), SAVE_INTERVAL):
        if group.is_main and (readable := {key: entry for (key, _), entry in chunk if key and entry}):
            store.add_entries(readable)
    group.broadcast([])  # the other processes wait for the last write
