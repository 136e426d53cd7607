"""Run the workbench's HTTP server."""

import os
import signal
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import gradio as gr

from cagnet import CagnetError
from cagnet_app.workbench.page import create_page
from cagnet_app.workbench.systems import System

MAX_UPLOAD_SIZE, MAX_QUEUE_SIZE, MAX_SESSIONS = "100mb", 64, 64


def serve(systems: Mapping[str, System], *, port: int | None = None, browser: bool = False) -> None:
    """Serve until SIGINT or SIGTERM: on loopback, except on a Space, which sets Gradio's address itself."""
    fonts = {"font": ["system-ui", "sans-serif"], "font_mono": ["ui-monospace", "monospace"]}
    theme = gr.themes.Base(primary_hue="sky", neutral_hue="slate", **fonts)  # type: ignore[arg-type]
    theme.set(body_text_color_subdued="*neutral_600", body_text_color_subdued_dark="*neutral_300")
    try:
        with _use_private_upload_directory():
            create_page(systems).queue(max_size=MAX_QUEUE_SIZE, api_open=False).launch(
                server_port=port,
                inbrowser=browser,
                theme=theme,
                max_file_size=MAX_UPLOAD_SIZE,
                state_session_capacity=MAX_SESSIONS,
                footer_links=["api"],
                enable_monitoring=False,
                ssr_mode=False,
            )
    except OSError as error:
        if "port" not in str(error):
            raise
        raise CagnetError(
            f"port {port or '7860 and those after it'} is taken: choose another with --port"
        ) from None


@contextmanager
def _use_private_upload_directory() -> Iterator[None]:
    """Gradio's default directory is shared by every Gradio app on the machine, and outlives them."""
    with ExitStack() as stack:
        if parent := os.environ.get("GRADIO_TEMP_DIR"):
            Path(parent).mkdir(parents=True, exist_ok=True)
            stack.callback(os.environ.update, GRADIO_TEMP_DIR=parent)
        else:
            stack.callback(os.environ.pop, "GRADIO_TEMP_DIR")
        directory = stack.enter_context(TemporaryDirectory(prefix="cagnet-uploads-", dir=parent or None))
        os.environ["GRADIO_TEMP_DIR"] = str(Path(directory).resolve())
        # SIGTERM raises KeyboardInterrupt, so that the directory is removed.
        previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
        stack.callback(signal.signal, signal.SIGTERM, previous_handler)
        yield
