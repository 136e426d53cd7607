"""Refuse the settings of a recipe that cannot take effect."""

from collections.abc import Iterator, Mapping
from operator import attrgetter
from typing import Any

from pydantic import BaseModel

from cagnet.errors import CagnetError
from cagnet.registry import BUILTIN_NAMES
from cagnet.settings import BackboneSettings, Recipe

# The timm names of models that are better known by their `transformers` repository.
TIMM_NAMES = {
    f"facebook/dinov2-{size}": f"vit_{size}_patch14_dinov2.lvd142m"
    for size in ("small", "base", "large", "giant")
}


def check_backbone_name(name: str) -> None:
    """Refuse a Hub repository id. A name with a source prefix, such as `hf-hub:`, is left to timm."""
    if "/" not in name or ":" in name:
        return
    if name.startswith("timm/") or name.lower() in TIMM_NAMES:
        advice = f"use {TIMM_NAMES.get(name.lower(), name.removeprefix('timm/'))}"
    else:
        advice = f"use one such as {BackboneSettings().name}, from `timm.list_pretrained()`"
    raise CagnetError(f"backbone.name={name} is a Hub repository, not a timm model name: {advice}")


def check_inherited_settings(settings: BaseModel, inherited: Mapping[str, Any], prefix: str = "") -> None:
    """Refuse a setting that a recipe states explicitly, but that the starting weights would replace.

    `inherited` maps tables of the recipe `settings`, such as "backbone", to the weights' own settings.
    """
    for name in sorted(settings.model_fields_set & inherited.keys()):
        requested, actual = getattr(settings, name), inherited[name]
        if isinstance(requested, BaseModel) and isinstance(actual, BaseModel):
            check_inherited_settings(requested, dict(actual), f"{prefix}{name}.")
        elif requested != actual:
            raise CagnetError(
                f"{prefix}{name}={requested!r} cannot take effect, as the starting weights have {actual!r}: "
                "remove it, or train a detector with it and pass that as --weights"
            )


def find_unused_settings(recipe: Recipe, table: Mapping[str, Any]) -> dict[str, str]:
    """An error message for each key of `table` that has no effect in `recipe` and is not at its default."""
    stated_keys, defaults = set(_list_stated_keys(table)), Recipe()
    return {
        key: f"{key}={value!r} cannot take effect without {requirement}"
        for keys, requirement, is_met in _list_requirements(recipe)
        for key in keys.split()
        if not is_met
        and key in stated_keys
        and (value := attrgetter(key)(recipe)) != attrgetter(key)(defaults)
    }


def _list_stated_keys(table: Mapping[str, Any]) -> Iterator[str]:
    for name, value in table.items():
        if isinstance(value, Mapping):
            yield from (f"{name}.{key}" for key in _list_stated_keys(value))
        else:
            yield name


def _list_requirements(recipe: Recipe) -> Iterator[tuple[str, str, bool]]:
    """Space-separated keys, the condition under which they are read, and whether `recipe` meets it.

    The tables that the starting weights supply are left to `check_inherited_settings`.
    """
    start, schedule = recipe.training.start, recipe.training.schedule
    yield "training.halve_every", "training.schedule=halving", schedule == "halving"
    yield (
        "training.regions training.proposal_overlap language.subjects loss.detection loss.score loss.subject",
        "training.start=scratch or variant",
        start != "detector",
    )
    yield (
        "loss.box",
        "decoder.location=true, since training.start=detector freezes the detector",
        start != "detector" or recipe.decoder.location,
    )
    yield (
        "training.init_std training.warm_start language.attributes language.similarity",
        "training.start=scratch or detector",
        start != "variant",
    )
    yield "training.max_epochs", "training.start=variant", start == "variant"
    yield "language.similarity", "language.tagged=true", recipe.language.tagged
    yield "loss.distillation", "training.start=scratch and detector.names.embedding_size", recipe.uses_teacher
    if start == "scratch":
        yield from _list_detector_requirements(recipe)
    if start != "variant":
        yield from _list_decoder_requirements(recipe)


def _list_detector_requirements(recipe: Recipe) -> Iterator[tuple[str, str, bool]]:
    backbone, detector, neck = recipe.backbone, recipe.detector, recipe.detector.neck
    is_stem, has_blocks = backbone.kind == "stem", bool(neck.blocks or neck.hourglasses)
    yield "backbone.stem_block backbone.stem_widths", "backbone.kind=stem", is_stem
    yield "backbone.layers", "backbone.kind=transformer or convolutional", not is_stem
    yield (
        "backbone.name",
        "backbone.pretrained=true, since backbone.kind=stem",
        not is_stem or backbone.pretrained or detector.pretrained_layers,
    )
    yield "detector.neck.block", "detector.neck.blocks or hourglasses", has_blocks
    yield "detector.neck.norm", "detector.neck.width, blocks or hourglasses", has_blocks or neck.width > 0
    yield "detector.global_pooling", "detector.summary=true", detector.summary
    yield "detector.names.channels detector.names.width", "detector.names.embedding_size", recipe.uses_teacher
    yield (
        "loss.subject",
        "language.subjects or detector.names.embedding_size",
        recipe.uses_teacher or recipe.language.subjects > 0,
    )


def _list_decoder_requirements(recipe: Recipe) -> Iterator[tuple[str, str, bool]]:
    decoder = recipe.decoder
    graph_keys = "decoder.context.similarity decoder.context.scale"
    yield graph_keys, "decoder.context.aggregation=graph", decoder.context.aggregation == "graph"
    yield (
        f"{graph_keys} decoder.context.neighbours decoder.context.selection decoder.context.aggregation",
        "neighbouring in decoder.cues",
        "neighbouring" in decoder.cues,
    )
    yield "decoder.stage_skip", "decoder.stages=2", decoder.stages == 2
    yield (
        "decoder.fusion",
        "two or more decoder.cues",
        len(decoder.cues) > 1 or decoder.fusion not in BUILTIN_NAMES["fusion"],
    )
    yield "decoder.attribute_source loss.attribute", "decoder.attributes", bool(decoder.attributes)
