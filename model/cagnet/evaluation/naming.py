"""Score a model's labels against class boxes: their accuracy, specificity and calibration."""

from collections import Counter

import numpy as np
import torch
from torchvision.ops import box_iou
from tqdm import tqdm

from cagnet.data.instances import Instances
from cagnet.errors import CagnetError
from cagnet.inference.feature_cache import iterate_encodings
from cagnet.inference.pipeline import Model
from cagnet.inference.selection import DEFAULT
from cagnet.language.taxonomy import PERSON, load_builtin_taxonomy

MATCH_IOU = 0.5
SCORE_BIN_EDGES = (0.0, 0.3, 0.5, 0.7, 0.9, 1.0)


def evaluate_names(model: Model, instances: Instances, *, exhaustive: bool) -> dict[str, float]:
    """Label each true box, and score each detected region that the annotations can verify.

    A region is correct if it matches a true box whose class is compatible with its label. Those are scored
    that name one of an `exhaustive` set's classes, or else those that match a true box.
    """
    model_taxonomy, photos = model.detector.taxonomy, instances.photos
    if model_taxonomy.nouns[: model_taxonomy.teacher_count] != load_builtin_taxonomy().nouns:
        raise CagnetError("these weights do not have the built-in nouns, so their labels cannot be scored")
    taxonomy = model_taxonomy.add_roots(instances.taxonomy.nouns[model_taxonomy.teacher_count :])
    indices = [taxonomy.find_noun(noun) for noun in instances.taxonomy.nouns]
    annotated = {indices[noun] for noun in instances.classes}
    outcomes, person_outcomes, scored = Counter[str](), Counter[str](), list[tuple[float, bool]]()
    for batch in tqdm(
        iterate_encodings(model.backbone, [photo.path for photo in photos]), "Naming", disable=None
    ):
        for index, encoding in batch.items():
            classes = [indices[form.noun] or 0 for form in photos[index].classes]
            true_boxes = photos[index].boxes.double() * torch.tensor([encoding.width, encoding.height] * 2)
            _, captioned = model.caption([encoding], [true_boxes.numpy()])
            for noun, expected in zip(captioned.subjects.names.nouns.tolist(), classes, strict=True):
                is_exact = expected in taxonomy.lineages[noun]
                outcomes[
                    "exact" if is_exact else "general" if taxonomy.are_related(noun, expected) else "wrong"
                ] += 1
                if taxonomy.is_descendant(expected, PERSON):
                    person_outcomes[taxonomy.nouns[taxonomy.lineages[noun][0]]] += 1

            (regions,), captioned = model.caption([encoding], DEFAULT)
            matches = (box_iou(torch.from_numpy(regions.boxes), true_boxes) >= MATCH_IOU).tolist()
            nouns = captioned.subjects.names.nouns.tolist()
            for noun, score, row in zip(nouns, regions.scores.tolist(), matches, strict=True):
                matched = [expected for expected, is_match in zip(classes, row, strict=True) if is_match]
                if annotated.intersection(taxonomy.lineages[noun]) if exhaustive else matched:
                    scored.append((score, any(taxonomy.are_related(noun, other) for other in matched)))

    metrics = {"true_boxes": float(outcomes.total())}
    metrics |= {name: outcomes[name] / max(outcomes.total(), 1) for name in ("exact", "general", "wrong")}
    if person_outcomes:
        metrics["person_boxes"] = person_outcomes.total()
        metrics |= {f"person_as_{root}": count for root, count in person_outcomes.most_common()}
    return metrics | compute_reliability(*np.reshape(scored, (-1, 2)).T)


def compute_reliability(scores: np.ndarray, is_correct: np.ndarray) -> dict[str, float]:
    """For each bin of scores: its region count, their mean score, and the fraction correct."""
    bins, metrics = np.digitize(scores, SCORE_BIN_EDGES[1:-1]), dict[str, float]()
    for index in np.unique(bins):
        name, mask = f"score_{SCORE_BIN_EDGES[index]}_to_{SCORE_BIN_EDGES[index + 1]}", bins == index
        metrics[f"{name}_regions"] = int(mask.sum())
        metrics |= {
            f"{name}_mean": float(scores[mask].mean()),
            f"{name}_right": float(is_correct[mask].mean()),
        }
    return metrics
