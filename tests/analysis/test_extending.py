"""The example of docs/extending.md, registered components, and study files."""

import json
import re
import shlex
import sys
from contextlib import nullcontext
from pathlib import Path

import pandas as pd
import pytest
import torch
from torch import nn

import cagnet
from cagnet import CagnetError, Captioner, registry
from cagnet.training.loop import train
from cagnet_analysis.comparison import TOO_LITTLE_DATA
from support import load_tiny_recipe, write_shapes

DOCUMENT = (Path(__file__).parents[2] / "docs" / "extending.md").read_text()
TINY_DECODER = ["decoder.width=32", "language={tagged=false, min_count=1}", "training={steps=4, batch=4}"]
TINY_DETECTOR = [
    "backbone={kind='stem', size=64, pretrained=false, stem_widths=[8, 8, 16, 16]}",
    "detector={proposals=20, pool_channels=8, pool_size=2, width=16, neck={width=16}}",
]


@pytest.fixture(autouse=True)
def example_files(monkeypatch, tmp_path):
    """The document's files in the working directory, with an empty registry."""
    monkeypatch.setattr(registry, "_factories", {})
    monkeypatch.setenv(registry.PLUGINS_VARIABLE, "")
    monkeypatch.chdir(tmp_path)
    for name, content in re.findall(r"^`([\w.-]+)` [^\n]*:\n\n```\w+\n(.*?)```", DOCUMENT, re.S | re.M):
        Path(name).write_text(content)


def unload_plugins(monkeypatch):
    registry._factories.clear()
    monkeypatch.setenv(registry.PLUGINS_VARIABLE, "")


def format_overrides(overrides):
    return [f"--set={override}" for override in overrides]


def test_the_documented_example_trains_captions_and_runs_its_study(cli, meteor, monkeypatch):
    for module in ("cagnet_analysis.ablate", "cagnet.training.loop"):
        monkeypatch.setattr(f"{module}.Meteor", lambda: nullcontext(meteor))
    data = write_shapes(Path("my-regions"), splits={"train": [0, 1, 2, 3], "test": [5, 6, 7]})
    Path("photo.jpg").write_bytes((data / "images" / "0.png").read_bytes())
    train(load_tiny_recipe("training.steps=2"), [data], Path("tiny"), cpu=True)
    commands = re.search(r"```sh\n(.*?)```", DOCUMENT, re.S)[1].splitlines()
    train_command, caption_command, ablate_command, export_command = (
        shlex.split(line)[1:] for line in commands
    )

    assert cli(*train_command, "--weights=tiny", "--cpu", *format_overrides(TINY_DECODER))[0] == 0
    status, output = cli(*caption_command, "--all", "--json=-", "--device=cpu")
    assert status == 0 and json.loads(output.out)["variant"] == "Gated" and json.loads(output.out)["regions"]
    captioner = Captioner.load("runs/gated", "cpu")
    assert captioner.model().decoder.stages[0].fusion.custom.gate.weight.shape == (1, 32)
    assert captioner.explain("photo.jpg", (5, 5, 40, 40)).words

    ablate_command += ["--cpu", *format_overrides(TINY_DECODER + TINY_DETECTOR)]
    assert cli(*ablate_command)[1].err.count("Recorded") == 4
    Path("gated.toml").write_text(Path("gated.toml").read_text() + "dropout = 0.5\n")
    assert "other settings than gated.toml has now" in cli(*ablate_command)[0]

    unload_plugins(monkeypatch)
    for name in ("gated.py", "gated.toml", "my-study.toml"):
        Path(name).unlink()
    monkeypatch.setattr("cagnet_analysis.matplotlib_renderer.render_chart", lambda *_: b"figure")
    assert cli(*export_command)[0] == 0
    for measure in ("mAP", "word_loss_truth", "CIDEr_truth"):
        table = pd.read_csv(f"figures/studies/my-study-{measure}.csv")
        assert table[["Row", "Verdict", "Seeds"]].to_numpy().tolist() == [
            ["Adaptive", "baseline", 2],
            ["Gated", TOO_LITTLE_DATA, 2],
        ]


