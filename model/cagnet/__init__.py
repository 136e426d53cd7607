"""Dense captioning: find the regions of a photo and describe each in a phrase."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from cagnet.errors import CagnetError, PhotoError
from cagnet.registry import register

if TYPE_CHECKING:
    from cagnet.inference.captioner import Captioner
    from cagnet.inference.encoding import Encoding
    from cagnet.inference.explanation import Explanation
    from cagnet.inference.folder_job import caption_folder
    from cagnet.io.drawing import draw
    from cagnet.io.images import Photo, load_photo
    from cagnet.io.photo_paths import find_photos
    from cagnet.regions import Regions
    from cagnet.search.index import Index, Match

__version__ = "0.2.0"
__all__ = [
    "CagnetError",
    "Captioner",
    "Encoding",
    "Explanation",
    "Index",
    "Match",
    "Photo",
    "PhotoError",
    "Regions",
    "caption_folder",
    "draw",
    "find_photos",
    "load_photo",
    "register",
]

_MODULES = {
    "Captioner": "inference.captioner",
    "Encoding": "inference.encoding",
    "Explanation": "inference.explanation",
    "Index": "search.index",
    "Match": "search.index",
    "Photo": "io.images",
    "Regions": "regions",
    "caption_folder": "inference.folder_job",
    "draw": "io.drawing",
    "find_photos": "io.photo_paths",
    "load_photo": "io.images",
}


def __getattr__(name: str) -> Any:
    # `__lazy_modules__` would import torch here on Python 3.12, where the explorer must run without it.
    if name not in _MODULES:
        raise AttributeError(f"module 'cagnet' has no attribute {name!r}")
    return getattr(import_module(f"cagnet.{_MODULES[name]}"), name)
