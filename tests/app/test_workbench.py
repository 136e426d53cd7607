"""The page, driven in Chromium against a real server."""

import csv
import io
import json
import re
from zipfile import ZipFile

import pytest
from PIL import Image
from playwright.sync_api import expect

from support import CAGNET, EXAMPLES, find_free_port, run_server

CAT, COFFEE = EXAMPLES / "cat.jpg", EXAMPLES / "coffee.jpg"
TAB_NAMES = ("Context graph", "Names", "Fusion", "What if", "Compare")
PHONE_OPTIONS = {"viewport": {"width": 390, "height": 760}, "has_touch": True}
REQUEST_URL = re.compile("/queue/join")
DISPATCH_FILE_SCRIPT = """(element, [type, bytes]) => {
    const data = new DataTransfer();
    data.items.add(new File([new Uint8Array(bytes)], "photo"));
    const options = { bubbles: true, dataTransfer: data, clipboardData: data };
    element.dispatchEvent(type === "drop" ? new DragEvent(type, options) : new ClipboardEvent(type, options));
}"""
MOCK_WEBCAM_SCRIPT = """() => { navigator.mediaDevices.getUserMedia = async () => {
    const canvas = Object.assign(document.createElement("canvas"), { width: 640, height: 480 });
    setInterval(() => canvas.getContext("2d").fillRect(0, 0, 640, 480), 50);
    return canvas.captureStream();
} }"""
# For each visible text, its colour and the composite of the backgrounds behind it.
LIST_TEXT_COLOURS_SCRIPT = """() => {
    const context = new OffscreenCanvas(1, 1).getContext("2d", { willReadFrequently: true });
    const paint = (colour) => {
        context.fillStyle = colour;
        context.fillRect(0, 0, 1, 1);
        return [...context.getImageData(0, 0, 1, 1).data].slice(0, 3);
    };
    const paintBackground = (node) =>
        node ? paintBackground(node.parentElement) && paint(getComputedStyle(node).backgroundColor)
             : paint("white");
    const hasText = (node) => [...node.childNodes].some((child) => child.nodeType === 3 && child.data.trim());
    return [...document.querySelectorAll("#workbench *, #terms *")]
        .filter((node) => hasText(node) && node.checkVisibility())
        .map((node) => [node.textContent, paintBackground(node), paint(getComputedStyle(node).color)]);
}"""


@pytest.fixture(scope="module")
def address():
    port = find_free_port()
    with run_server([*CAGNET, "app", "--port", str(port), "--no-browser", "--device", "cpu"], port) as url:
        yield url


@pytest.fixture
def open_page(browser, address):
    pages, errors = [], []

    def create_page(**options):
        pages.append(page := browser.new_page(**{"viewport": {"width": 1300, "height": 1500}} | options))
        page.on("pageerror", lambda error: errors.append(error))
        page.goto(address)
        wait_until_idle(page)
        return page

    yield create_page
    for page in pages:
        page.close()
    assert not errors


@pytest.fixture
def page(open_page):
    return open_page()


def wait_until_idle(page):
    expect(page.locator("#workbench:not(.uploading)")).to_have_attribute("aria-busy", "false")


def get_captions(page):
    return page.locator(".regions .text")


def get_rows(page):
    return page.locator(".regions button")


def get_control(page, name):
    return page.locator(f"[name='{name}']")


def open_tab(page, name):
    page.get_by_role("tab", name=name).click()


def open_settings(page):
    page.get_by_text("Settings", exact=True).click()


def submit_text(page, name, text):
    get_control(page, name).fill(text)
    get_control(page, name).press("Enter")
    wait_until_idle(page)


def upload_file(page, path):
    page.locator("#upload input[type=file]").set_input_files(path)


def download_file(page, label):
    with page.expect_download() as download:
        page.get_by_role("button", name=f"↓ {label}").click()
    return download.value.path()


