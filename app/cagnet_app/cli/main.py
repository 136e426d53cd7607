"""The `cagnet` command."""

import atexit
import gc
import io
import logging
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, override

import typer
from typer import Option

from cagnet import __version__
from cagnet.errors import CagnetError, escape_control_characters
from cagnet.registry import PLUGINS_VARIABLE, import_plugins
from cagnet_app.cli import conversion, evaluation, pages, photos, search, training

app = typer.Typer(
    help="Find the regions of a photo, describe each, and see why.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


COMMANDS: dict[str, Callable[..., None]] = {
    "app": pages.workbench,
    "caption": photos.caption,
    "search": search.search,
    "convert": conversion.convert,
    "explore": pages.explore,
    "export": pages.export,
    "train": training.train,
    "evaluate": evaluation.evaluate,
    "evaluate-names": evaluation.evaluate_labels,
    "refine-names": training.refine,
    "label": training.label,
    "bundle": training.bundle,
    "ablate": evaluation.ablate,
    "record": evaluation.record,
    "benchmark": evaluation.benchmark,
    "space": pages.space,
}
for name, command in COMMANDS.items():
    app.command(name)(command)


def print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"cagnet {__version__}")
        raise typer.Exit


@app.callback()
def load_plugins(
    plugin: Annotated[
        list[Path] | None, Option(help="A Python file that registers a fusion, cell or aggregation.")
    ] = None,
    version: Annotated[
        bool, Option("--version", callback=print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    if plugin:
        os.environ[PLUGINS_VARIABLE] = os.pathsep.join(str(path.absolute()) for path in plugin)
    import_plugins()


class TerminalFormatter(logging.Formatter):
    @override
    def formatMessage(self, record: logging.LogRecord) -> str:
        return escape_control_characters(record.message)


def main() -> None:
    # Importing torch allocates about a million long-lived objects, which each collection would traverse.
    gc.set_threshold(100_000)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # JSON requires UTF-8; a Windows pipe defaults to ANSI
    handler = logging.StreamHandler()
    handler.setFormatter(TerminalFormatter())
    logging.basicConfig(handlers=[handler])
    try:
        app(prog_name="cagnet")
    except (CagnetError, OSError) as error:
        cause = (
            f"{error.filename}: {error.strerror}" if isinstance(error, OSError) and error.filename else error
        )
        sys.exit(escape_control_characters(f"cagnet: {cause}"))


def run_program() -> None:
    """`main` as a whole process. On success it skips the interpreter's teardown: a second, with torch."""
    try:
        main()
    except SystemExit as exit_request:
        if exit_request.code:
            raise
    atexit._run_exitfuncs()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(0)
