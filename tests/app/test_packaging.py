import ast
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import zipfile
from pathlib import Path

import pytest
from gradio_client import Client, handle_file
from playwright.sync_api import expect

from cagnet_analysis.explorer.frame import PAGES
from support import EXAMPLES, find_free_port, run_server

ROOT = Path(__file__).parents[2]


def create_bare_environment(directory, *, missing_packages=(), **variables):
    """An environment for `python -S`, which skips the hook that makes an editable install importable."""
    (absent := directory / "absent").mkdir()
    for name in missing_packages:
        (absent / f"{name}.py").write_text("raise ImportError")
    paths = os.pathsep.join(map(str, [absent, directory / "site", sysconfig.get_path("purelib")]))
    return os.environ | {"PYTHONPATH": paths} | {name: str(value) for name, value in variables.items()}


def request_first_caption(address):
    response = Client(address, verbose=False).predict(handle_file(EXAMPLES / "cat.jpg"), api_name="/caption")
    return response["regions"][0]["caption"]


def assert_pages_render(browser, address):
    page = browser.new_page()
    for name in PAGES:
        page.goto(f"{address}/?page={name}")
        expect(page.get_by_role("heading", name=name, exact=True)).to_be_visible()
        expect(page.locator(".js-plotly-plot, [data-testid=stDataFrame]").first).to_be_visible()
        expect(page.get_by_test_id("stException")).to_have_count(0)
    page.close()


def test_a_space_runs_without_the_package_or_training_libraries(cli, tmp_path):
    status, printed = cli("space", tmp_path / "space")
    assert status == 0 and "hf upload" in printed.out and "other files" in cli("space", tmp_path / "space")[0]
    requirements = (tmp_path / "space" / "requirements.txt").read_text()
    assert "torch>=2.11,<2.12" in requirements and "nltk" not in requirements
    port, unused_packages = find_free_port(), ("accelerate", "nltk", "pycocoevalcap", "scipy", "streamlit")
    environment = create_bare_environment(tmp_path, missing_packages=unused_packages, GRADIO_SERVER_PORT=port)
    with run_server(
        [sys.executable, "-S", "app.py"], port, cwd=tmp_path / "space", env=environment
    ) as address:
        assert "cat" in request_first_caption(address)


def test_the_explorers_space_runs_without_torch(cli, browser, tmp_path):
    assert cli("space", "--explorer", tmp_path / "space")[0] == 0
    assert "sdk: docker" in (tmp_path / "space" / "README.md").read_text()
    port, unused_packages = find_free_port(), ("gradio", "pycocoevalcap", "timm", "torch", "typer")
    environment = create_bare_environment(
        tmp_path, missing_packages=unused_packages, PORT=port, ADDRESS="127.0.0.1"
    )
    with run_server(
        [sys.executable, "-S", "app.py"], port, cwd=tmp_path / "space", env=environment
    ) as address:
        assert_pages_render(browser, address)


def test_the_wheel_holds_every_file_and_its_commands_work_outside_the_checkout(browser, tmp_path):
    source = shutil.copytree(
        ROOT, tmp_path / "source", ignore=shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build")
    )
    expected = {
        f"{name}/{path.relative_to(source / directory).as_posix()}"
        for name, directory in tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"][
            "package-dir"
        ].items()
        for path in (source / directory).rglob("*.*")
        if path.is_file()
    }
    pip = [sys.executable, "-m", "pip", "-q"]
    subprocess.run([*pip, "wheel", "--no-deps", "-w", tmp_path, source], check=True)
    wheel = next(tmp_path.glob("*.whl"))
    assert "cagnet_weights/decoder-CAG-Net.safetensors" in expected and expected <= set(
        zipfile.ZipFile(wheel).namelist()
    )

    subprocess.run([*pip, "install", "--no-deps", "--target", tmp_path / "site", wheel], check=True)
    cagnet, options = (
        [sys.executable, "-S", tmp_path / "site/bin/cagnet"],
        {"cwd": tmp_path, "env": create_bare_environment(tmp_path)},
    )
    assert " cat" in subprocess.check_output([*cagnet, "caption", EXAMPLES / "cat.jpg"], text=True, **options)
    with run_server(
        [*cagnet, "app", "--no-browser", "--port", str(port := find_free_port())], port, **options
    ) as address:
        assert "cat" in request_first_caption(address)
    with run_server(
        [*cagnet, "explore", "--no-browser", "--port", str(port := find_free_port())], port, **options
    ) as address:
        assert_pages_render(browser, address)


@pytest.mark.parametrize(
    ("directory", "forbidden"),
    [
        ("model", {"cagnet_analysis", "cagnet_app", "gradio", "streamlit", "typer"}),
        ("analysis", {"cagnet_app", "gradio"}),
    ],
)
def test_imports_point_one_way(directory, forbidden):
    imported = set()
    for path in (ROOT / directory).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import | ast.ImportFrom):
                imported |= {getattr(node, "module", name.name).split(".")[0] for name in node.names}
    assert "cagnet" in imported and not imported & forbidden


def test_the_workbench_uses_no_internals_of_the_model():
    sources = "".join(path.read_text("utf-8") for path in (ROOT / "app/cagnet_app/workbench").glob("*.py"))
    assert "captioner.explain(" in sources
    assert not re.search(
        r"captioner\.(model|backbone)\b|cagnet\.(network|runtime|search|inference\.(?!selection))", sources
    )


@pytest.mark.parametrize("options", [[], ["--explorer"]])
def test_a_space_refuses_a_directory_with_hidden_files(cli, tmp_path, options):
    (tmp_path / ".env").write_text("TOKEN=example")
    status, printed = cli("space", tmp_path, *options)
    assert ".env" in status and not printed.out and list(tmp_path.iterdir()) == [tmp_path / ".env"]


def test_a_space_states_the_terms_and_how_to_create_it(cli, tmp_path):
    printed = cli("space", tmp_path / "workbench")[1].out
    assert "hf repos create YOUR_NAME/cagnet --type space --sdk gradio --flavor zero-a10g" in printed
    readme = (tmp_path / "workbench" / "README.md").read_text()
    assert "**Terms: non-commercial" in readme and "pillow-heif" in readme
    assert "paid account" in cli("space", "--explorer", tmp_path / "explorer")[1].out


LAYERS = (
    "training labelling evaluation search inference storage data network runtime formats language recipes io"
).split()


def test_the_librarys_packages_import_only_lower_layers():
    for rank, layer in enumerate(LAYERS):
        sources = "".join(path.read_text("utf-8") for path in (ROOT / "model/cagnet" / layer).glob("*.py"))
        imported = set(re.findall(r"^from cagnet\.(\w+)", sources, re.MULTILINE))
        assert imported and imported.isdisjoint(LAYERS[:rank]), layer
