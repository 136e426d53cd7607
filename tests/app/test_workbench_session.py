"""The server's side of the page, without a browser."""

from collections import Counter
from dataclasses import replace

import pytest

from cagnet import Captioner
from cagnet.language.taxonomy import Taxonomy
from cagnet_app.workbench.panels import render_state_panels
from cagnet_app.workbench.photos import PhotoLoader
from cagnet_app.workbench.rendering import format_number, format_percent, render_template
from cagnet_app.workbench.session import Session
from cagnet_app.workbench.state import MAX_ADDED_BOXES, PageState, RenderRequest
from cagnet_app.workbench.systems import System
from cagnet_app.workbench.view import View

STATE = {
    "photo": {"kind": "example", "location": "coffee"},
    "settings": {"system": "CAG-Net", "compared": ["L"]},
    "added_boxes": [{"box": [320, 230, 400, 330], "source": "drawn"}],
}


@pytest.fixture(scope="module")
def photo_loader(captioner):
    def exceed_quota(photo):
        raise RuntimeError("start-up must not call the GPU encoder")

    return PhotoLoader(
        {
            name: System(name, name, captioner, captioner.load_taxonomy(), exceed_quota)
            for name in ("CAG-Net", "L")
        }
    )


@pytest.fixture
def session(photo_loader):
    return Session(photo_loader.systems, photo_loader)


@pytest.fixture(scope="module")
def view(photo_loader):
    return View(photo_loader.examples["coffee"], photo_loader.systems, PageState(**STATE).settings)


def send_state(session, **changes):
    return session.handle_request(RenderRequest(revision=1, state=STATE | changes))


def test_each_box_is_captioned_once_by_each_system(session, monkeypatch):
    counts, caption = Counter(), Captioner.caption

    def count_captions(*arguments, **options):
        regions = caption(*arguments, **options)
        counts[regions.variant] += len(regions)
        return regions

    monkeypatch.setattr(Captioner, "caption", count_captions)
    boxes = send_state(session)["boxes"]
    send_state(session, selected_box=boxes[-1], intervention={"neighbours": 2}, sort_key="disagreement")
    assert counts == {"CAG-Net": len(boxes), "L": len(boxes)}
    send_state(session, added_boxes=[{"box": [10, 10, 90, 90], "source": "drawn"}])
    assert counts == {"CAG-Net": len(boxes) + 1, "L": len(boxes) + 1}


def test_a_response_does_not_depend_on_earlier_requests(session):
    expected = send_state(session.copy())
    send_state(session, photo={"kind": "example", "location": "cat"}, query="cat")
    send_state(session, selected_box=expected["state"]["selected_box"], intervention={"neighbours": 1})
    actual = send_state(session)
    for response in (expected, actual):
        del response["panels"]["compare_overlays"]  # holds measured times
    assert actual == expected


def test_a_box_over_the_limit_is_refused_and_none_is_dropped(session):
    added_boxes = [{"box": [index, 0, 100, 100], "source": "drawn"} for index in range(MAX_ADDED_BOXES)]
    response = send_state(session, added_boxes=added_boxes, actions={"typed_box": "5, 5, 50, 50"})
    assert f"at most {MAX_ADDED_BOXES}" in response["error"]


@pytest.mark.parametrize(
    ("changes", "expected", "unexpected"),
    [
        (
            {"candidates": "regions", "similarity": "learned"},
            ["other regions", "relative position"],
            "proposal",
        ),
        ({"candidates": "proposals", "similarity": "dot"}, ["proposals", "looks like"], "learned"),
        ({"selection": "random", "aggregation": "max"}, ["at random", "no weights"], "sum to one"),
    ],
)
def test_the_graph_text_follows_the_settings(view, changes, expected, unexpected):
    decoder = view.system.manifest_entry.decoder
    decoder = decoder.model_copy(update={"context": decoder.context.model_copy(update=changes)})
    html = render_template(
        "graph", view=view, photo=view.photo.preview, decoder=decoder, explanation=view.explain_region(0)
    )
    assert all(text in html for text in expected) and unexpected not in html


def test_attributes_and_a_general_name_are_shown_only_when_present(view, monkeypatch):
    explanation = view.explain_region(0)
    noun, parent = "penguin", "bird"
    taxonomy = Taxonomy(parents={parent: "", noun: parent})
    monkeypatch.setattr(view, "system", replace(view.system, taxonomy=taxonomy))
    for label, attributes in ((parent, {"coarse": {"shiny": 0.5}}), (noun, {})):
        changed = replace(explanation, label=label, names={parent: 0.9, noun: 0.3}, attributes=attributes)
        monkeypatch.setattr(view, "explain_region", lambda *_, result=changed: result)
        panels = render_state_panels(view, 0, PageState(**STATE), None)
        assert ("general name" in panels["names"]) == (label == parent)
        assert ("attributes" in panels["fusion"]) == bool(attributes)


def test_values_that_round_to_zero_are_not_shown_as_signed_or_impossible():
    assert [format_number(value, 1, "+") for value in (-0.04, 0.04, -0.06, 1)] == [
        "0.0",
        "0.0",
        "-0.1",
        "+1.0",
    ]
    assert [format_percent(value) for value in (0, 0.004, 0.006)] == ["0%", "<1%", "1%"]
