"""The variants that the page offers, from the shipped weights and from a user's own."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from cagnet import CagnetError, Captioner, Encoding, Photo
from cagnet.io.drawing import VARIANT_COLOURS
from cagnet.language.taxonomy import Taxonomy
from cagnet.storage.weights import Variant

type Encoder = Callable[[Photo], Encoding]
CUE_DESCRIPTIONS = {"local": "the box", "global": "the whole photo", "neighbouring": "its neighbours"}
BASELINE_VARIANTS = ("FCLN", "T-LSTM", "MHRN")
DEFAULT_COLOUR = "#b4a7ff"


@dataclass(frozen=True)
class System:
    label: str
    variant: str
    captioner: Captioner
    taxonomy: Taxonomy
    encode: Encoder

    @property
    def manifest_entry(self) -> Variant:
        return self.captioner.get_variant(self.variant)

    @property
    def colour(self) -> str:
        return VARIANT_COLOURS.get(self.label, DEFAULT_COLOUR)

    @property
    def is_baseline(self) -> bool:
        """Whether it is one of the other papers' systems, not an ablation of CAG-Net."""
        return self.variant in BASELINE_VARIANTS

    @property
    def input_description(self) -> str:
        decoder = self.manifest_entry.decoder
        stages = ", in two stages" if decoder.stages == 2 else ""
        feed = ", before its first word only" if decoder.feed == "first" else ""
        return " + ".join(CUE_DESCRIPTIONS[cue] for cue in decoder.cues) + stages + feed


def load_systems(
    weights_sources: Sequence[str], device: str | None, encode: Encoder | None = None
) -> dict[str, System]:
    """The systems by label, the default first. `encode` replaces the shipped `Captioner.encode`."""
    systems = {}
    for source in (*weights_sources, None):
        captioner = Captioner.load(source, device)
        for variant in captioner.variants:
            taxonomy = captioner.load_taxonomy(variant)
            label = variant if source is None else f"{variant} ({Path(source).resolve().name})"
            label = f"{variant} ({source})" if label in systems else label
            systems[label] = System(
                label, variant, captioner, taxonomy, (source is None and encode) or captioner.encode
            )
    return systems


def get_system(systems: Mapping[str, System], label: str) -> System:
    """The system with this label. An exact match takes precedence over a case-insensitive one."""
    matches = (system for system in systems.values() if system.label.casefold() == label.casefold())
    if system := systems.get(label) or next(matches, None):
        return system
    raise CagnetError(f"no variant {label!r:.80}: choose from {', '.join(systems)}")


def sort_by_context(systems: Mapping[str, System]) -> list[System]:
    """From the least context to the most, with the baselines last."""

    def get_key(system: System) -> tuple[bool, int, int]:
        decoder = system.manifest_entry.decoder
        return system.is_baseline, len(decoder.cues), decoder.stages

    return sorted(systems.values(), key=get_key)
