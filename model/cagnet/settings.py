"""Every setting of a recipe. The defaults suit a frozen backbone on a CPU."""

from typing import Annotated, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    model_validator,
)
from pydantic import PositiveInt as Count

Cue = Literal["local", "global", "neighbouring"]
BlockKind = Literal["residual", "resnext", "arb", "dcarb"]
NormKind = Literal["batch", "group"]
AttributeLevel = Literal["coarse", "fine", "frequent"]
Fraction = Annotated[float, Field(ge=0, le=1)]
# A variant's name is also the name of its weights file.
Name = Annotated[str, Field(pattern=r"^\w[\w+.-]{0,63}$")]


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class BackboneSettings(Settings):
    kind: Literal["transformer", "convolutional", "stem"] = "transformer"
    name: str = "vit_small_patch14_dinov2.lvd142m"  # a timm model; a stem takes only its first convolution
    layers: tuple[int, ...] = (8, 11)  # whose outputs are stacked; they must share a stride
    size: Count = 308
    training_size: NonNegativeInt = 0  # a smaller input size, used in training only
    detail: NonNegativeInt = 0  # photos are first downscaled to this side, to match the training resolution
    # "tiles" is "square", except that a wide or tall photo is encoded as overlapping squares.
    resize: Literal["square", "tiles", "longer-side"] = "square"
    # Whose bicubic filter. Torch's takes a sixth of the time, and differs by one level in a few pixels.
    resampler: Literal["torch", "pillow"] = "torch"
    pretrained: bool = True
    frozen: bool = True
    adapter_rank: NonNegativeInt = 0  # the LoRA rank for a frozen transformer, learned with the detector
    stem_block: BlockKind = "dcarb"
    stem_widths: tuple[Count, Count, Count, Count] = (128, 256, 512, 512)

    @property
    def is_on_hub(self) -> bool:
        """Whether the weights equal the Hub's, so that a weights directory omits them."""
        return self.pretrained and self.frozen and self.kind != "stem"

    @model_validator(mode="after")
    def _check_compatibility(self) -> Self:
        if self.adapter_rank and not (self.kind == "transformer" and self.frozen):
            raise ValueError("adapter_rank needs a frozen transformer")
        if self.training_size and (self.adapter_rank or not self.is_on_hub):
            raise ValueError("training_size needs a frozen, pretrained backbone without adapters")
        return self


class NeckSettings(Settings):
    width: NonNegativeInt = 128  # 0 passes the backbone's features on unchanged
    block: BlockKind = "residual"
    norm: NormKind = "group"
    blocks: NonNegativeInt = 0
    hourglasses: NonNegativeInt = 1


class NameSettings(Settings):
    # Of the teacher's noun embeddings after PCA. With 0 there is no teacher, and the name head is one
    # linear layer over the `language.subjects` most frequent subjects.
    embedding_size: NonNegativeInt = 0
    channels: Count = 768  # how many of the backbone's last channels it reads
    width: Count = 640


class DetectorSettings(Settings):
    neck: NeckSettings = NeckSettings()
    # One group for each scale of the hourglass, finest first, in pixels of the backbone's input.
    anchor_sizes: tuple[tuple[Count, ...], ...] = ((24, 48), (76, 112), (150, 200))
    proposals: Count = 300
    proposal_candidates: Count = 1000  # the top-scoring anchors that enter NMS
    proposal_overlap: Fraction = 0.7  # the NMS IoU; a lower one leaves fewer proposals on large objects
    pool_channels: NonNegativeInt = 48  # 0 pools every channel
    pool_size: Count = 5
    pool_margin: NonNegativeFloat = 0.15  # on each side, as a fraction of the box
    summary: bool = True  # also read the backbone's own features and the box's position in the photo
    width: Count = 512
    pretrained_layers: bool = False  # start from VGG's fully connected layers
    dropout: Fraction = 0.0
    score_weights: tuple[Fraction, ...] = (1.0,)  # one score head for each training set, and its weight
    agnostic_score: bool = False  # the last score head learns from every set, and from no background
    global_pooling: Literal["mean", "centre"] = "mean"  # of the backbone's patches, for the global cue
    names: NameSettings = NameSettings()

    @property
    def feature_size(self) -> int:
        return self.width + self.names.embedding_size

    @model_validator(mode="after")
    def _check_anchors(self) -> Self:
        if len(set(map(len, self.anchor_sizes))) != 1 or not self.anchor_sizes[0] or not self.score_weights:
            raise ValueError(
                "anchor_sizes needs equally many sizes for each scale, and score_weights a value"
            )
        return self


