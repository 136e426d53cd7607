"""The content of `run.json`. It can be read without torch."""

from cagnet.settings import Recipe, Settings
from cagnet.storage.documents import VersionedDocument


class TrainingSet(Settings):
    name: str
    photos: int
    descriptions: int
    checksum: str  # of the annotations


class RunRecord(VersionedDocument):
    recipe: Recipe
    data: tuple[TrainingSet, ...]
    start: str = ""  # checksum of the detector that it started from
    # The built-in recipes have changed since it began, so it resumes by `recipe` as stored here.
    pinned: bool = False
