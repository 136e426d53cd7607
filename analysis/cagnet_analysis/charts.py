"""The one specification of each chart: its positions, colours and texts. The renderers only draw marks."""

import colorsys
import textwrap
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from cagnet.io.drawing import VARIANT_COLOURS

FALLBACK_COLOURS = ("#3b6fb6", "#b5542b", "#2f8f83", "#a8487f", "#8a7d1f", "#6b5bb5", "#5f6b7a", "#c7423b")
DASHES = ("solid", "dash", "dot", "dashdot")
POSITIVE_RGB, NEGATIVE_RGB = (20, 80, 150), (165, 30, 45)
MAX_LEGEND_ENTRIES = 16
# Line lengths, in characters, at which texts wrap.
TITLE_WIDTH, LEGEND_WIDTH, TICK_WIDTH = 48, 44, 22
ROW_HEIGHT, TEXT_LINE_HEIGHT = 34, 18  # pixels


class Style(NamedTuple):
    colour: str
    dash: str = "solid"


@dataclass(frozen=True)
class Line:
    """A polyline, markers, or both. A mark with a `name` has a legend entry."""

    x: ArrayLike
    y: ArrayLike
    style: Style
    name: str = ""
    has_line: bool = True
    marker_size: int = 0  # pixels


@dataclass(frozen=True)
class Band:
    x: np.ndarray
    low: np.ndarray
    high: np.ndarray
    colour: str
    line_name: str  # the `Line` that it is hidden with


@dataclass(frozen=True)
class Rectangles:
    left: ArrayLike
    widths: ArrayLike
    y: ArrayLike  # centres
    height: float
    colours: Sequence[str]
    name: str = ""


@dataclass(frozen=True)
class Labels:
    x: Sequence[float]
    y: Sequence[float]
    texts: Sequence[str]
    alignment: Literal["left", "center"]
    colour: str | None = None  # None is the theme's text colour


type Mark = Line | Band | Rectangles | Labels


@dataclass(frozen=True)
class Axis:
    label: str = ""
    is_log: bool = False
    limits: tuple[float, float] | None = None
    tick_labels: Sequence[str] = ()  # of the positions 0, 1, 2 and so on


@dataclass(frozen=True)
class Chart:
    title: str
    x_axis: Axis
    y_axis: Axis
    marks: Sequence[Mark]
    plot_height: int = 260  # pixels, without the title and the legend

    @property
    def wrapped_title(self) -> str:
        return textwrap.fill(self.title, TITLE_WIDTH)

    @property
    def legend(self) -> dict[int, str]:
        """The wrapped legend text of each named mark, by its index in `marks`."""
        entries = {
            index: textwrap.fill(mark.name, LEGEND_WIDTH)
            for index, mark in enumerate(self.marks)
            if isinstance(mark, Line | Rectangles) and mark.name
        }
        return entries if len(entries) <= MAX_LEGEND_ENTRIES else {}

    @property
    def height(self) -> int:
        line_count = sum(len(text.splitlines()) for text in (self.wrapped_title, *self.legend.values()))
        return self.plot_height + 70 + TEXT_LINE_HEIGHT * line_count


def assign_styles(variants: Sequence[str]) -> list[Style]:
    """A distinct colour for each entry. A variant's first entry gets the colour that it has everywhere."""
    fallback_colours, counts, styles = _generate_colours(), Counter[str](), []
    for variant in variants:
        colour = (not counts[variant] and VARIANT_COLOURS.get(variant)) or next(fallback_colours)
        styles.append(Style(colour, DASHES[counts[variant] % len(DASHES)]))
        counts[variant] += 1
    return styles


def create_line(
    name: str, x: np.ndarray, y: np.ndarray, style: Style, band: tuple[np.ndarray, np.ndarray] | None = None
) -> list[Mark]:
    """A curve with an optional band. A curve of few points gets markers, so that one point is visible."""
    line = Line(x, y, style, name, marker_size=6 if len(x) < 10 else 0)
    return [Band(x, *band, style.colour, name), line] if band else [line]


