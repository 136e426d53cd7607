"""Loading recipes, `--set` values as a shell passes them, and settings that cannot take effect."""

from operator import attrgetter

import pytest

from cagnet import CagnetError
from cagnet.recipes import list_recipe_names, load_recipe
from cagnet.recipes.checks import check_inherited_settings
from cagnet.settings import Recipe
from cagnet_analysis.studies import load_catalogue


@pytest.mark.parametrize(
    ("override", "key", "expected"),
    [
        ("training.precision=bf16", "training.precision", "bf16"),
        ("training.precision=no", "training.precision", "no"),
        ("backbone.name=resnet18.a1_in1k", "backbone.name", "resnet18.a1_in1k"),
        ('backbone.name="a=b"', "backbone.name", "a=b"),
        ("augment=True", "training.augment", True),
        ("learning_rate=.001", "training.learning_rate", 0.001),
        ("decoder.cues=[local, global]", "decoder.cues", ("local", "global")),
        ("training = { steps = 7 }", "training.steps", 7),
        ("variant=L+G", "variant", "L+G"),
    ],
)
def test_overrides_work_without_quotes(override, key, expected):
    assert attrgetter(key)(load_recipe("detector", [override])) == expected


@pytest.mark.parametrize(
    ("override", "cause"),
    [
        ("width=8", "ambiguous.*decoder.width"),
        ("training.steps", "KEY=VALUE"),
        ("training.steps=many", "training.steps: .*integer"),
        ("backbone.name=facebook/dinov2-base", r"use vit_base_patch14_dinov2\.lvd142m$"),
        ("backbone.name=timm/resnet18.a1_in1k", r"use resnet18\.a1_in1k$"),
        ("backbone.name=google/vit-base-patch16-224", "not a timm model name: use one such as"),
        ("stepz=3", "unknown key stepz"),
        ("training={steps=", "not valid TOML"),
    ],
)
def test_invalid_overrides_name_the_cause(override, cause):
    with pytest.raises(CagnetError, match=cause):
        load_recipe("detector", [override])


def test_a_setting_that_the_starting_weights_replace_is_refused():
    inherited = {"backbone": load_recipe("detector", ["backbone.size=336"]).backbone}
    for overrides in ([], ["backbone.size=336"]):
        check_inherited_settings(load_recipe("l", overrides), inherited)
    with pytest.raises(CagnetError, match=r"backbone\.name='resnet18\.a1_in1k' cannot take effect"):
        check_inherited_settings(load_recipe("l", ['backbone.name="resnet18.a1_in1k"']), inherited)


def test_a_utf16_recipe_is_named(tmp_path):
    (path := tmp_path / "recipe.toml").write_text("seed = 1", encoding="utf-16")
    with pytest.raises(CagnetError, match="is UTF-16"):
        load_recipe(path)


@pytest.mark.parametrize("name", list_recipe_names())
def test_built_in_recipes_load(name):
    assert load_recipe(name.upper()) == load_recipe(name) != Recipe()


def test_a_recipe_with_bom_and_crlf_loads(tmp_path):
    (path := tmp_path / "mine.toml").write_bytes(b'\xef\xbb\xbfbase = "l"\r\n[training]\r\nsteps = 7\r\n')
    recipe = load_recipe(path)
    assert (recipe.variant, recipe.training.steps, recipe.training.start) == ("L", 7, "detector")
    with pytest.raises(CagnetError, match=r"unknown key training\.stpes"):
        load_recipe(path, ["training.stpes=1"])


@pytest.mark.parametrize(
    ("name", "override", "enabling_override"),
    [
        ("l", "training.halve_every=5", "schedule=halving"),
        ("l", "training.regions=5", "start=scratch"),
        ("l", "loss.box=3", "location=true"),
        ("l", "decoder.fusion=product", "cues=[local, global]"),
        ("l", "decoder.stage_skip=false", "stages=2"),
        ("l", "decoder.context.neighbours=5", "cues=[local, neighbouring]"),
        ("l", "loss.attribute=1", "decoder.attributes=[fine]"),
        ("neighbours-max", "decoder.context.scale=1", "aggregation=graph"),
        ("fine-tune", "training.init_std=0.1", "start=scratch\nfreeze_detector=false\nmax_epochs=0"),
        ("detector", "backbone.stem_block=arb", "backbone={kind='stem', training_size=0}"),
        ("detector", "loss.distillation=3", "detector.names.embedding_size=8\nlanguage.subjects=0"),
        ("paper-cag-net", "detector.neck.block=arb", "hourglasses=1"),
        ("paper-cag-net", "detector.global_pooling=centre", "summary=true"),
        ("paper-cag-net", "loss.subject=1", "subjects=5"),
        ("paper-mhrn", "backbone.layers=[2]", "kind=convolutional"),
    ],
)
def test_an_override_is_refused_unless_it_takes_effect(name, override, enabling_override):
    with pytest.raises(CagnetError, match=f"{override.partition('=')[0]}=.* cannot take effect without"):
        load_recipe(name, [override], strict=True)
    load_recipe(name, [override, *enabling_override.splitlines()], strict=True)


def test_a_file_setting_is_refused_unless_the_file_or_an_override_enables_it(tmp_path):
    (path := tmp_path / "recipe.toml").write_text("training.halve_every = 5")
    with pytest.raises(CagnetError, match=r"halve_every=5 .* without training\.schedule=halving"):
        load_recipe(path)
    assert load_recipe(path, ["schedule=halving"]).training.halve_every == 5


def test_a_setting_may_be_disabled_later_or_state_its_default(tmp_path):
    (base := tmp_path / "base.toml").write_text("training = { schedule = 'halving', halve_every = 5 }")
    (derived := tmp_path / "derived.toml").write_text("base = 'base.toml'\ntraining.schedule = 'linear'")
    recipes = load_recipe(derived), load_recipe(base, ["schedule=linear"], strict=True)
    assert [recipe.training.schedule for recipe in recipes] == ["linear", "linear"]
    assert load_recipe("l", ["halve_every=100_000"], strict=True) == load_recipe("l")


def test_every_study_row_loads_with_the_protocols_overrides():
    protocol = load_catalogue().protocol
    rows = [row for study in load_catalogue().studies.values() for row in study.rows if row.recipe]
    decoders = [load_recipe(name, protocol.decoder_changes) for name in {row.recipe for row in rows}]
    detector_names = {row.detector or protocol.detector for row in rows}
    detectors = [load_recipe(name, protocol.detector_changes) for name in detector_names]
    assert {recipe.training.start for recipe in decoders} == {"detector"}
    assert {recipe.training.start for recipe in detectors} == {"scratch"}
