"""Commands that measure a model."""

__lazy_modules__ = [
    "cagnet.data.annotations",
    "cagnet.data.instances",
    "cagnet.evaluation.evaluate",
    "cagnet.evaluation.meteor",
    "cagnet.evaluation.naming",
    "cagnet.evaluation.predictions",
    "cagnet.inference.captioner",
    "cagnet.io.output_paths",
    "cagnet.io.photo_paths",
    "cagnet_analysis.ablate",
    "cagnet_analysis.recording",
    "cagnet_analysis.studies",
    "cagnet_app.benchmark.timing",
    "cagnet_app.cli.output",
]

import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from cagnet.data.annotations import read_annotations
from cagnet.data.instances import read_instances
from cagnet.evaluation.evaluate import compute_scores, predict_regions, replace_captions
from cagnet.evaluation.meteor import Meteor
from cagnet.evaluation.naming import evaluate_names
from cagnet.evaluation.predictions import read_predictions
from cagnet.inference.captioner import Captioner
from cagnet.io.output_paths import BENCHMARK_KEYS, EVALUATE_KEYS, NAMING_KEYS, check_output
from cagnet.io.photo_paths import find_photos
from cagnet_analysis.ablate import Ablation
from cagnet_analysis.recording import record_run
from cagnet_analysis.studies import load_plan
from cagnet_app.benchmark.timing import Benchmark
from cagnet_app.cli.arguments import (
    ChangeOption,
    CpuOption,
    DeviceOption,
    ImagesOption,
    JsonOption,
    PartialOption,
    PhotosArgument,
    VariantOption,
    WeightsOption,
)
from cagnet_app.cli.output import print_figures


class BoxSource(StrEnum):
    DETECTED = "detected"
    TRUTH = "truth"


def evaluate(
    data: Annotated[Path, Argument(help="A directory in Visual Genome's layout, a COCO file or JSON Lines.")],
    images: ImagesOption = None,
    split: Annotated[str, Option(help="Ignored where the set has no splits.")] = "test",
    variant: VariantOption = None,
    boxes: Annotated[
        BoxSource, Option(help="Find the boxes, or caption the true ones.")
    ] = BoxSource.DETECTED,
    predictions: Annotated[Path | None, Option(help="Score this file instead of running a model.")] = None,
    constant: Annotated[str | None, Option(help="Replace every caption with this one.")] = None,
    meteor_column: Annotated[
        bool, Option(help="Also compute the papers' METEOR column, the slow part.")
    ] = True,
    json_file: JsonOption = None,
    weights: WeightsOption = None,
    device: DeviceOption = None,
) -> None:
    """Score a variant, or a file of predictions, by the papers' mAP and METEOR."""
    check_output(json_file, EVALUATE_KEYS, [data, data / "region_descriptions.json", predictions])
    with Meteor() as meteor:  # it loads its tables while the photos are captioned
        photos, is_truth = read_annotations(data, split, image_directory=images), boxes is BoxSource.TRUTH
        if predictions:
            regions = read_predictions(predictions, photos)
        else:
            captioner = Captioner.load(weights, device)
            regions = predict_regions(captioner.model(variant), photos, truth=is_truth)
        regions = replace_captions(regions, constant) if constant else regions
        print_figures(
            compute_scores(photos, regions, meteor, truth=is_truth, language=meteor_column), json_file
        )


def evaluate_labels(
    instances: Annotated[Path, Argument(help="A COCO instances file.")],
    images: Annotated[Path, Option(help="The directory of its photos.")],
    partial: PartialOption = False,
    json_file: JsonOption = None,
    weights: WeightsOption = None,
    device: DeviceOption = None,
) -> None:
    """Score the labels against class boxes: how exact they are, and how well the scores are calibrated."""
    check_output(json_file, NAMING_KEYS, [instances])
    photos, captioner = read_instances(instances, images, None), Captioner.load(weights, device)
    print_figures(evaluate_names(captioner.model(), photos, exhaustive=not partial), json_file)


def ablate(
    study: Annotated[str, Argument(help="A built-in study such as context, all, or a study's TOML file.")],
    data: Annotated[Path, Option(help="A directory in Visual Genome's layout, with splits.")],
    out: Annotated[Path, Option(help="Where the runs go. Studies that share it share their rows.")],
    split: Annotated[str, Option(help="The photos that the rows are scored on.")] = "test",
    seeds: Annotated[int | None, Option(min=1, help="Runs per row. [default: the study's]")] = None,
    change: ChangeOption = None,
    jobs: Annotated[int, Option(min=1, help="Concurrent runs.")] = 1,
    cpu: CpuOption = False,
) -> None:
    """Train and evaluate the rows of a study. Run again, it skips the recorded runs."""
    for name in Ablation(load_plan(study), data, out, split, change or [], jobs, cpu).run_studies(seeds):
        print(f"Recorded {name}", file=sys.stderr)


def record(
    runs: Annotated[list[Path], Argument(metavar="RUN...", help="Run directories.")],
    data: Annotated[Path, Option(help="A directory in Visual Genome's layout, or a COCO-style file.")],
    split: Annotated[str, Option(help="Ignored where the set has no splits.")] = "test",
    device: DeviceOption = None,
) -> None:
    """Score runs and keep the results in their directories, for the explorer."""
    with Meteor() as meteor:
        for run in runs:
            scores = record_run(run, data, split, meteor, device).scores
            print(
                f"{run}: mAP {scores['mAP']:.2f} on detected boxes, {scores['mAP_truth']:.2f} on true boxes"
            )


def benchmark(
    paths: PhotosArgument,
    many: Annotated[
        int, Option(min=10, help="Photos in the larger directory; they repeat if need be.")
    ] = 1000,
    random_backbone: Annotated[
        bool, Option("--random-backbone", help="Use random weights, for a machine without the Hub.")
    ] = False,
    json_file: JsonOption = None,
    weights: WeightsOption = None,
    device: DeviceOption = None,
) -> None:
    """Time captioning by stage, beside the paper's pipeline and torchvision's detector."""
    check_output(json_file, BENCHMARK_KEYS)

    print_figures(Benchmark(find_photos(paths), weights, device, random_backbone, many).measure(), json_file)
