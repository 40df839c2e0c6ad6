"""Sizes that exporters compute stay formulas of the inputs' sizes, so that later shapes are known to agree."""

import numpy as np
import pytest
from onnx_text import assert_matches_oracle, floats, model

from tensmith.frontends.onnx import import_onnx
from tensmith.plan.planner import likely_sizes


def is_folded(proto):
    return all(node.op.name != "read_sizes" for node in import_onnx(proto).nodes)


@pytest.mark.parametrize("rounding", ["Floor", "Ceil", "Identity"])
@pytest.mark.parametrize(("scaling", "factor", "folds"), [("Div", 7, True), ("Mul", 0.75, True), ("Mul", 0.7, False)])
def test_a_size_is_scaled_as_a_float_and_rounded(rounding, scaling, factor, folds):
    proto = model(f"""(float[n] x) => (float[?] y) <float factor = {{{factor}}}, int64 nine = {{9}}> {{
        shape = Shape(x) less = Sub(shape, nine) real = Cast<to=1>(less) scaled = {scaling}(real, factor)
        rounded = {rounding}(scaled) whole = Cast<to=7>(rounded) size = Add(whole, nine)
        y = ConstantOfShape(size) }}""")
    assert is_folded(proto) == folds
    assert_matches_oracle(proto, *([floats(n)] for n in range(1, 40)))


def test_padding_to_whole_windows_gives_a_size_that_they_divide():
    proto = model("""(float[n] x) => (float[?,7] y) <int64[1] zero = {0}, int64[1] window = {7}> {
        size = Shape(x) over = Mod(size, window) short = Sub(window, over) extra = Mod(short, window)
        pads = Concat<axis=0>(zero, extra) padded = Pad(x, pads) whole = Shape(padded) count = Div(whole, window)
        shape = Concat<axis=0>(count, window) y = Reshape(padded, shape) }""")
    assert is_folded(proto)
    assert_matches_oracle(proto, *([floats(n)] for n in (1, 6, 7, 8, 14)))


WAVEFORM = """(float[1,1,n] x, float[2,1,400] w) => (float[1,2,?] y) <int64[1] flat = {-1}> {
    frames = Conv<strides=[320]>(x, w) shape = Shape(frames) row = Reshape(frames, flat) y = Reshape(row, shape) }"""


def test_the_length_after_a_convolution_is_reshaped_to_as_it_is():
    assert is_folded(model(WAVEFORM))
    assert_matches_oracle(
        model(WAVEFORM), *([floats(1, 1, n), floats(2, 1, 400) / np.float32(20)] for n in (400, 1500))
    )


def test_an_input_that_is_strided_away_is_taken_to_be_long_unless_its_size_is_given():
    graph = import_onnx(model(WAVEFORM))
    assert list(likely_sizes(graph).values()) == [32768]
    assert list(likely_sizes(graph, {"n": 800}).values()) == [800]
