"""Draw a `Chart` as a Plotly figure, for a page."""

import html
from typing import Any

import numpy as np

from cagnet_analysis.charts import Axis, Band, Chart, Labels, Line, Mark, Rectangles


def create_plotly_figure(chart: Chart) -> dict[str, Any]:
    legend = chart.legend
    traces = [
        _create_trace(mark)
        | ({"name": _escape_text(legend[index])} if index in legend else {"showlegend": False})
        for index, mark in enumerate(chart.marks)
    ]
    layout = {
        "title": {"text": _escape_text(chart.wrapped_title), "font": {"size": 15}},
        "margin": {"l": 10, "r": 10, "t": 30 + 20 * len(chart.wrapped_title.splitlines()), "b": 10},
        "height": chart.height,
        "xaxis": _create_axis(chart.x_axis),
        "yaxis": _create_axis(chart.y_axis),
        "barmode": "overlay",
        "showlegend": bool(legend),
        "legend": {"orientation": "h", "yref": "container", "y": 0, "yanchor": "bottom", "maxheight": 0.6},
    }
    return {"data": traces, "layout": layout}


def _create_axis(axis: Axis) -> dict[str, Any]:
    layout = {
        "title": _escape_text(axis.label),
        "type": "log" if axis.is_log else "linear",
        "range": axis.limits,
    }
    if not axis.tick_labels:
        return layout
    ticks = {
        "tickvals": list(range(len(axis.tick_labels))),
        "ticktext": list(map(_escape_text, axis.tick_labels)),
    }
    return layout | ticks | {"showgrid": False, "zeroline": False}


def _create_trace(mark: Mark) -> dict[str, Any]:
    match mark:
        case Line():
            return {
                "x": mark.x,
                "y": mark.y,
                "mode": "+".join(["lines"] * mark.has_line + ["markers"] * bool(mark.marker_size)),
                "line": {"color": mark.style.colour, "dash": mark.style.dash, "width": 2},
                "marker": {"color": mark.style.colour, "size": mark.marker_size},
                "name": _escape_text(mark.name),
                "legendgroup": _escape_text(mark.name),
                "hoverinfo": "x+y+name" if mark.name else "x",
                "hoverlabel": {"namelength": -1},
            }
        case Band():
            return {
                "x": np.r_[mark.x, mark.x[::-1]],
                "y": np.r_[mark.low, mark.high[::-1]],
                "mode": "none",
                "fill": "toself",
                "fillcolor": mark.colour,
                "opacity": 0.25,
                "legendgroup": _escape_text(mark.line_name),
                "hoverinfo": "skip",
            }
        case Rectangles():
            return {
                "type": "bar",
                "orientation": "h",
                "base": mark.left,
                "x": mark.widths,
                "y": mark.y,
                "width": mark.height,
                "marker": {"color": mark.colours, "line": {"width": 0}},
                "hoverinfo": "skip",
            }
        case Labels():
            return {
                "x": mark.x,
                "y": mark.y,
                "mode": "text",
                "text": list(map(_escape_text, mark.texts)),
                "textposition": "middle right" if mark.alignment == "left" else "middle center",
                "textfont": {"color": mark.colour},
                "hoverinfo": "skip",
            }


def _escape_text(text: str) -> str:
    """Plotly parses a subset of HTML in its texts."""
    return html.escape(text, quote=False).replace("\n", "<br>")
