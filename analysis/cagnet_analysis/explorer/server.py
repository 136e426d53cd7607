"""Start Streamlit with the explorer's settings, since a wheel cannot ship a `.streamlit` directory."""

import json
import socket
from collections.abc import Sequence
from pathlib import Path

from cagnet.errors import CagnetError

SETTINGS = {
    "browser.gatherUsageStats": False,
    "browser.serverAddress": "127.0.0.1",  # otherwise it looks up this machine's external address
    "client.toolbarMode": "viewer",
    "runner.magicEnabled": False,
    "server.fileWatcherType": "none",
    "server.maxUploadSize": 1,
    "server.showEmailPrompt": False,
    # A colour in `theme` itself would pin the light theme, whatever the system prefers.
    "theme.light.primaryColor": "#2b7bba",
    "theme.dark.primaryColor": "#2b7bba",
}


def serve(
    directories: Sequence[Path],
    data: Path | None = None,
    *,
    port: int | None = None,
    browser: bool = False,
    address: str = "127.0.0.1",
) -> None:
    """Serve until interrupted. The directories are fixed here: no page or URL takes a path."""
    if data and not data.exists():
        raise CagnetError(f"{data} does not exist")
    if port:
        try:
            socket.create_server((address, port)).close()
        except OSError:
            raise CagnetError(f"port {port} is in use: choose another with --port") from None

    from streamlit.web import cli

    settings = SETTINGS | {"server.address": address, "server.headless": not browser}
    options = [
        f"--{name}={value}" for name, value in (settings | ({"server.port": port} if port else {})).items()
    ]
    sources = json.dumps({"directories": list(map(str, directories)), "data": data and str(data)})
    cli.main(["run", str(Path(__file__).with_name("script.py")), *options, "--", sources], "cagnet explore")
