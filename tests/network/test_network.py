import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchvision.ops import box_iou

from cagnet.inference.greedy_decoding import DecodingRules, GreedyDecoder
from cagnet.inference.preparation import prepare_decoder
from cagnet.language.templates import SLOTS
from cagnet.language.tokens import MAX_WORDS, NON_FINAL_WORDS
from cagnet.language.vocabulary import END, Vocabulary
from cagnet.network.boxes import apply_offsets, compute_nms_mask, compute_nms_mask_batched, compute_offsets
from cagnet.network.cells import Cells, State
from cagnet.network.context import ContextFeatures, ContextGraph, Targets, compute_relative_positions
from cagnet.network.decoder import Decoder
from cagnet.network.fusion import Fusion
from cagnet.network.roi_pooling import align_regions
from cagnet.runtime.packing import HalfLinear, can_pack_half
from cagnet.settings import ContextSettings, DecoderSettings
from support import VOCABULARY, create_random_boxes

SLOTTED = VOCABULARY.add_words(Vocabulary(words=SLOTS, counts=(3, 1), attributes={}))
CUES = ("local", "global", "neighbouring")


def create_inputs(seed, proposals=12, targets=5, width=8):
    torch.manual_seed(seed)
    valid_mask = torch.rand(2, proposals) < 0.8
    context_features = ContextFeatures(
        create_random_boxes(2, proposals), valid_mask, torch.randn(2, proposals, width), torch.randn(2, width)
    )
    batch_indices, boxes, features = (
        torch.randint(2, (targets,)),
        create_random_boxes(targets),
        torch.randn(targets, width),
    )
    return Targets(batch_indices, boxes, features, torch.randn(targets, 3)), context_features


@given(st.integers(0, 999), st.integers(1, 15), st.sampled_from([1.0, 0.1]))
def test_equations_1_and_2_match_a_reference_loop(seed, k, scale):
    targets, context_features = create_inputs(seed)
    context_features.boxes[targets.batch_indices[0], 0] = targets.boxes[
        0
    ]  # the target itself is no neighbour
    graph = ContextGraph(
        ContextSettings(neighbours=k, scale=scale, candidates="proposals", similarity="dot"), 8
    )(targets, context_features)
    for row, (batch_index, box, local, _) in enumerate(zip(*targets, strict=True)):
        others = []
        for j, other in enumerate(context_features.boxes[batch_index]):
            iou = box_iou(box[None], other[None]).item()
            if context_features.valid_mask[batch_index, j] and iou <= 0.9:
                others.append((-iou, math.dist(box[:2] + box[2:], other[:2] + other[2:]), j))
        nearest = [j for *_, j in sorted(others)[:k]]
        similarity = [math.exp(scale * local @ context_features.features[batch_index, j]) for j in nearest]
        weights = [value / sum(similarity) for value in similarity]
        cue = sum(
            (w * context_features.features[batch_index, j] for w, j in zip(weights, nearest, strict=True)),
            torch.zeros(8),
        )
        assert graph.neighbours[row, graph.valid_mask[row]].tolist() == nearest
        assert graph.weights[row, graph.valid_mask[row]].tolist() == pytest.approx(weights, abs=1e-5)
        assert torch.allclose(graph.feature[row], cue, atol=1e-4)


@given(st.integers(0, 999))
def test_the_learned_graph_matches_a_reference_loop(seed):
    targets, context_features = create_inputs(seed)
    context_features.boxes[targets.batch_indices[0], 0] = targets.boxes[0] + torch.tensor([0, 0, 1, 1])
    module = ContextGraph(ContextSettings(scale=0.5), 8).requires_grad_(False)
    graph, layers = module(targets, context_features), module.similarity
    for row, (batch_index, box, local, _) in enumerate(zip(*targets, strict=True)):
        indices = graph.neighbours[row, graph.valid_mask[row]].tolist()
        ious = box_iou(box[None], context_features.boxes[batch_index])[0]
        assert (
            sorted(indices)
            == (context_features.valid_mask[batch_index] & (ious <= 0.5)).nonzero()[:, 0].tolist()
        )
        similarities, values = [], []
        for index in indices:
            position = layers.position(
                compute_relative_positions(box, context_features.boxes[batch_index, index])
            )
            key = layers.key(context_features.features[batch_index, index]) + position
            similarities.append(math.exp(0.5 * key @ layers.query(local) / 8))
            values.append(context_features.features[batch_index, index] + layers.position_value(position))
        cue = sum(
            (s / sum(similarities) * v for s, v in zip(similarities, values, strict=True)), torch.zeros(8)
        )
        assert torch.allclose(graph.feature[row], cue, atol=1e-4)


def test_relative_positions():
    position = compute_relative_positions(torch.tensor([0.0, 0, 10, 10]), torch.tensor([5.0, 0, 25, 10]))
    assert position.tolist() == pytest.approx([math.asinh(1), 0, math.log(2), 0, 0.5, 0.25, 0.2])


