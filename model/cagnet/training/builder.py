"""Build the network that a recipe trains, new or from earlier weights, and store the result."""

from collections import Counter
from collections.abc import Sequence
from math import ceil
from pathlib import Path

import torch
from torch import nn

from cagnet.data.descriptions import DescriptionParser, TrainingData
from cagnet.errors import CagnetError
from cagnet.inference.detection import RegionFinder
from cagnet.inference.preparation import prepare_backbone
from cagnet.labelling.teacher import Teacher
from cagnet.language.attributes import load_or_build_vocabulary
from cagnet.language.taxonomy import Taxonomy
from cagnet.language.templates import SLOTS
from cagnet.language.vocabulary import Vocabulary
from cagnet.network.backbone import Backbone
from cagnet.network.cells import Cells
from cagnet.network.decoder import Decoder
from cagnet.network.detector import Detector
from cagnet.recipes.checks import check_inherited_settings
from cagnet.settings import BackboneSettings, DecoderSettings, Recipe
from cagnet.storage.weights import Manifest, Variant, Weights, build_decoder, save_weights
from cagnet.training.inputs import RegionFeatureInputs
from cagnet.training.nouns import add_subjects, build_teacher_taxonomy, reduce_embeddings
from cagnet.training.objective import Objective
from cagnet.training.teaching import gather_examples, teach_names


def build_objective(
    recipe: Recipe, sets: Sequence[TrainingData], start_weights: str | Path | None, device: torch.device
) -> tuple[Objective, Vocabulary]:
    """Modules loaded from `start_weights` keep their settings, which replace those of `recipe`."""
    mode, teacher = recipe.training.start, Teacher(device) if recipe.uses_teacher else None
    copied_head_count = 0
    if mode == "scratch":
        if start_weights is not None and not recipe.training.warm_start:
            raise CagnetError("this recipe trains from scratch, so it takes no --weights")
        backbone, detector = _build_detector(recipe, sets, teacher)
        if recipe.training.warm_start:
            weights = Weights.open(start_weights)
            name = weights.resolve_variant(None)
            copied_head_count = _copy_detector(weights, backbone, detector)
        if recipe.training.freeze_detector:
            backbone.freeze()
    else:
        weights = Weights.open(start_weights)
        name = weights.resolve_variant(recipe.variant if mode == "variant" else None)
        backbone = weights.load_backbone()
        detector = weights.load_detector(weights.manifest.variants[name].detector, backbone)
        inherited = {"backbone": weights.manifest.backbone, "detector": detector.settings}
        decoder_settings = {"decoder": weights.manifest.variants[name].decoder} if mode == "variant" else {}
        check_inherited_settings(recipe, inherited | decoder_settings)
        if mode == "variant":
            recipe = _adapt_fine_tuning(recipe, weights.manifest.variants[name].decoder, sets)
        if not (recipe.training.trains_decoder_only or backbone.settings.frozen):
            backbone.requires_grad_()
        else:
            backbone.freeze()

    if mode == "variant":
        trained = weights.load_decoder(name)
        if recipe.training.teaches_names:
            detector = _extend_noun_table(prepare_backbone(backbone, device), detector, recipe, sets)
            taxonomy = detector.taxonomy
        else:
            taxonomy = add_subjects(detector.taxonomy, sets, recipe.language.subjects)
            detector = _copy_overlapping(detector, Detector(detector.settings, backbone, taxonomy))
        # Fine-tuning keeps the attributes that the weights have, so it needs no tagger.
        language = recipe.language.model_copy(update={"tagged": False})
        added = load_or_build_vocabulary(_count_texts(sets, taxonomy, named=trained.settings.named), language)
        vocabulary = weights.vocabulary.add_words(added)
        decoder = build_decoder(trained.settings, detector.settings, vocabulary)
        decoder.word_bias.data.fill_(trained.word_bias.data.median())
        decoder = _copy_overlapping(trained, decoder)
    else:
        named = recipe.decoder.named and detector.taxonomy.teacher_count > 0
        vocabulary = load_or_build_vocabulary(
            _count_texts(sets, detector.taxonomy, named=named), recipe.language
        )
        if named and not set(SLOTS) & set(vocabulary.words):
            raise CagnetError(
                "no description has a subject in the name head's taxonomy: set decoder.named=false"
            )
        settings = recipe.decoder.model_copy(update={"named": named})
        decoder = _initialize_normal(
            build_decoder(settings, detector.settings, vocabulary), recipe.training.init_std
        )
        if recipe.training.warm_start and (mode == "detector" or recipe.training.freeze_detector):
            _copy_local_branch(weights.load_decoder(name), weights.vocabulary, decoder, vocabulary)
    actual_settings = {
        "backbone": backbone.settings,
        "detector": detector.settings,
        "decoder": decoder.settings,
    }
    return Objective(
        recipe.model_copy(update=actual_settings),
        backbone,
        detector,
        decoder,
        len(sets),
        teacher,
        copied_head_count,
    ), vocabulary