def expect_selection(page, number):
    wait_until_idle(page)
    expect(page.locator(".selected-caption .number")).to_have_text(str(number))
    expect(page.locator(".regions .selected .number")).to_have_text(str(number))


def get_photo_point(page, x_fraction, y_fraction):
    frame = page.locator("[data-drawable]").bounding_box()
    return {"x": frame["x"] + x_fraction * frame["width"], "y": frame["y"] + y_fraction * frame["height"]}


def draw_box(page):
    page.mouse.move(**get_photo_point(page, 0.67, 0.82))
    page.mouse.down()
    page.mouse.move(**get_photo_point(page, 0.53, 0.57), steps=4)
    page.mouse.up()
    wait_until_idle(page)


def hover_row(page, index):
    get_rows(page).nth(index).hover()
    page.wait_for_timeout(250)  # longer than HOVER_DELAY_MS


def compute_contrast_ratio(*colours):
    def compute_luminance(colour):
        linear = [v / 255 / 12.92 if v <= 10 else ((v / 255 + 0.055) / 1.055) ** 2.4 for v in colour]
        return 0.2126 * linear[0] + 0.7152 * linear[1] + 0.0722 * linear[2]

    darker, lighter = sorted(map(compute_luminance, colours))
    return (lighter + 0.05) / (darker + 0.05)


def test_uploads_are_oriented_and_an_unreadable_one_loses_nothing(page, captioner, tmp_path):
    expect(page.locator("#terms")).to_contain_text("Terms: non-commercial")
    (tmp_path / "notes.jpg").write_text("no photo")
    upload_file(page, tmp_path / "notes.jpg")
    expect(page.get_by_role("alert")).to_contain_text(re.compile("^notes.jpg: not a readable photo"))
    expect(get_captions(page)).to_have_text(captioner.caption(COFFEE).captions)

    exif = Image.Exif()
    exif[274] = 6
    Image.open(CAT).rotate(90, expand=True).save(tmp_path / "rotated.png", exif=exif)
    upload_file(page, tmp_path / "rotated.png")
    expect(get_captions(page)).to_have_text(captioner.caption(CAT).captions)
    expect(page.locator("[data-drawable]")).to_have_attribute("data-width", "451")
    expect(page.get_by_role("alert")).to_be_hidden()


def test_drop_paste_and_webcam_load_a_photo_without_a_suffix_or_media_type(page):
    photo = page.locator("[data-drawable]")
    for event_type, image_format, width in (("drop", "HEIF", 160), ("paste", "JPEG", 180)):
        Image.open(CAT).resize((width, 120)).save(buffer := io.BytesIO(), image_format)
        photo.evaluate(DISPATCH_FILE_SCRIPT, [event_type, list(buffer.getvalue())])
        expect(photo).to_have_attribute("data-width", str(width))
    page.evaluate(MOCK_WEBCAM_SCRIPT)
    page.get_by_role("button", name="Webcam").click()
    expect(page.locator("video")).to_have_js_property("videoWidth", 640)
    assert page.locator("video").bounding_box()["width"] >= 640
    page.get_by_role("button", name="Take the photo").click()
    expect(photo).to_have_attribute("data-width", "640")


