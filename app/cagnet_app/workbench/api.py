"""The HTTP API: `/caption`, `/explain` and `/find`. Hidden components declare each parameter's limits."""

from collections.abc import Callable, Mapping
from functools import wraps
from typing import Any

import gradio as gr

from cagnet import CagnetError, Encoding
from cagnet.inference.selection import DEFAULT
from cagnet_app.workbench.photos import read_photo
from cagnet_app.workbench.search import search_photo
from cagnet_app.workbench.state import MAX_NAMES_LENGTH, MAX_PATH_LENGTH, MAX_REGIONS, MAX_TEXT_LENGTH
from cagnet_app.workbench.systems import System, get_system
from cagnet_app.workbench.validation import create_client_error, resolve_upload

type Response = dict[str, Any]


def add_endpoints(systems: Mapping[str, System]) -> None:
    """Add the endpoints to the `gr.Blocks` that is being built."""

    def encode_upload(photo: str, variant: str | None) -> tuple[System, Encoding, str]:
        path, system = resolve_upload(photo), get_system(systems, variant or next(iter(systems)))
        return system, system.encode(read_photo(path)), path.name

    def caption_photo(
        photo: str, variant: str, top: int, threshold: float, boxes: Any = None, names: str = ""
    ) -> Response:
        """Caption a photo's regions, or the given boxes. The result is a line of `cagnet caption --json`."""
        system, encoding, file_name = encode_upload(photo, variant)
        regions = system.captioner.caption(
            encoding, variant=system.variant, boxes=boxes, top=top, threshold=threshold, names=names or ()
        )
        return regions.to_record(file_name).model_dump(mode="json")

    def explain_box(photo: str, box: Any, variant: str, names: str = "") -> Response:
        """Explain one box's caption. The result has the fields of `cagnet.Explanation`."""
        system, encoding, _ = encode_upload(photo, variant)
        explanation = system.captioner.explain(encoding, box, system.variant, names=names or ())
        fields = ("caption", "label", "box", "names", "coefficients", "attributes")
        return {name: getattr(explanation, name) for name in fields} | {
            "neighbours": [neighbour._asdict() for neighbour in explanation.neighbours],
            "words": [word._asdict() for word in explanation.words],
        }

    def find_phrase(photo: str, phrase: str | None, variant: str) -> Response:
        """Find the regions of a photo that a phrase describes, best first."""
        system, encoding, file_name = encode_upload(photo, variant)
        result = search_photo(system, encoding, phrase or "")
        matches = [
            {"box": match.box, "score": match.score, "caption": match.caption} for match in result.matches
        ]
        return {"file": file_name, "notes": result.notes, "matches": matches}

    with gr.Column(visible=False):
        photo = gr.File(label="photo")
        variant = gr.Textbox(next(iter(systems)), label="variant", max_length=MAX_PATH_LENGTH)
        top = gr.Number(DEFAULT.top, label="top", precision=0, minimum=1, maximum=MAX_REGIONS)
        threshold = gr.Number(DEFAULT.threshold, label="threshold", minimum=0, maximum=1)
        names = gr.Textbox("", label="names", max_length=MAX_NAMES_LENGTH)
        phrase = gr.Textbox(label="phrase", max_length=MAX_TEXT_LENGTH)
        boxes, box = gr.JSON(label="boxes"), gr.JSON(label="box")
        _add_endpoint("caption", caption_photo, [photo, variant, top, threshold, boxes, names])
        _add_endpoint("explain", explain_box, [photo, box, variant, names])
        _add_endpoint("find", find_phrase, [photo, phrase, variant])


def _add_endpoint(name: str, handler: Callable[..., Response], inputs: list[Any]) -> None:
    @wraps(handler)
    def call_handler(*arguments: Any) -> Response:
        try:
            return handler(*arguments)
        except CagnetError as error:
            raise create_client_error(error) from None

    gr.Button().click(call_handler, inputs, gr.JSON(label="result"), api_name=name, concurrency_id="api")