class ContextSettings(Settings):
    neighbours: Count = 20
    candidates: Literal["regions", "proposals"] = "regions"  # distinct detected regions, or the paper's
    selection: Literal["nearest", "random"] = "nearest"
    aggregation: Name = "graph"  # or linear, average, max, or a registered one
    similarity: Literal["learned", "dot"] = "learned"  # projections and relative position, or the paper's
    scale: PositiveFloat = 0.3  # multiplies the dot products of Eq. 2; the paper's is 1


class DecoderSettings(Settings):
    cues: tuple[Cue, ...] = ("local", "global", "neighbouring")
    context: ContextSettings = ContextSettings()
    # If set, the local and neighbouring cues come from each box's own crop, encoded at this side in pixels.
    crop_size: NonNegativeInt = 0
    local_only: bool = False  # every branch receives the local cue: a control for the parameter count
    stages: Literal[1, 2] = 2
    stage_skip: bool = True  # the refined stage also reads the coarse stage's inputs
    cell: Name = "lstm"  # or highway, reslstm, residual, or a registered one
    width: Count = 256
    feed: Literal["first", "every"] = "every"  # the steps at which an LSTM receives its cue
    fusion: Name = "adaptive2"  # or sum, product, concat, adaptive1, or a registered one
    attributes: tuple[AttributeLevel, ...] = ("coarse", "fine")  # one for each stage, or none
    # "image" predicts attributes before any word is read; "words" pools over the caption, as the paper does.
    attribute_source: Literal["image", "words"] = "image"
    named: bool = True  # the subject is a slot for the name head, where the detector has a teacher's table
    location: bool = False  # T-LSTM's box offsets, read from the caption
    tied_embeddings: bool = True
    dropout: Fraction = 0.2
    tidy: bool = True  # decode without repeated words and truncated endings
    end_penalty: float = 1.4  # subtracted from the end token's logit when decoding

    @model_validator(mode="after")
    def _check_compatibility(self) -> Self:
        if self.cues[:1] != ("local",) or len(set(self.cues)) < len(self.cues):
            raise ValueError("cues must start with local and name each cue once")
        if len(self.attributes) not in (0, self.stages):
            raise ValueError("attributes must name one level for each stage, or none")
        return self


class LanguageSettings(Settings):
    words: Count = 3500
    min_count: Count = 5
    tagged: bool = True  # find the fine and coarse attributes, which needs NLTK's data
    attributes: Count = 1000  # of each level
    subjects: NonNegativeInt = 0  # how many of the most frequent the name head learns without a teacher
    similarity: Fraction = 0.6  # Leacock-Chodorow over its maximum, at which a noun joins a hypernym


class LossSettings(Settings):
    detection: Literal["quality", "faster-rcnn"] = "quality"
    sentence: NonNegativeFloat = 1.0
    box: NonNegativeFloat = 0.1
    score: NonNegativeFloat = 0.1
    attribute: NonNegativeFloat = 0.01
    subject: NonNegativeFloat = 0.01  # the name head's cross-entropy; more also shapes the features
    distillation: NonNegativeFloat = 1.0  # its agreement with the teacher, where it has one