def test_one_selection_drives_every_panel(page, captioner):
    regions = captioner.caption(COFFEE)
    page.locator("[data-drawable] .label:not(.badge)").nth(2).hover()
    expect_selection(page, 3)
    expect(page.locator("[data-drawable] .box.selected")).to_have_css("border-style", "dashed")
    get_rows(page).first.click()
    page.keyboard.press("ArrowDown")
    expect_selection(page, 2)
    expect(page.locator("[data-drawable] .box.selected")).to_have_css("border-style", "solid")
    expect(page.locator(".variant-captions p").last).to_have_text(regions.captions[1])

    expected = captioner.explain(COFFEE, regions.boxes[1])
    weights = [f"{neighbour.weight:.3f}" for neighbour in expected.neighbours]
    expect(page.locator(".neighbours .weight")).to_have_text(weights)
    expect(page.locator(".graph .edge:visible")).to_have_count(4)
    page.get_by_label("Draw all neighbours").check()
    expect(page.locator(".graph .edge:visible")).to_have_count(len(weights))
    expect(page.locator(".words tbody th")).to_have_text([word.text for word in expected.words])
    expect(page.locator(".integrator .value")).to_have_count(8)
    expect(page.locator(".chips")).to_have_count(len(expected.attributes))
    expect(page.locator(".chosen-name")).to_have_text(expected.label)
    name, probability = next(iter(expected.names.items()))
    expect(page.locator(".names tbody tr").first).to_have_text(f"{name} {probability:.0%}")


def test_a_stale_response_is_discarded_and_a_failed_request_is_undone(page, captioner):
    routes, initial_captions = [], get_captions(page).all_inner_texts()
    page.route(REQUEST_URL, lambda route: routes.append(route))

    def wait_for_request_count(count):
        for _ in range(600):
            if len(routes) >= count:
                break
            page.wait_for_timeout(50)
        assert len(routes) == count

    page.get_by_label("Example: photographer").click()
    page.get_by_label("Example: cat").click()
    get_rows(page).nth(1).click()  # a region of the previous photo
    wait_for_request_count(1)
    routes[0].continue_()
    wait_for_request_count(2)
    assert get_captions(page).all_inner_texts() == initial_captions
    routes[1].continue_()
    cat_captions = captioner.caption(CAT).captions
    expect(get_captions(page)).to_have_text(cat_captions)
    assert page.locator(".variant-captions p").last.inner_text().strip() in cat_captions
    expect(page.locator(".pin-status")).to_be_hidden()

    page.get_by_label("Example: coffee").click()
    wait_for_request_count(3)
    routes[2].fulfill(status=503, json={"detail": "Queue is full."})
    expect(page.locator(".error-message")).to_contain_text("The request failed")
    page.unroute(REQUEST_URL)
    page.get_by_label("Example: coffee").click()
    expect(get_captions(page)).to_have_text(initial_captions)


def test_an_intervention_applies_to_one_region_only(page, captioner):
    regions = captioner.caption(COFFEE)
    slider, checkboxes = (
        get_control(page, f"intervention.{name}") for name in ("coefficients.refined.local", "dropped")
    )
    open_tab(page, "What if")
    get_rows(page).nth(1).click()
    expect_selection(page, 2)
    trained_value = slider.input_value()
    slider.fill("-1")
    expected = captioner.explain(COFFEE, regions.boxes[1], coefficients={"refined": {"local": -1}})
    assert expected.caption != regions.captions[1]
    expect(page.locator(".outcome .changed")).to_have_text(expected.caption)
    get_rows(page).nth(1).click()
    expect_selection(page, 2)
    expect(page.locator(".outcome .changed")).to_have_text(expected.caption)

    get_rows(page).nth(2).click()
    expect_selection(page, 3)
    expect(slider).to_have_value(trained_value)
    get_control(page, "intervention.neighbours").fill("3")
    expect(checkboxes).to_have_count(3)
    dropped_id = int(checkboxes.first.get_attribute("value"))
    checkboxes.first.uncheck()
    expected = captioner.explain(COFFEE, regions.boxes[2], neighbours=3, dropped=[dropped_id])
    expect(page.locator(".new-weight")).to_have_text(["–", *(f"{n.weight:.3f}" for n in expected.neighbours)])
    expect(page.locator(".outcome .changed")).to_have_text(expected.caption)
    differences = [100 * (change.after - change.before) for change in expected.word_changes]
    assert list(map(float, page.locator(".difference").all_inner_texts())) == pytest.approx(
        differences, abs=0.02
    )

    page.get_by_role("button", name="Reset", exact=True).click()
    expect(page.locator(".outcome .changed")).to_have_text("Move a control below.")
    slider.fill("0")
    checkboxes.first.uncheck()
    page.get_by_label("Example: cat").click()
    wait_until_idle(page)
    expect(slider).to_have_value(trained_value)
    expect(page.locator(".neighbour-grid input:not(:checked)")).to_have_count(0)
    open_settings(page)
    page.get_by_label("Model", exact=True).select_option("L")
    expect(page.locator(".what-if")).to_contain_text("L has no fusion coefficients")