def create_bar_chart(
    title: str,
    x_label: str,
    series: Mapping[str, Mapping[str, float]],
    styles: Sequence[Style],
    decimals: int,
) -> Chart:
    """Horizontal bars with their values. `series` maps each legend name to its values by category."""
    categories = list(dict.fromkeys(category for values in series.values() for category in values))
    height, marks = 0.8 / len(series), list[Mark]()
    maximum = max((value for values in series.values() for value in values.values()), default=0) or 1
    for index, ((name, values), style) in enumerate(zip(series.items(), styles, strict=True)):
        y = [categories.index(category) - 0.4 + (index + 0.5) * height for category in values]
        widths = list(values.values())
        marks.append(Rectangles([0] * len(y), widths, y, height, [style.colour] * len(y), name))
        texts = [f"{width:z,.{decimals}f}" for width in widths]
        marks.append(Labels([width + 0.015 * maximum for width in widths], y, texts, "left"))
    y_axis, row_height = _create_category_axis(categories)
    plot_height = max(260, len(categories) * max(row_height - 10, 24 * len(series)))
    return Chart(title, Axis(x_label, limits=(0, 1.25 * maximum)), y_axis, marks, plot_height)


def create_interval_chart(
    title: str, x_label: str, intervals: Mapping[str, tuple[float, float, float]], styles: Sequence[Style]
) -> Chart:
    """`intervals` maps each label to its estimate and bounds. With NaN bounds, only the estimate is drawn."""
    marks: list[Mark] = (
        [Line([0, 0], [-0.5, len(intervals) - 0.5], Style("#888888", "dot"))] if intervals else []
    )
    for index, ((estimate, low, high), (colour, _)) in enumerate(
        zip(intervals.values(), styles, strict=True)
    ):
        if not np.isnan(low):
            marks.append(Line([low, high], [index, index], Style(colour)))
        marks.append(Line([estimate], [index], Style(colour), has_line=False, marker_size=11))
    y_axis, row_height = _create_category_axis(list(intervals))
    return Chart(title, Axis(x_label), y_axis, marks, row_height * max(len(intervals), 2))


def create_heatmap(title: str, values: pd.DataFrame, *, is_signed: bool = False) -> Chart:
    """The names of the index and the columns of `values` label the axes."""
    cells = values.to_numpy().ravel()
    y, x = np.indices(values.shape).reshape(2, -1)
    intensities = np.abs(cells) / (np.abs(cells).max() or 1)
    colours = [
        _format_colour(245 + intensity * (np.array(POSITIVE_RGB if cell >= 0 else NEGATIVE_RGB) - 245))
        for cell, intensity in zip(cells, intensities, strict=True)
    ]
    marks: list[Mark] = [Rectangles(x - 0.5, np.ones(len(x)), y, 1, colours)]
    for mask, colour in ((intensities > 0.7, "#ffffff"), (intensities <= 0.7, "#000000")):
        texts = [format(cell, "+z.1f" if is_signed else ".1f") for cell in cells[mask]]
        marks.append(Labels(x[mask].tolist(), y[mask].tolist(), texts, "center", colour))
    x_axis, y_axis = (
        Axis(index.name, limits=(-0.5, len(index) - 0.5), tick_labels=list(index))
        for index in (values.columns, values.index)
    )
    return Chart(title, x_axis, y_axis, marks)


def _create_category_axis(categories: Sequence[str]) -> tuple[Axis, int]:
    """A vertical axis with the first category at the top, and the row height that its labels need."""
    labels = [textwrap.fill(category, TICK_WIDTH) for category in categories]
    line_count = max((len(label.splitlines()) for label in labels), default=1)
    axis = Axis(limits=(max(len(labels), 1) - 0.5, -0.5), tick_labels=labels)
    return axis, ROW_HEIGHT + TEXT_LINE_HEIGHT * (line_count - 1)


def _generate_colours() -> Iterator[str]:
    yield from FALLBACK_COLOURS
    for index in count():  # golden-ratio steps keep successive hues apart
        yield _format_colour(255 * np.array(colorsys.hls_to_rgb(index * 0.618034 % 1, 0.5, 0.6)))


def _format_colour(rgb: np.ndarray) -> str:
    return "#" + bytes(rgb.round().astype(np.uint8)).hex()
