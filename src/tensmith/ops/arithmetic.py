"""Arithmetic, comparisons and logic."""

import math

from tensmith.compute.tensor import check
from tensmith.dtypes import float64
from tensmith.graph import Value
from tensmith.loops import expr as e
from tensmith.loops import maths
from tensmith.loops.expr import Expr
from tensmith.ops.elementwise import Like, as_result, as_value, cast, elementwise, scalar_of, selection, widen
from tensmith.runtime.abi import Fault


@elementwise
def add(a: Expr, b: Expr) -> Expr:
    return a + b


@elementwise
def sub(a: Expr, b: Expr) -> Expr:
    return a - b


@elementwise
def mul(a: Expr, b: Expr) -> Expr:
    return a * b


@elementwise
def div(a: Expr, b: Expr) -> Expr:
    """Integers truncate."""
    return a / divisor(b)


def divisor(x: Expr) -> Expr:
    return x if x.dtype.is_float else check(x, ~e.equal(x, 0), Fault.ZERO_DIVISOR)


@elementwise
def neg(x: Expr) -> Expr:
    return -x


def real(function: str, *operands: Expr) -> Expr:
    """One of the primitives that only floats have."""
    if not operands[0].dtype.is_float:
        raise TypeError("it is defined for floats only")
    return e.apply(function, *operands)


@elementwise
def sqrt(x: Expr) -> Expr:
    return real("sqrt", x)


@elementwise
def exp(x: Expr) -> Expr:
    return real("exp", x)


@elementwise
def erf(x: Expr) -> Expr:
    return real("erf", x)


@elementwise
def minimum(a: Expr, b: Expr) -> Expr:
    return e.minimum(a, b)


@elementwise
def maximum(a: Expr, b: Expr) -> Expr:
    return e.maximum(a, b)


@elementwise
def equal(a: Expr, b: Expr) -> Expr:
    return e.equal(a, b)


@elementwise
def less(a: Expr, b: Expr) -> Expr:
    return a < b


@selection
def where(condition: Expr, then: Expr, otherwise: Expr) -> Expr:
    return e.select(condition, then, otherwise)


@elementwise
def less_equal(a: Expr, b: Expr) -> Expr:
    return a <= b


@elementwise
def is_nan(x: Expr) -> Expr:
    return e.is_nan(x)


@elementwise
def and_(a: Expr, b: Expr) -> Expr:
    """Logical for booleans and bitwise for integers, as are `or_`, `xor` and `not_`."""
    return a & b


@elementwise
def or_(a: Expr, b: Expr) -> Expr:
    return a | b


@elementwise
def xor(a: Expr, b: Expr) -> Expr:
    return a ^ b


@elementwise
def not_(x: Expr) -> Expr:
    return ~x


@elementwise
def shift_left(x: Expr, bits: Expr) -> Expr:
    return x << bits


@elementwise
def shift_right(x: Expr, bits: Expr) -> Expr:
    return x >> bits


@elementwise
def abs_(x: Expr) -> Expr:
    return abs(x)


@elementwise
def sign(x: Expr) -> Expr:
    return e.select(x > 0, 1, x if x.dtype.kind == "uint" else e.select(x < 0, -1, x))


def scaled(x: Value, factor: float) -> Value:
    """A factor of 1 leaves no node."""
    return x if factor == 1 else mul(x, factor)


def reciprocal(x: Value) -> Value:
    return div(1, x)


@elementwise
def floor(x: Expr) -> Expr:
    return real("floor", x)


@elementwise
def ceil(x: Expr) -> Expr:
    return real("ceil", x)


@elementwise
def round_(x: Expr) -> Expr:
    """Ties go to the even neighbour."""
    return real("round", x)


@elementwise
def fmod(a: Expr, b: Expr) -> Expr:
    """The remainder with the sign of `a`, as in C."""
    return e.apply("rem", a, divisor(b))


@elementwise
def mod(a: Expr, b: Expr) -> Expr:
    """The remainder with the sign of `b`, as in Python."""
    rest = fmod.scalar(a, b)
    zero = e.select(b < 0, e.const(-0.0, a.dtype), 0) if a.dtype.is_float else 0
    return e.select(e.equal(rest, 0), zero, e.select((rest < 0) ^ (b < 0), rest + b, rest))


@elementwise
def real_power(x: Expr, y: Expr) -> Expr:
    return real("pow", x, y)


@elementwise
def half_power(x: Expr) -> Expr:
    return maths.half_power(x)


@elementwise
def integer_power(x: Expr, y: Expr) -> Expr:
    """By squaring, so it is exact until it wraps. A negative exponent gives the truncated reciprocal."""
    result, square = e.as_expr(1, x.dtype), x
    for bit in range(y.dtype.bits):
        result, square = e.select(e.equal((y >> bit) & 1, 0), result, result * square), square * square
    return e.select((y < 0) & ~e.equal(abs(x), 1), 0, result)


def power(x: Value, exponent: Like) -> Value:
    """The result has the type of `x`, whatever the exponent's."""
    y, wide = as_value(exponent), widen(x)
    number = scalar_of(y) if y.rank <= x.rank else math.nan
    if number in (1, 2, 3, 4):
        square = mul(wide, wide)
        return as_result((wide, square, mul(square, wide), mul(square, square))[int(number) - 1], x.dtype)
    if not x.dtype.is_float:
        exact = y.dtype.is_integer
        return integer_power(x, y) if exact else cast(real_power(cast(x, float64), cast(y, float64)), x.dtype)
    if number in (-0.5, -1, -2):
        return as_result(reciprocal(power(wide, -float(number))), x.dtype)
    return as_result(half_power(wide) if number == 0.5 else real_power(wide, cast(y, wide.dtype)), x.dtype)