class ElmanCell(nn.Module):
    def __init__(self, cue_count, width):
        super().__init__()
        self.linear = nn.Linear(2 * width, width)
        nn.init.zeros_(self.linear.bias)

    def forward(self, inputs, state):
        hidden, memory = state
        hidden = self.linear(torch.cat([inputs, hidden], dim=-1)).tanh()
        return hidden, (hidden, memory)


class SumAggregation(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.linear = nn.Linear(width, width)
        nn.init.zeros_(self.linear.bias)

    def forward(self, local, neighbours, valid_mask):
        return self.linear((neighbours * valid_mask[..., None]).sum(dim=1)) - local


@pytest.mark.parametrize(
    ("kind", "key", "component"),
    [("cell", "decoder.cell", ElmanCell), ("aggregation", "decoder.context.aggregation", SumAggregation)],
)
def test_a_registered_component_is_trained_and_its_weights_import_nothing(
    shapes, monkeypatch, kind, key, component
):
    cagnet.register(kind, "custom")(component)
    train(load_tiny_recipe(f"{key}=custom", "training.steps=2"), [shapes], Path("run"), cpu=True)
    captioner = Captioner.load("run", "cpu")
    modules = [module for module in captioner.model().decoder.modules() if isinstance(module, component)]
    assert modules and all(module.linear.bias.any() for module in modules)
    assert len(captioner.caption(shapes / "images" / "0.png", threshold=0))

    unload_plugins(monkeypatch)
    monkeypatch.syspath_prepend(Path.cwd())
    for directory in (".", "run", "run/weights"):
        Path(directory, "custom.py").write_text("open('imported', 'w').close()")
    with pytest.raises(CagnetError, match=f"no {kind} 'custom'.*--plugin FILE"):
        Captioner.load("run", "cpu").caption(shapes / "images" / "0.png")
    assert "custom" not in sys.modules and not Path("imported").exists()


def test_invalid_registrations_and_plugin_paths_are_refused(cli):
    with pytest.raises(CagnetError, match="built-in fusion"):
        cagnet.register("fusion", "sum")
    with pytest.raises(CagnetError, match="kind must be"):
        cagnet.register("backbone", "custom")
    assert "no plugin file" in cli("--plugin", "missing.py", "export", "--out", "figures")[0]


@pytest.mark.parametrize(
    ("old", "new", "expected_message"),
    [
        ("", "", "no fusion 'gated'"),
        ('baseline = "Adaptive"', 'baseline = "Sum"', "baseline 'Sum' must be"),
        ('label = "Gated"', 'label = "Adaptive"', "two rows have"),
        ("seeds = 2", "seeds = 0", "seeds: Input should be greater"),
        ("seeds = 2", "sedes = 2", "unknown key sedes"),
        ("seeds = 2", 'measures = ["BLEU"]', "no measure BLEU"),
        ("seeds = 2", "protocol = 3", "protocol must be a table"),
        ("seeds = 2", "protocol.decoder_changes = ['decoder.fusion=sum']", "have equal settings"),
        ("gated.toml", "missing.toml", "no recipe file"),
        ("gated.toml", "l.toml", "name of a built-in recipe"),
        ("gated.toml", "detector", "training.start"),
    ],
)
def test_an_invalid_study_is_refused_before_anything_is_written(
    cli, tmp_path, monkeypatch, old, new, expected_message
):
    Path("l.toml").write_text('base = "l+g"')
    Path("my-study.toml").write_text(Path("my-study.toml").read_text().replace(old, new))
    monkeypatch.chdir(tmp_path.parent)  # recipe files are relative to the study file
    message, _ = cli("ablate", tmp_path / "my-study.toml", "--data", tmp_path, "--out", tmp_path / "studies")
    assert expected_message in message and not (tmp_path / "studies").exists()
