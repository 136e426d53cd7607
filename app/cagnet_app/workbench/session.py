"""Compute the response to a `PageState`. A session only caches: a new one gives the same response."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from cagnet import CagnetError
from cagnet.io.input_boxes import clip_input_boxes, validate_input_boxes
from cagnet_app.cli.arguments import parse_box
from cagnet_app.workbench import panels
from cagnet_app.workbench.downloads import create_download
from cagnet_app.workbench.photos import EncodedPhoto, PhotoLoader, create_jpeg_url
from cagnet_app.workbench.search import SearchResult, search_photo
from cagnet_app.workbench.state import (
    MAX_ADDED_BOXES,
    Actions,
    AddedBox,
    Intervention,
    PageState,
    RenderRequest,
)
from cagnet_app.workbench.systems import System, get_system
from cagnet_app.workbench.view import View


@dataclass(frozen=True)
class Session:
    systems: Mapping[str, System]
    photo_loader: PhotoLoader
    cache: dict[str, tuple[Hashable, Any]] = field(default_factory=dict)  # the last key and value, by name

    def copy(self) -> "Session":
        return replace(self, cache=dict(self.cache))

    def handle_request(self, request: RenderRequest) -> dict[str, Any]:
        """The resolved state and every panel; or an error, on which the browser restores its last state."""
        try:
            return {"revision": request.revision} | self._create_response(
                request.state, request.include_photo
            )
        except CagnetError as error:
            return {"revision": request.revision, "error": str(error)}

    def _create_response(self, state: PageState, include_photo: bool) -> dict[str, Any]:
        photo = self._get_cached("photo", state.photo, lambda: self.photo_loader.load(state.photo))
        search_result = self._search(photo, state)
        if state.actions.typed_box is not None:
            state = _select_new_box(state, photo, parse_box(state.actions.typed_box), "drawn")
        if state.actions.select_match and isinstance(search_result, SearchResult) and search_result.matches:
            match_box = search_result.matches[0].box
            if self._get_view(photo, state).find_index(match_box) is None:
                state = _select_new_box(state, photo, match_box, "found")
            else:
                state = _select_box(state, match_box)
        view = self._get_view(photo, state)
        if (index := view.find_index(state.selected_box)) is None:
            index = view.choose_default_index()
            state = state.model_copy(update={"pinned": False, "intervention": Intervention()})
        boxes = [region.box for region in view.regions]
        selected_box = None if index is None else boxes[index]
        return {
            "state": state.model_copy(
                update={"selected_box": selected_box, "actions": Actions()}
            ).model_dump(),
            "boxes": boxes,
            "panels": self._get_cached("region_panels", view, lambda: panels.render_region_panels(view))
            | panels.render_state_panels(view, index, state, search_result),
            "photo": _serialize_photo(photo) if include_photo else None,
            "download": state.actions.download and create_download(view, state.actions.download),
        }

    def _get_cached[Value](self, name: str, key: Hashable, compute: Callable[[], Value]) -> Value:
        entry = self.cache.get(name)
        if entry is None or entry[0] != key:
            entry = self.cache[name] = key, compute()
        return entry[1]

    def _get_view(self, photo: EncodedPhoto, state: PageState) -> View:
        if len(state.added_boxes) > MAX_ADDED_BOXES:
            raise CagnetError(f"A photo takes at most {MAX_ADDED_BOXES} added boxes. Remove some first.")
        key = state.photo, state.settings
        detected = self._get_cached("detected_view", key, lambda: View(photo, self.systems, state.settings))
        if not state.added_boxes:
            return detected
        return self._get_cached(
            "view", (key, state.added_boxes), lambda: detected.add_boxes(state.added_boxes)
        )

    def _search(self, photo: EncodedPhoto, state: PageState) -> SearchResult | CagnetError | None:
        """An invalid query is shown in its panel, and does not reject the rest of the state."""
        if not state.query.strip():
            return None
        system = get_system(self.systems, state.settings.system)
        key = state.photo, system.label, state.query
        try:
            return self._get_cached(
                "search", key, lambda: search_photo(system, photo.get_encoding(system), state.query)
            )
        except CagnetError as error:
            return error


def _select_box(state: PageState, box: Any) -> PageState:
    intervention = state.intervention if box == state.selected_box else Intervention()
    return state.model_copy(update={"selected_box": box, "pinned": True, "intervention": intervention})


def _select_new_box(state: PageState, photo: EncodedPhoto, box: Any, source: Any) -> PageState:
    (clipped,) = clip_input_boxes(validate_input_boxes(box), photo.preview.width, photo.preview.height)
    added = AddedBox(box=clipped.tolist(), source=source)
    added_boxes = tuple(dict.fromkeys([*state.added_boxes, added]))
    return _select_box(state.model_copy(update={"added_boxes": added_boxes}), added.box)


def _serialize_photo(photo: EncodedPhoto) -> dict[str, Any]:
    preview = photo.preview
    return {"url": create_jpeg_url(preview.image), "aspect_ratio": preview.width / preview.height}
