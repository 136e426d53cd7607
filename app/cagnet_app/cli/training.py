"""Commands that make weights and training sets."""

__lazy_modules__ = [
    "cagnet.io.output_paths",
    "cagnet.labelling.labeller",
    "cagnet.recipes",
    "cagnet.storage.bundle",
    "cagnet.storage.terms",
    "cagnet.storage.weights",
    "cagnet.training.loop",
    "cagnet.training.refinement",
]

import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from cagnet.errors import escape_control_characters
from cagnet.io.output_paths import check_weights_output
from cagnet.labelling.labeller import label as label_instances
from cagnet.recipes import load_recipe
from cagnet.storage.bundle import bundle as bundle_weights
from cagnet.storage.terms import copy_terms
from cagnet.storage.weights import Weights
from cagnet.training.loop import train as train_recipe
from cagnet.training.refinement import refine_names
from cagnet_app.cli.arguments import (
    ChangeOption,
    CpuOption,
    DeviceOption,
    ImagesOption,
    PartialOption,
    WeightsOption,
)


def train(
    recipe: Annotated[str, Argument(help="A TOML file, or a built-in recipe's name.")],
    data: Annotated[list[Path], Option(help="A training set; repeat it, or list several.")],
    out: Annotated[Path, Option(help="The run's folder. Run again, it resumes.")],
    more_data: Annotated[list[Path] | None, Argument(hidden=True)] = None,
    images: ImagesOption = None,
    weights: WeightsOption = None,
    change: ChangeOption = None,
    cpu: CpuOption = False,
) -> None:
    """Train from a recipe. One that starts from weights takes them from --weights."""
    settings = load_recipe(recipe, change or [], strict=True)
    if report := train_recipe(
        settings, [*data, *(more_data or [])], out, weights, cpu=cpu, image_directory=images
    ):
        print(*map(escape_control_characters, report.format_table().splitlines()), sep="\n")
    print(f"Use the result with --weights {out}", file=sys.stderr)


def label(
    instances: Annotated[Path, Argument(help="A COCO instances file.")],
    images: Annotated[Path, Option(help="The folder of its photos.")],
    phrases: Annotated[Path, Option(help="A list of real phrases, or any region_descriptions.json.")],
    out: Annotated[Path, Option(help="The new training set's folder.")],
    captions: Annotated[Path | None, Option(help="A COCO captions file for some of the photos.")] = None,
    partial: PartialOption = False,
    device: DeviceOption = None,
) -> None:
    """Turn class boxes into model-labelled region descriptions to train on."""
    count = label_instances(instances, images, phrases, captions, out, device, exhaustive=not partial)
    print(f"Wrote {count:,} model-labelled regions to {out}", file=sys.stderr)


def refine(
    out: Annotated[Path, Option(help="The weights directory to write.")],
    exhaustive: Annotated[
        list[Path] | None, Option(help="A COCO instances file that boxes every instance of every class.")
    ] = None,
    partial: Annotated[
        list[Path] | None, Option(help="One that boxes, in each photo, every instance of some classes.")
    ] = None,
    data: Annotated[list[Path] | None, Option(help="A set of region descriptions.")] = None,
    steps: Annotated[int, Option(min=1, help="Training steps.")] = 2000,
    weights: WeightsOption = None,
    device: DeviceOption = None,
) -> None:
    """Train the name head further on people's boxes. Each kind of set is repeatable."""
    check_weights_output(out)
    source = Weights.open(weights)
    refine_names(source, out, exhaustive or [], partial or [], data or [], steps, device)
    copy_terms([source.directory], out)
    print(f"Use the result with --weights {out}", file=sys.stderr)


def bundle(
    runs: Annotated[list[str], Argument(help="Run or weights folders; the first holds the default variant.")],
    out: Annotated[Path, Option(help="The weights folder to write.")],
) -> None:
    """Gather the variants of several runs in one weights folder."""
    check_weights_output(out)
    sources = [Weights.open(run) for run in runs]
    bundle_weights(sources, out)
    copy_terms([source.directory for source in sources], out)
