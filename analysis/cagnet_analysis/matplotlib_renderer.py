"""Draw a `Chart` with matplotlib, for a PDF or PNG file."""

import io
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from cagnet_analysis.charts import Axis, Band, Chart, Labels, Line, Mark, Rectangles

LINE_STYLES = {"solid": "-", "dash": "--", "dot": ":", "dashdot": "-."}
WIDTH_INCHES, PIXELS_PER_INCH = 6.4, 96
# Without `parse_math`, a "$" in a run's name would start a formula.
PLAIN_TEXT: dict[str, Any] = {"parse_math": False, "fontsize": 9}


def render_chart(chart: Chart, file_format: str) -> bytes:
    create_figure(chart).savefig(content := io.BytesIO(), format=file_format, dpi=200)
    return content.getvalue()


def create_figure(chart: Chart) -> Figure:
    figure = Figure((WIDTH_INCHES, chart.height / PIXELS_PER_INCH), layout="constrained")
    figure.suptitle(chart.wrapped_title, parse_math=False, fontsize=10)
    axes = figure.subplots()
    axes.spines[["top", "right"]].set_visible(False)
    artists = [_draw_mark(axes, mark) for mark in chart.marks]
    _configure_axis(axes, "x", chart.x_axis)
    _configure_axis(axes, "y", chart.y_axis)
    if entries := chart.legend:
        handles = [artists[index] for index in entries]
        legend = figure.legend(
            handles, entries.values(), loc="outside lower center", frameon=False, fontsize=9
        )
        for text in legend.get_texts():
            text.set(**PLAIN_TEXT)
    return figure


def _configure_axis(axes: Any, name: str, axis: Axis) -> None:
    artist = getattr(axes, f"{name}axis")
    artist.set_label_text(axis.label, **PLAIN_TEXT)
    artist.set_tick_params(labelsize=9)
    if axis.is_log:
        axes.set(**{f"{name}scale": "log"})
    elif axis.tick_labels:
        artist.set_ticks(range(len(axis.tick_labels)), axis.tick_labels, **PLAIN_TEXT)
    else:  # the default locator assumes short labels, and overprints those with four decimals
        artist.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    if axis.limits:
        axes.set(**{f"{name}lim": axis.limits})


def _draw_mark(axes: Any, mark: Mark) -> Any:
    """Return the artist that represents `mark` in a legend."""
    match mark:
        case Line():
            line_style = LINE_STYLES[mark.style.dash] if mark.has_line else "none"
            marker = {"marker": "o", "markersize": 0.75 * mark.marker_size} if mark.marker_size else {}
            return axes.plot(mark.x, mark.y, linestyle=line_style, color=mark.style.colour, **marker)[0]
        case Band():
            return axes.fill_between(mark.x, mark.low, mark.high, color=mark.colour, alpha=0.25, linewidth=0)
        case Rectangles():
            return axes.barh(mark.y, mark.widths, mark.height, mark.left, color=mark.colours)
        case Labels():
            for x, y, text in zip(mark.x, mark.y, mark.texts, strict=True):
                axes.text(
                    x, y, text, ha=mark.alignment, va="center", color=mark.colour or "black", **PLAIN_TEXT
                )
            return None