def _adapt_fine_tuning(recipe: Recipe, decoder: DecoderSettings, sets: Sequence[TrainingData]) -> Recipe:
    """Only a `named` decoder can use a taught name. With any other, the detector trains too."""
    training = recipe.training
    changes: dict[str, object] = {"freeze_detector": training.freeze_detector and decoder.named}
    if changes["freeze_detector"] and training.max_epochs:
        photo_count = sum(len(data.photos) for data in sets)
        changes["steps"] = min(training.steps, ceil(training.max_epochs * photo_count / training.batch))
    return recipe.model_copy(update={"training": training.model_copy(update=changes)})


def _extend_noun_table(
    backbone: Backbone, detector: Detector, recipe: Recipe, sets: Sequence[TrainingData]
) -> Detector:
    photos = [photo for data in sets for photo in data.photos]
    inputs = RegionFeatureInputs(
        photos, backbone, RegionFinder(detector.to(backbone.device)), DecoderSettings()
    )
    table = teach_names(
        detector.cpu().head, *gather_examples(inputs, detector.taxonomy, recipe.language.subjects)
    )
    detector.head.nouns, detector.taxonomy = table, table.taxonomy
    return detector


def restore_objective(recipe: Recipe, weights: Weights, set_count: int) -> tuple[Objective, Vocabulary]:
    """The network of a run, from its stored `recipe` and the `weights` of its last checkpoint."""
    backbone = weights.load_backbone(trainable=recipe.training.start == "scratch")
    if recipe.training.start == "variant" and not backbone.settings.frozen:
        backbone.requires_grad_()
    detector, decoder = weights.load_detector(recipe.variant, backbone), weights.load_decoder(recipe.variant)
    return Objective(recipe, backbone, detector, decoder, set_count), weights.vocabulary


def _build_detector(
    recipe: Recipe, sets: Sequence[TrainingData], teacher: Teacher | None
) -> tuple[Backbone, Detector]:
    backbone = Backbone(recipe.backbone, pretrained=recipe.backbone.pretrained)
    taxonomy = (
        build_teacher_taxonomy(sets) if teacher else add_subjects(Taxonomy(), sets, recipe.language.subjects)
    )
    if any(head >= len(recipe.detector.score_weights) for head in taxonomy.score_heads.values()):
        raise CagnetError(f"detector.score_weights needs a value for each of the {len(sets)} training sets")
    detector = _initialize_normal(Detector(recipe.detector, backbone, taxonomy), recipe.training.init_std)
    if recipe.detector.pretrained_layers:
        detector.copy_pretrained_layers(recipe.backbone.name)
    if teacher and detector.head.nouns:
        rows = reduce_embeddings(teacher.embed_nouns(taxonomy), recipe.detector.names.embedding_size)
        detector.head.nouns.teacher_rows.copy_(rows)
        teacher.estimate_offset([photo.path for data in sets for photo in data.photos])
    return backbone, detector


def _count_texts(sets: Sequence[TrainingData], taxonomy: Taxonomy, *, named: bool) -> Counter[str]:
    parser = DescriptionParser(taxonomy, named=named)
    descriptions = (parser.parse_photo(photo, data.labels) for data in sets for photo in data.photos)
    return Counter(description.text for photo in descriptions for description in photo if description.text)


