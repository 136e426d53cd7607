"""`cagnet search`."""

__lazy_modules__ = [
    "cagnet.inference.captioner",
    "cagnet.io.contact_sheet",
    "cagnet.io.input_boxes",
    "cagnet.io.output_paths",
    "cagnet.io.photo_paths",
    "cagnet.runtime.distributed",
    "cagnet.runtime.prefetch",
    "cagnet.search.index",
    "cagnet.search.query",
    "cagnet_app.cli.output",
]

import json
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from cagnet.errors import CagnetError, PhotoError, escape_control_characters
from cagnet.inference.captioner import Captioner
from cagnet.inference.selection import DEFAULT_MATCH_THRESHOLD
from cagnet.io.contact_sheet import MAX_CELL_COUNT, Cell, write_contact_sheet
from cagnet.io.input_boxes import clip_input_boxes, validate_input_boxes
from cagnet.io.output_paths import SEARCH_KEYS, check_output, check_picture_output
from cagnet.io.photo_paths import format_path
from cagnet.runtime.distributed import ProcessGroup
from cagnet.runtime.prefetch import log_skipped
from cagnet.search.index import Index, Match
from cagnet.search.query import Query
from cagnet_app.cli.arguments import (
    DeviceOption,
    ExcludeOption,
    JsonOption,
    VariantOption,
    WeightsOption,
    parse_box,
)
from cagnet_app.cli.output import create_failure_error, format_box, print_results

NO_MATCH = "no match"
logger = logging.getLogger(__name__)


def search(
    arguments: Annotated[
        list[str],
        Argument(
            metavar="[QUERY] PATH...",
            help='A phrase such as "a red helmet", and where to look.',
        ),
    ],
    like: Annotated[Path | None, Option(metavar="PHOTO", help="An example, in place of QUERY.")] = None,
    box: Annotated[
        str | None, Option(metavar="X0,Y0,X1,Y1", help="The example's region. [default: its best]")
    ] = None,
    top: Annotated[int, Option(min=1, help="Regions to show.")] = 10,
    threshold: Annotated[float, Option(min=0, max=1, help="Minimum score.")] = DEFAULT_MATCH_THRESHOLD,
    one_per_photo: Annotated[bool, Option("--one-per-photo", help="Only each photo's best region.")] = False,
    paths_only: Annotated[
        bool, Option("--paths-only", help="Print only the matching photos' paths.")
    ] = False,
    draw: Annotated[Path | None, Option(metavar="FILE", help="Write a contact sheet of the matches.")] = None,
    exclude: ExcludeOption = None,
    json_file: JsonOption = None,
    variant: VariantOption = None,
    weights: WeightsOption = None,
    device: DeviceOption = None,
) -> None:
    """Find the regions that a phrase describes, or those like an example. Photos are indexed once."""
    if not (paths := arguments if like else arguments[1:]):
        raise CagnetError("search needs a phrase or --like, and then a photo or a directory")
    if box and not like:
        raise CagnetError("--box needs --like")
    check_output(json_file, SEARCH_KEYS)
    if draw:
        check_picture_output(draw)

    group, errors = ProcessGroup(device), list[PhotoError]()

    def report_error(error: PhotoError) -> None:
        log_skipped(error)
        errors.append(error)

    # The query is checked first, as indexing can take hours.
    captioner = Captioner.load(weights, group.device)
    if like:
        example = captioner.encode(like)
        boxes = (
            clip_input_boxes(validate_input_boxes(parse_box(box)), example.width, example.height)
            if box
            else None
        )
    else:
        model = captioner.model(variant)
        query = Query.parse(arguments[0], model.detector.taxonomy, model.vocabulary)
        if group.is_main:
            query.log_notes()
    index = Index.of_files(captioner, paths, variant, report_error, exclude=exclude or [])
    if group.is_main:
        one_per_photo |= paths_only
        matches = (
            index.search_like(example, boxes, top, threshold=threshold, one_per_photo=one_per_photo)
            if like
            else index.search(query, top, threshold=threshold, one_per_photo=one_per_photo)
        )
        _print_matches(matches, index.paths, json_file, paths_only=paths_only)
        if draw:
            cells = [_create_cell(match, index.paths[match.photo]) for match in matches[:MAX_CELL_COUNT]]
            write_contact_sheet(cells, draw, NO_MATCH)
    if errors:
        raise create_failure_error(len(errors), len(errors) + len(index.paths))


def _print_matches(
    matches: Sequence[Match], paths: Sequence[Path], json_file: Path | None, *, paths_only: bool
) -> None:
    lines, json_lines = [], []
    for photo_index, box, score, chance, caption in matches:
        file = format_path(paths[photo_index])
        lines.append(file if paths_only else f"{score:.2f}  {file}  {format_box(box)}  {caption}")
        record = {"file": file, "box": [round(coordinate, 2) for coordinate in box], "score": round(score, 4)}
        json_lines.append(json.dumps(record | {"chance": round(chance, 4), "caption": caption}))
    print_results(lines, json_lines, json_file)
    if not matches:
        logger.warning(NO_MATCH)


def _create_cell(match: Match, path: Path) -> Cell:
    name = escape_control_characters(format_path(Path(path.name)))
    return Cell(path, match.box, f"{match.score:.2f}  {match.caption}\n{name}")
