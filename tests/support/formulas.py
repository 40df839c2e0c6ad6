"""Random integer formulas that can be worked out both symbolically and with Python's integers."""

import operator

from hypothesis import strategies as st

from tensmith import sym

N = sym.symbol("n", 1, 7)
I = sym.symbol("i", 0, N - 1)  # noqa: E741
J = sym.symbol("j", -4, 9)
POINTS = [{N: n, I: i, J: j} for n in range(1, 8) for i in range(n) for j in range(-4, 10)]

_SHARED = {"+": operator.add, "-": operator.sub, "*": operator.mul, "//": operator.floordiv, "%": operator.mod}
_PLAIN, _SYMBOLIC = _SHARED | {"min": min, "max": max}, _SHARED | {"min": sym.minimum, "max": sym.maximum}
_divisors = st.sampled_from([1, 2, 3, 4, 6, 8, -2, -3, N, ("*", N, 2), ("+", I, 1), ("+", N, I), ("*", N, N)])
formulas = st.recursive(
    st.sampled_from([N, I, J]) | st.integers(-6, 12),
    lambda inner: (
        st.tuples(st.sampled_from(["+", "-", "*", "min", "max"]), inner, inner)
        | st.tuples(st.sampled_from(["//", "%"]), inner, _divisors)
        | st.tuples(st.just("+"), st.tuples(st.just("*"), inner, _divisors), inner)
    ),
    max_leaves=8,
)


def symbolic(formula):
    return _SYMBOLIC[formula[0]](*map(symbolic, formula[1:])) if isinstance(formula, tuple) else formula


def plain(formula, point):
    if isinstance(formula, tuple):
        return _PLAIN[formula[0]](*(plain(part, point) for part in formula[1:]))
    return point.get(formula, formula)


def table(formula):
    """The formula's value at each of POINTS."""
    return [plain(formula, point) for point in POINTS]
