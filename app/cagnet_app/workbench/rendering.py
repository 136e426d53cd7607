"""The Jinja environment of `templates/`, which escapes all text, and its formatting filters."""

from collections.abc import Sequence
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from cagnet.io.drawing import PALETTE
from cagnet_app.workbench import geometry, state

SPECIAL_TOKEN_TEXTS = {"<end>": "(end)", "<unknown>": "(rare word)"}


def format_percent(probability: float) -> str:
    return "<1%" if 0 < probability <= 0.005 else f"{probability:.0%}"


def format_number(value: float, decimals: int, sign: str = "") -> str:
    """A value that rounds to zero has no sign."""
    return f"{value:{sign if round(value, decimals) else ''}z.{decimals}f}"


def format_token(token: str) -> str:
    return SPECIAL_TOKEN_TEXTS.get(token, token)


def mark_differences(caption: str, others: Sequence[str]) -> list[tuple[str, bool]]:
    """Each word of `caption`, and whether one of `others` lacks it."""
    return [(word, any(word not in other.split() for other in others)) for word in caption.split()]


_environment = Environment(
    loader=PackageLoader("cagnet_app.workbench"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_environment.filters |= {
    function.__name__: function
    for function in (format_percent, format_number, format_token, mark_differences)
}
_environment.globals |= {"geometry": geometry, "limits": state, "zip": zip, "PALETTE": PALETTE}


def render_template(name: str, /, **context: Any) -> str:
    return _environment.get_template(f"{name}.html").render(context)