def _initialize_normal[Module: nn.Module](module: Module, std: float) -> Module:
    for name, parameter in module.named_parameters():
        if std and parameter.ndim > 1 and not name.endswith("bias"):
            parameter.data.normal_(std=std)
    return module


def _copy_overlapping[Module: nn.Module](source: nn.Module, target: Module) -> Module:
    """`target` has the tensors of `source`, some of them with more rows: for new words, nouns or heads."""
    state = target.state_dict()
    for name, value in source.state_dict().items():
        if (
            name in state
            and value.shape[1:] == state[name].shape[1:]
            and value.numel() <= state[name].numel()
        ):
            state[name].view(-1)[: value.numel()] = value.flatten()
    return target


def _copy_detector(weights: Weights, backbone: Backbone, detector: Detector) -> int:
    """Returns the count of score heads that were copied."""
    source = weights.load_backbone(trainable=True)
    if _get_architecture(source.settings) != _get_architecture(backbone.settings):
        raise CagnetError("training.warm_start needs weights with the recipe's backbone and adapter_rank")
    trained = weights.load_detector(weights.manifest.variants[weights.resolve_variant(None)].detector, source)
    if trained.taxonomy.nouns != detector.taxonomy.nouns:
        trained.head.nouns = None
    _copy_overlapping(source.adapters, backbone.adapters)
    _copy_overlapping(trained, detector)
    return len(trained.settings.score_weights)


def _get_architecture(settings: BackboneSettings) -> dict[str, object]:
    return settings.model_dump(include={"kind", "name", "layers", "adapter_rank"})


@torch.no_grad()
def _copy_local_branch(
    source: Decoder, source_vocabulary: Vocabulary, decoder: Decoder, vocabulary: Vocabulary
) -> None:
    """Copy the words of both vocabularies, the local projection, and the local LSTM into every stage."""
    cells = source.stages[-1].cells
    are_builtin = isinstance(cells, Cells) and isinstance(decoder.stages[0].cells, Cells)
    if not are_builtin or cells.weight.shape[1:] != decoder.stages[0].cells.weight.shape[1:]:
        raise CagnetError(
            "training.warm_start needs a built-in cell with the width and gates of the weights' own: "
            "set it to false"
        )
    shared_words = [word for word in vocabulary.words if word in source_vocabulary.tokens]
    target_tokens, source_tokens = (
        [owner.tokens[word] for word in shared_words] for owner in (vocabulary, source_vocabulary)
    )
    decoder.embedding.weight[target_tokens] = source.embedding.weight[source_tokens]
    decoder.word_vectors[target_tokens] = source.word_vectors[source_tokens]
    decoder.word_bias[target_tokens] = source.word_bias[source_tokens]
    projection, source_projection = decoder.projections[0], source.projections[0]
    assert isinstance(projection, nn.Linear) and isinstance(source_projection, nn.Linear)
    shared_width = min(projection.in_features, source_projection.in_features)  # one may lack a name head
    projection.weight[:, :shared_width] = source_projection.weight[:, :shared_width]
    projection.bias.copy_(source_projection.bias)
    if decoder.name_projection and source.name_projection:
        decoder.name_projection.load_state_dict(source.name_projection.state_dict())
    for stage in decoder.stages:
        stage.cells.weight[0], stage.cells.bias[0] = cells.weight[0], cells.bias[0]


def export_weights(
    objective: Objective,
    vocabulary: Vocabulary,
    trained_on: Sequence[str],
    scores: dict[str, float],
    output_directory: Path,
) -> None:
    recipe, name = objective.recipe, objective.recipe.variant
    manifest = Manifest(
        backbone=recipe.backbone,
        backbone_checksum=objective.backbone.hub_checksum,
        detectors={name: recipe.detector},
        variants={
            name: Variant(
                detector=name, decoder=recipe.decoder, trained_on=tuple(trained_on), validation=scores
            )
        },
    )
    modules = {f"detector-{name}": objective.detector, f"decoder-{name}": objective.decoder}
    save_weights(output_directory, manifest, vocabulary, modules | objective.backbone.get_stored_modules())
