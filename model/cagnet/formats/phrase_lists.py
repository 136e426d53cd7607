"""Read a text file with one phrase on each line and, optionally, a column of counts."""

import csv
import logging
import re
from collections import Counter
from pathlib import Path

from cagnet.errors import CagnetError
from cagnet.io.files import read_text
from cagnet.language.tokens import normalize_phrase

PLAIN_COUNT = re.compile(r"\d{1,12}(?:[.,]\d+)?(?:[eE]\+?0?\d)?")
GROUPED_COUNT = re.compile(r"[1-9]\d{0,2}(?:[,.'\u2019 \u00a0\u202f]\d{3}){1,3}(?P<fraction>[.,]\d\d?)?")
MISSING_COUNTS = frozenset(["n/a", "#n/a", "na", "nan", "null", "-"])
logger = logging.getLogger(__name__)


def read_phrase_list(path: Path) -> Counter[str]:
    """Counts by normalised phrase. A count that is missing or not a number is 1, and the latter is logged."""
    lines = {
        line_number: line for line_number, line in enumerate(read_text(path).splitlines(), 1) if line.strip()
    }
    try:
        delimiter = _choose_delimiter(list(lines.values()))
        rows = {line_number: _split_line(line, delimiter) for line_number, line in lines.items()}
    except csv.Error as error:
        raise CagnetError(f"{path} is not a list of phrases: {error}") from None
    leading, trailing = (
        sum(_is_count(row[column]) for row in rows.values() if len(row) > 1) for column in (0, -1)
    )
    # In a table with counts, the lines above the first count are a title and a header.
    counted_lines = [number for number, row in rows.items() if len(row) > 1 and any(map(_is_count, row))]
    first_line = counted_lines[0] if 2 * len(counted_lines) > len(rows) else 0
    if titles := [lines[number] for number in rows if number < first_line and len(rows[number]) == 1]:
        logger.warning("%s: skipped %.60r as a title, since it has no count", path, titles[0])
    phrases, invalid_lines = Counter[str](), []
    for line_number, row in rows.items():
        phrase, count_text = _split_row(row, delimiter, count_first=leading > trailing)
        is_header = line_number == 1 and count_text[:1].isalpha() and not _is_count(count_text)
        if is_header or line_number < first_line:
            continue
        count = _parse_count(count_text)
        if count is None and count_text:
            invalid_lines.append(f"line {line_number}: {count_text!r:.40}")
        phrases[normalize_phrase(phrase)] += 1 if count is None else count
    if invalid_lines:
        message = "%s: %d counts are not numbers and are read as 1, first on %s"
        logger.warning(message, path, len(invalid_lines), invalid_lines[0])
    del phrases[""]
    if not phrases:
        raise CagnetError(f"{path} holds no phrases")
    return phrases


def _choose_delimiter(lines: list[str]) -> str:
    """Phrases may contain `;` and `,`, so these delimit only if half of their lines have a count."""
    if not any("\t" in line for line in lines):
        for delimiter in ";,":
            rows = [row for line in lines if len(row := _split_line(line, delimiter)) > 1]
            numeric_rows = sum(any(map(_is_count, row)) for row in rows)
            if rows and 2 * numeric_rows >= len(rows):
                return delimiter
    return "\t"


def _split_line(line: str, delimiter: str) -> list[str]:
    reader = csv.reader([line], delimiter=delimiter, skipinitialspace=True)
    cells = line.split("\t") if delimiter == "\t" else next(reader)  # in TSV, a quote is ordinary text
    return [cell.strip().strip('"') for cell in cells]


def _split_row(row: list[str], delimiter: str, *, count_first: bool) -> tuple[str, str]:
    """The phrase and the count's text. An unquoted phrase may span several comma-separated cells."""
    if len(row) == 1:
        return row[0], ""
    if count_first:
        return " ".join(row[1:]) if delimiter == "," else row[1], row[0]
    if delimiter != ",":
        return row[0], row[1]
    numeric_columns = (index for index in range(1, len(row)) if _is_count(row[index]))
    count_column = next(numeric_columns, len(row) - 1)
    return " ".join(row[:count_column]), row[count_column]


def _is_count(text: str) -> bool:
    return _parse_count(text) is not None or text.lower() in MISSING_COUNTS


def _parse_count(text: str) -> int | None:
    """Counts are integers, so three digits after a separator are a thousands group."""
    if grouped := GROUPED_COUNT.fullmatch(text):
        return int(re.sub(r"\D", "", text.removesuffix(grouped["fraction"] or "")))
    return int(float(text.replace(",", "."))) if PLAIN_COUNT.fullmatch(text) else None
