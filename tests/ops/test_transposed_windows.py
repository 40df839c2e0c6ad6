import numpy as np
import pytest
from one_node import OneNode, Open, fixed
from onnx_text import floats

from tensmith.errors import RunError
from tensmith.frontends.onnx import import_onnx
from tensmith.ops.windows import Conv


@pytest.mark.parametrize(
    ("size", "attributes"),
    [
        ((16,), {"strides": [8], "pads": [4, 4]}),
        ((3,), {"strides": [4], "dilations": [2], "pads": [5, 0]}),
        ((2, 2), {"strides": [2, 2]}),
        ((3, 3), {"strides": [2, 2], "pads": [1, 1, 1, 1], "output_padding": [1, 1]}),
        ((3, 1), {"strides": [1, 3], "dilations": [2, 1], "group": 2}),
        ((4, 3), {"strides": [3, 2], "auto_pad": "SAME_LOWER", "group": 4}),
        ((2, 3, 2), {"strides": [2, 1, 2], "pads": [0, 1, 0, 1, 0, 0]}),
    ],
)
def test_conv_transpose_at_any_size(size, attributes):
    x = Open(floats(2, 4, *(5, 3, 4)[: len(size)]), "n." + "dhw"[: len(size)])
    weights, bias = fixed(floats(4, 3, *size)), fixed(floats(3 * attributes.get("group", 1)))
    node = OneNode("ConvTranspose", x, weights, bias, **attributes)
    node.matches_runtime()
    node.matches_runtime(x0=floats(1, 4, *(2, 9, 1)[: len(size)]))


def test_conv_transpose_with_an_output_shape_and_weights_that_change():
    inputs = floats(1, 2, 4, 3), floats(2, 3, 3, 3)
    OneNode("ConvTranspose", *inputs, strides=[3, 2], output_shape=[9, 8]).matches_runtime()


def test_conv_transpose_multiplies_by_no_stuffed_zeros():
    weights = floats(4, 5, 3, 3)
    graph = import_onnx(OneNode("ConvTranspose", floats(1, 4, 8, 8), fixed(weights), strides=[2, 2]).model)
    assert sum(node.inputs[1].type.size for node in graph.nodes if isinstance(node.op, Conv)) == weights.size


def test_col2im():
    attributes = {"strides": [2, 3], "dilations": [1, 2], "pads": [1, 0, 2, 1]}
    OneNode("Col2Im", floats(2, 12, 12), np.array([7, 8]), fixed([3, 2]), **attributes).matches_runtime()


def test_max_unpool():
    indices = np.random.default_rng(0).permutation(96)[:24].reshape(2, 2, 2, 3)
    node = OneNode("MaxUnpool", floats(2, 2, 2, 3), indices, kernel_shape=[2, 2], strides=[2, 2])
    node.matches_runtime()
    with pytest.raises(RunError):
        node.run(x1=indices + 96)
