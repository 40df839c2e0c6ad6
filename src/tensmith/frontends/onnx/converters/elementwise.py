"""Element-wise arithmetic, logic, activations and bit casts."""

import math
from collections.abc import Callable
from functools import reduce

from tensmith import ops
from tensmith.dtypes import bool_, float64
from tensmith.frontends.onnx.registry import Node, converter
from tensmith.graph import Value, constant
from tensmith.ops.reductions import careful_log

_DIRECT: dict[str, Callable[..., Value]] = {
    "Abs": ops.abs_, "Acos": ops.acos, "Acosh": ops.acosh, "Add": ops.add, "And": ops.and_, "Asin": ops.asin,
    "Asinh": ops.asinh, "Atan": ops.atan, "Atanh": ops.atanh, "BitwiseAnd": ops.and_, "BitwiseNot": ops.not_,
    "BitwiseOr": ops.or_, "BitwiseXor": ops.xor, "Cos": ops.cos, "Cosh": ops.cosh, "Div": ops.div, "Equal": ops.equal,
    "Erf": ops.erf, "Exp": ops.exp, "Expm1": ops.expm1, "HardSwish": ops.hard_swish, "IsNaN": ops.is_nan,
    "Less": ops.less, "LessOrEqual": ops.less_equal, "Or": ops.or_, "Log": careful_log, "Log1p": ops.log1p,
    "Mish": ops.mish, "Mul": ops.mul, "Neg": ops.neg, "Not": ops.not_, "Pow": ops.power, "PRelu": ops.leaky_relu,
    "Reciprocal": ops.reciprocal, "Relu": ops.relu, "Round": ops.round_, "Sigmoid": ops.sigmoid, "Sign": ops.sign,
    "Sin": ops.sin, "Sinh": ops.sinh, "Softplus": ops.softplus, "Softsign": ops.softsign, "Sqrt": ops.sqrt,
    "Sub": ops.sub, "Tan": ops.tan, "Tanh": ops.tanh, "Xor": ops.xor,
}  # fmt: skip


@converter(*_DIRECT)
def _direct(node: Node) -> Value:
    return _DIRECT[node.op_type](*node.rest())


@converter("Greater", "GreaterOrEqual")
def _greater(node: Node) -> Value:
    return (ops.less if node.op_type == "Greater" else ops.less_equal)(node[1], node[0])


@converter("Min", "Max")
def _extreme(node: Node) -> Value:
    return reduce(ops.minimum if node.op_type == "Min" else ops.maximum, node.rest())


@converter("Sum", "Mean")
def _sum(node: Node) -> Value:
    total = reduce(ops.add, map(ops.widen, node.rest()))
    return ops.as_result(ops.div(total, len(node.inputs)) if node.op_type == "Mean" else total, node[0].dtype)


@converter("BitShift")
def _bit_shift(node: Node) -> Value:
    return node.choice("direction", {"LEFT": ops.shift_left, "RIGHT": ops.shift_right})(node[0], node[1])


@converter("IsInf")
def _is_inf(node: Node) -> Value:
    wanted = [
        end for end, name in [(math.inf, "detect_positive"), (-math.inf, "detect_negative")] if node.attribute(name)
    ]
    return reduce(ops.or_, [ops.equal(node[0], end) for end in wanted] or [ops.full(node[0].shape, False, bool_)])


@converter("Clip")
def _clip(node: Node) -> Value:
    x, low, high = node[0], node.optional(1), node.optional(2)
    if node.opset < 11:
        low, high = (ops.cast(constant(node.attribute(name)), x.dtype) for name in ("min", "max"))
    low, high = (bound and ops.reshape(bound, ()) for bound in (low, high))
    return ops.clamp(x, low, high)


@converter("LeakyRelu")
def _leaky_relu(node: Node) -> Value:
    return ops.as_result(ops.leaky_relu(ops.widen(node[0]), node.attribute("alpha")), node[0].dtype)


@converter("Elu", "Selu")
def _elu(node: Node) -> Value:
    return ops.elu(node[0], alpha=node.attribute("alpha"), scale=node.attribute("gamma", 1.0))


@converter("Celu")
def _celu(node: Node) -> Value:
    return ops.elu(node[0], alpha=node.attribute("alpha"), input_scale=1 / node.attribute("alpha"))


@converter("HardSigmoid")
def _hard_sigmoid(node: Node) -> Value:
    return ops.hard_sigmoid(node[0], alpha=node.attribute("alpha"), beta=node.attribute("beta"))


@converter("Gelu")
def _gelu(node: Node) -> Value:
    return node.choice("approximate", {"none": ops.gelu, "tanh": ops.gelu_tanh}, "none")(node[0])


@converter("Shrink")
def _shrink(node: Node) -> Value:
    x = ops.widen(node[0]) if node[0].dtype.is_float else ops.cast(node[0], float64)
    bias, threshold = node.attribute("bias"), node.attribute("lambd")
    above = ops.where(ops.less(threshold, x), ops.sub(x, bias), 0)
    return ops.as_result(ops.where(ops.less(x, -threshold), ops.add(x, bias), above), node[0].dtype)


@converter("BitCast")
def _bit_cast(node: Node) -> Value:
    return ops.bitcast(node[0], node.dtype("to"))
