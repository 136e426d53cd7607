"""The page's state. The browser holds it and sends all of it with each request, so it is untrusted input."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt

from cagnet.inference.selection import DEFAULT
from cagnet.regions import Finite

MAX_REGIONS, MAX_ADDED_BOXES, MAX_NEIGHBOURS, MAX_SYSTEMS = 50, 50, 100, 64
MAX_TEXT_LENGTH, MAX_NAMES_LENGTH, MAX_PATH_LENGTH = 200, 2000, 4096
MAX_STAGES, MAX_COEFFICIENTS, MAX_COEFFICIENT_VALUE = 2, 8, 10

type FiniteBox = tuple[Finite, Finite, Finite, Finite]
type Identifier = Annotated[str, Field(max_length=64)]
type Text = Annotated[str, Field(max_length=MAX_TEXT_LENGTH)]
type PathText = Annotated[str, Field(max_length=MAX_PATH_LENGTH)]
type Fraction = Annotated[float, Field(ge=0, le=1)]
type NeighbourId = Annotated[int, Field(ge=0, lt=2**31)]
type Coefficient = Annotated[float, Field(ge=-MAX_COEFFICIENT_VALUE, le=MAX_COEFFICIENT_VALUE)]
type StageCoefficients = Annotated[dict[Identifier, Coefficient], Field(max_length=MAX_COEFFICIENTS)]
type DownloadFormat = Literal["jpg", "json", "csv", "coco", "yolo", "label-studio", "xmp"]


class FrozenModel(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class PhotoReference(FrozenModel):
    kind: Literal["example", "upload"]
    location: PathText  # an example's name, or an upload's path on the server


class CaptionSettings(FrozenModel):
    system: PathText  # a label, which can hold the path of a user's weights
    compared: Annotated[tuple[PathText, ...], Field(max_length=MAX_SYSTEMS)] = ()
    top: Annotated[int, Field(ge=1, le=MAX_REGIONS)] = DEFAULT.top or MAX_REGIONS
    threshold: Fraction = DEFAULT.threshold
    overlap: Fraction = DEFAULT.overlap
    names: Annotated[str, Field(max_length=MAX_NAMES_LENGTH)] = ""  # comma-separated


class AddedBox(FrozenModel):
    box: FiniteBox
    source: Literal["drawn", "found"]


class Intervention(FrozenModel):
    """The what-if arguments of `Captioner.explain`."""

    neighbours: Annotated[int, Field(ge=1, le=MAX_NEIGHBOURS)] | None = None
    dropped: Annotated[tuple[NeighbourId, ...], Field(max_length=MAX_NEIGHBOURS)] = ()
    coefficients: Annotated[dict[Identifier, StageCoefficients], Field(max_length=MAX_STAGES)] = {}


class Actions(FrozenModel):
    """One-time operations. They stay in the state, and are sent again, until a response is accepted."""

    select_match: bool = False
    typed_box: Text | None = None
    download: DownloadFormat | None = None


class PageState(FrozenModel):
    photo: PhotoReference
    settings: CaptionSettings
    # `Session` reports a count above MAX_ADDED_BOXES as a user's error; this bound is on the request's size.
    added_boxes: Annotated[tuple[AddedBox, ...], Field(max_length=2 * MAX_ADDED_BOXES)] = ()
    selected_box: FiniteBox | None = None  # a box, not an index, so that it outlives a change of settings
    pinned: bool = False  # whether hovering leaves the selection unchanged
    intervention: Intervention = Intervention()  # applies to `selected_box` only
    query: Text = ""
    sort_key: Literal["score", "disagreement"] = "score"
    actions: Actions = Actions()


class RenderRequest(FrozenModel):
    revision: NonNegativeInt  # returned in the response, so that the browser can discard a stale one
    state: PageState
    include_photo: bool = False
