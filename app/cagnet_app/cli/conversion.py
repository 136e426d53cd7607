"""The command that converts captioned regions to the formats of other tools."""

__lazy_modules__ = ["cagnet.formats.conversion", "cagnet_app.cli.output"]

import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from cagnet.errors import escape_control_characters
from cagnet.formats.conversion import convert_regions
from cagnet_app.cli.arguments import parse_names
from cagnet_app.cli.output import create_failure_error


class OutputFormat(StrEnum):
    COCO = "coco"
    YOLO = "yolo"
    LABEL_STUDIO = "label-studio"
    CSV = "csv"
    XMP = "xmp"


def convert(
    regions_file: Annotated[Path, Argument(metavar="REGIONS.jsonl", help="The output of caption --json.")],
    output_format: Annotated[OutputFormat, Option("--to", case_sensitive=False, help="The output format.")],
    out: Annotated[Path, Option(help="The output file; for yolo and xmp, a directory.")],
    images: Annotated[
        Path | None, Option(help="Image paths are relative to this. [default: the photos' common directory]")
    ] = None,
    names: Annotated[
        str | None,
        Option(metavar="A,B,C|FILE", help="The classes, in id order. [default: the sorted labels]"),
    ] = None,
    url_prefix: Annotated[
        str | None, Option(help="For label-studio, the URL of --images. [default: local file storage]")
    ] = None,
) -> None:
    """Write captioned regions as COCO, YOLO, Label Studio tasks, CSV or XMP sidecars."""
    class_names = [] if names is None else parse_names(names)
    photo_count, failure_count, image_root = convert_regions(
        regions_file, output_format, out, images=images, names=class_names, url_prefix=url_prefix
    )
    summary = (
        f"Converted {photo_count - failure_count:,} of {photo_count:,} photos under {image_root} to {out}"
    )
    print(escape_control_characters(summary), file=sys.stderr)
    if failure_count:
        raise create_failure_error(failure_count, photo_count)
