"""Rounding, remainders and casts. Exporters apply them to sizes, which have to stay short formulas."""

import operator
from collections.abc import Callable
from fractions import Fraction

from tensmith import ops, sym
from tensmith.dtypes import DType
from tensmith.frontends.onnx.registry import Node, converter
from tensmith.graph import Value, known, sizes
from tensmith.ops.elementwise import scalar_of
from tensmith.sym import Dim

_SIMPLE = 1 << 6  # with larger terms, a float32 might round the product of a size across a whole number


def _fraction(x: Value) -> tuple[list[Dim], int] | None:
    """The numerators and the denominator, if `x` is sizes times or over a simple constant."""
    if not (ops.div.made(x) or ops.mul.made(x)) or not x.dtype.is_float or x.dtype.size < 4:
        return None
    for whole, factor in (x.inputs, x.inputs[::-1]) if ops.mul.made(x) else (x.inputs,):
        elements, number = known(whole), scalar_of(factor)
        if elements is not None and whole.data is None and number is not None and 0 < number < sym.LARGEST:
            ratio = Fraction(number) ** (1 if ops.mul.made(x) else -1)
            if ratio.numerator <= _SIMPLE and (ratio.numerator == 1 or ratio.denominator <= _SIMPLE):
                return [n * ratio.numerator for n in elements.flat], ratio.denominator
    return None


def _rounded(x: Value, divide: Callable[[Dim, int], Dim], dtype: DType) -> Value | None:
    if (fraction := _fraction(x)) is None or dtype.size < 4 or dtype.kind == "uint":
        return None
    numerators, denominator = fraction
    return ops.reshape(sizes([divide(n, denominator) for n in numerators], dtype=dtype), x.shape)


@converter("Floor")
def _floor(node: Node) -> Value:
    return _rounded(node[0], operator.floordiv, node[0].dtype) or ops.floor(node[0])


@converter("Ceil")
def _ceil(node: Node) -> Value:
    return _rounded(node[0], sym.ceil_div, node[0].dtype) or ops.ceil(node[0])


@converter("Mod")
def _mod(node: Node) -> Value:
    x, y = node.rest()
    if node.attribute("fmod"):
        return ops.fmod(x, y)
    elements, divisor = known(x), scalar_of(y)
    if elements is None or x.data is not None or not isinstance(divisor, int) or divisor <= 0 or y.rank > x.rank:
        return ops.mod(x, y)
    return sizes([n % divisor for n in elements.flat], elements.shape, x.dtype)


@converter("Cast", "CastLike")
def _cast(node: Node) -> Value:
    dtype = node.dtype("to") if node.op_type == "Cast" else node[1].dtype
    return (_rounded(node[0], sym.trunc_div, dtype) if dtype.is_integer else None) or ops.cast(node[0], dtype)
