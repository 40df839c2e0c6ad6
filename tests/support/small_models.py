"""ONNX models that compile in a moment, for tests of what users call."""

import numpy as np
from onnx import TensorProto, helper, numpy_helper

_WEIGHTS = np.random.default_rng(1).standard_normal((16, 8), np.float32)


def _model(nodes, inputs, outputs, constants):
    inputs, outputs = ([helper.make_tensor_value_info(*info) for info in infos] for infos in (inputs, outputs))
    initializers = [numpy_helper.from_array(array, name) for name, array in constants.items()]
    graph = helper.make_graph(nodes, "small", inputs, outputs, initializers)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)])


def classifier():
    nodes = [
        helper.make_node("MatMul", ["x", "w"], ["product"], "dense"),
        helper.make_node("Relu", ["product"], ["hidden"]),
        helper.make_node("Softmax", ["hidden"], ["scores"]),
    ]
    outputs = [(name, TensorProto.FLOAT, ["batch", 8]) for name in ("scores", "hidden")]
    return _model(nodes, [("x", TensorProto.FLOAT, ["batch", 16])], outputs, {"w": _WEIGHTS})


def classify(x):
    hidden = np.maximum(x.astype(np.float64) @ _WEIGHTS, 0)
    return np.exp(hidden) / np.exp(hidden).sum(1, keepdims=True), hidden


def lookup(rows=4, name="index", output="value"):
    """value = 10 * index, from a table."""
    node = helper.make_node("Gather", ["table", name], [output], name)
    table = 10 * np.arange(rows, dtype=np.float32)
    return _model([node], [(name, TensorProto.INT64, ["n"])], [(output, TensorProto.FLOAT, ["n"])], {"table": table})
