"""`nouns.json`: the class annotations of a model-labelled set's photos."""

from pathlib import Path

from pydantic import BaseModel

from cagnet.errors import CagnetError, summarize_error

FILE_NAME = "nouns.json"


class ClassLabels(BaseModel):
    # Every instance of these nouns was annotated, so a photo that does not list one does not show it.
    exhaustive: list[str] = []
    # By photo id, also for the boxes that were too small to describe. It disambiguates homonyms.
    present: dict[str, list[str]] = {}


def read_class_labels(dataset_path: Path) -> ClassLabels | None:
    """None for a set that people described."""
    path = dataset_path / FILE_NAME
    if not (dataset_path / "labelling.json").is_file():
        return None
    try:
        return ClassLabels.model_validate_json(path.read_bytes()) if path.is_file() else ClassLabels()
    except ValueError as error:
        raise CagnetError(f"cannot read {path}: {summarize_error(error)}") from None
