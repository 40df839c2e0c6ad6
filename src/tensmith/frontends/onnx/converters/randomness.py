"""Random generators."""

import numpy as np

from tensmith import ops
from tensmith.dtypes import DType, bool_
from tensmith.frontends.onnx.registry import Node, converter
from tensmith.graph import Value
from tensmith.sym import Shape


def _seed(node: Node) -> int | None:
    """Most operators hold it as a float, whose fraction counts too."""
    return int(np.float64(node.attribute("seed")).view(np.uint64)) if "seed" in node.attributes else None


def _shape_and_type(node: Node) -> tuple[Shape, DType]:
    if node.op_type.endswith("Like"):
        return node[0].shape, node.dtype("dtype", node[0].dtype)
    return node.attribute("shape"), node.dtype("dtype")


@converter("RandomUniform", "RandomUniformLike")
def _random_uniform(node: Node) -> Value:
    return ops.random_uniform(*_shape_and_type(node), node.attribute("low"), node.attribute("high"), _seed(node))


@converter("RandomNormal", "RandomNormalLike")
def _random_normal(node: Node) -> Value:
    return ops.random_normal(*_shape_and_type(node), node.attribute("mean"), node.attribute("scale"), _seed(node))


@converter("Bernoulli")
def _bernoulli(node: Node) -> Value:
    return ops.cast(ops.bernoulli(node[0], _seed(node)), node.dtype("dtype", node[0].dtype))


@converter("Multinomial")
def _multinomial(node: Node) -> Value:
    return ops.cast(ops.multinomial(node[0], node.attribute("sample_size"), _seed(node)), node.dtype("dtype"))


@converter("Dropout")
def _dropout(node: Node) -> list[Value]:
    x, training = node[0], node.optional(2)
    unchanged = [x, ops.full(x.shape, 1, bool_ if node.opset >= 10 else x.dtype)]
    if training is None:
        return unchanged
    return ops.cond(training, lambda: ops.dropout(x, node.optional(1) or 0.5, _seed(node)), lambda: unchanged)