@pytest.mark.parametrize(("source", "sees_words"), [("image", False), ("words", True)])
def test_attribute_logits_depend_on_the_caption_only_with_the_words_source(source, sees_words):
    settings = DecoderSettings(width=16, attributes=("frequent",) * 2, attribute_source=source, named=False)
    decoder, (targets, context_features) = Decoder(settings, 8, VOCABULARY).eval(), create_inputs(0)
    logits = []
    for phrase in ("a red box", "a blue ball"):
        decoded = decoder(targets, context_features, torch.tensor([VOCABULARY.encode(phrase)] * 5))
        logits.append(decoder.stages[1].attributes(decoded.fused[:, :, 1], decoded.step_mask))
    assert torch.equal(*logits) != sees_words


@pytest.mark.parametrize("aggregation", ["graph", "average", "max"])
def test_a_region_without_neighbours_gets_a_zero_cue(aggregation):
    targets, context_features = create_inputs(0)
    graph = ContextGraph(ContextSettings(aggregation=aggregation), 8)(
        targets, context_features._replace(valid_mask=context_features.valid_mask & False)
    )
    assert not graph.feature.any() and not graph.weights.any()


def test_the_lstm_cell_matches_torch():
    cells, reference = Cells("lstm", 2, 6), torch.nn.LSTMCell(6, 6)
    reference.weight_ih.data, reference.weight_hh.data = cells.weight[1].T.split(6, dim=1)
    reference.bias_ih.data, reference.bias_hh.data = cells.bias[1, 0], torch.zeros(24)
    inputs, hidden, memory = torch.randn(3, 2, 4, 6)
    _, state = cells(inputs, State(hidden, memory))
    for actual, expected in zip(state, reference(inputs[1], (hidden[1], memory[1])), strict=True):
        assert torch.allclose(actual[1], expected, atol=1e-6)


def test_fusion_has_two_levels_and_starts_as_a_sum():
    fusion, branches = Fusion("adaptive2", CUES, 4), torch.randn(3, 5, 4)
    assert torch.allclose(fusion(branches, fusion.get_coefficients()), branches.sum(dim=0))
    overridden = fusion.get_coefficients({"local": 2.0, "global": 3.0, "neighbouring": 5.0, "context": 7.0})
    assert torch.allclose(
        fusion(branches, overridden), 2 * branches[0] + 7 * (3 * branches[1] + 5 * branches[2]), atol=1e-5
    )


SETTINGS = [
    {},
    {"stage_skip": False, "feed": "first", "tied_embeddings": False},
    {"cues": ["local"], "stages": 1},
    {"cues": ["local", "global"], "stages": 1, "location": True},
    *({"fusion": kind} for kind in ("sum", "product", "concat", "adaptive1")),
    *({"cell": kind} for kind in ("highway", "reslstm", "residual")),
    *({"context": {"aggregation": kind, "selection": "random"}} for kind in ("linear", "average", "max")),
]


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_decoding_step_by_step_equals_teacher_forcing(settings):
    targets, context_features = create_inputs(1, targets=12)
    decoder = Decoder(DecoderSettings(width=16, attributes=(), tidy=False, **settings), 8, SLOTTED, 2).eval()
    decoder.word_bias.data.zero_()
    generator = GreedyDecoder(decoder, SLOTTED)
    generated = generator(targets, context_features)
    teacher_forced = decoder(targets, context_features, generated.tokens)
    assert torch.allclose(
        teacher_forced.fused[teacher_forced.step_mask], generated.fused[generated.step_mask], atol=1e-5
    )
    for row in range(12):  # alone, and so that no other caption finishes first
        single = decoder(
            Targets(*(part[[row]] for part in targets)), context_features, generated.tokens[[row]]
        )
        logits = decoder.compute_logits(single.fused[0, :, -1])
        for step in range(min(int(single.step_mask.sum()), MAX_WORDS)):
            allowed = generator.rules.mask_logits(logits[[step]], single.tokens[:, :step])
            assert allowed.argmax() == generated.tokens[row, step]


@pytest.mark.skipif(not can_pack_half(torch.device("cpu")), reason="needs oneDNN and FBGEMM")
@pytest.mark.parametrize("settings", SETTINGS, ids=str)
@pytest.mark.parametrize("count", [0, 1, 12])
def test_packed_weights_generate_the_same_captions(monkeypatch, settings, count):
    targets, context_features = create_inputs(1, targets=count)
    decoder = Decoder(DecoderSettings(width=16, attributes=(), **settings), 8, SLOTTED, 2).eval()
    decoder.half().float()  # as stored weights are
    unpacked = GreedyDecoder(decoder, SLOTTED)(targets, context_features)
    monkeypatch.setattr("cagnet.inference.preparation.has_native_bfloat16", lambda _: True)
    with torch.inference_mode():
        packed = GreedyDecoder(prepare_decoder(decoder, torch.device("cpu")), SLOTTED)(
            targets, context_features
        )
    assert isinstance(decoder.classify, HalfLinear) and torch.equal(packed.tokens, unpacked.tokens)
    assert torch.allclose(packed.fused, unpacked.fused, atol=1e-5)


