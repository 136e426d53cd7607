"""Score the network on held-out photos while it trains."""

from collections.abc import Sequence
from pathlib import Path

from cagnet.data.annotations import AnnotatedPhoto, read_annotations, read_splits
from cagnet.evaluation.evaluate import predict_split
from cagnet.evaluation.meteor import Meteor
from cagnet.evaluation.scores import compute_average_precisions, match_predictions
from cagnet.evaluation.word_loss import compute_word_loss
from cagnet.inference.pipeline import Model


def read_validation_photos(
    dataset_paths: Sequence[Path], limit: int, image_directory: Path | None
) -> list[AnnotatedPhoto]:
    """An equal count of the `val` photos of each set that has some."""
    directories = [directory for directory in dataset_paths if (read_splits(directory) or {}).get("val")]
    count = max(1, limit // max(1, len(directories)))
    return [
        photo
        for directory in directories
        for photo in read_annotations(directory, "val", image_directory=image_directory)[:count]
    ]


def compute_validation_scores(
    model: Model, photos: Sequence[AnnotatedPhoto], meteor: Meteor | None
) -> dict[str, float]:
    """Without METEOR, only the boxes are scored."""
    results = predict_split(model, photos)
    detected, truth = (
        compute_average_precisions(match_predictions(photos, regions, meteor))
        for regions in (results.detected, results.truth)
    )
    scores = {"val_box_AP": detected["box_AP"]}
    if meteor:
        scores |= {"val_mAP": detected["mAP"], "val_mAP_truth": truth["mAP"]}
    word_loss = round(compute_word_loss(results.losses), 4)
    return {name: round(score, 2) for name, score in scores.items()} | {"val_word_loss": word_loss}
