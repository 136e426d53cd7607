"""Import torchvision without torch's compiler, whose import takes as long as torch's own."""

import sys
from importlib import import_module

import torch  # noqa: F401 (imported eagerly, before the filter applies)

# It imports the compiler for a deterministic `roi_align` on GPUs, which is rarely called.
LAZY_IMPORT = "torchvision.ops.roi_align", "torch._dynamo.utils"


def import_torchvision() -> None:
    """Before Python 3.15, or where the host program configures lazy imports itself, this does nothing."""
    if (
        sys.version_info >= (3, 15)
        and sys.get_lazy_imports() == "normal"
        and not sys.get_lazy_imports_filter()
    ):
        sys.set_lazy_imports_filter(lambda importer, name, _: (importer, name) == LAZY_IMPORT)
        sys.set_lazy_imports("all")
        try:
            import_module("torchvision")
        finally:
            sys.set_lazy_imports("normal")
            sys.set_lazy_imports_filter(None)