@pytest.mark.parametrize(("rows", "columns", "box_count"), [(7, 12, 40), (1, 1, 5), (4, 4, 0)])
def test_cpu_roi_pooling_equals_torchvision(rows, columns, box_count):
    """Maps that require gradients go through torchvision. Some boxes lie partly or wholly outside."""
    torch.manual_seed(0)
    maps, corners = torch.randn(2, 5, rows, columns), torch.rand(2, box_count, 2) * 16 - 4
    boxes = torch.cat([corners, corners + 12 * torch.rand_like(corners) ** 3], dim=-1)
    actual, expected = (align_regions(part, boxes, 3) for part in (maps, maps.clone().requires_grad_()))
    assert expected.requires_grad and actual.shape == (2, box_count, 5, 3, 3)
    assert torch.allclose(actual, expected, atol=1e-5)


def test_tokens_after_the_end_are_discarded():
    """On a GPU a finished caption is still extended, since no row is dropped."""
    assert decode_table(create_one_hot_steps("a red box <end> ball ball <end>")) == "a red box"


def decode_table(steps, *, named=False, ungrounded=()):
    """Decode from a table of each step's probabilities."""
    rules = DecodingRules(DecoderSettings(end_penalty=0, named=named), SLOTTED)
    state = rules.start(1)
    for position, probabilities in enumerate(steps):
        logits = torch.tensor([[probabilities.get(word, 1e-9) for word in SLOTTED.words]]).log()
        rules.extend(state, torch.tensor([0]), position, logits)
    mask = torch.tensor([[word in ungrounded for word in SLOTTED.words]])
    return " ".join(SLOTTED.decode(rules.finish(state, mask)[0].tolist()))


def create_one_hot_steps(text):
    return [{word: 1} for word in text.split()]


def test_decoding_excludes_repeats_incomplete_endings_and_the_unknown_token():
    assert (
        decode_table(
            [
                *create_one_hot_steps("a white and"),
                {"white": 0.6, "black": 0.4},
                *create_one_hot_steps("dog <end>"),
            ]
        )
        == "a white and black dog"
    )
    assert (
        decode_table(
            [
                *create_one_hot_steps("a red box"),
                {"and": 0.6, "<end>": 0.4},
                *create_one_hot_steps("a blue box"),
            ]
        )
        == "a red box"
    )
    assert (
        decode_table(
            [
                *create_one_hot_steps("a box on the"),
                {"<end>": 0.6, "left": 0.4},
                *create_one_hot_steps("<end>"),
            ]
        )
        == "a box on the left"
    )
    assert (
        decode_table(
            [*create_one_hot_steps("a"), {"<unknown>": 0.9, "ball": 0.1}, *create_one_hot_steps("<end>")]
        )
        == "a ball"
    )


def test_a_template_has_one_slot_and_stops_before_an_ungrounded_noun():
    steps = [*create_one_hot_steps("a"), {"<end>": 0.9, "<name>": 0.1}, {"<names>": 0.9, "<end>": 0.1}]
    assert decode_table(steps, named=True) == "a <name>"
    steps = [
        *create_one_hot_steps("a box <name>"),
        {"on": 0.9, "<end>": 0.1},
        *create_one_hot_steps("the ball <end>"),
    ]
    assert decode_table(steps, named=True, ungrounded=["box"]) == "a box <name> on the ball"
    assert decode_table(steps, named=True, ungrounded=["ball"]) == "a box <name>"


@given(st.integers(0, 999))
def test_decoding_rules_hold_for_random_logits(seed):
    torch.manual_seed(seed)
    rules = DecodingRules(DecoderSettings(named=False), VOCABULARY)
    state = rules.start(8)
    for position in range(MAX_WORDS + 1):
        logits = torch.randn(8, len(VOCABULARY.words))
        logits[:, VOCABULARY.tokens["dog"]] += 9 * (position == 0)  # a valid last word
        rules.extend(state, torch.arange(8), position, logits)
    for tokens in rules.finish(state).tolist():
        words = VOCABULARY.decode(tokens)
        content = [word for word in words if word not in NON_FINAL_WORDS]
        assert tokens[-1] == END and words[-1] not in NON_FINAL_WORDS and len(set(content)) == len(content)


@given(st.integers(0, 999), st.sampled_from([0.1, 0.3, 0.7]))
def test_batched_nms_matches_torchvision(seed, overlap):
    torch.manual_seed(seed)
    boxes = create_random_boxes(3, 80)
    assert torch.equal(compute_nms_mask_batched(boxes, overlap), compute_nms_mask(boxes, overlap))


def test_apply_offsets_inverts_compute_offsets():
    torch.manual_seed(0)
    boxes, targets = create_random_boxes(2, 9)
    assert torch.allclose(apply_offsets(compute_offsets(boxes, targets), boxes), targets, atol=1e-4)


def test_random_selection_is_repeatable_and_differs_from_the_nearest():
    inputs = create_inputs(0, proposals=40)
    nearest, first, second = (
        ContextGraph(ContextSettings(neighbours=4, selection=selection), 8)(*inputs).neighbours
        for selection in ("nearest", "random", "random")
    )
    assert torch.equal(first, second) and (first != nearest).float().mean() > 0.5
