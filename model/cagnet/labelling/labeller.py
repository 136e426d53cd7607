"""Gather the evidence on each photo's boxes, and write the descriptions in Visual Genome's layout."""

import json
import shutil
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor
from torchvision.ops import box_area
from tqdm import tqdm

from cagnet.data.instances import BoxedPhoto, read_instances, read_phrases
from cagnet.data.labels import FILE_NAME, ClassLabels
from cagnet.errors import CagnetError
from cagnet.formats.entries import ImageEntry
from cagnet.formats.visual_genome import write_visual_genome
from cagnet.inference.feature_cache import FeatureStore
from cagnet.inference.preparation import prepare_backbone, prepare_training_backbone
from cagnet.io.files import claim_directory, lock_for_writing, write_text
from cagnet.io.images import Photo, load_photo
from cagnet.labelling.colours import COLOUR_MAP_SIZE, compute_colour_fractions, compute_colour_map
from cagnet.labelling.describe import Describer, Evidence
from cagnet.labelling.lexicon import DISTRACTORS
from cagnet.labelling.mentions import Mention
from cagnet.labelling.phrase_bank import PhraseBank
from cagnet.labelling.scenery import Area, SceneryFinder, compute_object_mask, create_cell_boxes
from cagnet.labelling.teacher import MODEL, Teacher
from cagnet.language.taxonomy import PERSON
from cagnet.language.tokens import COLOURS
from cagnet.network.backbone import Backbone
from cagnet.network.boxes import compute_intersections, get_centres, get_extents
from cagnet.recipes import load_recipe
from cagnet.runtime.devices import choose_device

# As fractions of the photo. The first is one of the backbone's patches.
MIN_AREA, LARGE_AREA = 0.004, 0.02
SCENERY_SAMPLE_SIZE = 1200
MARKER = "labelling.json"


