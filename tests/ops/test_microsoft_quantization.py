"""ONNX Runtime's own quantised operators, against ONNX Runtime."""

import numpy as np
import onnxruntime
import pytest
from one_node import Fixed, OneNode, assert_close, fixed
from onnx import helper
from onnx_text import floats

import tensmith


def levels(*shape, dtype=np.uint8, seed=0):
    """Signed ones keep to 7 bits, or ONNX Runtime's sums would saturate on CPUs without VNNI."""
    low, high = (0, 256) if dtype == np.uint8 else (-64, 64)
    return np.random.default_rng([seed, *shape]).integers(low, high, shape).astype(dtype)


def linear(scale, zero, dtype=np.uint8):
    return fixed(scale, np.float32), fixed(zero, dtype)


def microsoft(op_type, *inputs, **attributes):
    return OneNode(op_type, *inputs, domain="com.microsoft", **attributes)


def with_opset(node, opset):
    node.model.graph.node[0].attribute.append(helper.make_attribute("opset", opset))
    return node


X, SIGNED = (levels(2, 5, 6, 7), *linear(0.05, 100)), (levels(2, 5, 6, 7, dtype=np.int8), *linear(0.1, -3, np.int8))
OTHER, RESULT = (levels(5, 1, 7, seed=1), *linear(0.03, 7)), linear(0.08, 61)
SCALES = fixed(np.linspace(0.01, 0.02, 24), np.float32)
WEIGHTS, ZEROS = Fixed(levels(18, 24, dtype=np.int8)), fixed(np.zeros(24), np.int8)
LEFT, BIAS = (levels(5, 18), *linear(0.02, 90)), Fixed(floats(24))
TABLES = [Fixed(levels(*shape, seed=i)) for i, shape in enumerate([(9, 8), (6, 8), (2, 8), (8,), (8,)])]
WORDS = np.int32([[1, 8, 3, 0]]), np.int32([[0, 0, 1, 1]])

CASES = {
    "add": microsoft("QLinearAdd", *X, *OTHER, *RESULT),
    "add signed": microsoft("QLinearAdd", *SIGNED, *SIGNED, fixed(0.15, np.float32)),
    "mul": microsoft("QLinearMul", *X, *OTHER, *linear(0.3, 120)),
    "sigmoid": microsoft("QLinearSigmoid", *X, *linear(1 / 256, 0)),
    "leaky relu": microsoft("QLinearLeakyRelu", *SIGNED, *linear(0.05, -20, np.int8), alpha=0.2),
    "softmax": with_opset(microsoft("QLinearSoftmax", *X, *linear(1 / 256, 0), axis=1), 13),
    "flat softmax": with_opset(microsoft("QLinearSoftmax", *X, *linear(1 / 256, 0), axis=2), 11),
    "global pool": microsoft("QLinearGlobalAveragePool", *X, *RESULT, channels_last=1),
    "pool": microsoft("QLinearAveragePool", *X, *RESULT, kernel_shape=[3, 3], pads=[1] * 4, strides=[2, 1]),
    "concat": microsoft("QLinearConcat", *RESULT, *X, X[0], *RESULT, axis=1),
    "where": microsoft("QLinearWhere", X[0] > 99, *X, *OTHER, *RESULT),
    "conv": microsoft(
        "QLinearConv", *X, Fixed(levels(4, 7, 3, 3, dtype=np.int8)), *linear(0.002, 0, np.int8), *RESULT,
        channels_last=1, pads=[1] * 4,
    ),
    "gemm": microsoft(
        "QGemm", *LEFT, Fixed(WEIGHTS.array.T), SCALES, ZEROS, fixed(np.arange(24) * 99, np.int32), *RESULT,
        transB=1, alpha=0.5,
    ),
    "gemm to float": microsoft("QGemm", LEFT[0].T, *LEFT[1:], WEIGHTS, *linear(0.01, 5, np.int8), transA=1),
    "to float": microsoft("MatMulIntegerToFloat", LEFT[0], WEIGHTS, LEFT[1], SCALES, LEFT[2], ZEROS, BIAS),
    "dynamic": microsoft("DynamicQuantizeMatMul", floats(2, 5, 18), WEIGHTS, SCALES, ZEROS, BIAS),
    "attention": microsoft(
        "QAttention", levels(2, 5, 18), WEIGHTS, BIAS, LEFT[1], SCALES, np.int32([5, 3]), LEFT[2], ZEROS, num_heads=2
    ),
    "embedding": microsoft(
        "QEmbedLayerNormalization", *WORDS, *TABLES, np.int32([[1, 1, 1, 0]]),
        *(fixed(0.01 * i, np.float32) for i in range(1, 6)), *(fixed(30 * i, np.uint8) for i in range(5)), outputs=2,
    ),
    "quantize": microsoft("QuantizeLinear", floats(4, 9), *linear(0.001, 3, np.int16)),
    "dequantize": microsoft("DequantizeLinear", *X),
}  # fmt: skip


def in_runtime(node):
    return onnxruntime.InferenceSession(node.model.SerializeToString()).run(None, node.feeds)


@pytest.mark.parametrize("name", CASES)
def test_an_operator_is_within_a_step_of_onnxruntime(name):
    for ours, theirs in zip(CASES[name].run(), in_runtime(CASES[name]), strict=True):
        if theirs.itemsize == 1:
            assert ours.dtype == theirs.dtype and len(np.unique(theirs)) > 2
            np.testing.assert_allclose(ours.astype(int), theirs, rtol=0, atol=1)
        else:
            assert_close([ours], [theirs], 1e-4)


def test_an_lstm_with_quantised_weights_is_near_onnxruntimes():
    """ONNX Runtime also quantises the input and the state at each step."""
    weights = [Fixed(levels(1, depth, 24, dtype=np.int8)) for depth in (5, 6)]
    parameters = [Fixed(x.array[None]) for x in (SCALES, ZEROS)] * 2
    node = microsoft("DynamicQuantizeLSTM", floats(4, 2, 5), *weights, *[None] * 5, *parameters, hidden_size=6)
    assert_close(node.run(), in_runtime(node), 0.03)


def test_floats_in_place_of_levels_are_refused():
    with pytest.raises(tensmith.TensmithError, match="input 0 is float32, not int8 or uint8"):
        microsoft("QLinearSigmoid", floats(3), *X[1:], *RESULT).run()
