"""`cagnet caption`."""

__lazy_modules__ = [
    "cagnet.data.annotations",
    "cagnet.evaluation.photo_matching",
    "cagnet.formats.box_files",
    "cagnet.formats.jsonl",
    "cagnet.inference.captioner",
    "cagnet.inference.folder_job",
    "cagnet.io.input_boxes",
    "cagnet.io.output_paths",
    "cagnet.io.photo_paths",
    "cagnet.runtime.distributed",
    "cagnet_app.cli.output",
    "numpy",
]

import logging
import sys
from functools import partial
from pathlib import Path
from typing import Annotated

import numpy as np
from typer import Option

from cagnet.data.annotations import AnnotatedPhoto
from cagnet.errors import CagnetError, format_names
from cagnet.evaluation.photo_matching import match_by_path
from cagnet.formats.box_files import InputBoxes, read_box_file
from cagnet.formats.jsonl import write_record
from cagnet.inference.captioner import Captioner
from cagnet.inference.folder_job import FolderJob
from cagnet.inference.selection import DEFAULT, PAPER_PROTOCOL, Selection
from cagnet.io.input_boxes import validate_input_boxes
from cagnet.io.output_paths import CAPTION_KEYS, check_output
from cagnet.io.photo_paths import find_photos
from cagnet.runtime.distributed import ProcessGroup
from cagnet_app.cli.arguments import (
    DeviceOption,
    ExcludeOption,
    JsonOption,
    PhotosArgument,
    VariantOption,
    WeightsOption,
    parse_box,
    parse_names,
)
from cagnet_app.cli.output import (
    create_failure_error,
    format_record,
)

# The `convert` format that a user means by giving `--json` a path with this suffix.
FORMATS_BY_SUFFIX = {".csv": "csv", ".tsv": "csv", ".xlsx": "csv", ".xmp": "xmp"}
logger = logging.getLogger(__name__)


def caption(
    paths: PhotosArgument,
    variant: VariantOption = None,
    top: Annotated[int | None, Option(help=f"Maximum regions per photo. [default: {DEFAULT.top}]")] = None,
    all_regions: Annotated[bool, Option("--all", help="Every region, with the papers' settings.")] = False,
    threshold: Annotated[float | None, Option(help=f"Minimum score. [default: {DEFAULT.threshold}]")] = None,
    overlap: Annotated[
        float | None, Option(help=f"Maximum IoU of two regions. [default: {DEFAULT.overlap}]")
    ] = None,
    box: Annotated[
        list[str] | None, Option(metavar="X0,Y0,X1,Y1", help="Caption this box; repeatable.")
    ] = None,
    box_file: Annotated[
        Path | None, Option("--boxes", metavar="FILE", help="Caption the boxes of a COCO or JSON Lines file.")
    ] = None,
    names: Annotated[
        str | None, Option(metavar="A,B,C|FILE", help="Restrict labels to these; a file has one per line.")
    ] = None,
    zoom: Annotated[int, Option(min=1, max=2, help="Also search at this magnification, more slowly.")] = 1,
    exclude: ExcludeOption = None,
    json_file: JsonOption = None,
    draw: Annotated[Path | None, Option(help="Write annotated images to this directory.")] = None,
    weights: WeightsOption = None,
    device: DeviceOption = None,
) -> None:
    """Caption photos and directories."""
    options = {"top": top, "threshold": threshold, "overlap": overlap}
    overrides = {name: value for name, value in options.items() if value is not None}
    if sum(map(bool, (overrides, all_regions, box, box_file))) > 1:
        raise CagnetError("--all, --box, --boxes and --top, --threshold or --overlap exclude each other")
    if zoom > 1 and (all_regions or box or box_file):
        raise CagnetError("--zoom excludes --all, --box and --boxes")
    name_list = [] if names is None else parse_names(names)
    selection = PAPER_PROTOCOL if all_regions else Selection(**overrides)  # type: ignore[arg-type]
    shared_boxes = InputBoxes(validate_input_boxes(list(map(parse_box, box))).tolist()) if box else None
    photos = find_photos(paths, exclude or [])
    _check_json_suffix(json_file)
    check_output(json_file, CAPTION_KEYS, [*photos, box_file])
    input_boxes = dict.fromkeys(photos, shared_boxes) if shared_boxes else None
    if box_file:
        input_boxes = _match_box_file(box_file, photos)
        photos = list(input_boxes)

    group = ProcessGroup(device)
    captioner = Captioner.load(weights, group.device)
    job = FolderJob(captioner, variant, input_boxes or selection, draw, group, name_list, zoom)
    if json_file is None:
        failure_count = job.run(photos, lambda record: print(format_record(record), flush=True))
    else:
        output = partial(write_record, sys.stdout) if str(json_file) == "-" else json_file
        failure_count = job.run(photos, output)
    if failure_count and group.is_main:
        raise create_failure_error(failure_count, len(photos))


def _check_json_suffix(json_file: Path | None) -> None:
    if json_file and (format_name := FORMATS_BY_SUFFIX.get(json_file.suffix.lower())):
        raise CagnetError(
            f"--json writes JSON Lines, not {json_file.suffix}: use --json regions.jsonl, "
            f"then `cagnet convert regions.jsonl --to {format_name} --out PATH`"
        )


def _match_box_file(box_file: Path, photos: list[Path]) -> dict[Path, InputBoxes]:
    """The boxes of each photo that has an entry in `box_file`, in the order of `photos`."""
    entries = read_box_file(box_file)
    # Only `id` and `path` take part in matching.
    candidates = [AnnotatedPhoto(str(path), path, 0, 0, np.empty((0, 4)), []) for path in photos]
    try:
        entry_indices = match_by_path([file_name for file_name, _ in entries], candidates)
    except CagnetError as error:
        raise CagnetError(f"{box_file}: {error}") from None
    if not entry_indices:
        raise CagnetError(f"{box_file} names none of the photos, such as {photos[0]}")
    if skipped := [path for index, path in enumerate(photos) if index not in entry_indices]:
        logger.warning(
            "Skipped %d photos that are not in %s: %s", len(skipped), box_file, format_names(skipped)
        )
    if unused_count := len(entries) - len(set(entry_indices.values())):
        logger.warning("%d entries of %s match none of the photos", unused_count, box_file)
    return {photos[index]: entries[entry_indices[index]][1] for index in sorted(entry_indices)}
