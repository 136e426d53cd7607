"""The options that commands share, and the parsers of their values."""

__lazy_modules__ = ["cagnet.io.files"]

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from cagnet.errors import CagnetError
from cagnet.io.files import read_text


def parse_box(text: str) -> list[float]:
    with suppress(ValueError):
        if len(numbers := [float(part) for part in text.replace(",", " ").split()]) == 4:
            return numbers
    raise CagnetError(f"a box is four numbers, X0,Y0,X1,Y1, not {text!r}")


def parse_names(text: str) -> list[str]:
    """Split `text`, or the content of the file at that path, at commas, semicolons, tabs and newlines."""
    content = read_text(Path(text)) if os.path.isfile(text) else text  # noqa: PTH113 (no error if too long)
    if not (names := [name for part in re.split(r"[,;\t\r\n]", content) if (name := part.strip(' "'))]):
        raise CagnetError(f"--names {text!r} contains no name")
    return names


WeightsOption = Annotated[
    str | None, Option(help="A weights directory, run directory or Hub repo id. [default: shipped]")
]
VariantOption = Annotated[
    str | None, Option(help="L, L+G, L+G+N, CAG-Net, FCLN, T-LSTM or MHRN. [default: CAG-Net]")
]
DeviceOption = Annotated[str | None, Option(help="cpu, cuda or mps. [default: the fastest available]")]
PhotosArgument = Annotated[list[Path], Argument(metavar="PATH...", help="Photos, or directories to search.")]
ExcludeOption = Annotated[
    list[str] | None, Option(metavar="GLOB", help="Skip the matching files and directories; repeatable.")
]
RunsArgument = Annotated[
    list[Path] | None,
    Argument(metavar="[RUNS]...", help="Run directories or their parents. [default: recorded]"),
]
ChangeOption = Annotated[list[str] | None, Option("--set", help="Override a setting: training.steps=100.")]
CpuOption = Annotated[bool, Option("--cpu", help="Train on the CPU even if there is a GPU.")]
PartialOption = Annotated[
    bool, Option("--partial", help="Only some objects are annotated; the rest are not background.")
]
ImagesOption = Annotated[
    Path | None, Option(metavar="DIR", help="Where the photos are, if not beside their annotations.")
]
JsonOption = Annotated[Path | None, Option("--json", help="Write JSON here; - is standard output.")]
