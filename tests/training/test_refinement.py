"""`refine-names` trains the name encoder on people's boxes, and changes nothing else."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from cagnet import Captioner
from cagnet.data.instances import BoxedPhoto
from cagnet.language.taxonomy import NounForm, load_builtin_taxonomy
from cagnet.storage.weights import Weights
from cagnet.training.refinement import PERSON_WEIGHT, compute_sampling_weights
from cagnet.training.refinement_targets import compute_targets
from support import EXAMPLES

CAT_BOX = [0, 0, 400, 300]


@pytest.mark.parametrize(
    ("coverage", "expected"), [("exhaustive", ["polar bear"]), ("partial", ["animal"]), ("described", [])]
)
def test_only_a_box_beside_an_object_excludes_its_name(coverage, expected):
    taxonomy = load_builtin_taxonomy()
    bear = taxonomy.indices["polar bear"]
    boxes = torch.tensor([[0, 0, 5, 10], [0, 0, 5, 8], [1, 1, 2, 2], [4, 0, 10, 10]]) / 10
    photo = BoxedPhoto("1", Path(), [NounForm(bear, False)], boxes[:1], {bear}, [])
    targets = compute_targets(photo, boxes, coverage, taxonomy)
    assert targets.nouns.tolist() == [bear, bear, -1, -1]
    on_bear, beside_bear = (
        [taxonomy.nouns[noun] for noun in row if noun >= 0] for row in targets.excluded[2:]
    )
    assert (on_bear, beside_bear) == ([], expected)


def test_sampling_favours_rare_nouns_and_people_and_gives_half_to_unmatched_boxes():
    weights = compute_sampling_weights(torch.tensor([-1, -1, 0, 1, *[2] * 500]), person=0)
    assert weights[:2].sum() == pytest.approx(weights[2:].sum().item())
    assert weights[2] == pytest.approx(PERSON_WEIGHT * weights[3].item()) and weights[3] > 2 * weights[4]


def write_instances(directory, class_name):
    shutil.copy(EXAMPLES / "cat.jpg", directory)
    instances = {
        "images": [{"id": 1, "file_name": "cat.jpg"}],
        "categories": [{"id": 1, "name": class_name}],
        "annotations": [{"image_id": 1, "category_id": 1, "bbox": CAT_BOX}],
    }
    (directory / "instances.json").write_text(json.dumps(instances))
    return directory / "instances.json"


def test_refinement_learns_the_class_and_changes_only_the_name_encoder(cli, tmp_path):
    output_directory, source = tmp_path / "refined", Weights.open().directory
    instances = write_instances(tmp_path, "tiger")
    assert cli("refine-names", "--exhaustive", instances, "--steps", 30, "--out", output_directory)[0] == 0
    assert Captioner.load(output_directory, "cpu").caption(EXAMPLES / "cat.jpg").labels[0] == "tiger"
    for path in source.glob("*.safetensors"):
        before, after = load_file(path), load_file(output_directory / path.name)
        assert all(
            torch.equal(value, after[name]) for name, value in before.items() if "name_encoder" not in name
        )
    assert "non-commercial" in (output_directory / "README.md").read_text()


def test_an_unknown_class_or_no_set_is_refused(cli, tmp_path):
    options = ["refine-names", "--out", tmp_path / "refined"]
    assert "lack the classes" in cli(*options, "--partial", write_instances(tmp_path, "zorblax"))[0]
    assert "no readable photo" in cli(*options)[0] and not (tmp_path / "refined").exists()
