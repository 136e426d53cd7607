"""What CUDA graphs require of the functions that they capture, checked on a CPU."""

from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from cagnet.inference import detection
from cagnet.inference.detection import CANDIDATE_COUNT
from cagnet.inference.greedy_decoding import GreedyDecoder
from cagnet.network import boxes, proposals
from cagnet.network.backbone import BackboneOutput
from cagnet.runtime.cuda_graph import CudaGraphFunction
from cagnet.storage.weights import Weights
from support import EXAMPLES

# These read a tensor's values on the host, or copy values from it.
HOST_OPERATORS = {"_local_scalar_dense", "item", "equal", "is_nonzero", "nonzero", "nms", "lift_fresh"}


class OperatorRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names, self.reads_host_tensor = set(), False

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.names.add(operator.overloadpacket.__name__)
        self.reads_host_tensor |= any(
            torch.is_tensor(value) and value.is_cpu and value.ndim for value in args
        )
        return operator(*args, **(kwargs or {}))


@pytest.mark.parametrize("is_capturing", [False, True])
def test_captured_detection_equals_the_eager_one_without_the_host(captioner, monkeypatch, is_capturing):
    finder, encoding = captioner.model().finder, captioner.encode(EXAMPLES / "room.jpg")
    encoded = BackboneOutput(encoding.features[None].float(), encoding.class_tokens[None].float())
    sizes = torch.tensor([encoding.size], dtype=torch.float)
    with torch.inference_mode():
        expected = finder.find(encoded, sizes)
        monkeypatch.setattr(boxes, "is_capturing", lambda _: is_capturing)
        for module in (detection, proposals):
            monkeypatch.setattr(module, "compute_nms_mask", boxes.compute_nms_mask_batched)
        with OperatorRecorder() as recorder:
            actual = finder.find(encoded, sizes)
    assert recorder.names.isdisjoint(HOST_OPERATORS) == is_capturing
    assert all(map(torch.equal, actual.maps, expected.maps))
    assert all(map(torch.equal, actual.anchors, expected.anchors))
    actual_boxes, expected_boxes = (
        output.candidates.boxes[output.distinct_mask] for output in (actual, expected)
    )
    assert torch.allclose(actual_boxes, expected_boxes, atol=0.5)


@pytest.mark.parametrize("variant", ["CAG-Net", "MHRN"])
@torch.inference_mode()
def test_decoding_neither_reads_values_nor_copies_from_the_host(captioner, variant):
    """A meta tensor has no values, so an operator that would synchronize with a GPU raises an error."""
    model, weights = captioner.model(variant), Weights.open()
    detections = captioner.encode(EXAMPLES / "cat.jpg").detect(model.finder)
    subjects, _ = model.name_candidates(detections, {})
    ungrounded = model._find_ungrounded_words(detections)
    inputs = tree_map_only(
        torch.Tensor, lambda part: part.to("meta"), (subjects.targets, detections.candidates, ungrounded)
    )
    generator = GreedyDecoder(weights.load_decoder(variant).to("meta"), weights.vocabulary)
    with OperatorRecorder() as recorder:
        outputs = generator._decode(*inputs)
    assert not recorder.reads_host_tensor
    row_counts = {len(output) for output in tree_leaves(outputs) if output is not None}
    assert row_counts == {len(subjects.targets.boxes)}


@pytest.mark.parametrize("variant", ["CAG-Net", "MHRN"])
def test_replayed_graphs_caption_as_the_eager_functions_do(captioner, monkeypatch, variant):
    """A mock graph replays by running its function again on the input buffers."""
    paths, model = [EXAMPLES / "room.jpg", EXAMPLES / "cat.jpg"], captioner.model(variant)
    expected, replayed = [captioner.caption(path, variant=variant) for path in paths], []

    def create_mock_graph(function, max_rows):
        wrapper = CudaGraphFunction(function, max_rows)

        def replay():
            replayed.append(function)
            wrapper.outputs = function(*wrapper.rows, *wrapper.shared)

        def capture(rows, shared):
            graph = CudaGraphFunction._capture(wrapper, rows, shared)
            graph.replay = replay
            return graph

        wrapper._capture = capture
        return wrapper

    monkeypatch.setattr(torch.cuda, "CUDAGraph", SimpleNamespace)
    for name in ("graph", "device"):
        monkeypatch.setattr(torch.cuda, name, lambda *_, **__: nullcontext())
    monkeypatch.setattr(model.finder, "cuda_graph", create_mock_graph(model.finder._compute_detections, 1))
    monkeypatch.setattr(
        model.generator, "cuda_graph", create_mock_graph(model.generator._decode, CANDIDATE_COUNT)
    )
    for path, regions in zip(paths, expected, strict=True):
        assert captioner.caption(path, variant=variant).captions == regions.captions
    assert len(set(replayed)) == 2
