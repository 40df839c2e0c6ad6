import numpy as np
import pytest
from graphs import conv, simplified, traced, weight
from onnx_text import floats

from tensmith import ops
from tensmith.graph import constant


def batch_norm(x):
    scale, bias, centre, deviation = (weight(x.shape[1], seed=seed) for seed in range(1, 5))
    return ops.batch_norm(x, scale, bias, centre, ops.add(ops.abs_(deviation), 0.5))


def test_a_batch_norm_is_folded_into_the_product_before_it():
    assert simplified(lambda x: [batch_norm(conv(x, 6, groups=2))], (2, 4, 5, 6)) == ["conv", "add"]
    assert simplified(lambda x: [batch_norm(ops.matmul(x, weight(4, 6)))], (6, 4)) == ["matmul", "add"]


def test_folding_leaves_a_shared_weight_unchanged():
    def model(x):
        shared = weight(4, 4)
        return [batch_norm(ops.matmul(x, shared)), ops.matmul(ops.neg(x), shared), shared]

    assert simplified(model, (3, 4)) == ["matmul", "add", "neg", "matmul"]


def test_a_product_with_another_reader_is_not_computed_twice():
    assert simplified(lambda x: [y := conv(x, 4), batch_norm(y)], (1, 4, 5, 5)).count("conv") == 1


@pytest.mark.parametrize(
    "scale", [floats(4), floats(4, 1), floats(2, 1, 1, 1, 1), np.float32([[[1]], [[np.inf]], [[1]], [[1]]])]
)
def test_only_a_finite_scale_for_each_channel_is_folded(scale):
    assert "mul" in simplified(lambda x: [ops.mul(conv(x, 4), constant(scale))], (1, 4, 4, 4))


def test_a_factor_of_one_is_dropped_unless_it_adds_axes():
    assert simplified(lambda x: [ops.div(ops.mul(1, x), 1)], (3,)) == []
    assert simplified(lambda x: [ops.mul(x, constant(np.float32([[1]]))), ops.div(1, x)], (3,)) == ["mul", "div"]


def test_activations_are_named():
    def gate(x, divisor=2**0.5):
        return ops.add(ops.erf(ops.div(x, divisor)), 1)

    assert simplified(lambda x: [ops.mul(ops.sigmoid(x), x)], (9,)) == ["silu"]
    assert simplified(lambda x: [ops.mul(ops.mul(x, gate(x)), 0.5)], (9,)) == ["gelu"]
    assert simplified(lambda x: [ops.mul(x, ops.mul(0.5, gate(x)))], (9,)) == ["gelu"]
    assert "gelu" not in simplified(lambda x: [ops.mul(ops.mul(x, gate(x, 1.41)), 0.5)], (9,))


def test_equal_nodes_are_merged_and_dead_ones_dropped():
    def model(x):
        ops.tanh(x)
        return [ops.add(ops.exp(ops.add(x, 2)), ops.exp(ops.add(ops.mul(x, 1), 2)))]

    assert simplified(model, (5,)) == ["add", "exp", "add"]


def test_element_wise_nodes_move_up_to_their_product():
    def model(x):
        turned = ops.transpose(ops.matmul(x, weight(4, 6)), (2, 0, 1))
        return [ops.relu(ops.add(turned, weight(2, 1)))]

    left = simplified(model, (2, 3, 4))
    assert left[-2:] == ["reshape", "transpose"]
    assert left.index("matmul") < left.index("add") < left.index("relu")


def test_rules_reach_into_subgraphs():
    graph = traced(
        lambda x, flag: ops.cond(flag, lambda: [batch_norm(conv(x, 4))], lambda: [x]), x=(1, 4, 3, 3), flag=()
    )
    assert [node.op.name for node in graph.walk()] == ["cast", "if", "conv", "add"]
