"""Arithmetic, comparisons and logic."""

from tensmith.compute.tensor import check
from tensmith.loops import expr as e
from tensmith.loops.expr import Expr
from tensmith.ops.elementwise import elementwise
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


@elementwise
def sqrt(x: Expr) -> Expr:
    return e.apply("sqrt", x)


@elementwise
def exp(x: Expr) -> Expr:
    return e.apply("exp", x)


@elementwise
def erf(x: Expr) -> Expr:
    return e.apply("erf", x)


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


@elementwise
def where(condition: Expr, then: Expr, otherwise: Expr) -> Expr:
    return e.select(condition, then, otherwise)
