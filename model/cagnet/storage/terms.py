"""The terms of use and the credits of weights: the lines of their `README.md` that start with a label."""

from collections.abc import Iterable
from pathlib import Path

from cagnet.io.files import read_text, write_text

MODEL_CARD = "README.md"
LABELS = ("**Terms:", "**Credits:")


def read_terms(weights_directories: Iterable[Path]) -> list[str]:
    """The distinct terms and credits of these weights, as lines of Markdown."""
    cards = (_read_model_card(directory) for directory in weights_directories)
    return list(
        dict.fromkeys(line for card in cards for line in card.splitlines() if line.startswith(LABELS))
    )


def copy_terms(source_directories: Iterable[Path], output_directory: Path) -> None:
    """Append the terms and credits of the source weights to the model card of weights derived from them."""
    card = _read_model_card(output_directory)
    if missing := [line for line in read_terms(source_directories) if line not in card.splitlines()]:
        write_text(
            output_directory / MODEL_CARD, "\n\n".join([card.rstrip() or "# Model card", *missing]) + "\n"
        )


def _read_model_card(directory: Path) -> str:
    path = directory / MODEL_CARD
    return read_text(path) if path.exists() else ""
