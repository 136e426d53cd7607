import pytest
from hypothesis import given
from hypothesis import strategies as st

from cagnet.inference.selection import DEFAULT, Candidate, Selection, compute_iou


@pytest.mark.parametrize(
    ("box", "objectness", "lineage", "is_kept"),
    [
        ((10, 10, 90, 60), 0.9, ("animal", "cow"), False),  # most of the same cow
        ((10, 10, 90, 60), 0.9, ("animal",), False),
        ((10, 10, 40, 40), 0.1, ("animal", "cow"), False),  # its head
        ((10, 10, 40, 40), 0.9, ("animal", "cow"), True),  # its calf
        ((10, 10, 90, 60), 0.1, ("animal", "dog"), True),
        ((70, 0, 170, 100), 0.1, ("animal", "cow"), True),
    ],
)
def test_a_region_is_left_out_only_if_it_duplicates_a_better_one(box, objectness, lineage, is_kept):
    cow = Candidate((0, 0, 100, 100), 0.9, 0.9, ("animal", "cow"))
    assert DEFAULT.choose([Candidate(box, 0.5, objectness, lineage), cow]) == [1, *[0] * is_kept]


fractions = st.floats(0, 1)
boxes = st.tuples(*[st.integers(0, 8)] * 2, *[st.integers(9, 16)] * 2)
candidates = st.lists(
    st.builds(Candidate, boxes, fractions, fractions, st.tuples(st.integers(0, 5))), min_size=6
)


@given(candidates, st.tuples(fractions, fractions), st.tuples(fractions, fractions))
def test_a_looser_setting_never_loses_a_region(candidates, thresholds, overlaps):
    strict = Selection(None, max(thresholds), min(overlaps)).choose(candidates)
    assert set(strict) <= set(Selection(None, min(thresholds), max(overlaps)).choose(candidates))
    assert Selection(2, max(thresholds), min(overlaps)).choose(candidates) == strict[:2]
    ious = [compute_iou(candidates[i].box, candidates[j].box) for i in strict for j in strict if i < j]
    assert max(ious, default=0) <= min(overlaps)
