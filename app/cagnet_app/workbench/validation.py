"""Server-side validation of component values and event data, which Gradio leaves mostly to the browser."""

import html
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, override

import gradio as gr
from gradio.blocks import BlockFunction
from gradio.utils import get_upload_folder
from pydantic import BaseModel, Field, TypeAdapter, ValidationError

from cagnet.errors import CagnetError, summarize_error
from cagnet_app.workbench.state import MAX_REGIONS

NOT_UPLOADED = "The photo is not an uploaded file. Upload it again."
type BoxValue = Annotated[list[float], Field(min_length=4, max_length=4)]


class ValidatedBlocks(gr.Blocks):
    """Validates every input of every event before Gradio opens, copies or downloads a file that it names."""

    @override
    async def preprocess_data(
        self, block_fn: BlockFunction, inputs: list[Any], *args: Any, **kwargs: Any
    ) -> Any:
        try:
            validated = list(map(validate_value, block_fn.inputs, inputs))
        except CagnetError as error:
            raise create_client_error(error) from None
        return await super().preprocess_data(block_fn, validated, *args, **kwargs)


def create_client_error(error: CagnetError) -> gr.Error:
    """Gradio renders error messages as HTML, so the message is escaped."""
    return gr.Error(html.escape(str(error), quote=False), print_exception=False)


def validate_event[Event: BaseModel](event_type: type[Event], event: gr.EventData) -> Event:
    try:
        return event_type.model_validate(event._data)
    except ValidationError as error:
        message = f"the page sent an invalid request ({summarize_error(error)}); reload it"
        raise create_client_error(CagnetError(message)) from None


def resolve_upload(path: Any) -> Path:
    """Resolve `path` to a regular file inside the upload directory. All other values raise the same error."""
    with suppress(OSError, RuntimeError, TypeError, ValueError):
        resolved = Path(path).resolve(strict=True)
        if resolved.is_relative_to(Path(get_upload_folder()).resolve()) and resolved.is_file():
            return resolved
    raise CagnetError(NOT_UPLOADED)


def validate_value(component: Any, value: Any) -> Any:
    """Return `value` if it is within the length or range that `component` declares."""
    if isinstance(component, gr.State):  # stored on the server; the client's value is ignored
        return None
    if isinstance(component, gr.File):
        if value is None:
            return None
        path = resolve_upload(value.get("path") if isinstance(value, dict) else None)
        return gr.FileData(path=str(path)).model_dump()
    try:
        return TypeAdapter(_get_value_type(component)).validate_python(value, strict=True)
    except ValidationError as error:
        raise CagnetError(f"{component.label}: {summarize_error(error)}") from None


def _get_value_type(component: Any) -> Any:
    match component:
        case gr.Textbox():
            return Annotated[str, Field(max_length=component.max_length)] | None
        case gr.Number():
            return Annotated[float, Field(ge=component.minimum, le=component.maximum, allow_inf_nan=False)]
        case gr.JSON():  # the API's boxes
            return Annotated[list[BoxValue], Field(max_length=MAX_REGIONS)] | BoxValue | None
    raise CagnetError(f"a {type(component).__name__} component accepts no input")
