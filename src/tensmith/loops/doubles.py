"""Elementary functions of float64 as series, which need fused multiply-adds. A GPU has no C library to call.

Relative errors are below 1e-13. That holds for sin and cos of numbers below 2**50, for a remainder whose quotient is
below 2**53, and for powers with exponents below 1000.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from tensmith.dtypes import float64, int64
from tensmith.loops import expr as E
from tensmith.loops.expr import Expr, bitcast, cast, clip, equal, fma, select
from tensmith.loops.maths import or_edge_of_log, polynomial, power, with_sign

_BIAS, _FRACTION_BITS = 1023, 52
_LN2, _LN2_REST = math.log(2), 2.3190468138462996e-17
_PI_PARTS = (math.pi, 1.2246467991473532e-16, -2.9947698097183397e-33)
_EXPM1 = [1 / math.factorial(k) for k in range(1, 15)]  # expm1(r) / r
_ATANH = [1 / (2 * k + 1) for k in range(12)]  # atanh(s) / s in s**2
_SIN = [(-1) ** k / math.factorial(2 * k + 1) for k in range(12)]  # sin(r) / r in r**2
_ERF_END, _ERF_TERMS = 6.0, 104


def _whole(x: Expr) -> Expr:
    return E.apply("round", x)


def _scaled(fraction: Expr, n: Expr) -> Expr:
    """fraction * 2**n, in two factors because 2**n can be out of range."""
    exponent = cast(n, int64)
    first, second = (bitcast(part + _BIAS << _FRACTION_BITS, float64) for part in (exponent >> 1, exponent + 1 >> 1))
    return fraction * first * second


def _small_expm1(r: Expr) -> Expr:
    return r * polynomial(r, _EXPM1)


def _exp(x: Expr) -> Expr:
    x = clip(x, -750.0, 710.0)
    n = _whole(x * (1 / _LN2))
    return _scaled(_small_expm1(fma(n, -_LN2_REST, fma(n, -_LN2, x))) + 1, n)


def _exp2(x: Expr, rest: Expr | None = None) -> Expr:
    """2**(x + rest), for a `rest` that is below the last bit of `x`."""
    near = clip(x, -1080.0, 1025.0)
    n = _whole(near)
    fraction = near - n if rest is None else near - n + select(equal(near, x), rest, 0.0)
    return _scaled(_small_expm1(fraction * _LN2) + 1, n)


def _expm1(x: Expr) -> Expr:
    return select(abs(x) < _LN2 / 2, _small_expm1(x), _exp(x) - 1)


def _tanh(x: Expr) -> Expr:
    grown = _expm1(2 * clip(x, -20.0, 20.0))
    return grown / (grown + 2)


def _split_log(x: Expr) -> tuple[Expr, Expr]:
    """e and log(m), where a positive, finite x is m * 2**e with m from sqrt(1/2) to sqrt(2)."""
    subnormal = x < 2.0 ** (1 - _BIAS)
    bits = bitcast(select(subnormal, x * 2.0**_FRACTION_BITS, x), int64)
    exponent = bits - 0x3FE6A09E667F3BCD >> _FRACTION_BITS  # the bits of sqrt(1/2)
    m = bitcast(bits - (exponent << _FRACTION_BITS), float64)
    s = (m - 1) / (m + 1)
    return cast(select(subnormal, exponent - _FRACTION_BITS, exponent), float64), 2 * s * polynomial(s * s, _ATANH)


def _log(x: Expr) -> Expr:
    exponent, rest = _split_log(x)
    return or_edge_of_log(fma(exponent, _LN2, rest), x)


def _log1p(x: Expr) -> Expr:
    rounded = 1 + x
    return select(equal(x, 0), x, or_edge_of_log(_log(rounded) + (x - (rounded - 1)) / rounded, rounded))


def _positive_power(x: Expr, y: Expr) -> Expr:
    exponent, rest = _split_log(x)
    fraction = rest * (1 / _LN2)
    wanted = y * or_edge_of_log(exponent + fraction, x)
    return _exp2(wanted, fma(y, fraction, fma(y, exponent, -wanted)))


def _sine(x: Expr, half_turns: float) -> Expr:
    """sin(x + half_turns * pi)"""
    n, r = _whole(fma(x, 1 / math.pi, half_turns)), x
    for part in _PI_PARTS:
        r = fma(n - half_turns, -part, r)
    r = clip(r, -2.0, 2.0)
    result = clip(r * polynomial(r * r, _SIN), -1.0, 1.0)
    return select(equal(_whole(n * 0.5) * 2, n), result, -result)


def _atan(x: Expr) -> Expr:
    size = abs(x)
    t = select(size > 1, 1 / size, size)
    for _ in range(2):  # halves the angle
        t = t / (1 + E.apply("sqrt", fma(t, t, 1.0)))
    angle = 4 * t * polynomial(-(t * t), _ATANH)
    return with_sign(select(size > 1, math.pi / 2 - angle, angle), x)


def _erf(x: Expr) -> Expr:
    """From the series of erf(x) * exp(x**2), whose terms all have one sign."""
    near = clip(x, -_ERF_END, _ERF_END)
    square, series = near * near, E.as_expr(1.0, float64)
    for k in range(_ERF_TERMS, 0, -1):
        series = fma(series * square, 2 / (2 * k + 1), 1.0)
    result = clip(2 / math.sqrt(math.pi) * near * series * _exp(-square), -1.0, 1.0)
    return select(abs(x) >= _ERF_END, near / _ERF_END, result)


def _remainder(x: Expr, y: Expr) -> Expr:
    """LLVM's own rounds the product of the quotient and `y`."""
    size, divisor = abs(x), abs(y)
    rest = fma(-E.apply("trunc", size / divisor), divisor, size)
    return with_sign(select(size < divisor, size, select(rest < 0, rest + divisor, rest)), x)


SHORT = frozenset(["exp", "expm1", "log", "log1p", "tanh"])  # within 4 units in the last place, so processors use them
FUNCTIONS: dict[str, Callable[..., Expr]] = {
    "exp": _exp,
    "exp2": _exp2,
    "expm1": _expm1,
    "log": _log,
    "log1p": _log1p,
    "tanh": _tanh,
    "erf": _erf,
    "sin": lambda x: _sine(x, 0.0),
    "cos": lambda x: _sine(x, 0.5),
    "atan": _atan,
    "pow": lambda x, y: power(x, y, _positive_power),
    "rem": _remainder,
}
