"""What several test files share: a synthetic data set, a tiny recipe, and the rule for missing tools."""

import json
import os
import resource
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from importlib.resources import files
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw

from cagnet.language.attributes import build_vocabulary
from cagnet.recipes import load_recipe
from cagnet.settings import LanguageSettings
from cagnet.training.record import RunRecord

EXAMPLES = Path(str(files("cagnet_app"))) / "examples"
TINY = Path(__file__).parent / "tiny.toml"
RELEASED_RECORDS = Path(__file__).parent / "fixtures" / "format1" / "records"
CAGNET = [sys.executable, "-m", "cagnet_app"]
SPECIAL_CHARACTER_TEXT = r"=<b>bold</b> $\frac$ & 100%"
PHRASES = ["a red box", "a blue ball", "a green box on the left", "a black and white dog"]
VOCABULARY = build_vocabulary(dict.fromkeys(PHRASES, 1), LanguageSettings(min_count=1, tagged=False))


def skip_or_fail(requirement):
    """Skip if a tool is missing, except in CI, which must have them all."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {requirement}")


def load_tiny_recipe(*changes):
    return load_recipe(TINY, changes)


def create_random_boxes(*shape):
    start = 60 * torch.rand(*shape, 2)
    return torch.cat([start, start + 2 + 30 * torch.rand(*shape, 2)], dim=-1)


def read_log(run):
    return [json.loads(line) for line in (run / "log.jsonl").read_text().splitlines()]


def format_log_lines(steps, loss=None):
    entries = (
        {"step": step, "seconds": step / 2, "loss": 1 / step if loss is None else loss} for step in steps
    )
    return "".join(json.dumps(entry) + "\n" for entry in entries)


def write_run(directory, *changes, steps=4, loss=None):
    """A run of four steps, of which some have been logged."""
    directory.mkdir(parents=True, exist_ok=True)
    record = RunRecord(recipe=load_recipe("l", ["training.steps=4", *changes]), data=())
    (directory / "run.json").write_text(record.model_dump_json())
    (directory / "log.jsonl").write_text(format_log_lines(range(1, steps + 1), loss))
    return directory


def write_study(directory, sources):
    """A study directory. `sources` maps each run's name to the record of 0.1.0 that it is a copy of."""
    for name, source in sources.items():
        path = shutil.copytree(RELEASED_RECORDS / source, directory / name) / "run.json"
        metadata = json.loads(path.read_text())
        metadata["recipe"]["seed"] = int(name[-1])
        path.write_text(json.dumps(metadata))
    (directory / "study.json").write_text("{}")
    return directory


def write_shapes(directory, photos=8, names=("box", "ball"), splits=None):
    """Photos of a box and a ball in Visual Genome's layout. The last has neither."""
    (directory / "images").mkdir(parents=True)
    random, descriptions = np.random.default_rng(0), []
    for index in range(photos):
        image, regions = Image.new("RGB", (96, 80), "white"), []
        canvas = ImageDraw.Draw(image)
        for side, (name, draw_shape) in enumerate(
            zip(names, (canvas.rectangle, canvas.ellipse), strict=True)
        ):
            if index < photos - 1:
                colour = ("red", "blue", "green")[(index + side) % 3]
                x, y = 48 * ((side + index) % 2) + int(random.integers(10)), int(random.integers(40))
                draw_shape((x, y, x + 36, y + 36), colour)
                regions.append({"x": x, "y": y, "width": 36, "height": 36, "phrase": f"a {colour} {name}"})
        image.save(directory / "images" / f"{index}.png")
        descriptions.append({"id": index, "regions": regions})
    (directory / "region_descriptions.json").write_text(json.dumps(descriptions))
    if splits:
        (directory / "splits.json").write_text(json.dumps(splits))
    return directory


def find_free_port():
    with socket.socket() as client:
        client.bind(("127.0.0.1", 0))
        return client.getsockname()[1]


def create_two_process_command():
    """The command, as `accelerate launch` starts it on several devices."""
    launcher = ["torch.distributed.run", "--nproc-per-node=2", f"--master-port={find_free_port()}"]
    return [sys.executable, "-m", *launcher, "-m", "cagnet_app"]


def create_file_size_limiter(size):
    """For `preexec_fn`: writes fail past this size, as they do on a full disk."""
    return lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))


@contextmanager
def run_server(command, port, **options):
    """Run a server until the block ends, and yield its address."""
    with subprocess.Popen(command, **options) as process:
        try:
            deadline = time.monotonic() + 180
            while not _is_listening(port):
                assert process.poll() is None and time.monotonic() < deadline, "the server did not start"
                time.sleep(0.2)
            yield f"http://127.0.0.1:{port}"
        finally:
            process.kill()


def _is_listening(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0
