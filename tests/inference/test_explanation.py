import math
from itertools import combinations

import pytest
import torch

from cagnet import CagnetError
from cagnet.inference.selection import compute_containment
from support import EXAMPLES

PHOTO = EXAMPLES / "photographer.jpg"


@pytest.fixture(scope="module", params=["L+G+N", "CAG-Net"])
def variant(request):
    return request.param


@pytest.fixture(scope="module")
def encoding(captioner):
    return captioner.encode(PHOTO)


@pytest.fixture(scope="module")
def regions(captioner, encoding, variant):
    return captioner.caption(encoding, variant=variant, top=4, threshold=0)


def test_neighbours_are_other_regions_whose_weights_sum_to_one(captioner, encoding, regions, variant):
    neighbours = captioner.explain(encoding, regions.boxes[0], variant).neighbours
    weights = [neighbour.weight for neighbour in neighbours]
    assert sum(weights) == pytest.approx(1) and weights == sorted(weights, reverse=True)
    assert max(neighbour.iou for neighbour in neighbours) <= 0.5
    boxes = [neighbour.box for neighbour in neighbours]
    assert captioner.caption(encoding, variant=variant, boxes=boxes).captions == [
        n.caption for n in neighbours
    ]


@pytest.mark.parametrize("row", range(4))
def test_contributions_add_up_to_each_words_logit(captioner, encoding, regions, variant, row):
    explanation = captioner.explain(encoding, regions.boxes[row], variant)
    assert " ".join(word.text for word in explanation.words) == explanation.caption == regions.captions[row]
    assert explanation.label == regions.labels[row] and not explanation.word_changes
    for word in explanation.words:
        assert sum(word.contributions.values()) == pytest.approx(word.logit, abs=1e-3)
        assert word.probability >= max(word.runners_up.values())
        assert all(map(math.isfinite, word.falls.values()))
    # The name supplies the subject, so removing the local cue can also raise a word's probability.
    assert max(abs(word.falls["local"]) for word in explanation.words) > 1e-3


def test_the_trained_values_given_as_changes_change_nothing(captioner, encoding, regions, variant):
    before = captioner.explain(encoding, regions.boxes[0], variant)
    changes = {"neighbours": len(before.neighbours), "coefficients": before.coefficients}
    after = captioner.explain(encoding, regions.boxes[0], variant, **changes)
    assert after.caption == before.caption
    assert [word.after for word in after.word_changes] == pytest.approx(
        [word.probability for word in before.words], abs=1e-4
    )


def test_a_change_acts_on_its_own_call_only(captioner, encoding, regions, variant):
    box = regions.boxes[0]
    before = captioner.explain(encoding, box, variant)
    dropped = captioner.explain(encoding, box, variant, dropped=[before.neighbours[0].id]).neighbours
    assert {n.id for n in dropped} == {n.id for n in before.neighbours[1:]}
    assert len(captioner.explain(encoding, box, variant, neighbours=3).neighbours) == 3
    inverted = {stage: {"local": -1} for stage in before.coefficients}
    assert captioner.explain(encoding, box, variant, coefficients=inverted).caption != before.caption
    assert captioner.explain(encoding, box, variant) == before
    with pytest.raises(CagnetError, match=r"cannot set coarse\.lokal"):
        captioner.explain(encoding, box, variant, coefficients={"coarse": {"lokal": 0}})


@torch.inference_mode()
def test_an_explanation_converts_to_tables_and_a_figure(captioner):
    explanation = captioner.explain(PHOTO, (20, 60, 330, 510))
    assert explanation.neighbours.to_pandas()["weight"].tolist() == [n.weight for n in explanation.neighbours]
    assert explanation.words.to_pandas()["falls.local"].tolist() == [
        w.falls["local"] for w in explanation.words
    ]
    image_axes, word_axes = explanation.plot().axes
    assert len(image_axes.images) == 1 and len(image_axes.patches) == 5
    assert [label.get_text() for label in word_axes.get_xticklabels()] == explanation.caption.split()


@pytest.mark.parametrize("name", ["coffee", "room", "street"])
def test_no_neighbour_is_a_fragment_of_another(captioner, name):
    encoding, taxonomy = captioner.encode(EXAMPLES / f"{name}.jpg"), captioner.load_taxonomy()
    neighbours = captioner.explain(encoding, (0, 0, 9, 9)).neighbours
    assert len(neighbours) >= 4
    for first, second in combinations(neighbours, 2):
        is_related = taxonomy.are_related(*map(taxonomy.find_noun, (first.label, second.label)))
        assert not (is_related and compute_containment(first.box, second.box) > 0.51)
