"""The limit on JSON nesting depth."""

import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cagnet import CagnetError
from cagnet.io.json_files import MAX_JSON_DEPTH, DepthChecker


@given(st.text('\\"[]{}a'), st.integers(1, 7))
def test_depth_ignores_strings_across_any_chunk_boundary(text, chunk_size):
    content = ("[" * MAX_JSON_DEPTH + json.dumps(text)).encode()
    checker = DepthChecker(Path("a.json"))
    for start in range(0, len(content), chunk_size):
        checker.check(content[start : start + chunk_size])
    with pytest.raises(CagnetError, match="nesting limit"):
        checker.check(b",[")
