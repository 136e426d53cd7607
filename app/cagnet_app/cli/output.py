"""Print results as text or as JSON."""

__lazy_modules__ = ["cagnet.io.files", "cagnet.regions"]

import json
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

import typer

from cagnet.errors import CagnetError, escape_control_characters
from cagnet.io.files import write_text
from cagnet.regions import PhotoRecord


def format_box(box: Sequence[float]) -> str:
    return ",".join(f"{coordinate:.0f}" for coordinate in box)


def format_record(record: PhotoRecord) -> str:
    rows = [
        f"  {region.score:.2f}  {format_box(region.box):<20} {region.caption}" for region in record.regions
    ]
    lines = [record.file, *(rows or ["  no region passed the threshold"])]
    return "\n".join(map(escape_control_characters, lines))


def print_figures(figures: Mapping[str, float | str], json_file: Path | None) -> None:
    name_width = max(map(len, figures))
    rounded = {name: value if isinstance(value, str) else round(value, 3) for name, value in figures.items()}
    print_results(
        [f"{name:<{name_width}}  {value}" for name, value in rounded.items()],
        [json.dumps(figures)],
        json_file,
    )


def print_results(lines: list[str], json_lines: list[str], json_file: Path | None) -> None:
    printed_lines = json_lines if str(json_file) == "-" else map(escape_control_characters, lines)
    sys.stdout.writelines(f"{line}\n" for line in printed_lines)
    if json_file and str(json_file) != "-":
        write_text(json_file, "".join(f"{line}\n" for line in json_lines))


def create_failure_error(failure_count: int, photo_count: int) -> Exception:
    """The final error of a command that has already reported each failed photo."""
    if photo_count == 1:
        return typer.Exit(1)
    return CagnetError(f"{failure_count} of {photo_count} photos could not be used")
