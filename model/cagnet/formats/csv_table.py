"""CSV with one row for each region."""

import csv
from pathlib import Path

from cagnet.formats.record_files import RecordFile

COLUMNS = "file width height x0 y0 x1 y1 score label caption keywords alt_text".split()
FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")


def write_csv(records: RecordFile, path: Path) -> None:
    """The file starts with a byte order mark, without which Excel does not decode UTF-8."""
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file).writerow(COLUMNS)
        writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
        for record, _ in records:
            for region in record.regions:
                row = [record.file, record.width, record.height, *region.box, region.score, region.label]
                row += [region.caption, ", ".join(record.keywords), record.alt_text]
                writer.writerow(map(escape_formula, row))


def escape_formula(cell: object) -> object:
    """Prefix an apostrophe to a string that a spreadsheet would evaluate."""
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(FORMULA_PREFIXES) else cell
