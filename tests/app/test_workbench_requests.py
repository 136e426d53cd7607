"""The API and request validation, tested over HTTP against a server on loopback."""

import json
import os
import shutil
import socket
import subprocess
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import pytest
from gradio_client import Client, handle_file
from gradio_client.exceptions import AppError
from PIL import Image

from cagnet_app.workbench.validation import NOT_UPLOADED
from support import CAGNET, EXAMPLES, find_free_port

CAT = EXAMPLES / "cat.jpg"
STATE = {"photo": {"kind": "example", "location": "cat"}, "settings": {"system": "L"}}
FILE_META = {"meta": {"_type": "gradio.FileData"}}
LONG_TEXT = "cat " * 1_250_000


class Server:
    def __init__(self, process, client):
        self.process, self.client = process, client
        deadline = time.monotonic() + 180
        while not hasattr(self, "config"):
            assert process.poll() is None and time.monotonic() < deadline, "the server did not start"
            time.sleep(0.2)
            with suppress(httpx.ConnectError):
                self.config = client.get("/config").json()
        self.components = {component["id"]: component for component in self.config["components"]}
        self.events = [event for event in self.config["dependencies"] if event["backend_fn"]]

    def create_api_client(self):
        return Client(str(self.client.base_url), verbose=False)

    def upload(self, path):
        response = self.client.post("/gradio_api/upload", files={"files": (path.name, path.read_bytes())})
        return Path(response.json()[0])

    def find_inputs(self, *component_types):
        """Each (event, component id) where the event takes a component of one of these types."""
        return [
            (event, component_id)
            for event in self.events
            for component_id in event["inputs"]
            if self.components[component_id]["type"] in component_types
        ]

    def send_state(self, **changes):
        """Return the page's response, or Gradio's output if the request is rejected."""
        (event,) = (event for event in self.events if event["targets"][0][1] == "state_change")
        (message,) = self.send(event, event_data={"revision": 1, "state": STATE | changes})
        return json.loads(message["output"]["data"][1]) if message["success"] else message["output"]

    def send(self, event, values=None, event_data=None):
        """Return the event's messages. Inputs that are not in `values` take their initial values."""
        initial = {key: self.components[key]["props"].get("value") for key in event["inputs"]}
        session = uuid.uuid4().hex
        body = {
            "fn_index": event["id"],
            "data": list((initial | (values or {})).values()),
            "event_data": event_data,
            "session_hash": session,
        }
        self.client.post("/gradio_api/queue/join", json=body).raise_for_status()
        messages = []
        with self.client.stream("GET", "/gradio_api/queue/data", params={"session_hash": session}) as stream:
            for line in filter(None, stream.iter_lines()):
                messages.append(json.loads(line.removeprefix("data:")))
        return [message for message in messages if message["msg"] in ("log", "process_completed")]


@contextmanager
def start_server(temporary_directory):
    port = find_free_port()
    command = [*CAGNET, "app", "--port", str(port), "--no-browser", "--device", "cpu"]
    environment = os.environ | {"GRADIO_TEMP_DIR": str(temporary_directory)}
    with (
        subprocess.Popen(command, env=environment) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=120, trust_env=False) as client,
    ):
        try:
            yield Server(process, client)
        finally:
            process.kill()


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with start_server(tmp_path_factory.mktemp("gradio")) as server:
        yield server


@pytest.fixture(scope="module")
def forbidden_paths(server, tmp_path_factory):
    private_photo = Path(shutil.copy(CAT, tmp_path_factory.mktemp("private")))
    upload_directory = server.upload(CAT).parents[1]
    (upload_directory / "link.jpg").symlink_to(private_photo)
    (upload_directory / "loop.jpg").symlink_to("loop.jpg")
    sibling_directory = upload_directory.with_name(f"{upload_directory.name}-sibling")
    sibling_directory.mkdir()
    return [
        private_photo,
        private_photo.with_name("absent.jpg"),
        private_photo.parent,
        upload_directory,
        upload_directory / "absent.jpg",
        upload_directory / "link.jpg",
        upload_directory / "loop.jpg",
        upload_directory / os.path.relpath(private_photo, upload_directory),
        shutil.copy(CAT, sibling_directory),
    ]


@pytest.mark.parametrize("extra_keys", [{}, FILE_META, FILE_META | {"is_stream": True}])
def test_every_file_input_gives_one_error_for_paths_that_are_not_uploads(server, forbidden_paths, extra_keys):
    uploaded = server.upload(CAT)
    fifo = uploaded.with_name(f"{uuid.uuid4().hex}.jpg")
    os.mkfifo(fifo)
    own_url = f"{server.client.base_url}/gradio_api/file={uploaded}"
    paths = [*map(str, forbidden_paths), str(fifo), own_url, "", "\0", "x" * 5000, None, 7]
    file_inputs = server.find_inputs("file")
    assert len(file_inputs) == 3
    for event, component_id in file_inputs:
        for value in [*({"path": path} | extra_keys for path in paths), str(CAT), [{"path": str(CAT)}]]:
            (message,) = server.send(event, {component_id: value})
            assert (message["success"], message["output"]["error"].strip()) == (False, NOT_UPLOADED), value
    (message,) = server.send(file_inputs[0][0], {file_inputs[0][1]: {"path": str(uploaded)} | extra_keys})
    assert message["success"] and message["output"]["data"][0]["width"] == 451


def test_the_page_gives_one_error_for_paths_that_are_not_uploads(server, forbidden_paths):
    for path in [*map(str, forbidden_paths), "", "\0"]:
        assert server.send_state(photo={"kind": "upload", "location": path})["error"] == NOT_UPLOADED
    assert server.send_state(photo={"kind": "upload", "location": str(server.upload(CAT))})["boxes"]


