"""Matrix products."""

from tensmith import ops
from tensmith.dtypes import float64
from tensmith.errors import ModelError
from tensmith.frontends.onnx.registry import Node, converter
from tensmith.graph import Value


@converter("MatMul")
def _matmul(node: Node) -> Value:
    return ops.matmul(node[0], node[1])


@converter("Gemm")
def gemm(node: Node) -> Value:
    a, b, addend = ops.widen(node[0]), ops.widen(node[1]), node.optional(2)
    alpha, beta = node.attribute("alpha"), node.attribute("beta")
    if b.rank != 2:
        raise ModelError(f"its second input must be a matrix, not {b.type}")
    a = ops.swap_axes(a) if node.attribute("transA") and a.rank > 1 else a
    y = ops.matmul(a, ops.swap_axes(b) if node.attribute("transB") else b)
    if not y.dtype.is_float and not (alpha.is_integer() and beta.is_integer()):
        y = ops.cast(y, float64)
    y = ops.scaled(y, alpha)
    if addend and beta != 0:
        y = ops.add(y, ops.scaled(ops.cast(addend, y.dtype), beta))
    return ops.as_result(y, node[0].dtype)
