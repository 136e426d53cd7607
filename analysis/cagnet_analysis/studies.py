"""Study definitions: the papers' tables in `studies.toml`, and a user's own study file."""

import json
from collections import Counter
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, Self

from pydantic import PositiveInt, model_validator

from cagnet.errors import CagnetError, summarize_error
from cagnet.io.files import read_toml, write_text
from cagnet.io.json_files import read_json
from cagnet.recipes import list_recipe_names
from cagnet.settings import Name, Settings
from cagnet.storage.documents import VersionedDocument
from cagnet.storage.migrations import migrate_document
from cagnet_analysis.measures import CIDER, MEASURES, WORD_LOSS

DEFAULT_STUDY = "context"
PROTOCOL_FILE, DEFINITION_FILE = "study.json", "study-{name}.json"


def is_recipe_file(recipe: str) -> bool:
    return recipe.endswith(".toml")


def get_recipe_name(recipe: str) -> str:
    """The part of a run's name that identifies `recipe`, a built-in name or a file."""
    return Path(recipe).stem if is_recipe_file(recipe) else recipe.lower()


class Row(Settings):
    label: str
    recipe: str = ""  # empty for a row that only the paper has
    detector: str = ""  # the recipe of a detector to train instead of the shared one
    paper: dict[str, float] = {}

    @property
    def name(self) -> str:
        """Rows with equal names share their runs, across studies."""
        return "-on-".join(map(get_recipe_name, filter(None, (self.recipe, self.detector))))

    def get_run_name(self, seed: int) -> str:
        return f"{self.name}-seed{seed}"


class Study(Settings):
    title: str
    source: str = ""
    measures: tuple[str, ...] = ("mAP", "mAP_truth")
    baseline: str  # a row's label
    seeds: PositiveInt = 1
    note: str = ""
    rows: tuple[Row, ...]

    @property
    def reported_measures(self) -> list[str]:
        return list(dict.fromkeys([*self.measures, WORD_LOSS, CIDER]))

    @model_validator(mode="after")
    def _check_rows(self) -> Self:
        if self.baseline not in (labels := [row.label for row in self.rows if row.recipe]):
            raise ValueError(f"baseline {self.baseline!r} must be the label of a row with a recipe: {labels}")
        if unknown := [measure for measure in self.measures if measure not in MEASURES]:
            raise ValueError(f"no measure {unknown[0]}: choose from {', '.join(MEASURES)}")
        for values in ([row.label for row in self.rows], [row.name for row in self.rows if row.recipe]):
            if duplicates := [value for value, count in Counter(values).items() if count > 1]:
                raise ValueError(f"two rows have the label or recipe name {duplicates[0]!r}")
        return self


class Protocol(Settings):
    """The training settings that all rows share. The changes override each recipe, as `--set` does."""

    detector: str
    detector_changes: tuple[str, ...]
    decoder_changes: tuple[str, ...]


class Catalogue(Settings):
    protocol: Protocol
    studies: dict[str, Study]


class StudyDefinition(VersionedDocument):
    """A user's study as stored beside its runs, so that showing it needs neither its file nor a plugin."""

    name: Name
    study: Study

    def write_file(self, directory: Path) -> None:
        write_text(directory / DEFINITION_FILE.format(name=self.name), self.model_dump_json(indent=1) + "\n")


class StudyPlan(NamedTuple):
    """What one `cagnet ablate` command trains."""

    studies: list[Study]
    protocol: Protocol
    recipe_directory: Path = Path()  # recipe files are relative to it
    definition: StudyDefinition | None = None


@cache
def load_catalogue() -> Catalogue:
    return Catalogue.model_validate(read_toml(Path(__file__).with_suffix(".toml")))


def load_plan(source: str) -> StudyPlan:
    """`source` is the name of a built-in study, "all", or the path of a study file."""
    catalogue, name = load_catalogue(), source.lower()
    if name.endswith(".toml"):
        return _read_study_file(Path(source))
    if name != "all" and name not in catalogue.studies:
        raise CagnetError(
            f"no study {source}: choose from {', '.join(catalogue.studies)}, all or a .toml file"
        )
    return StudyPlan(
        [study for key, study in catalogue.studies.items() if name in (key, "all")], catalogue.protocol
    )


def _read_study_file(path: Path) -> StudyPlan:
    catalogue = load_catalogue()
    table: dict[str, Any] = {"title": path.stem, "seeds": 3} | read_toml(path)
    try:
        protocol = Protocol.model_validate(catalogue.protocol.model_dump() | table.pop("protocol", {}))
        definition = StudyDefinition(name=path.stem, study=Study.model_validate(table))
    except TypeError:
        raise CagnetError(f"study {path}: protocol must be a table") from None
    except ValueError as error:
        raise CagnetError(f"study {path}: {summarize_error(error)}") from None
    if path.stem.lower() in catalogue.studies:
        raise CagnetError(f"{path} has the name of a built-in study: rename the file")
    recipes = [
        protocol.detector,
        *(name for row in definition.study.rows for name in (row.recipe, row.detector)),
    ]
    for recipe in filter(is_recipe_file, recipes):
        if not (path.parent / recipe).is_file():
            raise CagnetError(f"study {path}: no recipe file {path.parent / recipe}")
        if get_recipe_name(recipe).lower() in list_recipe_names():
            raise CagnetError(f"study {path}: {recipe} has the name of a built-in recipe: rename the file")
    return StudyPlan([definition.study], protocol, path.parent, definition)


def read_protocol(path: Path) -> str:
    """A `PROTOCOL_FILE` as canonical text. Directories with equal texts share their data and protocol."""
    try:
        return json.dumps(migrate_document(read_json(path)), indent=1)
    except ValueError as error:
        raise CagnetError(f"cannot read {path}: {summarize_error(error)}") from None


def parse_protocol(path: Path) -> Protocol:
    try:
        return Protocol.model_validate(json.loads(read_protocol(path))["protocol"])
    except (ValueError, KeyError, TypeError) as error:
        raise CagnetError(f"cannot read {path}: {summarize_error(error)}") from None


def find_definition_files(directory: Path) -> list[Path]:
    return sorted(directory.glob(DEFINITION_FILE.format(name="*")))
