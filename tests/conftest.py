import shutil

import pytest
from hypothesis import settings

from cagnet import CagnetError, Captioner
from cagnet.evaluation.meteor import Meteor
from cagnet.language.tagging import require_nltk_data
from support import skip_or_fail, write_shapes

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CAGNET_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def captioner():
    return Captioner.load(device="cpu")


@pytest.fixture(scope="session")
def shapes(tmp_path_factory):
    return write_shapes(tmp_path_factory.mktemp("data") / "shapes")


@pytest.fixture(scope="session")
def meteor():
    if not shutil.which("java"):
        skip_or_fail("Java")
    with Meteor() as process:
        yield process


@pytest.fixture(scope="session")
def nltk_data():
    try:
        require_nltk_data()
    except CagnetError:
        skip_or_fail("NLTK's data")


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        skip_or_fail("Chromium")
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu"])


@pytest.fixture
def cli(monkeypatch, capsys):
    """Run the command line in this process: its exit status or message, and what it printed."""
    from cagnet_app.cli.main import main

    def run_cli(*arguments):
        monkeypatch.setattr("sys.argv", ["cagnet", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            main()
        return exit_info.value.code or 0, capsys.readouterr()

    return run_cli
