"""`evaluate_names`, with a fake model whose labels and regions are known."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from cagnet import CagnetError, Regions
from cagnet.data.instances import BoxedPhoto, Instances
from cagnet.evaluation.naming import compute_reliability, evaluate_names
from cagnet.language.taxonomy import NounForm, Taxonomy, load_builtin_taxonomy

BUILTIN = load_builtin_taxonomy()
TAXONOMY = Taxonomy.model_validate(BUILTIN.model_dump() | {"teacher_count": len(BUILTIN.nouns)})
WIDTH, HEIGHT = 500, 100
BOXES = [(x, 0, x + 100, 50) for x in range(0, WIDTH, 100)]
# The class and the predicted label of each of `BOXES`.
LABELS = [("dog", "dog"), ("dog", "beagle"), ("cat", "animal"), ("cat", "dog"), ("person", "cat")]
DETECTIONS = [
    (BOXES[0], 0.95, "beagle"),  # correct
    (BOXES[2], 0.91, "dog"),  # on a cat
    ((0, 0, 40, 50), 0.6, "dog"),  # IoU 0.4, so it matches no box
    (BOXES[3], 0.4, "animal"),  # correct, but no annotated class
    ((0, 60, 40, 90), 0.1, "car"),  # no annotated class and no match
]


class FakeModel:
    def __init__(self, taxonomy):
        self.detector, self.backbone = SimpleNamespace(taxonomy=taxonomy), None

    def caption(self, encodings, selection):
        boxes, scores, labels = zip(*DETECTIONS, strict=True)
        if isinstance(selection, list):
            np.testing.assert_allclose(selection[0], BOXES, atol=1e-3)
            boxes, scores, labels = BOXES, [1] * len(BOXES), [label for _, label in LABELS]
        names = SimpleNamespace(nouns=torch.tensor([self.detector.taxonomy.indices[name] for name in labels]))
        regions = Regions(np.array(boxes, dtype=float), np.array(scores), list(labels))
        return [regions], SimpleNamespace(subjects=SimpleNamespace(names=names))


@pytest.fixture
def instances(monkeypatch):
    encoding = SimpleNamespace(width=WIDTH, height=HEIGHT)
    monkeypatch.setattr("cagnet.evaluation.naming.iterate_encodings", lambda *_: [{0: encoding}])
    classes = [NounForm(BUILTIN.indices[name], False) for name, _ in LABELS]
    boxes, nouns = torch.tensor(BOXES) / torch.tensor([WIDTH, HEIGHT] * 2), {form.noun for form in classes}
    return Instances([BoxedPhoto("1", Path("1.jpg"), classes, boxes, nouns, [])], BUILTIN, nouns)


@pytest.mark.parametrize(
    ("exhaustive", "score_bin", "mean_score", "accuracy"),
    [(True, "score_0.5_to_0.7", 0.6, 0), (False, "score_0.3_to_0.5", 0.4, 1)],
)
def test_metrics_match_precomputed_values(instances, exhaustive, score_bin, mean_score, accuracy):
    expected = {"true_boxes": 5, "exact": 2 / 5, "general": 1 / 5, "wrong": 2 / 5}
    expected |= {"person_boxes": 1, "person_as_animal": 1}
    expected |= {"score_0.9_to_1.0_regions": 2, "score_0.9_to_1.0_mean": 0.93, "score_0.9_to_1.0_right": 0.5}
    expected |= {f"{score_bin}_regions": 1, f"{score_bin}_mean": mean_score, f"{score_bin}_right": accuracy}
    actual = evaluate_names(FakeModel(TAXONOMY), instances, exhaustive=exhaustive)
    assert actual == pytest.approx(expected)


def test_weights_without_the_builtin_nouns_are_refused(instances):
    with pytest.raises(CagnetError, match="do not have the built-in nouns"):
        evaluate_names(FakeModel(Taxonomy(parents={"dog": ""})), instances, exhaustive=True)


def test_a_score_bin_includes_its_lower_edge_and_the_last_includes_one():
    metrics = compute_reliability(np.array([0, 0.3, 1]), np.ones(3))
    bins = [name.removesuffix("_regions") for name in metrics if name.endswith("_regions")]
    assert bins == ["score_0.0_to_0.3", "score_0.3_to_0.5", "score_0.9_to_1.0"]
    assert compute_reliability(np.empty(0), np.empty(0)) == {}
