"""Migrate the files of earlier releases to the current format, in memory. No stored file is changed.

This is the only module that knows an earlier format. It imports no torch, since the explorer runs without.
"""

import json
from collections.abc import Callable
from copy import deepcopy
from typing import Any, Final

FORMAT: Final = 2

type Document = dict[str, Any]

# Format 2 changed these defaults, and format 1 had no keys for them.
FORMAT_1_BACKBONE = {"resampler": "pillow"}
FORMAT_1_DETECTOR = {"global_pooling": "centre"}
FORMAT_1_DECODER = {"attribute_source": "words", "named": False}
FORMAT_1_CONTEXT = {"candidates": "proposals", "similarity": "dot"}
FORMAT_1_PROTOCOL = {
    "detector_changes": ["backbone.resampler = 'pillow'", "detector.global_pooling = 'centre'"],
    "decoder_changes": [
        "decoder = { attribute_source = 'words', context = { candidates = 'proposals', similarity = 'dot' } }"
    ],
}
# Format 1's subject head is a noun table whose rows were learned.
FORMAT_1_TENSORS = {"subjects.weight": "nouns.learned_rows", "subjects.bias": "nouns.bias"}


def migrate_document(document: Any) -> Any:
    """A manifest, `run.json`, `scores.json` or `study.json`, distinguished by their keys."""
    if not isinstance(document, dict) or document.get("format") == FORMAT:
        return document
    if document.get("format", 1) != 1:
        raise ValueError(f"format {document['format']} needs a newer cagnet; this one reads up to {FORMAT}")
    document = deepcopy(document) | {"format": FORMAT}
    try:
        if "recipe" in document:
            document["recipe"]["backbone"] |= FORMAT_1_BACKBONE
            _migrate_detector(document["recipe"]["detector"])
            _migrate_decoder(document["recipe"]["decoder"])
            document["pinned"] = True
        if "backbone" in document:
            document["backbone"] |= FORMAT_1_BACKBONE
        for detector in document.get("detectors", {}).values():
            _migrate_detector(detector)
        for variant in document.get("variants", {}).values():
            _migrate_decoder(variant["decoder"])
        if "protocol" in document:
            for key, changes in FORMAT_1_PROTOCOL.items():
                document["protocol"][key] += changes
    except (KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"it lacks the structure of format 1 ({error!r})") from None
    return document


def _migrate_detector(detector: Document) -> None:
    detector.pop("subjects", None)
    detector |= FORMAT_1_DETECTOR


def _migrate_decoder(decoder: Document) -> None:
    decoder |= FORMAT_1_DECODER
    decoder["context"] |= FORMAT_1_CONTEXT


def migrate_vocabulary(content: bytes) -> Any:
    """`vocabulary.json` has no format number. In format 1 it also listed the words that are nouns."""
    vocabulary = json.loads(content)
    if isinstance(vocabulary, dict):
        vocabulary.pop("nouns", None)
    return vocabulary


def migrate_file(manifest: Document, name: str, read: Callable[[str], bytes]) -> bytes:
    """The content of a weights file, given the manifest as it is stored. Format 1 had no noun files."""
    if manifest.get("format", 1) == FORMAT or not name.startswith("nouns-"):
        return read(name)
    detector = manifest["detectors"][name.removeprefix("nouns-").removesuffix(".json")]
    # Each score head had its own row for a subject. The later heads' become hyponyms of the first's.
    parents = {
        f"{subject} ({head + 1})" if head else subject: subject if head else ""
        for head in range(len(detector["score_weights"]))
        for subject in detector["subjects"]
    }
    return json.dumps({"parents": parents}).encode()


def migrate_tensors[T](tensors: dict[str, T]) -> dict[str, T]:
    """A detector's state, or a checkpoint's. The order of parameters, which the optimizer needs, holds."""

    def rename(key: str) -> str:
        prefix, _, name = key.rpartition("head.")
        return f"{prefix}head.{FORMAT_1_TENSORS[name]}" if name in FORMAT_1_TENSORS else key

    return {rename(key): value for key, value in tensors.items()}
