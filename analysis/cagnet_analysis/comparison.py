"""Compare each row of a study with its baseline and with the paper."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd

from cagnet.errors import CagnetError
from cagnet_analysis.bootstrap import compute_interval
from cagnet_analysis.charts import Chart, assign_styles, create_interval_chart
from cagnet_analysis.estimates import Estimate, estimate_score
from cagnet_analysis.measures import MEASURES
from cagnet_analysis.runs import Run, report_read_errors
from cagnet_analysis.studies import (
    PROTOCOL_FILE,
    Row,
    Study,
    StudyDefinition,
    find_definition_files,
    load_catalogue,
    read_protocol,
)
from cagnet_analysis.tables import Table

MIN_SEED_COUNT, MIN_PHOTO_COUNT = 2, 30
PAPER_COLUMN, CHANGE_COLUMNS = "Paper (Visual Genome)", ("Change", "95% from", "95% to")
NOT_RUN, PAPER_ONLY, OTHER_DETECTOR = "not run", "the paper's only", "on another detector"
TOO_LITTLE_DATA, NOT_RECORDED, NO_PHOTO_VALUES = "too little data", "not recorded", "no per-photo values"


def get_verdict(low: float, high: float, *, is_loss: bool) -> str:
    if low <= 0 <= high:
        return "within noise"
    return "helps" if (low > 0) != is_loss else "hurts"


@dataclass(frozen=True)
class StudyGroup:
    """The runs of all output directories of `cagnet ablate` that share a protocol and data."""

    runs: Sequence[Run]

    @property
    def score_column(self) -> str:
        record = next((run.record for run in self.runs if run.record), None)
        return f"Ours ({record.data} {record.split})" if record else "Ours"

    def read_studies(self) -> tuple[dict[str, Study], list[str]]:
        """The user's stored studies followed by the built-in ones, and an error for each unreadable file."""
        studies, errors = {}, []
        for directory in dict.fromkeys(run.directory.parent for run in self.runs):
            for path in find_definition_files(directory):
                try:
                    with report_read_errors(directory.name, path.name):
                        definition = StudyDefinition.read(path)
                    studies[definition.name] = definition.study
                except CagnetError as error:
                    errors.append(str(error))
        return studies | load_catalogue().studies, errors

    def find_recorded_runs(self, row: Row) -> list[Run]:
        return [
            run
            for run in self.runs
            if run.record and run.directory.name == row.get_run_name(run.metadata.recipe.seed)
        ]

    def select_seed_runs(self, study: Study, row: Row) -> list[Run]:
        """One run per seed. Of several trainings of the shared detector, that with most rows is used."""
        row_counts = Counter(
            checksum
            for other in study.rows
            if not other.detector
            for checksum in sorted({run.metadata.start for run in self.find_recorded_runs(other)})
        )
        shared_checksum = max(row_counts, key=row_counts.__getitem__, default="")
        runs = (
            run
            for run in self.find_recorded_runs(row)
            if row.detector or run.metadata.start == shared_checksum
        )
        return list({run.metadata.recipe.seed: run for run in runs}.values())

    def create_table(self, study: Study, measure: str, size: str | None = None) -> Table:
        """`size` restricts `measure` to the regions of one size class."""
        paper_scores = {
            row.label: row.paper[measure] for row in study.rows if measure in row.paper and not size
        }
        score_columns = [self.score_column, *([PAPER_COLUMN] if paper_scores else [])]
        columns = ["Row", "Verdict", *CHANGE_COLUMNS, *score_columns, "Seeds", "Spread"]
        rows = [
            {"Row": row.label, PAPER_COLUMN: paper_scores.get(row.label)}
            | self._compare_row(study, row, measure, size)
            for row in study.rows
        ]
        decimals = MEASURES[measure].decimals
        number_formats = dict.fromkeys(columns[2:], f"%.{decimals}f") | {"Seeds": "%.0f"}
        number_formats |= dict.fromkeys(CHANGE_COLUMNS, f"%+.{decimals}f")
        if any(round(score, decimals) != score for score in paper_scores.values()):
            number_formats[PAPER_COLUMN] = f"%.{decimals + 1}f"  # as the paper prints them
        frame = pd.DataFrame(rows, columns=columns).astype(dict.fromkeys(number_formats, float))
        return Table(MEASURES[measure].title + (f", {size} regions" if size else ""), frame, number_formats)

    def create_chart(self, study: Study, table: Table) -> Chart:
        frame = table.frame.set_index("Row")[list(CHANGE_COLUMNS)]
        rows = [row for row in study.rows if pd.notna(frame["Change"][row.label])]
        return create_interval_chart(
            f"{self.score_column}: {table.title}",
            f"change from {study.baseline}",
            {row.label: tuple(frame.loc[row.label]) for row in rows},
            assign_styles([self.find_recorded_runs(row)[0].variant for row in rows]),
        )

    def describe_agreement(self, table: Table) -> str:
        """Whether the rows of `table` rank as they do in the paper."""
        scores = table.frame.reindex(columns=[PAPER_COLUMN, self.score_column]).dropna().to_numpy()
        signs = [
            np.sign(first - second) for first, second in combinations(scores, 2) if first[0] != second[0]
        ]
        if not signs:
            return ""
        concordant_count = sum(paper_sign == our_sign for paper_sign, our_sign in signs)
        if concordant_count == len(signs):
            return "Our order agrees with the paper's."
        return f"Our order differs from the paper's: {concordant_count} of {len(signs)} pairs of rows agree."

    def _estimate_row(self, study: Study, row: Row, measure: str, size: str | None) -> dict[Run, Estimate]:
        runs = self.select_seed_runs(study, row)
        return {run: estimate for run in runs if (estimate := estimate_score(run, measure, size))}

    def _compare_row(self, study: Study, row: Row, measure: str, size: str | None) -> dict[str, Any]:
        if not row.recipe:
            return {"Verdict": PAPER_ONLY}
        if not self.select_seed_runs(study, row):
            return {"Verdict": OTHER_DETECTOR if self.find_recorded_runs(row) else NOT_RUN}
        if not (estimates := self._estimate_row(study, row, measure, size)):
            return {"Verdict": NOT_RECORDED}
        scores = [estimate.score for estimate in estimates.values()]
        cells = {
            self.score_column: np.mean(scores),
            "Seeds": len(scores),
            "Spread": np.ptp(scores) if scores[1:] else None,
        }
        baseline = next(other for other in study.rows if other.label == study.baseline)
        if row is baseline or not (baseline_estimates := self._estimate_row(study, baseline, measure, size)):
            return cells | {"Verdict": "baseline" if row is baseline else "no baseline"}
        return cells | _compare_estimates(
            estimates, baseline_estimates, row.detector == baseline.detector, MEASURES[measure].is_loss
        )


