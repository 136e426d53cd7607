"""Commands that serve, export or deploy the pages."""

__lazy_modules__ = [
    "cagnet_analysis.explorer.server",
    "cagnet_analysis.report",
    "cagnet_app.space",
    "cagnet_app.workbench.server",
    "cagnet_app.workbench.systems",
]

import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from cagnet_analysis.explorer.server import serve as serve_explorer
from cagnet_analysis.report import write_report
from cagnet_app.cli.arguments import DeviceOption, RunsArgument, WeightsOption
from cagnet_app.space import write_explorer, write_workbench
from cagnet_app.workbench.server import serve as serve_workbench
from cagnet_app.workbench.systems import load_systems


def workbench(
    port: Annotated[
        int | None, Option(min=1, max=65535, help="[default: the first free one from 7860]")
    ] = None,
    weights: Annotated[list[str] | None, Option(help="Also offer these weights, and start on them.")] = None,
    device: DeviceOption = None,
    browser: Annotated[bool, Option(help="Open the page in a browser.")] = True,
) -> None:
    """Open the workbench in the browser."""
    serve_workbench(load_systems(weights or [], device), port=port, browser=browser)


def explore(
    runs: RunsArgument = None,
    data: Annotated[
        Path | None, Option(help="The set that they were scored on, to browse its photos.")
    ] = None,
    port: Annotated[int | None, Option(min=1, max=65535, help="[default: the first free from 8501]")] = None,
    browser: Annotated[bool, Option(help="Open the page in a browser.")] = True,
) -> None:
    """Open the explorer: training curves, ablations, errors, cost and attributes."""
    serve_explorer(runs or [], data, port=port, browser=browser)


def export(out: Annotated[Path, Option(help="The output directory.")], runs: RunsArgument = None) -> None:
    """Write the explorer's tables as CSV and LaTeX, and its figures as PDF and PNG."""
    print(f"Wrote {write_report(runs or [], out)} files to {out}", file=sys.stderr)


def space(
    directory: Annotated[Path, Argument(help="A new or empty directory.")],
    explorer: Annotated[bool, Option("--explorer", help="The explorer, not the workbench.")] = False,
    weights: WeightsOption = None,
) -> None:
    """Write a directory that is ready to upload as a Hugging Face Space."""
    print(write_explorer(directory) if explorer else write_workbench(directory, weights))
