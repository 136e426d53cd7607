"""Each equation of the network against a reference loop or a precomputed value."""

import math
from itertools import product

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from cagnet.language.vocabulary import END, Vocabulary
from cagnet.network.attribute_heads import AttributeHead
from cagnet.network.backbone import Backbone
from cagnet.network.blocks import Block
from cagnet.network.boxes import compute_coverage, compute_offsets
from cagnet.network.cells import Cells, State
from cagnet.network.context import ContextFeatures, ContextGraph, Targets
from cagnet.network.decoder import Decoder
from cagnet.network.fusion import Fusion
from cagnet.network.hourglass import Hourglass
from cagnet.network.losses import (
    GroundTruth,
    compute_attribute_losses,
    compute_faster_rcnn_losses,
    compute_quality_losses,
    compute_sentence_loss,
)
from cagnet.network.proposals import BoxPredictions
from cagnet.settings import ContextSettings, DecoderSettings, NeckSettings
from support import create_random_boxes, load_tiny_recipe

CUES = ("local", "global", "neighbouring")
VOCABULARY = Vocabulary(
    words=("<end>", "<unknown>", "a", "girl", "man", "talks"),
    counts=(1,) * 6,
    attributes={
        "coarse": {"girl": "person", "man": "person", "talks": "talk"},
        "fine": {"girl": "girl", "man": "man", "talks": "talks"},
    },
)


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


def randomize_parameters(module):
    """Initial values such as zero biases and unit coefficients would hide a missing term."""
    for parameter in module.requires_grad_(False).parameters():
        parameter.normal_(std=0.5)
    return module


def compute_sigmoid(value):
    return 1 / (1 + math.exp(-value))


def create_decoder_inputs(batch_indices):
    count = len(batch_indices)
    targets = Targets(batch_indices, create_random_boxes(count), torch.randn(count, 4), torch.zeros(count, 0))
    valid_mask = torch.ones(3, 6, dtype=torch.bool)
    return targets, ContextFeatures(
        create_random_boxes(3, 6), valid_mask, torch.randn(3, 6, 4), torch.randn(3, 4)
    )


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ("sum", [1 + 3 + 5, 2 + 4 - 6]),
        ("product", [1 * 3 * 5, 2 * 4 * -6]),
        ("adaptive1", [2 * 1 + 3 * 3 + 5 * 5, 2 * 2 + 3 * 4 - 5 * 6]),
        ("adaptive2", [2 * 1 + 7 * (3 * 3 + 5 * 5), 2 * 2 + 7 * (3 * 4 - 5 * 6)]),
    ],
)
def test_fusion_matches_precomputed_values(kind, expected):
    fusion, branches = Fusion(kind, CUES, 2), torch.tensor([[[1.0, 2]], [[3, 4]], [[5, -6]]])
    for parameter in fusion.parameters():
        parameter.data = torch.tensor([2.0, 3, 5, 7])[: len(parameter)]
    assert fusion(branches, fusion.get_coefficients()).tolist() == [expected]


def test_concat_fusion_is_a_linear_layer_over_the_concatenation():
    fusion, branches = Fusion("concat", CUES, 4), torch.randn(3, 5, 4)
    expected = torch.cat(list(branches), dim=1) @ torch.cat(list(fusion.blocks))
    torch.testing.assert_close(fusion(branches, {}), expected)


