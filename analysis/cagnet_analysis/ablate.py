"""Train and score the rows of studies, reusing every run that the output directory already holds."""

import json
import logging
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cache
from itertools import combinations
from multiprocessing import get_context
from pathlib import Path

import torch
from filelock import FileLock

from cagnet.data.annotations import compute_checksum, read_annotations, read_splits
from cagnet.errors import CagnetError
from cagnet.evaluation.meteor import Meteor
from cagnet.io.files import claim_directory, lock_for_writing
from cagnet.recipes import load_recipe
from cagnet.registry import create_component, import_plugins
from cagnet.settings import Recipe
from cagnet.storage.migrations import FORMAT
from cagnet.training.loop import train
from cagnet.training.run import Run
from cagnet_analysis.recording import record_run
from cagnet_analysis.runs import find_runs
from cagnet_analysis.studies import (
    PROTOCOL_FILE,
    Row,
    StudyPlan,
    get_recipe_name,
    is_recipe_file,
    load_catalogue,
    parse_protocol,
    read_protocol,
)

logger = logging.getLogger(__name__)
Task = tuple[Row, int]  # a row and a seed


@dataclass(frozen=True)
class Ablation:
    plan: StudyPlan
    data: Path
    output_directory: Path
    split: str = "test"
    overrides: Sequence[str] = ()  # applied to every recipe, after the protocol's
    job_count: int = 1
    cpu: bool = False

    def run_studies(self, seed_count: int | None = None) -> Iterator[str]:
        """Yield the name of each run as it is recorded. `seed_count` replaces each study's `seeds`.

        Unless the plan has its own protocol, an output directory keeps the one that it was started with.
        """
        marker, plan = self.output_directory / PROTOCOL_FILE, self.plan
        if marker.exists() and plan.protocol == load_catalogue().protocol:
            plan = plan._replace(protocol=parse_protocol(marker))
        return replace(self, plan=plan)._run_tasks(seed_count)

    def _run_tasks(self, seed_count: int | None) -> Iterator[str]:
        tasks = {
            row.get_run_name(seed): (row, seed)
            for study in self.plan.studies
            for row in study.rows
            for seed in range(seed_count or study.seeds)
            if row.recipe
        }
        self._check_recipes(list(tasks.values()))
        description = self._describe_protocol()
        with lock_for_writing(self.output_directory), ExitStack() as stack:
            marker = self.output_directory / PROTOCOL_FILE
            if not (marker.exists() and read_protocol(marker) == description):
                claim_directory(marker, description, "study with other data or settings")
            if self.plan.definition:
                self.plan.definition.write_file(self.output_directory)
            recorded_names = {
                name for name, run in find_runs([self.output_directory]).runs.items() if run.record
            }
            pending = [task for name, task in tasks.items() if name not in recorded_names]
            logger.warning("%d of %d runs are recorded already", len(tasks) - len(pending), len(tasks))
            if not pending:
                return
            if self.job_count == 1:
                meteor = stack.enter_context(Meteor())
                yield from (self._run_task(*task, meteor) for task in pending)
                return
            pending.sort(key=lambda task: not task[0].detector)  # so that the detectors train concurrently
            thread_count = max(1, torch.get_num_threads() // self.job_count)
            pool = ProcessPoolExecutor(
                self.job_count, get_context("spawn"), torch.set_num_threads, (thread_count,)
            )
            stack.callback(pool.shutdown, cancel_futures=True)
            yield from pool.map(self._run_task_in_worker, pending)

    def _check_recipes(self, tasks: Sequence[Task]) -> None:
        """Report an invalid recipe before anything is written or trained."""
        for row, seed in tasks:
            recipe, (detector_name, detector) = (
                self._load_decoder_recipe(row, seed),
                self._load_detector_recipe(row, seed),
            )
            if recipe.training.start != "detector":
                raise CagnetError(
                    f'recipe {row.recipe} needs training.start = "detector": use base = "cag-net"'
                )
            decoder = recipe.decoder
            create_component("fusion", decoder.fusion, len(decoder.cues), decoder.width)
            create_component("cell", decoder.cell, len(decoder.cues), decoder.width)
            create_component("aggregation", decoder.context.aggregation, detector.detector.feature_size)
            self._check_unchanged(row.recipe, recipe, row.get_run_name(seed))
            self._check_unchanged(row.detector or self.plan.protocol.detector, detector, detector_name)
        for study in self.plan.studies:
            settings = {
                row.label: (row.detector, self._load_decoder_recipe(row, 0).model_dump(exclude={"variant"}))
                for row in study.rows
                if row.recipe
            }
            for first, second in combinations(settings, 2):
                if self.plan.definition and settings[first] == settings[second]:
                    raise CagnetError(
                        f"rows {first!r} and {second!r} have equal settings after the protocol and "
                        "--set: remove the override, or give the study its own [protocol]"
                    )

    def _check_unchanged(self, source: str, recipe: Recipe, run_name: str) -> None:
        """Refuse to reuse the run `run_name` if the recipe file `source` has been edited since."""
        if not is_recipe_file(source) or not (stored := Run(self.output_directory / run_name).read_record()):
            return
        inherited = {"backbone", "detector"} if recipe.training.start == "detector" else set()
        exclude: dict = dict.fromkeys(inherited, True) | {"decoder": {"named"}}
        if stored.recipe.model_dump(exclude=exclude) != recipe.model_dump(exclude=exclude):
            raise CagnetError(
                f"{self.output_directory / run_name} was trained with other settings than {source} has now: "
                "rename the recipe file, or delete that run"
            )

    def _describe_protocol(self) -> str:
        if self.split == "train" or not read_splits(self.data):
            raise CagnetError(f"a study is scored on a held-out split: {self.data} needs splits")
        checksums = {
            split: compute_checksum(read_annotations(self.data, split)) for split in ("train", self.split)
        }
        protocol = self.plan.protocol.model_dump()
        return json.dumps(
            {"format": FORMAT, "data": checksums, "protocol": protocol, "changes": self.overrides}, indent=1
        )

    def _run_task_in_worker(self, task: Task) -> str:
        import_plugins()
        return self._run_task(*task, _get_worker_meteor())

    def _run_task(self, row: Row, seed: int, meteor: Meteor) -> str:
        detector, directory = (
            self._train_detector(row, seed, meteor),
            self.output_directory / row.get_run_name(seed),
        )
        train(
            self._load_decoder_recipe(row, seed),
            [self.data],
            directory,
            detector,
            cpu=self.cpu,
            meteor=meteor,
        )
        device, language = "cpu" if self.cpu else None, self._needs_meteor_column(row, seed)
        record_run(directory, self.data, self.split, meteor, device, self.job_count, language=language)
        return directory.name

    def _needs_meteor_column(self, row: Row, seed: int) -> bool:
        """Whether a study of this plan reports it, or a built-in one that may reuse the run later."""
        later_studies = [study for study in load_catalogue().studies.values() if seed < study.seeds]
        return any(
            row.name in (other.name for other in study.rows) and measure.startswith("METEOR")
            for study in (*self.plan.studies, *later_studies)
            for measure in study.measures
        )

    def _train_detector(self, row: Row, seed: int, meteor: Meteor) -> Path:
        """Return the run directory of the row's detector, training it unless it is complete."""
        name, recipe = self._load_detector_recipe(row, seed)
        directory = self.output_directory / name
        with FileLock(self.output_directory / f".{name}.lock"):
            if Run(directory).load_checkpoint().get("step") != recipe.training.steps:
                train(recipe, [self.data], directory, cpu=self.cpu, meteor=meteor)
        return directory

    def _load_detector_recipe(self, row: Row, seed: int) -> tuple[str, Recipe]:
        """The detector's run name and recipe. The shared detector has seed 0 for every `seed`."""
        source, seed = (row.detector, seed) if row.detector else (self.plan.protocol.detector, 0)
        recipe = self._load_recipe(source, self.plan.protocol.detector_changes, seed)
        return f"{get_recipe_name(source)}-seed{seed}", recipe

    def _load_decoder_recipe(self, row: Row, seed: int) -> Recipe:
        return self._load_recipe(row.recipe, self.plan.protocol.decoder_changes, seed)

    def _load_recipe(self, source: str, protocol_overrides: Sequence[str], seed: int) -> Recipe:
        path = self.plan.recipe_directory / source if is_recipe_file(source) else source
        return load_recipe(path, [*protocol_overrides, *self.overrides, f"seed={seed}"])


@cache
def _get_worker_meteor() -> Meteor:
    """One METEOR process per worker. It exits with the worker, when its standard input closes."""
    return Meteor()
