"""Quantised operators, as integer and float arithmetic."""

from tensmith import ops
from tensmith.dtypes import float32, uint8
from tensmith.errors import UnsupportedError
from tensmith.frontends.onnx.converters.windows import convolve
from tensmith.frontends.onnx.registry import Node, converter
from tensmith.graph import Value
from tensmith.ops.quantization import centre, saturate
from tensmith.ops.views import normal_axis, replaced


def _along(parameter: Value, rank: int, axis: int) -> Value:
    """A scale or zero point for a whole tensor or for each position on one axis, ready to broadcast."""
    if parameter.type.size == 1:
        return ops.reshape(parameter, ())
    if parameter.rank > 1:
        return parameter
    return ops.reshape(parameter, replaced((1,) * rank, normal_axis(axis, rank), parameter.type.size))


def _scale_and_zero(node: Node) -> tuple[Value, Value | None]:
    x, axis, block = node[0], node.attribute("axis", 1), node.attribute("block_size", 0)

    def spread(parameter: Value) -> Value:
        if block and parameter.rank == x.rank:
            return ops.narrow(ops.repeat(parameter, axis, block), axis, 0, x.shape[axis])
        return _along(parameter, x.rank, axis)

    return spread(node[1]), spread(node[2]) if node.optional(2) else None


@converter("QuantizeLinear")
def _quantize_linear(node: Node) -> Value:
    scale, zero = _scale_and_zero(node)
    dtype = zero.dtype if zero else node.dtype("output_dtype", uint8)
    if not dtype.is_integer:
        raise UnsupportedError(f"quantising to {dtype} is not supported")
    precision = node.dtype("precision", scale.dtype if scale.dtype.is_float else float32)
    return ops.quantize(node[0], ops.cast(scale, precision), zero, dtype)


@converter("DequantizeLinear")
def _dequantize_linear(node: Node) -> Value:
    scale, zero = _scale_and_zero(node)
    return ops.dequantize(node[0], scale, zero, node.dtype("output_dtype", scale.dtype))


@converter("DynamicQuantizeLinear")
def _dynamic_quantize_linear(node: Node) -> tuple[Value, ...]:
    return ops.dynamic_quantize(node[0])


def _centred(x: Value, zero: Value | None, axis: int) -> Value:
    return centre(x, zero and _along(zero, x.rank, axis))


@converter("MatMulInteger")
def _matmul_integer(node: Node) -> Value:
    return ops.matmul(_centred(node[0], node.optional(2), -2), _centred(node[1], node.optional(3), -1))


@converter("ConvInteger")
def _conv_integer(node: Node) -> Value:
    return convolve(node, _centred(node[0], node.optional(2), 1), _centred(node[1], node.optional(3), 0), None)


def _requantize(node: Node, total: Value, left_axis: int, right_axis: int) -> Value:
    """The QLinear operators both take (x, scale, zero point) twice, then the result's scale and zero point."""
    axes = {1: left_axis, 4: right_axis, 6: left_axis}
    left, right, result = (ops.cast(_along(node[i], total.rank, axis), float32) for i, axis in axes.items())
    steps = ops.mul(ops.cast(total, float32), ops.div(ops.mul(left, right), result))
    return saturate(steps, _along(node[7], total.rank, left_axis), node[7].dtype)


@converter("QLinearMatMul")
def _qlinear_matmul(node: Node) -> Value:
    return _requantize(node, ops.matmul(_centred(node[0], node[2], -2), _centred(node[3], node[5], -1)), -2, -1)


@converter("QLinearConv")
def _qlinear_conv(node: Node) -> Value:
    total = convolve(node, _centred(node[0], node[2], 1), _centred(node[3], node[5], 0), node.optional(8))
    return _requantize(node, total, 1, 1)
