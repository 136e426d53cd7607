"""What a command loads, once the backbone has been compiled."""

import subprocess
import sys

import pytest
import torch

from cagnet import Captioner
from cagnet.inference.deferred_backbone import DeferredBackbone
from cagnet.inference.detection import RegionFinder
from cagnet.inference.encoding import encode_all
from cagnet.inference.preparation import compile_first_stage
from cagnet.language.taxonomy import Taxonomy
from cagnet.network.detector import Detector
from cagnet.runtime.compiled import can_compile
from cagnet.settings import DetectorSettings
from cagnet.storage.weights import Weights, save_weights
from support import EXAMPLES

CAT = EXAMPLES / "cat.jpg"
pytestmark = pytest.mark.skipif(not can_compile(torch.device("cpu")), reason="needs OpenVINO")


@pytest.mark.skipif(sys.version_info < (3, 15), reason="needs lazy imports")
def test_captioning_imports_neither_timm_nor_the_compiler(captioner):
    expected = captioner.caption(CAT).captions[0]
    code = (
        f"import sys, cagnet; print(cagnet.Captioner.load(device='cpu').caption({str(CAT)!r}).captions[0]);"
        "print(sorted({'timm', 'torch._dynamo', 'torchvision'} & sys.modules.keys()))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).splitlines() == [
        expected,
        "['torchvision']",
    ]


def test_a_deferred_backbone_is_compiled_again_if_its_cache_is_gone(captioner, tmp_path, monkeypatch):
    expected, deferred = captioner.encode(CAT), Captioner.load(device="cpu")
    monkeypatch.setenv("CAGNET_CACHE", str(tmp_path))
    assert isinstance(deferred.backbone, DeferredBackbone) and deferred.backbone_id == captioner.backbone_id
    assert torch.equal(deferred.encode(CAT).features, expected.features)


def test_concurrent_streams_encode_as_one_does(captioner):
    paths, errors = [CAT, EXAMPLES / "absent.jpg", EXAMPLES / "coffee.jpg", CAT], []
    batches = list(encode_all(captioner.backbone, enumerate(paths), errors.append))
    assert [list(batch) for batch in batches] == [[0], [2], [3]] and "absent.jpg" in str(errors[0])
    for ((index, encoding),) in map(dict.items, batches):
        assert torch.allclose(encoding.features, captioner.encode(paths[index]).features, atol=0.05)


@pytest.mark.parametrize("has_summary", [True, False])
@torch.inference_mode()
def test_the_compiled_first_stage_equals_torch(captioner, tmp_path, monkeypatch, has_summary):
    """The two detectors differ only in their weights, which the cache key must therefore include."""
    monkeypatch.setenv("CAGNET_FLOAT32", "1")
    weights, backbone = captioner.weights, captioner.backbone
    settings = DetectorSettings(summary=has_summary, width=16, neck={"width": 16})
    manifest = weights.manifest.model_copy(update={"detectors": {"tiny": settings}})
    encoding = captioner.encode(CAT)
    for seed in range(2):
        torch.manual_seed(seed)
        modules = {"detector-tiny": Detector(settings, backbone, Taxonomy())}
        save_weights(tmp_path, manifest, weights.vocabulary, modules)
        saved = Weights.open(tmp_path)
        compiled = compile_first_stage(saved, "tiny", backbone)
        finder = RegionFinder(saved.load_detector("tiny", backbone), compiled=compiled)
        actual, expected = encoding.detect(finder), encoding.detect(RegionFinder(finder.detector))
        assert compiled.is_loaded
        for pair in zip((*actual.maps, *actual.anchors), (*expected.maps, *expected.anchors), strict=True):
            assert torch.allclose(*pair, atol=1e-3)