def test_a_drawn_box_stays_pinned_and_is_restored_with_its_photo(page):
    draw_box(page)
    expect(get_rows(page).last).to_contain_text("drawn")
    number = get_rows(page).count()
    hover_row(page, 0)
    expect_selection(page, number)
    open_tab(page, "Compare")
    page.get_by_label("MHRN", exact=True).check()
    expect(page.locator(".overlay b").last).to_have_text("MHRN")
    hover_row(page, 1)
    expect_selection(page, number)
    page.get_by_label("Example: cat").click()
    expect(page.locator(".regions")).not_to_contain_text("drawn")
    page.get_by_label("Example: coffee").click()
    expect(get_rows(page).last).to_contain_text("drawn")


def test_find_reports_the_fit_with_or_without_an_article(page):
    result = page.locator("[data-panel=search_result]")
    submit_text(page, "query", "a xyzzy")
    expect(result).to_contain_text("does not know 'xyzzy'")
    for query in ("dog", "a dog"):
        submit_text(page, "query", query)
        expect(result).to_contain_text(f"No region of this photo fits “{query}”")
    for query in ("table", "a spoon"):
        submit_text(page, "query", query)
        expect(result).to_contain_text(re.compile(r"with a score of \d+%"))
        expect(page.locator(".selected-caption b")).to_have_text(result.locator("b").inner_text())


def test_a_list_of_names_restricts_the_labels(page, captioner):
    expected = captioner.caption(COFFEE, names=["spoon", "fork"]).captions
    assert expected != captioner.caption(COFFEE).captions
    open_tab(page, "Names")
    submit_text(page, "settings.names", "spoon, fork")
    expect(get_captions(page)).to_have_text(expected)
    submit_text(page, "settings.names", "<i>xyzzy</i>")
    expect(page.get_by_role("alert")).to_contain_text("do not know the name '<i>xyzzy</i>'")
    expect(get_captions(page)).to_have_text(expected)


def test_settings_apply_and_the_list_scrolls_to_the_selection(page):
    page.get_by_label("Example: room").click()  # it has enough regions to scroll
    expect(get_captions(page).filter(has_text="espresso")).to_have_count(0)
    open_settings(page)
    get_control(page, "settings.threshold").fill("0")
    expect(get_rows(page).nth(11)).to_be_attached()
    submit_text(page, "actions.typed_box", "170, 15, 410, 305")
    expect(get_rows(page).last).to_contain_text("drawn")
    expect(get_rows(page).last).to_be_in_viewport(ratio=0.9)
    get_control(page, "settings.top").fill("2")
    expect(get_rows(page)).to_have_count(3)
    expect_selection(page, 3)
    get_control(page, "settings.threshold").fill("1")
    page.get_by_role("button", name="Remove my boxes").click()
    expect(page.locator(".regions")).to_contain_text("Nothing scored above the threshold")
    expect(page.locator("#what-if-tab")).to_contain_text("This photo has no regions")