class Labeller:
    """The constructor runs both models over the photos. Their outputs are cached, so a rerun resumes."""

    def __init__(self, photos: list[BoxedPhoto], phrase_bank: PhraseBank, device: torch.device) -> None:
        self.phrase_bank, self.teacher, prompts = phrase_bank, Teacher(device), phrase_bank.get_prompts()
        self.describer = Describer(
            phrase_bank, dict(zip(prompts, self.teacher.embed_phrases(prompts), strict=True))
        )
        paths = [photo.path for photo in photos]
        # Training's own backbone and cache, so that training reuses these features.
        backbone = prepare_backbone(Backbone(load_recipe("detector").backbone, pretrained=True), device)
        self.features = FeatureStore(prepare_training_backbone(backbone), paths)
        self.teacher.cache_tokens(paths, self.features.keys)
        self.indices = {path: index for index, path in enumerate(paths)}
        self.photos = [photo for index, photo in enumerate(photos) if index in self.features]
        if not self.photos:
            raise CagnetError("none of the photos can be read")
        sample = self.photos[:: -(-len(self.photos) // SCENERY_SAMPLE_SIZE)]
        self.scenery = SceneryFinder(map(self._create_scenery_sample, tqdm(sample, "Learning scenery")))

    def _get_feature_grid(self, photo: BoxedPhoto) -> Tensor:
        return self.features[self.indices[photo.path]].features.permute(1, 2, 0).float()

    def _embed_boxes(self, photo: BoxedPhoto, boxes: Tensor) -> Tensor:
        tokens = self.teacher.token_cache[self.features.keys[self.indices[photo.path]]]["tokens"]
        return self.teacher.embed_boxes(tokens[None], boxes[None])[0].cpu()

    def _create_scenery_sample(self, photo: BoxedPhoto) -> tuple[Tensor, Tensor, Tensor]:
        grid = self._get_feature_grid(photo)
        side, cells = len(grid), slice(None, None, 5)
        embeddings = self._embed_boxes(photo, create_cell_boxes(side)[cells])
        prompts = [
            *(phrase_set.get_prompts() for phrase_set in self.phrase_bank.scenery.values()),
            DISTRACTORS,
        ]
        prompt_embeddings = [
            torch.stack([self.describer.vectors[prompt] for prompt in category_prompts])
            for category_prompts in prompts
        ]
        cosines = torch.stack([(embeddings @ phrases.T).amax(dim=1) for phrases in prompt_embeddings], dim=1)
        return grid.flatten(0, 1)[cells], cosines, compute_object_mask(photo.boxes, side)[cells]

    def describe(self, photo: BoxedPhoto, pixels: Photo) -> Iterator[tuple[Tensor, str]]:
        """Normalized boxes and their phrases."""
        grid, scenery_nouns = self._get_feature_grid(photo), list(self.phrase_bank.scenery)
        areas = self.scenery.find_areas(grid, compute_object_mask(photo.boxes, len(grid)))
        nouns = [*(form.noun for form in photo.classes), *(scenery_nouns[area.category] for area in areas)]
        boxes = torch.cat([photo.boxes, *(area.box[None] for area in areas)])
        colours, box_areas = compute_colour_map(pixels.image), box_area(boxes)
        embeddings = self._embed_boxes(photo, boxes)
        taxonomy = self.phrase_bank.taxonomy
        is_person = torch.tensor([taxonomy.is_descendant(form.noun, PERSON) for form in photo.classes]).bool()
        colour_fractions = compute_colour_fractions(
            colours, _get_colour_boxes(photo, is_person), _compute_occlusion_mask(photo, is_person)
        )
        colour_fractions += [_compute_area_colours(colours, area) for area in areas]
        touching, supporting = _compute_contact_masks(boxes, len(photo.classes))
        mentions = self._find_mentions(photo)
        for row in (box_areas >= MIN_AREA).nonzero()[:, 0].tolist():
            touching_nouns, supporting_nouns = (
                {nouns[other] for other in contact[row].nonzero()[:, 0]} for contact in (touching, supporting)
            )
            is_large = bool(box_areas[row] >= LARGE_AREA)
            evidence = Evidence(
                embeddings[row],
                colour_fractions[row],
                touching_nouns,
                supporting_nouns,
                mentions.get(row, []),
                is_large,
            )
            if row >= len(photo.classes):
                yield (
                    boxes[row],
                    self.describer.describe_scenery(self.phrase_bank.scenery[nouns[row]], evidence),
                )
            elif taxonomy.nouns[nouns[row]] not in taxonomy.unspoken:
                yield boxes[row], self.describer.describe(photo.classes[row], evidence)

    def _find_mentions(self, photo: BoxedPhoto) -> dict[int, list[Mention]]:
        """The captions' mentions of each object that is clearly the main one of its class."""
        box_areas, mentions_by_row = box_area(photo.boxes).tolist(), dict[int, list[Mention]]()
        for caption in photo.captions:
            mentions = list(self.phrase_bank.parser.parse_mentions(caption))
            lineages = (self.phrase_bank.taxonomy.lineages[mention.noun] for mention in mentions)
            subjects = [max(photo.present.intersection(lineage), default=-1) for lineage in lineages]
            for mention, subject in zip(mentions, subjects, strict=True):
                rows = [row for row, form in enumerate(photo.classes) if form == (subject, False)]
                rows.sort(key=lambda row: -box_areas[row])
                if (
                    rows
                    and subjects.count(subject) == 1
                    and all(2.5 * box_areas[row] < box_areas[rows[0]] for row in rows[1:])
                ):
                    # After a later noun, a phrase is usually about the sentence's subject.
                    mentions_by_row.setdefault(rows[0], []).append(
                        mention if mention.is_first else mention._replace(tail="")
                    )
        return mentions_by_row


def _get_colour_boxes(photo: BoxedPhoto, is_person: Tensor) -> Tensor:
    """Where each object's colour is read: a person's chest, and the whole of anything else."""
    chest = photo.boxes[:, :2].repeat(1, 2) + get_extents(photo.boxes).repeat(1, 2) * torch.tensor(
        [0.2, 0.2, 0.8, 0.6]
    )
    return torch.where(is_person[:, None], chest, photo.boxes)


def _compute_occlusion_mask(photo: BoxedPhoto, is_person: Tensor) -> Tensor:
    """Whether object j may occlude object i: it is much smaller, or a person on furniture or a vehicle."""
    box_areas = box_area(photo.boxes)
    is_seat = is_person & ~is_person[:, None] & (box_areas < 5 * box_areas[:, None])
    return is_seat | (box_areas < 0.6 * box_areas[:, None])


def _compute_area_colours(colours: Tensor, area: Area) -> dict[str, float]:
    inside = torch.nn.functional.interpolate(area.cells[None, None].float(), COLOUR_MAP_SIZE).flatten()
    return dict(zip(COLOURS, (inside @ colours / inside.sum()).tolist(), strict=True))


def _compute_contact_masks(boxes: Tensor, object_count: int) -> tuple[Tensor, Tensor]:
    """Whether box i touches box j, and whether j could support it. `object_count` objects come first."""
    padded = boxes + torch.tensor([-0.02, -0.02, 0.02, 0.02])
    intersections, box_areas = compute_intersections(padded), box_area(padded)
    touching = intersections > 0.25 * torch.minimum(box_areas[:, None], box_areas)
    centre_x, bottom = get_centres(boxes)[:, :1], boxes[:, 3:]
    is_above_or_inside = (padded[:, 0] < centre_x) & (centre_x < padded[:, 2]) & (padded[:, 1] < bottom)
    # A rider's feet may hang below the horse's back, but not below the horse.
    tolerance = torch.where(torch.arange(len(boxes)) < object_count, 0.05, 0.02)
    return touching, (intersections > 0) & is_above_or_inside & (bottom < padded[:, 3] + tolerance)


@torch.inference_mode()
def label(
    instances: Path,
    image_directory: Path,
    phrases: Path,
    captions: Path | None,
    output_directory: Path,
    device: str | None = None,
    *,
    exhaustive: bool = True,
) -> int:
    """Write a training set, whose `images/` links to the photos, and return its region count.

    `exhaustive` means that every instance of every class is boxed, so that a missing box is evidence.
    """
    (photos, taxonomy, classes), phrase_counts = (
        read_instances(instances, image_directory, captions),
        read_phrases(phrases),
    )

    with lock_for_writing(output_directory):
        marker_text = json.dumps({"format": 1, "labels": "model-labelled", "model": MODEL})
        claim_directory(output_directory / MARKER, marker_text, "set from another labelling model")
        sentences = [caption for photo in photos for caption in photo.captions]
        phrase_bank = PhraseBank(taxonomy, classes, phrase_counts, sentences, exhaustive=exhaustive)
        labeller = Labeller(photos, phrase_bank, choose_device(device))

        entries = []
        for photo in tqdm(labeller.photos, "Describing"):
            pixels, regions, image_id = load_photo(photo.path), [], photo.id
            scale = torch.tensor([pixels.width, pixels.height] * 2)
            for box, phrase in labeller.describe(photo, pixels):
                x0, y0, x1, y1 = (box * scale).round().int().tolist()
                regions.append((x0, y0, x1 - x0, y1 - y0, phrase))
            entries.append(ImageEntry(image_id, image_id, (pixels.width, pixels.height), regions))
            _link_photo(photo.path, output_directory / "images" / f"{image_id}{photo.path.suffix}")
        labels = ClassLabels(
            exhaustive=[taxonomy.nouns[noun] for noun in sorted(phrase_bank.boxed)],
            present={
                photo.id: [taxonomy.nouns[noun] for noun in sorted(photo.present)]
                for photo in labeller.photos
            },
        )
        write_text(output_directory / FILE_NAME, labels.model_dump_json())
        return write_visual_genome(output_directory, entries, labels="model-labelled")


def _link_photo(photo: Path, link: Path) -> None:
    link.parent.mkdir(exist_ok=True)
    if link.resolve() == photo.resolve():
        return
    link.unlink(missing_ok=True)
    try:
        link.symlink_to(photo.resolve())
    except OSError:  # Windows allows links only to some users
        shutil.copyfile(photo, link)
