"""Load and encode the page's photos, and convert them to data URLs."""

import base64
import io
from collections.abc import Mapping
from dataclasses import dataclass, replace
from importlib.resources import files
from pathlib import Path
from threading import Lock

from PIL import Image

from cagnet import CagnetError, Encoding, Photo, PhotoError, load_photo
from cagnet_app.workbench.state import PhotoReference
from cagnet_app.workbench.systems import System
from cagnet_app.workbench.validation import resolve_upload

EXAMPLE_NAMES = ("coffee", "bee", "street", "room", "photographer", "cat")
MAX_IMAGE_SIDE = 1400
# One photo is decoded at a time, which bounds the memory that large uploads take.
DECODING_LOCK = Lock()


def create_data_url(content: bytes, media_type: str) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


def create_jpeg_url(image: Image.Image, quality: int = 85) -> str:
    image.save(buffer := io.BytesIO(), "JPEG", quality=quality)
    return create_data_url(buffer.getvalue(), "image/jpeg")


def resize_photo(photo: Photo, longer_side: int) -> Photo:
    """Resample the pixels to `longer_side`. The size that boxes refer to is unchanged."""
    scale = longer_side / max(photo.width, photo.height)
    size = max(1, round(photo.width * scale)), max(1, round(photo.height * scale))
    return replace(photo, image=photo.image.resize(size, reducing_gap=2))


def read_photo(path: Path, *, full_size: bool = False) -> Photo:
    try:
        with DECODING_LOCK:
            return load_photo(path, full_size=full_size)
    except PhotoError as error:  # the client knows the file by its name, not by the server's path
        raise PhotoError(f"{str(error).replace(str(path), path.name)}. Try another file.") from None


@dataclass(frozen=True)
class EncodedPhoto:
    path: Path
    preview: Photo  # at most MAX_IMAGE_SIDE pixels on its longer side
    encodings: dict[str, Encoding]  # by `Captioner.backbone_id`

    @classmethod
    def load(cls, path: Path, systems: Mapping[str, System]) -> "EncodedPhoto":
        photo = read_photo(path)
        encoders = {system.captioner.backbone_id: system.encode for system in systems.values()}
        encodings = {backbone_id: encode(photo) for backbone_id, encode in encoders.items()}
        is_large = max(photo.image.size) > MAX_IMAGE_SIDE
        return cls(path, resize_photo(photo, MAX_IMAGE_SIDE) if is_large else photo, encodings)

    def get_encoding(self, system: System) -> Encoding:
        return self.encodings[system.captioner.backbone_id]


class PhotoLoader:
    """Resolves a `PhotoReference`. The examples are encoded once, and shared by all sessions."""

    def __init__(self, systems: Mapping[str, System]) -> None:
        self.systems = systems
        directory = Path(str(files("cagnet_app"))) / "examples"
        # On ZeroGPU, `system.encode` requests the GPU, and a quota error would abort the start-up.
        local_systems = {
            label: replace(system, encode=system.captioner.encode) for label, system in systems.items()
        }
        self.examples = {
            name: EncodedPhoto.load(directory / f"{name}.jpg", local_systems) for name in EXAMPLE_NAMES
        }

    def load(self, reference: PhotoReference) -> EncodedPhoto:
        if reference.kind == "upload":
            return EncodedPhoto.load(resolve_upload(reference.location), self.systems)
        if reference.location not in self.examples:
            raise CagnetError(
                f"no example {reference.location!r:.80}: choose from {', '.join(self.examples)}"
            )
        return self.examples[reference.location]