@pytest.mark.parametrize("kind", ["lstm", "residual", "highway", "reslstm"])
def test_each_cell_matches_a_scalar_loop(kind):
    width = 3
    cells = randomize_parameters(Cells(kind, 2, width))
    inputs, hidden, memory = torch.randn(3, 2, 4, width)
    outputs, state = cells(inputs, State(hidden, memory))
    for index in product(range(2), range(4), range(width)):
        cue, row, unit = index
        x, h = inputs[cue, row], hidden[cue, row]
        gates = [
            float(x @ weight[:width] + h @ weight[width:] + bias)
            for weight, bias in zip(cells.weight[cue].T, cells.bias[cue, 0], strict=True)
        ][unit::width]
        input_gate, forget_gate, _, output_gate, *carry_gate = map(compute_sigmoid, gates)
        expected_memory = forget_gate * float(memory[index]) + input_gate * math.tanh(gates[2])
        if kind == "highway":  # c_t gains d_t ⊙ W x_t
            expected_memory += carry_gate[0] * float(x @ cells.shortcut[cue, :, unit])
        expected_hidden = output_gate * math.tanh(expected_memory)
        if kind == "residual":  # Eq. 8: h_t = o_t ⊙ [tanh(c_t) + W_x x_t]
            expected_hidden += output_gate * float(x @ cells.shortcut[cue, :, unit])
        expected_output = expected_hidden + (float(x[unit]) if kind == "reslstm" else 0)
        actual = [float(tensor[index]) for tensor in (outputs, *state)]
        assert actual == pytest.approx([expected_output, expected_hidden, expected_memory], abs=1e-5)


def apply_branch_layer(layer, maps, branch):
    """One of the four branches of a pre-activated layer, whose normalization has a group for each."""
    norm, _, convolution = layer
    scale, shift, weight, bias = (
        tensor.chunk(4)[branch] for tensor in (norm.weight, norm.bias, convolution.weight, convolution.bias)
    )
    activated = functional.group_norm(maps, 1, scale, shift).relu()
    return functional.conv2d(activated, weight, bias, padding="same")


@pytest.mark.parametrize("kind", ["arb", "dcarb"])
@pytest.mark.parametrize("in_channels", [8, 16])
def test_an_aggregated_block_matches_a_loop_over_its_branches(kind, in_channels):
    block = randomize_parameters(Block(kind, in_channels, 16, "group"))
    maps, outputs = torch.randn(2, in_channels, 5, 5), []
    norm, _, convolution = block.body.split
    for branch, first in enumerate(convolution(norm(maps).relu()).chunk(4, dim=1)):
        second = apply_branch_layer(block.body.transform, first, branch)
        last_input = torch.cat([first, second], dim=1) if kind == "dcarb" else second
        outputs.append(apply_branch_layer(block.body.merge, last_input, branch))
    shortcut = maps if in_channels == 16 else functional.conv2d(maps, *block.shortcut.parameters())
    torch.testing.assert_close(block(maps), shortcut + torch.cat(outputs, dim=1), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("aggregation", "expected"), [("average", [-1, -3]), ("max", [1, -2]), ("linear", [-11, -11])]
)
def test_an_aggregation_ignores_masked_neighbours(aggregation, expected):
    graph = ContextGraph(ContextSettings(aggregation=aggregation, neighbours=3), 2)
    if aggregation == "linear":  # 1 × (1 − 2) + 2 × (−3 − 4) + 4
        graph.linear.weight.data = torch.tensor([[1.0, 1, 2, 2, 3, 3]] * 2)
        graph.linear.bias.data.fill_(4)
    boxes = torch.tensor([[[x, 0.0, x + 5, 5] for x in (0, 10, 20, 30)]])
    features, valid_mask = torch.tensor([[[1.0, -2], [9, 9], [-3, -4]]]), torch.tensor([[True, False, True]])
    targets = Targets(torch.tensor([0]), boxes[:, 0], torch.ones(1, 2), torch.zeros(1, 0))
    context_features = ContextFeatures(boxes[:, 1:], valid_mask, features, torch.zeros(1, 2))
    assert graph(targets, context_features).feature.tolist() == [expected]


