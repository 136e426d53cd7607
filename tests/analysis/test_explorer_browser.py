"""The explorer in Chromium."""

import shutil

import psutil
import pytest
from playwright.sync_api import expect

from support import (
    CAGNET,
    SPECIAL_CHARACTER_TEXT,
    find_free_port,
    format_log_lines,
    run_server,
    write_run,
    write_study,
)

RUN_NAME = SPECIAL_CHARACTER_TEXT.replace("/", "")
CLICK_AND_DELAY_REQUEST = """button => {
    const send = WebSocket.prototype.send;
    WebSocket.prototype.send = function (message) {
        WebSocket.prototype.send = send;
        const copy = message.slice();
        window.sendDelayedRequest = () => send.call(this, copy);
    };
    button.click();
}"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    directory, port = tmp_path_factory.mktemp("runs"), find_free_port()
    with run_server([*CAGNET, "explore", directory, "--port", str(port), "--no-browser"], port) as address:
        yield address, directory


@pytest.fixture
def address(server):
    return server[0]


@pytest.fixture
def directory(server):
    yield server[1]
    for path in server[1].iterdir():
        shutil.rmtree(path)


@pytest.fixture
def page(browser, address):
    with browser.new_page(viewport={"width": 1024, "height": 900}, color_scheme="dark") as page:
        expect.set_options(timeout=90_000)  # the first view imports pandas, pyarrow and Plotly
        urls = []
        page.on("request", lambda request: urls.append(request.url))
        yield page
    assert all(url.removeprefix("blob:").startswith((address, "data:")) for url in urls)


def test_a_page_opened_before_training_follows_new_runs(page, address, directory):
    page.goto(address)
    expect(page.get_by_text("Waiting for a run to start.")).to_be_visible()
    write_run(directory / RUN_NAME, steps=2)
    chart = page.locator(".js-plotly-plot").first
    expect(chart.locator(".legendtext")).to_have_text([RUN_NAME])
    write_run(directory / "second", "decoder.width=8")
    (write_run(directory / "[invalid](x) *run*") / "run.json").write_text("")
    expect(chart.locator(".legendtext")).to_have_text([RUN_NAME, "second"])
    expect(page.get_by_text("[invalid](x) *run*: cannot read run.json")).to_be_visible()


def test_a_download_requested_before_a_refresh_succeeds_with_current_data(page, address, directory):
    run = write_run(directory / "run", steps=2)
    page.goto(address)
    points = page.locator(".js-plotly-plot").first.locator(".point")
    expect(points).to_have_count(2)
    page.get_by_role("button", name="↓ CSV").evaluate(CLICK_AND_DELAY_REQUEST)
    with (run / "log.jsonl").open("a") as file:
        file.write(format_log_lines([3]))
    expect(points).to_have_count(3)
    with page.expect_download() as download:
        page.evaluate("sendDelayedRequest()")
    assert "run,running,3,4" in download.value.path().read_text()


def test_the_page_follows_the_dark_theme_and_keeps_the_verdict_in_view(page, address, directory):
    write_study(directory / "study", {"l-seed0": "l-seed0", "l+g-seed0": "l+g-seed0"})
    page.goto(f"{address}/?page=Ablations")
    # The grid is a canvas, whose accessibility table holds only the columns in view.
    expect(page.locator("canvas").first.locator("td", has_text="too little data")).to_have_count(1)
    expect(page.locator(".stApp")).to_have_css("color-scheme", "dark")
    with page.expect_download() as download:
        page.get_by_role("button", name="PDF").first.click()
    assert download.value.path().read_bytes().startswith(b"%PDF")


def test_the_view_is_in_the_url_and_the_server_is_local_without_torch(page, address, directory):
    page.goto(f"{address}/?runs=deleted-run")
    expect(page.get_by_text("The link names deleted-run")).to_be_visible()
    page.get_by_text("Attributes", exact=True).click()
    page.get_by_label("Find a word").fill("gir")
    page.keyboard.press("Enter")
    page.wait_for_url("**word=gir*")
    page.goto(page.url)
    expect(page.get_by_label("Find a word")).to_have_value("gir")
    (process,) = (child for child in psutil.Process().children() if "explore" in child.cmdline())
    assert {c.laddr.ip for c in process.net_connections() if c.status == "LISTEN"} == {"127.0.0.1"}
    assert not any("libtorch" in mapping.path for mapping in process.memory_maps())
