"""Logarithms and the trigonometric and hyperbolic functions, in forms that neither cancel nor overflow early."""

import math

from tensmith.graph import Value
from tensmith.loops import expr as e
from tensmith.loops.expr import Expr
from tensmith.ops.arithmetic import abs_, add, div, equal, less, neg, real, reciprocal, sign, sub, where
from tensmith.ops.elementwise import as_result, elementwise, widen

_LARGE = 2.0**28  # from here on, x² ± 1 rounds to x² even in float64


@elementwise
def log(x: Expr) -> Expr:
    return real("log", x)


@elementwise
def log1p(x: Expr) -> Expr:
    return real("log1p", x)


@elementwise
def expm1(x: Expr) -> Expr:
    return real("expm1", x)


@elementwise
def sin(x: Expr) -> Expr:
    return real("sin", x)


@elementwise
def cos(x: Expr) -> Expr:
    return real("cos", x)


@elementwise
def tan(x: Expr) -> Expr:
    return real("sin", x) / real("cos", x)


@elementwise
def asin(x: Expr) -> Expr:
    return real("atan", x / real("sqrt", (1 - x) * (1 + x)))


@elementwise
def acos(x: Expr) -> Expr:
    return 2 * real("atan", real("sqrt", (1 - x) / (1 + x)))


@elementwise
def atan(x: Expr) -> Expr:
    return real("atan", x)


def atan2(y: Value, x: Value) -> Value:
    """The signs of zeros and infinities decide the quadrant as any other signs do."""

    def is_negative(v: Value) -> Value:
        return less(add(v, reciprocal(v)), 0)

    dtype, y, x = y.dtype, widen(y), widen(x)
    rise, run = abs_(y), abs_(x)
    angle = atan(where(equal(rise, run), sign(rise), div(rise, run)))
    angle = where(is_negative(x), sub(math.pi, angle), angle)
    return as_result(where(is_negative(y), neg(angle), angle), dtype)


@elementwise
def sinh(x: Expr) -> Expr:
    growth = real("expm1", abs(x))
    return _signed(e.select(abs(x) < 20, (growth + growth / (growth + 1)) * 0.5, cosh.scalar(x)), x)


@elementwise
def cosh(x: Expr) -> Expr:
    root = real("exp", abs(x) * 0.5)  # exp(x) itself overflows before its half does
    return root * 0.5 * root + 0.5 / (root * root)


@elementwise
def asinh(x: Expr) -> Expr:
    return _signed(_log1p_or_double(abs(x) + x * x / (1 + real("sqrt", x * x + 1)), abs(x)), x)


@elementwise
def acosh(x: Expr) -> Expr:
    return _log1p_or_double(x - 1 + real("sqrt", x - 1) * real("sqrt", x + 1), x)


@elementwise
def atanh(x: Expr) -> Expr:
    return (real("log1p", x) - real("log1p", -x)) * 0.5


def _log1p_or_double(excess: Expr, x: Expr) -> Expr:
    """log(1 + excess), where that tends to log(2x) and `excess` would overflow."""
    return e.select(x > _LARGE, real("log", x) + math.log(2), real("log1p", excess))


def _signed(magnitude: Expr, x: Expr) -> Expr:
    return e.select(x < 0, -magnitude, magnitude)
