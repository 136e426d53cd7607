"""Fusions, cells and aggregations that a researcher defines outside the package.

A recipe or a manifest only names a component. Its code is imported by the user alone, never by weights.
"""

import os
import runpy
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

from cagnet.errors import CagnetError

type ComponentKind = Literal["fusion", "cell", "aggregation"]

BUILTIN_NAMES = {
    "fusion": ("sum", "product", "concat", "adaptive1", "adaptive2"),
    "cell": ("lstm", "highway", "reslstm", "residual"),
    "aggregation": ("graph", "linear", "average", "max"),
}
PLUGINS_VARIABLE = "CAGNET_PLUGINS"
_factories: dict[tuple[str, str], Callable[..., Any]] = {}


def register[Factory: Callable[..., Any]](kind: ComponentKind, name: str) -> Callable[[Factory], Factory]:
    """A decorator for a `torch.nn.Module` class. With C cues, N regions, K neighbours and width H:

    fusion       `Factory(C, H)`; `forward(branches)` maps (C, N, H) to (N, H)
    cell         `Factory(C, H)`; `forward(inputs, (hidden, memory))` returns `outputs, (hidden, memory)`,
                 all (C, N, H)
    aggregation  `Factory(D)`; `forward(local, neighbours, valid_mask)` maps (N, D), (N, K, D) and (N, K)
                 to the (N, D) cue
    """
    if kind not in BUILTIN_NAMES:
        raise CagnetError(f"kind must be one of {', '.join(BUILTIN_NAMES)}, not {kind!r}")
    if name in BUILTIN_NAMES[kind]:
        raise CagnetError(f"{name} is a built-in {kind}: register yours under another name")

    def decorate(factory: Factory) -> Factory:
        _factories[kind, name] = factory
        return factory

    return decorate


def create_component(kind: ComponentKind, name: str, *arguments: int) -> Any:
    """A new instance of a registered component, or None for a built-in one."""
    if name in BUILTIN_NAMES[kind]:
        return None
    if (kind, name) not in _factories:
        raise CagnetError(
            f"no {kind} {name!r}: choose from {', '.join(BUILTIN_NAMES[kind])}, or import the module that "
            "registers it, as with `cagnet --plugin FILE`"
        )
    return _factories[kind, name](*arguments)


def import_plugins() -> None:
    """Import the files in `CAGNET_PLUGINS`. As an environment variable, the list reaches worker processes."""
    for path in map(Path, filter(None, os.environ.get(PLUGINS_VARIABLE, "").split(os.pathsep))):
        if not path.is_file():
            raise CagnetError(f"no plugin file {path}")
        runpy.run_path(str(path), run_name=path.stem)
