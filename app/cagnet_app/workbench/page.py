"""The Gradio app: one HTML component, the event that renders its panels, and the API."""

import json
from collections.abc import Mapping
from importlib.resources import files

import gradio as gr

from cagnet.storage.terms import read_terms
from cagnet_app.workbench.api import add_endpoints
from cagnet_app.workbench.photos import EXAMPLE_NAMES, PhotoLoader, create_jpeg_url, resize_photo
from cagnet_app.workbench.rendering import render_template
from cagnet_app.workbench.session import Session
from cagnet_app.workbench.state import CaptionSettings, PageState, PhotoReference, RenderRequest
from cagnet_app.workbench.systems import System, sort_by_context
from cagnet_app.workbench.validation import ValidatedBlocks, validate_event

UPLOAD_TTL_SECONDS = 300
THUMBNAIL_SIDE = 200
MAX_CONCURRENT_RENDERS = 4
# Concatenated in this order into one function body.
SCRIPT_NAMES = ("state", "selection", "drawing", "controls", "photo_input")
REPORT_FAILURE_SCRIPT = "() => { window.dispatchEvent(new Event('cagnet-request-failed')); }"


def create_page(systems: Mapping[str, System]) -> gr.Blocks:
    photo_loader = PhotoLoader(systems)
    # Every visitor starts from this session's cache and response, so opening the page runs no model.
    initial_session = Session(systems, photo_loader)
    initial_request = RenderRequest(revision=0, state=_create_initial_state(systems), include_photo=True)

    def render_panels(session: Session | None, event: gr.EventData) -> tuple[Session, str]:
        request, session = validate_event(RenderRequest, event), session or initial_session.copy()
        return session, json.dumps(session.handle_request(request))

    blocks = ValidatedBlocks(
        title="cagnet", analytics_enabled=False, delete_cache=(UPLOAD_TTL_SECONDS, UPLOAD_TTL_SECONDS)
    )
    with blocks:
        session_state = gr.State()
        # The value is the latest response. The script applies it, so Gradio never patches the elements.
        workbench = gr.HTML(
            json.dumps(initial_session.handle_request(initial_request)),
            html_template="${layout}",
            layout=_render_layout(systems, photo_loader),
            js_on_load="\n".join(_read_resource(f"scripts/{name}.js") for name in SCRIPT_NAMES),
            apply_default_css=False,
        )
        workbench.state_change(
            render_panels,
            session_state,
            [session_state, workbench],
            api_visibility="private",
            trigger_mode="multiple",
            show_progress="hidden",
            concurrency_limit=MAX_CONCURRENT_RENDERS,
        ).failure(None, js=REPORT_FAILURE_SCRIPT, api_visibility="private")
        terms = read_terms(system.captioner.weights.directory for system in systems.values())
        gr.Markdown("\n\n".join(terms), elem_id="terms")
        add_endpoints(systems)
    return blocks


def _create_initial_state(systems: Mapping[str, System]) -> PageState:
    compared = tuple(system.label for system in sort_by_context(systems) if not system.is_baseline)
    return PageState(
        photo=PhotoReference(kind="example", location=EXAMPLE_NAMES[0]),
        settings=CaptionSettings(system=next(iter(systems)), compared=compared),
    )


def _render_layout(systems: Mapping[str, System], photo_loader: PhotoLoader) -> str:
    thumbnails = {
        name: create_jpeg_url(resize_photo(example.preview, THUMBNAIL_SIDE).image)
        for name, example in photo_loader.examples.items()
    }
    # Inline, because Gradio's `css` argument drops container queries.
    style_sheet = _read_resource("style.css")
    return render_template(
        "layout", systems=sort_by_context(systems), thumbnails=thumbnails, style_sheet=style_sheet
    )


def _read_resource(path: str) -> str:
    return (files("cagnet_app.workbench") / path).read_text(encoding="utf-8")
