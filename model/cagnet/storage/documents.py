"""The base of the JSON files that carry a format number."""

from pathlib import Path
from typing import Literal, Self

from cagnet.io.json_files import read_json
from cagnet.language.vocabulary import Vocabulary
from cagnet.settings import Settings
from cagnet.storage.migrations import FORMAT, migrate_document, migrate_vocabulary


class VersionedDocument(Settings):
    """A JSON file that later versions must be able to open, and that earlier ones must refuse."""

    format: Literal[2] = FORMAT

    @classmethod
    def read(cls, path: Path) -> Self:
        return cls.model_validate(migrate_document(read_json(path)))


def parse_vocabulary(content: bytes) -> Vocabulary:
    return Vocabulary.model_validate(migrate_vocabulary(content))
