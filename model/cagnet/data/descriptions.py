"""What the network learns from one phrase: its subject for the name head, and its words for the decoder."""

from collections.abc import Sequence
from typing import NamedTuple

from cagnet.data.annotations import AnnotatedPhoto
from cagnet.data.labels import ClassLabels
from cagnet.language.taxonomy import Taxonomy
from cagnet.language.templates import get_subject_text, make_template


class TrainingData(NamedTuple):
    photos: Sequence[AnnotatedPhoto]
    labels: ClassLabels | None = None


class Description(NamedTuple):
    text: str  # a template for a named decoder, or "" where the taxonomy lacks the subject of one
    noun: int  # or -1


class DescriptionParser:
    def __init__(self, taxonomy: Taxonomy, *, named: bool) -> None:
        self.taxonomy, self.named = taxonomy, named
        self.parsed: dict[str, tuple[Description, str]] = {}

    def parse_photo(self, photo: AnnotatedPhoto, labels: ClassLabels | None) -> list[Description]:
        present = {self.taxonomy.get_label(noun): noun for noun in self.get_present_nouns(photo, labels)}
        return [
            description._replace(noun=present.get(subject, description.noun))
            for description, subject in map(self._parse_phrase, photo.phrases)
        ]

    def get_present_nouns(self, photo: AnnotatedPhoto, labels: ClassLabels | None) -> list[int]:
        nouns = labels.present.get(photo.id, ()) if labels else ()
        return [self.taxonomy.indices[noun] for noun in nouns if noun in self.taxonomy.indices]

    def _parse_phrase(self, phrase: str) -> tuple[Description, str]:
        if not self.taxonomy.nouns:
            return Description(phrase, -1), ""
        if phrase not in self.parsed:
            template, noun = make_template(phrase, self.taxonomy) or ("", -1)
            subject = get_subject_text(phrase, self.taxonomy)
            self.parsed[phrase] = Description(template if self.named else phrase, noun), subject
        return self.parsed[phrase]