def test_downloads_mark_drawn_boxes_and_have_the_documented_size(page, tmp_path):
    Image.open(COFFEE).resize((4032, 3024)).save(tmp_path / "large.jpg")
    upload_file(page, tmp_path / "large.jpg")
    expect(page.locator("[data-drawable]")).to_have_attribute("data-width", "4032")
    draw_box(page)
    captions = get_captions(page).all_inner_texts()
    json_regions = json.loads(download_file(page, "JSON").read_text())["regions"]
    csv_regions = list(csv.DictReader(download_file(page, "CSV").read_text("utf-8-sig").splitlines()))
    for regions in (json_regions, csv_regions):
        assert [region["caption"] for region in regions] == captions
        assert (regions[0]["source"], regions[-1]["source"]) == ("detected", "drawn")
        assert float(regions[0]["score"]) > 0 and regions[-1]["score"] in (None, "")
    assert Image.open(download_file(page, "Picture")).size == (1400, 1050)
    annotations = json.loads(ZipFile(download_file(page, "COCO")).read("annotations.json"))["annotations"]
    assert [annotation["caption"] for annotation in annotations] == captions
    assert (
        "score" in annotations[0] and "score" not in annotations[-1] and annotations[-1]["source"] == "drawn"
    )
    assert ZipFile(download_file(page, "YOLO")).namelist() == ["classes.txt", "data.yaml", "labels/large.txt"]
    assert ZipFile(download_file(page, "Label Studio")).namelist() == ["tasks.config.xml", "tasks.json"]
    assert captions[-1].encode() in ZipFile(download_file(page, "XMP")).read("large.jpg.xmp")


def test_compare_captions_the_same_boxes_with_each_model(page, captioner):
    open_tab(page, "Compare")
    expect(page.locator(".overlay b")).to_have_text(["L", "L+G", "L+G+N", "CAG-Net"])
    expected = captioner.caption(COFFEE, variant="L", boxes=captioner.caption(COFFEE).boxes).captions
    expect(page.locator(".compare [data-label=L]")).to_have_text(expected)
    disagreements = page.locator(".compare td:last-child")
    expected = sorted(disagreements.all_inner_texts(), key=lambda text: -int(text[:-1]))
    page.get_by_label("disagreement").check()
    expect(disagreements).to_have_text(expected)
    page.get_by_label("L+G", exact=True).uncheck()
    expect(page.locator(".overlay .photo")).to_have_count(3)


def test_a_phone_can_tap_and_draw_without_affecting_another_visitor(page, open_page):
    initial_captions, phone = get_captions(page).all_inner_texts(), open_page(**PHONE_OPTIONS)
    phone.locator("[data-drawable] .badge").first.tap()
    expect(phone.locator(".selected-caption b")).to_have_text(initial_captions[0])
    expect(phone.locator(".selected-caption")).to_be_in_viewport()
    devtools = phone.context.new_cdp_session(phone)
    for step in range(7):
        point = get_photo_point(phone, 0.4 + 0.02 * step, 0.9 - 0.13 * step)
        touch = {"type": "touchMove" if step else "touchStart", "touchPoints": [point]}
        devtools.send("Input.dispatchTouchEvent", touch)
    devtools.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
    expect(get_rows(phone).last).to_contain_text("drawn")
    get_rows(page).last.click()
    expect_selection(page, len(initial_captions))
    expect(get_captions(page)).to_have_text(initial_captions)


@pytest.mark.parametrize("color_scheme", ["light", "dark"])
def test_every_tab_fits_a_phone_and_has_readable_text(open_page, color_scheme):
    phone = open_page(**PHONE_OPTIONS, color_scheme=color_scheme)
    open_settings(phone)
    get_rows(phone).first.click()
    for name in TAB_NAMES:
        open_tab(phone, name)
        right_edges = phone.locator("#workbench :is(td, button, input, .photo, .card):visible").evaluate_all(
            "(nodes) => nodes.map((node) => node.getBoundingClientRect().right)"
        )
        assert max(right_edges) <= 390, name
        for text, background, colour in phone.evaluate(LIST_TEXT_COLOURS_SCRIPT):
            assert compute_contrast_ratio(background, colour) >= 4.5, text
        assert not re.search(r"-0\.0+\b|<end>|<unknown>|\xa00%", phone.get_by_role("tabpanel").inner_text())
