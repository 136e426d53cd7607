"""Parse the `key=value` overrides of `--set`."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from pydantic import BaseModel

from cagnet.errors import CagnetError
from cagnet.io.files import parse_toml
from cagnet.settings import Recipe


def parse_override(override: str) -> dict[str, Any]:
    """Parse a TOML line, or what a shell leaves of one after removing the quotes.

    The key may omit its leading tables if only one setting has that name.
    """
    key, _, text = map(str.strip, override.partition("="))
    if not key or not text:
        raise CagnetError(f"--set needs KEY=VALUE, not {override!r}")
    key = _qualify_key(key)
    with suppress(CagnetError):
        return parse_toml(f"{key} = {text}", override)
    if text.startswith(("{", "[[", '"', "'")):  # not a bare value, so the TOML error applies
        return parse_toml(override, override)
    # Pydantic converts strings such as "True" and ".001" to the setting's type.
    is_list = text.startswith("[") and text.endswith("]")
    value: Any = [item.strip() for item in text[1:-1].split(",")] if is_list else text
    for name in reversed(key.split(".")):
        value = {name.strip(): value}
    return value


def _qualify_key(key: str) -> str:
    if key.split(".")[0] in Recipe.model_fields:
        return key
    matches = [qualified for qualified in _list_keys(Recipe) if qualified.endswith(f".{key}")]
    if len(matches) > 1:
        raise CagnetError(f"setting {key} is ambiguous: choose from {', '.join(matches)}")
    return matches[0] if matches else key


def _list_keys(model: type[BaseModel]) -> Iterator[str]:
    for name, field in model.model_fields.items():
        yield name
        if isinstance(field.default, BaseModel):
            yield from (f"{name}.{key}" for key in _list_keys(type(field.default)))