class TrainingSettings(Settings):
    # "detector" reuses a frozen detector and trains a new decoder; "variant" fine-tunes both.
    start: Literal["scratch", "detector", "variant"] = "scratch"
    # A new decoder copies the words and local branch of the detector's own. From scratch, the adapters and
    # the detector copy the tensors of --weights whose shapes match.
    warm_start: bool = False
    # From scratch, with `warm_start` and the teacher: only the name head, new score heads and the decoder
    # train. For a variant whose detector has a teacher's table: only new rows of it, and the decoder.
    freeze_detector: bool = False
    init_std: NonNegativeFloat = 0  # of the Gaussian that new weights start from; 0 keeps PyTorch's default
    steps: Count = 2500
    max_epochs: NonNegativeInt = 0  # lowers `steps` for a small set, where `teaches_names`; 0 does not
    batch: Count = 32  # photos in a step, over all processes and accumulation
    accumulation: Count = 1
    repeats: tuple[Count, ...] = ()  # how often an epoch samples each training set's photos; once by default
    regions: Count = 48  # proposals sampled per photo for the second stage
    proposal_overlap: Fraction = 0  # overrides detector.proposal_overlap in training; 0 does not
    captions: Count = 8  # the maximum of descriptions sampled per photo
    augment: bool = False  # mirror, zoom and blur the photos, which disables the feature caches
    optimizer: Literal["adamw", "sgd"] = "adamw"
    learning_rate: PositiveFloat = 4e-3
    weight_decay: NonNegativeFloat = 0.05
    schedule: Literal["linear", "halving"] = "linear"
    warmup: NonNegativeInt = 100
    halve_every: Count = 100_000
    clip: PositiveFloat = 5.0
    precision: Literal["no", "bf16", "fp16"] = "no"  # mixed precision, where the hardware gains from it
    workers: NonNegativeInt = 0
    log_every: Count = 20
    save_every: Count = 200
    validate_every: Count = 500
    validation_photos: Count = 400

    @property
    def teaches_names(self) -> bool:
        return self.start == "variant" and self.freeze_detector

    @property
    def trains_decoder_only(self) -> bool:
        return self.start == "detector" or self.teaches_names


class Recipe(Settings):
    variant: Name = "CAG-Net"
    seed: NonNegativeInt = 0
    backbone: BackboneSettings = BackboneSettings()
    detector: DetectorSettings = DetectorSettings()
    decoder: DecoderSettings = DecoderSettings()
    language: LanguageSettings = LanguageSettings()
    loss: LossSettings = LossSettings()
    training: TrainingSettings = TrainingSettings()

    @property
    def uses_teacher(self) -> bool:
        return self.training.start == "scratch" and self.detector.names.embedding_size > 0

    @model_validator(mode="after")
    def _check_one_noun_source(self) -> Self:
        if self.uses_teacher and self.language.subjects:
            raise ValueError(
                "language.subjects must be 0 where detector.names.embedding_size enables the teacher"
            )
        return self

    @model_validator(mode="after")
    def _check_frozen_detector(self) -> Self:
        training = self.training
        trains_name_head = training.warm_start and self.uses_teacher and not training.augment
        if training.freeze_detector and not (trains_name_head or training.teaches_names):
            raise ValueError(
                "training.freeze_detector needs training.start=variant, or else training.warm_start and "
                "detector.names.embedding_size without training.augment"
            )
        return self

    @model_validator(mode="after")
    def _check_crops(self) -> Self:
        is_cached = self.training.start == "detector" and not self.training.augment
        if self.decoder.crop_size and not (is_cached and self.detector.summary):
            raise ValueError(
                "decoder.crop_size needs training.start=detector and detector.summary, "
                "and excludes training.augment"
            )
        return self

    @model_validator(mode="after")
    def _check_attributes_exist(self) -> Self:
        tagged = self.language.tagged or self.training.start == "variant"
        if not tagged and {"coarse", "fine"} & set(self.decoder.attributes):
            raise ValueError("coarse and fine attributes need language.tagged")
        return self
