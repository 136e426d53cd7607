"""Tables. The page, CSV and LaTeX all show the cells as `Table` rounds and formats them."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import pandas as pd

FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")
LATEX_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    # In braces, these form no ligature and are not read as an argument of the preceding line break.
    | {character: f"{{{character}}}" for character in "[*"}
    | {"-": "-{}", "`": r"\textasciigrave{}", "\n": " ", "\r": " "}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}
)


@dataclass(frozen=True)
class Table:
    title: str
    frame: pd.DataFrame
    number_formats: Mapping[str, str] = field(default_factory=dict)  # printf formats of numeric columns

    def round_numbers(self) -> pd.DataFrame:
        """`frame` with each number at its displayed precision. Adding 0.0 removes a negative zero."""
        frame = self.frame.copy()
        for column, number_format in self.number_formats.items():
            frame[column] = [float(number_format % value) + 0.0 for value in frame[column].astype(float)]
        return frame

    def format_cells(self) -> pd.DataFrame:
        frame = self.round_numbers()
        return pd.DataFrame(
            {
                column: [
                    "" if pd.isna(value) else self.number_formats.get(column, "%s") % (value,)
                    for value in values
                ]
                for column, values in frame.items()
            }
        )


def render_csv(table: Table) -> bytes:
    """UTF-8 with a byte order mark, without which spreadsheets assume a legacy encoding."""
    cells = table.format_cells()
    for column in cells.columns.difference(list(table.number_formats)):
        cells[column] = cells[column].map(_escape_formula)
    return cells.rename(columns=_escape_formula).to_csv(index=False).encode("utf-8-sig")


def render_latex(table: Table) -> bytes:
    """A booktabs `tabular` whose first row is `table.title`."""
    cells = table.format_cells()
    header, *rows = (
        " & ".join(cell.translate(LATEX_ESCAPES) for cell in row) + r" \\"
        for row in [cells.columns, *cells.to_numpy()]
    )
    alignments = "".join("r" if column in table.number_formats else "l" for column in cells.columns)
    title = rf"\multicolumn{{{len(alignments)}}}{{l}}{{{table.title.translate(LATEX_ESCAPES)}}} \\"
    lines = [rf"\begin{{tabular}}{{{alignments}}}", title, r"\toprule", header, r"\midrule", *rows]
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}", ""]).encode()


def _escape_formula(cell: str) -> str:
    return f"'{cell}" if cell.startswith(FORMULA_PREFIXES) else cell
