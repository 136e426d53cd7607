"""These need a CUDA GPU, and no download: the network is tiny and trains here."""

import subprocess
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torchvision.ops import nms

from cagnet import Captioner
from cagnet.data.annotations import read_annotations
from cagnet.network.boxes import compute_nms_mask
from support import CAGNET, TINY, create_random_boxes, read_log

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(scope="module")
def run(shapes, tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpu") / "run"
    changes = ["training={precision='bf16', steps=200, batch=8, save_every=200}", "backbone.frozen=false"]
    command = [*CAGNET, "train", TINY, "--data", shapes, "--out", folder]
    subprocess.run([*command, *(f"--set={change}" for change in changes)], check=True)
    return folder


def test_mixed_precision_training_learns(run):
    assert read_log(run)[-1]["loss"] < read_log(run)[0]["loss"] / 4


def test_half_precision_batches_agree_with_the_cpu(run, shapes):
    paths = [photo.path for photo in read_annotations(shapes)]
    cpu, gpu = (Captioner.load(run, device) for device in ("cpu", "cuda"))
    assert gpu.backbone.dtype == torch.half
    for path, batched in zip(paths, gpu.caption_all(paths, top=2, overlap=0.1), strict=True):
        expected = cpu.caption(path, top=2, overlap=0.1)
        for regions in (batched, gpu.caption(path, top=2, overlap=0.1)):
            ours, theirs = (each[np.argsort(each.captions).astype(int)] for each in (regions, expected))
            assert ours.captions == theirs.captions
            assert np.allclose(ours.scores, theirs.scores, atol=0.03)
            assert np.allclose(ours.boxes, theirs.boxes, atol=2)


def test_given_boxes_and_explanations_agree_with_the_cpu(run, shapes):
    photo, reasons = read_annotations(shapes)[0], []
    for captioner in (Captioner.load(run, device) for device in ("cpu", "cuda")):
        encoding = captioner.encode(photo.path)
        assert captioner.caption(encoding, boxes=photo.boxes).captions == photo.phrases
        reasons.append([word.probability for word in captioner.explain(encoding, photo.boxes[1]).words])
    assert reasons[1] == pytest.approx(reasons[0], abs=0.02)


def test_waits_for_the_gpu_do_not_grow_with_regions_or_words(run, shapes):
    captioner, paths = Captioner.load(run, "cuda"), [photo.path for photo in read_annotations(shapes)]

    def waits(photos, top):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            list(captioner.caption_all(photos, top=top, threshold=0, overlap=1, repeats=True))
            torch.cuda.set_sync_debug_mode("default")
        return sum("synchronizing" in str(warning.message) for warning in caught)

    waits(paths, 1)
    few, many = waits(paths[:2], 1), waits(paths * 4, 30)
    assert 0 < many <= few  # a wait for each photo, region or word would make `many` the greater


def test_batched_suppression_is_torchvisions():
    torch.manual_seed(0)
    boxes = create_random_boxes(5, 400).cuda()
    for photo, kept in zip(boxes, compute_nms_mask(boxes, 0.3), strict=True):
        assert kept.nonzero()[:, 0].tolist() == nms(photo, -torch.arange(400.0).cuda(), 0.3).tolist()


def test_threads_may_capture_and_replay_at_once(run, shapes):
    paths = [photo.path for photo in read_annotations(shapes)]
    captioners = [Captioner.load(run, "cuda") for _ in range(2)]
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda index: captioners[index % 2].caption(paths[index]).captions, range(8)))
    assert results == [captioners[0].caption(path).captions for path in paths]
