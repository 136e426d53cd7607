"""Recipes: TOML files of settings. `base = "name"` inherits another recipe's settings."""

from collections.abc import Sequence
from contextlib import suppress
from functools import reduce
from pathlib import Path
from typing import Any

from cagnet.errors import CagnetError, summarize_error
from cagnet.io.files import read_toml
from cagnet.recipes.checks import check_backbone_name, find_unused_settings
from cagnet.recipes.overrides import parse_override
from cagnet.settings import Recipe

RECIPE_DIRECTORY = Path(__file__).parent
ABLATIONS = RECIPE_DIRECTORY / "ablations.toml"
type Table = dict[str, Any]


def list_recipe_names() -> list[str]:
    return [
        *sorted(path.stem for path in RECIPE_DIRECTORY.glob("*.toml") if path != ABLATIONS),
        *read_toml(ABLATIONS),
    ]


def load_recipe(source: str | Path, overrides: Sequence[str] = (), *, strict: bool = False) -> Recipe:
    """Read a built-in recipe by name, or a file. Each override is `key=value`, as in `training.steps=10`.

    A setting that `source` itself states is refused if it cannot take effect. With `strict`, so is an
    override; a study leaves it false, since its overrides apply to recipes that use different settings.
    """
    try:
        tables, override_tables = _read_tables(str(source), Path(), ()), list(map(parse_override, overrides))
        recipe = _build_recipe([*tables, *override_tables])
    except ValueError as error:
        raise CagnetError(f"recipe {source}: {summarize_error(error)}") from None
    check_backbone_name(recipe.backbone.name)
    unused = find_unused_settings(recipe, tables[-1])
    with suppress(ValueError):  # the file may be valid only with the overrides
        # An override may disable a setting that the file uses.
        unused_in_file = find_unused_settings(_build_recipe(tables), tables[-1])
        unused = {key: message for key, message in unused.items() if key in unused_in_file}
    for table in override_tables if strict else ():
        unused |= find_unused_settings(recipe, table)
    if unused:
        raise CagnetError(f"recipe {source}: {next(iter(unused.values()))}")
    return recipe


def _build_recipe(tables: Sequence[Table]) -> Recipe:
    return Recipe.model_validate(reduce(_merge_tables, tables))


def _read_tables(name: str, directory: Path, derived_paths: tuple[Path, ...]) -> list[Table]:
    """The tables of the recipe's bases, root first, and then its own."""
    if (path := directory / name).is_file():
        if (path := path.resolve()) in derived_paths:
            raise CagnetError(f"recipe {path} is its own base")
        if not (table := read_toml(path)):
            raise CagnetError(f"recipe {path} is empty")
    elif (name := name.lower()) not in list_recipe_names():
        raise CagnetError(f"no recipe {name}: give a TOML file or one of {', '.join(list_recipe_names())}")
    elif (path := RECIPE_DIRECTORY / f"{name}.toml").exists():
        table = read_toml(path)
    else:
        table = {"variant": name} | read_toml(ABLATIONS)[name]
    if "base" not in table:
        return [table]
    return [*_read_tables(str(table.pop("base")), path.parent, (*derived_paths, path)), table]


def _merge_tables(base: Table, overrides: Table) -> Table:
    nested = {
        key: _merge_tables(base[key], value)
        for key, value in overrides.items()
        if isinstance(value, dict) and isinstance(base.get(key), dict)
    }
    return base | overrides | nested