def _compare_estimates(
    estimates: dict[Run, Estimate],
    baseline_estimates: dict[Run, Estimate],
    has_same_detector: bool,
    is_loss: bool,
) -> dict[str, Any]:
    samples, combined = (estimates, baseline_estimates), estimates | baseline_estimates
    if len({run.record.checksum for run in combined if run.record}) > 1:
        return {"Verdict": "scored on other photos"}
    scores, baseline_scores = (_get_independent_scores(sample, has_same_detector) for sample in samples)
    cells = {"Change": scores.mean() - baseline_scores.mean()}
    if (
        min(map(len, samples)) < MIN_SEED_COUNT
        or max(len(scores), len(baseline_scores)) < MIN_SEED_COUNT
        or min(estimate.photo_count for estimate in combined.values()) < MIN_PHOTO_COUNT
    ):
        return cells | {"Verdict": TOO_LITTLE_DATA}
    if not all(estimate.resample for estimate in combined.values()):
        return cells | {"Verdict": NO_PHOTO_VALUES}
    resampled, baseline_resampled = (
        np.mean([estimate.resample() for estimate in sample.values() if estimate.resample], axis=0)
        for sample in samples
    )
    low, high = compute_interval(scores, baseline_scores, resampled - baseline_resampled)
    return cells | {"95% from": low, "95% to": high, "Verdict": get_verdict(low, high, is_loss=is_loss)}


def _get_independent_scores(estimates: dict[Run, Estimate], has_same_detector: bool) -> np.ndarray:
    """Between different detectors, seeds on one training of a detector are a single observation."""
    scores = defaultdict(list)
    for run, estimate in estimates.items():
        scores[run.name if has_same_detector else run.metadata.start].append(estimate.score)
    return np.array(list(map(np.mean, scores.values())))


def group_study_runs(runs: Iterable[Run]) -> dict[str, StudyGroup]:
    """Group the runs that `cagnet ablate` wrote. Each group has the name of its first directory."""
    groups: defaultdict[str, list[Run]] = defaultdict(list)
    for run in runs:
        if (path := run.directory.parent / PROTOCOL_FILE).is_file():
            try:
                groups[read_protocol(path)].append(run)
            except CagnetError:  # the runs of that directory are still comparable with each other
                groups[str(path)].append(run)
    return {
        members[0].name.rpartition("/")[0] or members[0].directory.parent.name: StudyGroup(members)
        for members in groups.values()
    }


def select_group(groups: Iterable[StudyGroup], study: Study) -> StudyGroup:
    """The group that has recorded most of the rows of `study`."""
    return max(groups, key=lambda group: sum(bool(group.find_recorded_runs(row)) for row in study.rows))
