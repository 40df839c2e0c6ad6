"""Cases that other engines have got wrong. The expected values are worked out from the specification."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from onnx_text import assert_matches_oracle, floats, ints, model, run

import tensmith as ts
from tensmith.errors import RunError


def count(*shape):
    return np.arange(np.prod(shape), dtype=np.float32).reshape(shape)


def test_a_window_that_starts_in_the_end_padding_is_dropped():
    pool = "AveragePool<kernel_shape=[2,2], strides=[2,2], pads=[1,1,1,1], ceil_mode=1>"
    y = run(f"(float[1,1,h,w] x) => (float y) {{ y = {pool}(x) }}", np.ones((1, 1, 17, 17), np.float32))
    assert_array_equal(y, np.ones((1, 1, 9, 9), np.float32), strict=True)


def test_automatic_padding_counts_in_the_divisor():
    pool = 'AveragePool<kernel_shape=[5,1], auto_pad="SAME_LOWER", count_include_pad=1>'
    y = run(f"(float[1,1,6,2] x) => (float y) {{ y = {pool}(x) }}", count(1, 1, 6, 2))
    assert_allclose(y[0, 0, :, 0], [1.2, 2.4, 4, 6, 5.6, 4.8], rtol=1e-6)


@pytest.mark.parametrize(("pool", "expected"), [("AveragePool", [-1, -2, -1]), ("MaxPool", [0, -2, 0])])
def test_the_zeros_of_a_pad_take_part_in_a_pool(pool, expected):
    graph = f"""(float[1,1,2] x) => (float y) <int64[6] pads = {{0,0,1,0,0,1}}>
        {{ padded = Pad(x, pads) y = {pool}<kernel_shape=[2]>(padded) }}"""
    assert_array_equal(run(graph, np.full((1, 1, 2), -2, np.float32))[0, 0], expected)


@pytest.mark.parametrize(
    ("width", "scale", "rounding", "expected"),
    [(3, 1.5, "round_prefer_floor", [0, 0, 1, 2]), (4, 2.0, "floor", [0, 0, 0, 1, 1, 2, 2, 3])],
)
def test_nearest_resizing_rounds_and_clamps(width, scale, rounding, expected):
    graph = f"""(float[1,{width}] x) => (float y) <float[2] scales = {{1.0, {scale}}}>
        {{ y = Resize<nearest_mode="{rounding}">(x, , scales) }}"""
    assert_array_equal(run(graph, count(1, width))[0], expected)


def test_output_padding_of_a_transposed_convolution():
    graph = """(float[1,2,28,28] x, float[2,3,3,3] w) => (float[1,3,56,56] y)
        { y = ConvTranspose<strides=[2,2], pads=[1,1,1,1], output_padding=[1,1]>(x, w) }"""
    compiled = assert_matches_oracle(model(graph), (floats(1, 2, 28, 28), floats(2, 3, 3, 3)))
    assert compiled.outputs[0].shape == (1, 3, 56, 56)


def test_slices_that_are_empty_or_start_from_the_end():
    graph = """(float[10] x, int64[1] start) => (float empty, float last)
        <int64[1] zero = {0}, int64[1] five = {5}, int64[1] back = {-1}, int64[1] end = {9223372036854775807}>
        { empty = Slice(x, zero, five, zero, back) last = Slice(x, start, end) }"""
    empty, last = run(graph, count(10), ints(-2))
    assert empty.shape == (0,)
    assert_array_equal(last, [8, 9])


def test_negative_indices_count_from_the_end():
    graph = "(float[3,4] x, int64[3,2] i) => (float y) { y = GatherElements<axis=1>(x, i) }"
    assert_array_equal(run(graph, count(3, 4), np.full((3, 2), -1)), [[3, 3], [7, 7], [11, 11]])
    with pytest.raises(RunError, match="index"):
        run(graph, count(3, 4), np.full((3, 2), -5))


@pytest.mark.parametrize("rows", ["0", "n"])
def test_empty_tensors(rows):
    graph = f"""(float[{rows},8,2] x) => (float y, float z) <int64[3] shape = {{0,0,4}}, int64[1] axes = {{0}}>
        {{ y = Reshape<allowzero=1>(x, shape) z = ReduceMax<keepdims=0>(x, axes) }}"""
    y, z = run(graph, np.empty((0, 8, 2), np.float32))
    assert y.shape == (0, 0, 4)
    assert_array_equal(z, np.full((8, 2), -np.inf, np.float32), strict=True)


def test_nan_wins_as_in_numpy():
    x = np.float32([[np.nan, 1, 0], [2, 1, np.nan], [2, np.nan, 7], [2, 7, 7]])
    graph = """(float[4,3] x) => (float high, float low, int64 where_high, int64 where_low) <int64[1] axes = {1}> {
        high = ReduceMax<keepdims=0>(x, axes) where_high = ArgMax<axis=1, keepdims=0>(x)
        low = ReduceMin<keepdims=0>(x, axes) where_low = ArgMin<axis=1, keepdims=0>(x) }"""
    for result, expected in zip(run(graph, x), [x.max(1), x.min(1), x.argmax(1), x.argmin(1)], strict=True):
        assert_array_equal(result, expected)


@pytest.mark.parametrize(("operator", "wrapped"), [("Div", -(2**31)), ("Mod", 0)])
def test_integer_division_never_traps(operator, wrapped):
    compiled = ts.compile(model(f"(int32[1] a, int32[1] b) => (int32 y) {{ y = {operator}(a, b) }}"))
    assert compiled(np.int32([-(2**31)]), np.int32([-1])) == wrapped
    with pytest.raises(RunError, match="zero"):
        compiled(np.int32([1]), np.int32([0]))


def test_integers_keep_their_width():
    graph = "(uint8[1] a, uint8[1] b) => (uint8 y, float z) { y = Add(a, b) z = Cast<to=1>(y) }"
    y, z = run(graph, np.uint8([200]), np.uint8([100]))
    assert_array_equal(y, np.uint8([44]), strict=True)
    assert z == 44
    assert run("(int64[1] a, int64[1] b) => (int64 y) { y = Pow(a, b) }", ints(3), ints(39)) == 3**39


@pytest.mark.parametrize(("opset", "share"), [(11, 1 / 12), (13, 1 / 4)])
def test_an_operator_means_what_it_did_at_the_models_opset(opset, share):
    y = run("(float[2,3,4] x) => (float y) { y = Softmax(x) }", np.ones((2, 3, 4), np.float32), opset=opset)
    assert_allclose(y, share, rtol=1e-6)


@pytest.mark.parametrize(("name", "dtype"), [("float", np.float32), ("float16", np.float16)])
def test_normalising_a_large_constant_gives_zeros(name, dtype):
    graph = f"({name}[256] x, {name}[256] scale) => ({name} y) {{ y = LayerNormalization(x, scale) }}"
    assert_array_equal(run(graph, np.full(256, 1234, dtype), np.ones(256, dtype)), np.zeros(256, dtype), strict=True)


def test_ties_round_to_even():
    compiled = ts.compile(model("(double x) => (double y) { y = Round(x) }"))
    assert [compiled(np.float64(x)) for x in (0.5, 1.5, 2.5, -0.5)] == [0, 2, 2, 0]


def _weights(name, *shape):
    return f"float{list(shape)} {name} = {{{','.join(f'{x:.3f}' for x in floats(*shape).flat)}}}"


def test_a_constant_still_broadcasts_after_a_convolution():
    graph = f"""(float[1,3,5,5] x) => (float y) <{_weights("w", 64, 3, 1, 1)}, float[1] c = {{3.0}}>
        {{ a = Conv(x, w) b = Relu(a) y = Mul(b, c) }}"""
    assert_matches_oracle(model(graph), (floats(1, 3, 5, 5),))


def test_folding_leaves_the_other_uses_of_a_value_alone():
    graph = f"""(float[1,4,5,5] x) => (a, b, c, w)
        <{_weights("w", 4, 4, 1, 1)}, {_weights("s", 4)}, float[4] v = {{1.0, 2.0, 3.0, 4.0}}>
        {{ a = Conv(x, w) n = BatchNormalization(a, s, s, s, v) b = Relu(n) d = Conv(b, w) c = Add(d, n) }}"""
    assert_matches_oracle(model(graph), (floats(1, 4, 5, 5),))


def test_a_negative_scale_turns_a_max_pool_over():
    graph = """(int8[1,1,4] x) => (int8 y) <float scale = {-0.5}, int8 zero = {0}> {
        real = DequantizeLinear(x, scale, zero) pooled = MaxPool<kernel_shape=[2], strides=[2]>(real)
        y = QuantizeLinear(pooled, scale, zero) }"""
    assert_array_equal(run(graph, np.int8([[[1, 5, -3, 2]]])), np.int8([[[1, -3]]]), strict=True)


def test_an_axis_may_be_an_input():
    graph = "(float[4] x, int64 axis) => (float y) { y = CumSum<exclusive=1>(x, axis) }"
    assert_array_equal(run(graph, np.float32([1, 2, 3, 4]), np.int64(0)), [0, 1, 3, 6])
