"""Errors caused by user input or the environment. Each message is one line that names the cause."""

import re
from collections.abc import Sequence

from pydantic import ValidationError

MAX_KEY_LENGTH, MAX_LISTED_NAMES = 200, 5
# C0 and C1 controls, line and paragraph separators, and bidirectional overrides.
_CONTROL_CHARACTERS = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


class CagnetError(Exception):
    """Bad input or a missing prerequisite."""


class PhotoError(CagnetError):
    """A photo that cannot be read."""


def summarize_error(error: Exception) -> str:
    """A one-line summary of `error`. For a validation error, it names the invalid key."""
    if not isinstance(error, ValidationError):
        return (str(error).strip() or type(error).__name__).splitlines()[0]
    first_error = error.errors()[0]
    key = ".".join(map(str, first_error["loc"]))[:MAX_KEY_LENGTH]
    if first_error["type"] == "extra_forbidden":
        return f"unknown key {key}"
    return f"{key}: {first_error['msg']}" if key else first_error["msg"]


def format_names(names: Sequence[object]) -> str:
    """The first `MAX_LISTED_NAMES` names, and the count of the rest."""
    remaining_count = len(names) - MAX_LISTED_NAMES
    listed = ", ".join(map(str, names[:MAX_LISTED_NAMES]))
    return f"{listed} and {remaining_count:,} more" if remaining_count > 0 else listed


def escape_control_characters(text: str) -> str:
    """Make one line of text safe to print: a file name can hold newlines and terminal escape sequences."""
    return _CONTROL_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], text)
