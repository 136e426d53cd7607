"""The noun table, its losses and the choice of a name, on values that can be worked out on paper."""

import math

import pytest
import torch

from cagnet import CagnetError
from cagnet.inference.naming import NOUN_EXPONENT, OBJECTNESS_EXPONENT, Namer
from cagnet.language.taxonomy import Taxonomy
from cagnet.network.losses import TEACHER_WEIGHT, UNMATCHED_WEIGHT, GroundTruth, compute_name_losses
from cagnet.network.name_head import NounTable
from cagnet.network.region_head import RegionHead
from cagnet.settings import DetectorSettings

# Not in preorder, as a taxonomy that fine-tuning extended is not.
PARENTS = {
    "bird": "",
    "scenery": "",
    "penguin": "bird",
    "person": "",
    "king penguin": "penguin",
    "emperor penguin": "penguin",
    "owl": "bird",
    "rock": "scenery",
    "man": "person",
    "woman": "person",
}
TAXONOMY = Taxonomy(parents=PARENTS, unspoken=("scenery",), synonyms={"rock": ["stone"]}, teacher_count=10)


def encode(probabilities):
    return torch.tensor([[probabilities.get(noun, 1e-9) for noun in PARENTS]]).log()


@pytest.fixture
def namer():
    """Its features are the logits of the nouns, and every box has an objectness of one half."""
    head = RegionHead(DetectorSettings(width=10), TAXONOMY, 8, 8, 16).requires_grad_(False)
    head.nouns.teacher_rows.copy_(torch.eye(10))
    head.score.weight.zero_()
    head.score.bias.zero_()
    return Namer(head, TAXONOMY)


def test_probabilities_are_summed_up_the_tree(namer):
    features = torch.randn(3, 10, generator=torch.Generator().manual_seed(0))
    own, summed = features.softmax(dim=1), namer.head.nouns.compute_probabilities(features)
    for index in range(10):
        beneath = [index in lineage for lineage in TAXONOMY.lineages]
        assert namer.head.nouns.get_subtree_mask(torch.tensor(index)).tolist() == beneath
        assert torch.allclose(summed[:, index], own[:, beneath].sum(dim=1), atol=1e-6)


@pytest.mark.parametrize(
    ("probabilities", "label", "probability"),
    [
        ({"king penguin": 0.9, "owl": 0.1}, "king penguin", 0.9),
        ({"king penguin": 0.4, "emperor penguin": 0.4, "penguin": 0.2}, "penguin", 1),
        ({"king penguin": 0.15, "owl": 0.15, "bird": 0.7}, "bird", 1),
        ({"scenery": 0.5, "rock": 0.4, "owl": 0.1}, "rock", 0.4),
        ({"man": 0.5, "woman": 0.5}, "person", 1),
        ({"man": 0.95, "woman": 0.05}, "man", 0.95),
        ({"owl": 0.55, "person": 0.45}, "person", 0.45),
    ],
)
def test_a_name_is_as_specific_as_it_is_sure(namer, probabilities, label, probability):
    names = namer.name(encode(probabilities))
    assert TAXONOMY.get_label(int(names.nouns)) == label
    assert float(names.scores) == pytest.approx(
        0.5**OBJECTNESS_EXPONENT * probability**NOUN_EXPONENT, abs=1e-4
    )


def test_a_list_of_names_restricts_the_choice_without_inflating_the_score(namer):
    spellings = namer.resolve_names(["Owls", "stone"])
    assert list(spellings.values()) == ["owl", "stone"]
    names = namer.name(encode({"man": 0.97, "rock": 0.02, "owl": 0.01}), list(spellings))
    assert spellings[int(names.nouns)] == "stone" and names.scores < 0.1
    with pytest.raises(CagnetError, match=r"'pengiun'; similar names are penguin"):
        namer.resolve_names(["pengiun"])


def compute_losses(box, probabilities, teacher=None, absent=()):
    truth = GroundTruth(
        torch.tensor([[[0.0, 0, 10, 10]]]), torch.tensor([[True]]), torch.tensor([[2]])
    )  # a penguin
    absent_mask = torch.tensor([[noun in absent for noun in PARENTS]])
    logits, boxes = encode(probabilities)[None], torch.tensor([[box]], dtype=torch.float)
    teacher_logits = teacher and encode(teacher)[None]
    table = NounTable(TAXONOMY, 4)
    return compute_name_losses(table, logits, boxes, truth.valid_mask, truth, absent_mask, teacher_logits)


def test_a_label_permits_its_hyponyms_and_the_teacher_apportions_among_them():
    student = {"king penguin": 0.6, "emperor penguin": 0.2, "owl": 0.2}
    assert float(compute_losses((0, 0, 10, 9), student)["region_subject"]) == pytest.approx(-math.log(0.8))
    terms = compute_losses((0, 0, 10, 9), student, {"emperor penguin": 0.01, "rock": 0.99})
    expected = -math.log(0.8) - TEACHER_WEIGHT * math.log(0.25)
    assert float(terms["region_subject"]) == pytest.approx(expected, abs=1e-3)
    assert (
        compute_losses((0, 0, 10, 9), student, student)["name_distillation"]
        < 1e-5
        < terms["name_distillation"]
    )


def test_a_box_without_a_label_is_not_background():
    student = {"owl": 0.75, "rock": 0.25}
    assert float(compute_losses((50, 50, 60, 60), student)["region_subject"]) == pytest.approx(0, abs=1e-6)
    ruled_out = compute_losses((50, 50, 60, 60), student, absent=["owl"])["region_subject"]
    assert float(ruled_out) == pytest.approx(-UNMATCHED_WEIGHT * math.log(0.25))
