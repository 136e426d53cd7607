"""Stage a page as a Hugging Face Space, which installs its requirements but not this package."""

import re
import shlex
import shutil
from collections.abc import Iterable, Mapping
from importlib.metadata import requires, version
from importlib.resources import files
from pathlib import Path

from cagnet.errors import CagnetError
from cagnet.storage.terms import read_terms
from cagnet.storage.weights import Weights

COMMON_REQUIREMENTS = "filelock numpy pillow pillow-heif pydantic tqdm"
WORKBENCH_REQUIREMENTS = (
    f"{COMMON_REQUIREMENTS} huggingface_hub ijson jinja2 openvino safetensors timm torch torchvision"
)
EXPLORER_REQUIREMENTS = f"{COMMON_REQUIREMENTS} ijson matplotlib pandas plotly pyarrow streamlit"
# The newest versions that ZeroGPU supports.
UPPER_BOUNDS = {"torch": ",<2.12", "torchvision": ",<0.27"}
# What a clone of a new Space holds. `hf upload` publishes every other file, hidden ones included.
GIT_FILES = (".git", ".gitattributes")
HEIF_NOTICE = "HEIC photos are decoded by pillow-heif, whose binary wheels are under GPLv2."

README_TEMPLATE = """\
---
title: {title}
emoji: 🔍
colorFrom: blue
colorTo: green
{sdk}
short_description: {description}
---

{text}
"""
WORKBENCH_SCRIPT = '''\
"""Start the workbench. On ZeroGPU the backbone runs on the GPU; the small heads stay on the CPU."""

import os

if os.environ.get("SPACES_ZERO_GPU"):
    import spaces  # before torch

    from cagnet import Captioner

    gpu_captioner = Captioner.load(device="cuda")

    @spaces.GPU(duration=10)
    def encode(photo):
        return gpu_captioner.encode(photo).cpu()
else:
    encode = None

from cagnet_app.workbench.server import serve
from cagnet_app.workbench.systems import load_systems

serve(load_systems([], "cpu", encode))
'''
EXPLORER_SCRIPT = '''\
"""Start the explorer on the project's recorded runs."""

import os

from cagnet_analysis.explorer.server import serve

serve([], port=int(os.environ["PORT"]), address=os.environ["ADDRESS"])
'''
DOCKERFILE = """\
FROM python:3.15-slim
RUN useradd --create-home --uid 1000 user
WORKDIR /home/user/app
COPY requirements.txt .
RUN pip install --no-cache-dir -r requirements.txt
COPY --chown=user . .
USER user
ENV ADDRESS=0.0.0.0 PORT=7860
EXPOSE 7860
CMD ["python", "app.py"]
"""


def write_workbench(output_directory: Path, weights: str | None = None) -> str:
    """Write the Space and return the instructions for publishing it."""
    weights_directory = Weights.open(weights).directory
    weight_files = [
        path
        for pattern in ("*.json", "*.safetensors", "README.md")
        for path in weights_directory.glob(pattern)
    ]
    readme = README_TEMPLATE.format(
        title="cagnet",
        sdk=f'sdk: gradio\nsdk_version: {version("gradio")}\npython_version: "3.12"\napp_file: app.py',
        description="Caption the regions of a photo, and see why",
        text="\n\n".join(["The cagnet workbench.", *read_terms([weights_directory]), HEIF_NOTICE]),
    )
    texts = {
        "README.md": readme,
        "app.py": WORKBENCH_SCRIPT,
        "requirements.txt": _format_requirements(WORKBENCH_REQUIREMENTS),
    }
    _stage_files(output_directory, "cagnet_app", weight_files, texts)
    commands = _format_commands(output_directory, "cagnet", "--sdk gradio --flavor zero-a10g")
    return f"Publish it on ZeroGPU, which a free account can use, with:\n{commands}"


def write_explorer(output_directory: Path) -> str:
    """Streamlit runs on Spaces only through Docker."""
    readme = README_TEMPLATE.format(
        title="cagnet explorer",
        sdk="sdk: docker\napp_port: 7860",
        description="Training curves and ablations of dense captioners",
        text="The cagnet explorer, on the project's recorded runs.",
    )
    texts = {"README.md": readme, "app.py": EXPLORER_SCRIPT, "Dockerfile": DOCKERFILE}
    texts["requirements.txt"] = _format_requirements(EXPLORER_REQUIREMENTS)
    vocabulary = Path(str(files("cagnet_weights") / "vocabulary.json"))
    _stage_files(output_directory, "cagnet_analysis", [vocabulary], texts)
    commands = _format_commands(output_directory, "cagnet-explorer", "--sdk docker")
    return f"A Docker Space needs a paid account. Publish it with:\n{commands}"


def _format_requirements(package_names: str) -> str:
    specifiers = {re.split(r"[^\w-]", line)[0].replace("_", "-"): line for line in requires("cagnet") or []}
    return "".join(
        f"{specifiers[name.replace('_', '-')]}{UPPER_BOUNDS.get(name, '')}\n"
        for name in package_names.split()
    )


def _stage_files(
    output_directory: Path, package: str, weight_files: Iterable[Path], texts: Mapping[str, str]
) -> None:
    if existing := sorted(path.name for path in output_directory.glob("*") if path.name not in GIT_FILES):
        raise CagnetError(
            f"{output_directory} holds other files, such as {existing[0]}: give a new directory"
        )
    for package_name in ("cagnet", package):
        shutil.copytree(
            str(files(package_name)),
            output_directory / package_name,
            ignore=shutil.ignore_patterns("__pycache__", "labelling"),
        )
    (weights_directory := output_directory / "cagnet_weights").mkdir()
    (weights_directory / "__init__.py").touch()
    for path in weight_files:
        shutil.copyfile(path, weights_directory / path.name)
    for file_name, text in texts.items():
        (output_directory / file_name).write_text(text, encoding="utf-8")


def _format_commands(output_directory: Path, name: str, create_options: str) -> str:
    return (
        f"  hf repos create YOUR_NAME/{name} --type space {create_options}\n"
        f"  hf upload YOUR_NAME/{name} {shlex.quote(str(output_directory))} . --repo-type space"
    )
