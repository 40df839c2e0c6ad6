"""Operators that pick elements by index or by condition."""

from tensmith import ops
from tensmith.frontends.onnx.registry import Node, converter, fixed_size
from tensmith.graph import Value


@converter("Gather")
def _gather(node: Node) -> Value:
    return ops.gather(node[0], node[1], node.attribute("axis"))


@converter("GatherElements")
def _gather_elements(node: Node) -> Value:
    return ops.gather_elements(node[0], node[1], node.attribute("axis"))


@converter("GatherND")
def _gather_nd(node: Node) -> Value:
    fixed_size(node[1].shape[-1], "the number of axes that the indices address")
    return ops.gather_nd(node[0], node[1], node.attribute("batch_dims", 0))


@converter("NonZero")
def _non_zero(node: Node) -> Value:
    return ops.nonzero(node[0])


@converter("Compress")
def _compress(node: Node) -> Value:
    if "axis" in node.attributes:
        return ops.compress(node[0], node[1], node.attribute("axis"))
    return ops.compress(ops.reshape(node[0], [node[0].type.size]), node[1], 0)


@converter("OneHot")
def _one_hot(node: Node) -> Value:
    (depth,) = node.sizes(1, first=0)
    off, on = (ops.reshape(value, ()) for value in ops.split(node[2], 0, [1, 1]))
    return ops.one_hot(node[0], depth, node.attribute("axis"), on, off)


@converter("Trilu")
def _trilu(node: Node) -> Value:
    diagonal = ops.reshape(node[1], ()) if node.optional(1) else 0
    return ops.triangle(node[0], diagonal, bool(node.attribute("upper")))


@converter("ReverseSequence")
def _reverse_sequence(node: Node) -> Value:
    return ops.reverse_sequences(node[0], node[1], node.attribute("time_axis"), node.attribute("batch_axis"))