def test_the_file_routes_serve_only_uploads(server, forbidden_paths):
    for route in ("file=", "file/"):
        assert server.client.get(f"/gradio_api/{route}{server.upload(CAT)}").content == CAT.read_bytes()
        assert {server.client.get(f"/gradio_api/{route}{path}").status_code for path in forbidden_paths} == {
            403
        }


def test_the_call_route_refuses_paths_that_are_not_uploads(server, forbidden_paths):
    body = {"data": [{"path": str(forbidden_paths[0])}, "L", 3, 0.2, None, ""]}
    event_id = server.client.post("/gradio_api/call/caption", json=body).json()["event_id"]
    response_text = server.client.get(f"/gradio_api/call/caption/{event_id}").text
    assert "event: error" in response_text and "regions" not in response_text


@pytest.mark.parametrize(
    ("component_types", "values"),
    [
        (["textbox"], [LONG_TEXT, 7, ["cat"], {"path": str(CAT)} | FILE_META]),
        (["json"], [LONG_TEXT, [1, 2, 3], [[0, 0, 9, 9]] * 51, {"path": str(CAT)} | FILE_META]),
        (["number"], [None, -1, 51, "3", True, [1]]),
    ],
)
def test_invalid_values_give_a_short_error_that_names_the_control(server, component_types, values):
    events = {component_id: event for event, component_id in server.find_inputs(*component_types)}
    assert events
    for component_id, event in events.items():
        for value in values:
            (message,) = server.send(event, {component_id: value})
            error = message["output"]["error"]
            assert error.startswith(server.components[component_id]["props"]["label"]) and len(error) < 400


@pytest.mark.parametrize(
    "changes",
    [
        {"photo": None},
        {"photo": {"kind": "example", "location": LONG_TEXT}},
        {"photo": {"kind": "example", "location": "../cat"}},
        {"settings": {"system": "best"}},
        {"settings": {"system": "L", "compared": ["best"]}},
        {"settings": {"system": "L", "compared": ["L"] * 100}},
        {"settings": {"system": "L", "top": 51}},
        {"settings": {"system": "L", "top": None}},
        {"settings": {"system": "L", "threshold": "nan"}},
        {"settings": {"system": "L", "names": LONG_TEXT}},
        {"added_boxes": [{"box": [1, 2, 3], "source": "drawn"}]},
        {"added_boxes": [{"box": [9, 9, 9, 9], "source": "drawn"}]},
        {"added_boxes": [{"box": [0, 0, 9, 9], "source": "drawn"}] * 101},
        {"selected_box": [1, 2, 3, "nan"]},
        {"query": LONG_TEXT},
        {"actions": {"download": "exe"}},
        {"actions": {"typed_box": "1, 2, 3"}},
        {"intervention": {"neighbours": 101}},
        {"intervention": {"coefficients": {"refined": {"local": 11}}}},
        {"intervention": {"coefficients": {"refined": {LONG_TEXT: 1}}}},
        {
            "added_boxes": [{"box": [0, 0, 9, 9], "source": "drawn"}],
            "selected_box": [0, 0, 9, 9],
            "intervention": {"coefficients": {"ninth": {"local": 1}}},
        },
    ],
    ids=lambda changes: str(changes)[:60],
)
def test_an_invalid_state_gives_a_short_error(server, changes):
    assert 0 < len(server.send_state(**changes)["error"]) < 400


def test_the_caption_endpoint_serves_concurrent_clients(server, captioner, tmp_path):
    def request_captions(index):
        Image.open(CAT).resize((400 + index, 300)).save(path := tmp_path / f"{index}.png")
        return server.create_api_client().predict(handle_file(path), "l", 3, api_name="/caption"), path

    with ThreadPoolExecutor(4) as pool:
        for record, path in pool.map(request_captions, range(4)):
            expected = captioner.caption(path, variant="L", top=3)
            assert (record["file"], record["width"]) == (path.name, expected.width)
            assert [region["caption"] for region in record["regions"]] == expected.captions


def test_the_endpoints_match_the_library(server, captioner, tmp_path):
    client, photo, box = server.create_api_client(), handle_file(CAT), [20, 30, 300, 250]
    assert list(client.view_api(return_format="dict")["named_endpoints"]) == ["/caption", "/explain", "/find"]
    assert client.predict(photo, "cag-net", threshold=1, api_name="/caption")["regions"] == []
    expected = captioner.explain(CAT, box)
    (region,) = client.predict(photo, boxes=[box], api_name="/caption")["regions"]
    assert (region["box"], region["caption"]) == (box, expected.caption)
    explanation = client.predict(photo, box, api_name="/explain")
    assert [neighbour["id"] for neighbour in explanation["neighbours"]] == [n.id for n in expected.neighbours]
    assert [word["text"] for word in explanation["words"]] == [word.text for word in expected.words]
    assert client.predict(photo, "a cat", api_name="/find")["matches"][0]["score"] > 0.5
    assert client.predict(photo, "a bus", api_name="/find")["matches"] == []
    (tmp_path / "empty.jpg").touch()
    with pytest.raises(AppError, match="empty"):
        client.predict(handle_file(tmp_path / "empty.jpg"), api_name="/caption")


def test_a_port_in_use_is_reported(cli):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        assert "is taken" in cli("app", "--port", listener.getsockname()[1], "--no-browser")[0]


def test_sigterm_removes_the_uploads(tmp_path):
    with start_server(tmp_path) as server:
        assert server.upload(CAT).is_relative_to(tmp_path)
        server.process.terminate()
        server.process.wait(60)
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == []
