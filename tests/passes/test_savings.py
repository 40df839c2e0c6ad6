"""The rules that leave less arithmetic, or fewer copies."""

import numpy as np
import pytest
from graphs import conv, names, simplified, traced, weight
from onnx import numpy_helper
from onnx_text import assert_matches_oracle, floats, ints, model

from tensmith import ops
from tensmith.frontends.onnx import import_onnx
from tensmith.graph import constant
from tensmith.ops import Resampling, Resized, Window
from tensmith.passes import simplify


def block(x):
    q, k, v = (ops.split_heads(ops.matmul(x, weight(8, 8, seed=seed)), 2) for seed in range(3))
    x = ops.add(x, ops.join_heads(ops.attention(q, k, v).output))
    return ops.add(x, ops.gelu(ops.matmul(ops.layer_norm(x, weight(8), weight(8, seed=1)), weight(8, 8))))


def product_rows(function, shape):
    return [node.output.shape[0] for node in traced(function, x=shape).nodes if node.op.name == "matmul"]


@pytest.mark.parametrize(("start", "count", "step"), [(0, 1, 1), (6, 1, 1), (5, 3, -2)])
def test_only_the_tokens_that_are_kept_go_through_the_last_block(start, count, step):
    def classify(x):
        return [ops.narrow(block(x), 1, start, count, step)]

    assert "attention" in simplified(classify, (3, 7, 8))
    assert sorted(product_rows(classify, (3, 7, 8))) == [3 * count, 3 * count, 21, 21]


def test_rows_that_are_needed_elsewhere_are_all_computed():
    def both(x):
        return [y := block(x), ops.narrow(y, 1, 0, 1)]

    def mixed(x):
        return [ops.narrow(ops.softmax(block(x), 1), 1, 0, 1)]

    for function in (both, mixed):
        assert "attention" in simplified(function, (3, 7, 8))
        assert set(product_rows(function, (3, 7, 8))) == {21}


def test_a_slice_of_an_open_axis_moves_only_if_its_place_is_known():
    graph = """(float[n,m,4] x, float[4,3] w, int64[1] at) => (float[n,3] last, float[n,?,3] some)
        <int64 end = {-1}, int64[1] one = {1}> {
        y = MatMul(x, w) last = Gather<axis=1>(y, end)
        r = Relu(x) z = MatMul(r, w) stop = Add(at, one) some = Slice(z, at, stop, one) }"""
    assert_matches_oracle(model(graph), *([floats(2, m, 4), floats(4, 3), ints(m - 2)] for m in (2, 5)))


@pytest.mark.parametrize("groups", [1, 2, 4])
def test_parallel_branches_become_one_convolution(groups):
    def branches(x):
        normal = ops.add(ops.mul(x, weight(4, 1, 1)), weight(4, 1, 1, seed=1))
        small, large, again = (conv(x, 4, size, groups, seed) for seed, size in enumerate((1, 3, 3)))
        return [ops.add(ops.add(ops.add(ops.add(0, normal), small), large), again)]

    assert simplified(branches, (2, 4, 5, 6)) == ["conv", "add"]


@pytest.mark.parametrize(
    ("window", "convolutions"),
    [
        (Window((1, 1), (2, 2), (1, 1), (0, 0), (0, 0)), 1),
        (Window((2, 3), (2, 2), (1, 1), (0, 1), (1, 1)), 1),
        (Window((3, 3), (2, 2), (2, 2), (2, 2), (2, 2)), 2),
        (Window((1, 5), (2, 2), (1, 1), (0, 2), (0, 2)), 2),
    ],
)
def test_branches_merge_only_where_one_window_holds_the_other(window, convolutions):
    def branches(x):
        first = ops.conv(x, weight(3, 2, 3, 3), None, Window.square(3, 2, 1))
        return [ops.add(first, ops.conv(x, weight(3, 2, *window.size, seed=1), weight(3), window))]

    assert simplified(branches, (1, 2, 9, 9)).count("conv") == convolutions


def test_a_branch_with_an_infinite_weight_or_another_reader_stays():
    infinite = constant(np.full((2, 1, 1), np.inf, np.float32))
    assert "mul" in simplified(lambda x: [ops.add(conv(x, 2), ops.mul(x, infinite))], (1, 2, 4, 4))
    assert simplified(lambda x: [y := conv(x, 2, 1), ops.add(y, conv(x, 2))], (1, 2, 4, 4)).count("add") == 3


def test_tokens_are_mixed_without_a_transposed_copy():
    def mixer(x):
        tokens = ops.matmul(x, weight(4, 64))
        hidden = ops.gelu(ops.add(ops.matmul(ops.swap_axes(tokens), weight(5, 6)), weight(6)))
        return [ops.add(tokens, ops.swap_axes(ops.matmul(hidden, weight(6, 5))))]

    assert "transpose" not in simplified(mixer, (2, 5, 4))


def test_attention_is_found_behind_a_reshape_of_its_heads():
    def attend(x):
        scores = ops.add(ops.reshape(ops.matmul(x, ops.swap_axes(x)), (2, 3, 5, 5)), weight(2, 1, 5, 5))
        return [ops.matmul(ops.reshape(ops.softmax(scores), (6, 5, 5)), x)]

    assert "attention" in simplified(attend, (6, 5, 4))


def test_an_activation_of_several_steps_follows_its_product_directly():
    def quick_gelu(x):
        y = ops.matmul(x, weight(4, 6))
        return [ops.mul(y, ops.sigmoid(ops.mul(y, 1.702)))]

    assert simplified(quick_gelu, (2, 3, 4)) == ["reshape", "matmul", "mul", "sigmoid", "mul", "reshape"]


@pytest.mark.parametrize(
    ("combine", "padding", "absorbed"),
    [
        (None, {}, True),
        ("add", {}, True),
        ("max", {"fill": -np.inf}, True),
        ("max", {}, False),
        (None, {"fill": 1}, False),
        (None, {"mode": "reflect"}, False),
        (None, {"before": (0, 0, -1, 0)}, False),
        ("add", {"before": (0, 1, 1, 0)}, False),
    ],
)
def test_a_window_takes_over_padding_that_is_like_its_own(combine, padding, absorbed):
    def padded(x):
        y = ops.pad(x, **{"before": (0, 0, 0, 1), "after": (0, 0, 1, 2)} | padding)
        return [ops.pool(combine, y, Window.square(3, 2, 1)) if combine else conv(y, 3)]

    assert ("pad" not in simplified(padded, (1, 2, 5, 6))) == absorbed


@pytest.mark.parametrize(("how", "size"), [("nearest", 8), ("nearest", 7), ("linear", 8), ("cubic", 9)])
def test_channels_are_mixed_before_an_image_is_enlarged(how, size):
    def enlarged(x):
        return ops.resize(x, [Resized(axis, size) for axis in (2, 3)], Resampling(how))

    def head(x):
        return [conv(ops.concat([weight(1, 2, size, size), enlarged(x), enlarged(ops.relu(x))], 1), 3, 1)]

    assert simplified(head, (1, 5, 4, 4)).count("conv") == 2
    nodes = traced(head, x=(1, 5, 4, 4)).nodes
    assert {node.output.shape for node in nodes if node.op.name == "conv"} == {(1, 3, 4, 4)}
    assert simplified(lambda x: [conv(enlarged(x), 3)], (1, 5, 4, 4))[-2:] == ["conv", "add"]


@pytest.mark.parametrize("attributes", ["pads=[37,37]", "pads=[0,5], strides=[3]", "pads=[148,0], dilations=[2]"])
def test_a_long_depthwise_window_is_cut_into_pieces(attributes):
    proto = model(f"(float[2,20,n] x) => (float[2,20,?] y) {{ y = Conv<group=20, {attributes}>(x, w) }}")
    proto.graph.initializer.append(numpy_helper.from_array(floats(20, 1, 75) / np.float32(9), "w"))
    assert names(simplify(import_onnx(proto))).count("conv") == 3
    assert_matches_oracle(proto, [floats(2, 20, 70)], [floats(2, 20, 203)])