@pytest.mark.parametrize("stage_skip", [False, True])
@pytest.mark.parametrize("feed", ["every", "first"])
def test_the_two_stage_decoder_matches_a_loop_over_steps(stage_skip, feed):
    settings = DecoderSettings(width=4, named=False, stage_skip=stage_skip, feed=feed)
    decoder = randomize_parameters(Decoder(settings, 4, VOCABULARY)).eval()
    (targets, context_features), tokens = create_decoder_inputs(torch.tensor([2])), [2, 3, END]
    features = targets.features, context_features.global_features[[2]]
    features += (decoder.context(targets, context_features).feature,)
    cues = torch.stack([layer(value) for layer, value in zip(decoder.projections, features, strict=True)])
    fused = decoder(targets, context_features, torch.tensor([tokens])).fused[0]
    states = [State(*torch.zeros(2, 3, 1, 4))] * 2
    embeddings = 2 * decoder.embedding.weight[[END, *tokens[:-1]]]
    step_inputs, expected = [(feed == "every") * cues + embedding for embedding in embeddings], []
    for inputs in step_inputs if feed == "every" else [cues, *step_inputs]:
        for index, stage in enumerate(decoder.stages):
            branches, states[index] = stage.cells(inputs, states[index])
            expected.append(stage.fusion(branches, stage.fusion.get_coefficients()))
            inputs = torch.stack([expected[-1], branches[1], branches[2]]) + stage_skip * inputs
    torch.testing.assert_close(fused, torch.cat(expected).view(-1, 2, 4)[-len(tokens) :])


@pytest.mark.parametrize(
    ("level", "expected"),
    [("coarse", [[1, 1], [1, 0], [0, 0]]), ("fine", [[1, 0, 1], [1, 1, 0], [0, 0, 0]])],
)
def test_attribute_targets_are_multi_hot(level, expected):
    tokens = torch.tensor([VOCABULARY.encode(text) for text in ("a girl talks", "man girl man", "a b c")])
    assert AttributeHead(level, VOCABULARY, DecoderSettings()).compute_targets(tokens).tolist() == expected


@pytest.mark.parametrize("source", ["image", "words"])
def test_sentence_and_attribute_losses_match_a_loop_over_captions(source):
    settings = DecoderSettings(width=4, named=False, attribute_source=source)
    decoder = randomize_parameters(Decoder(settings, 4, VOCABULARY)).eval()
    batch_indices, lengths = torch.tensor([0, 0, 2]), [4, 2, 3]
    tokens = torch.tensor([[2, 3, 5, END], [4, END, END, END], [2, 4, END, END]])
    decoded = decoder(*create_decoder_inputs(batch_indices), tokens)

    logits = 4 * decoded.fused[:, :, 1] @ decoder.embedding.weight.T + decoder.word_bias
    totals = [
        -sum(float(logits[row, step].softmax(dim=0)[tokens[row, step]].log()) for step in range(length))
        for row, length in enumerate(lengths)
    ]
    actual = compute_sentence_loss(decoder, decoded, batch_indices, 3).tolist()
    assert actual == pytest.approx([(totals[0] + totals[1]) / 6, 0, totals[2] / 3], rel=1e-5)

    attributes = [[{"person", "talk"}, {"person"}, {"person"}], [{"girl", "talks"}, {"man"}, {"man"}]]
    losses = compute_attribute_losses(decoder, decoded, batch_indices, 3)
    for stage, (present, loss) in enumerate(zip(attributes, losses, strict=True)):
        head, totals = decoder.stages[stage].attributes, []
        for row, length in enumerate(lengths):
            pooled = decoded.fused[row, : length if source == "words" else 1, stage].mean(dim=0)
            pairs = zip(head.names, head.linear(pooled).sigmoid().tolist(), strict=True)
            totals.append(-sum(math.log(p if name in present[row] else 1 - p) for name, p in pairs))
        assert loss.tolist() == pytest.approx([(totals[0] + totals[1]) / 2, 0, totals[2]], rel=1e-5)


