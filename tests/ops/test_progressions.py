"""Assignment to a slice, which exporters write as a scatter with every element's indices."""

import numpy as np
import pytest
from onnx import numpy_helper
from onnx_text import assert_matches_oracle, floats, model

from tensmith.frontends.onnx import import_onnx

POSITIONS = np.moveaxis(np.indices((3, 5)), 0, -1)


def scatters(proto):
    return "scatter" in [node.op.name for node in import_onnx(proto).nodes]


@pytest.mark.parametrize(
    ("tuples", "is_box"),
    [
        (POSITIONS, True),
        (POSITIONS[1:, 1:4], True),
        (POSITIONS[:, 2], True),
        (POSITIONS[1, 3], True),
        (POSITIONS[:2, 0, :1], True),
        (POSITIONS[:, ::2], False),
        (POSITIONS[::-1], False),
        (POSITIONS.swapaxes(0, 1), False),
        (POSITIONS[:2] - 1, False),
        (POSITIONS[range(3), range(3)], False),
    ],
)
def test_only_a_box_is_assigned_without_a_scatter(tuples, is_box):
    updates = floats(*tuples.shape[:-1], *(3, 5, 2)[tuples.shape[-1] :], seed=1)
    proto = model(f"(float[3,5,2] x, float{list(updates.shape)} u) => (float[3,5,2] y) {{ y = ScatterND(x, at, u) }}")
    proto.graph.initializer.append(numpy_helper.from_array(tuples, "at"))
    assert scatters(proto) != is_box
    assert_matches_oracle(proto, [floats(3, 5, 2), updates])


def test_a_box_is_found_along_an_open_axis():
    proto = model("""(float[n,5] x, float[n,3] u) => (float[n,5] y)
        <int64 zero = {0}, int64 one = {1}, int64[1] last = {-1}, int64[3] columns = {1, 2, 3}> {
        shape = Shape(u) n = Gather(shape, zero) range = Range(zero, n, one) rows = Unsqueeze(range, last)
        i = Expand(rows, shape) j = Expand(columns, shape) a = Unsqueeze(i, last) b = Unsqueeze(j, last)
        at = Concat<axis=-1>(a, b) y = ScatterND(x, at, u) }""")
    assert not scatters(proto)
    assert_matches_oracle(proto, *([floats(n, 5), floats(n, 3)] for n in (1, 4)))