def test_detection_losses_match_precomputed_values():
    truth = GroundTruth(torch.tensor([[[0.0, 0, 10, 10]]]), torch.tensor([[True]]), torch.tensor([[-1]]))
    references = torch.tensor([[[0.0, 0, 10, 6], [0, 0, 10, 3.5], [20, 0, 30, 10], [0, 0, 10, 10]]])
    logits, loss_mask = torch.tensor([[[1.0], [2], [-3], [4]]]), torch.tensor([[[1], [1], [1], [0]]]).bool()
    predictions = BoxPredictions(references, logits, torch.zeros(1, 4, 4))  # IoUs 0.6, 0.35, 0; one masked
    p = list(map(compute_sigmoid, (1, 2, -3)))

    score, box = compute_faster_rcnn_losses(predictions, truth, loss_mask, anchors=False)
    assert score.item() == pytest.approx(-(math.log(p[0]) + math.log((1 - p[1]) * (1 - p[2])) / 2) / 2)
    offsets = [0, 5 * 2 / 6, 0, 2.5 * math.log(10 / 6)]
    assert compute_offsets(references[0, 0], truth.boxes[0, 0]).tolist() == pytest.approx(offsets)
    assert box.item() == pytest.approx(offsets[1] - 0.5 + offsets[3] - 0.5)

    score, box = compute_quality_losses(predictions, truth, loss_mask, anchors=False)
    errors = [-q * math.log(s) - (1 - q) * math.log(1 - s) for q, s in zip((0.6, 0.1, 0), p, strict=True)]
    assert (score.item(), box.item()) == pytest.approx((sum(errors) / 3, 1 - 0.6), rel=1e-5)


@given(st.integers(0, 999))
def test_coverage_is_the_fraction_of_the_box_in_each_cell(seed):
    torch.manual_seed(seed)
    boxes = create_random_boxes(4) / 20  # some extend past the grid's bottom edge
    for (x0, y0, x1, y1), actual in zip(boxes.tolist(), compute_coverage(boxes, 4, 5).tolist(), strict=True):
        areas = [
            max(0, min(x1, column + 1) - max(x0, column)) * max(0, min(y1, row + 1) - max(y0, row))
            for row, column in product(range(4), range(5))
        ]
        assert actual == pytest.approx([area / sum(areas) for area in areas], abs=1e-5)


@pytest.mark.parametrize("is_tall", [False, True])
def test_tiles_are_blended_with_triangular_weights(is_tall):
    """Eight cells of 16 pixels take three tiles of four cells, at cells 0, 2 and 4."""
    backbone = Backbone(load_tiny_recipe().backbone, pretrained=False).eval().requires_grad_(False)
    pixels = torch.randint(256, (2, 3, 128, 64) if is_tall else (2, 3, 64, 128), dtype=torch.uint8)
    axis = 2 if is_tall else 3
    tiles = {start: backbone(pixels.narrow(axis, 16 * start, 64)) for start in (0, 2, 4)}
    features, class_tokens = backbone(pixels)
    assert features.shape[axis] == 8
    for cell in range(8):
        weights = {start: (1, 3, 3, 1)[cell - start] for start in tiles if start <= cell < start + 4}
        terms = [
            weight * tiles[start].features.select(axis, cell - start) for start, weight in weights.items()
        ]
        torch.testing.assert_close(features.select(axis, cell), sum(terms) / sum(weights.values()))
    torch.testing.assert_close(class_tokens, torch.cat([tile.class_tokens for tile in tiles.values()], axis))


def test_an_hourglass_adds_the_coarser_scale_by_sub_pixel_convolution():
    hourglass, maps = Hourglass(NeckSettings(), 8, 2).requires_grad_(False), torch.randn(1, 8, 5, 3)
    fine, coarse = hourglass(maps)
    torch.testing.assert_close(coarse, hourglass.inner.across(hourglass.down(maps)))
    expected, sub_pixels = hourglass.across(maps), hourglass.up[0](coarse)
    for row, column in product(range(5), range(3)):
        expected[0, :, row, column] += sub_pixels[0, 2 * (row % 2) + column % 2 :: 4, row // 2, column // 2]
    torch.testing.assert_close(fine, expected)
