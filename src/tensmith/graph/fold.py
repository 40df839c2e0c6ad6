"""Computes a node while compiling: with NumPy if its inputs are constants, and symbolically if they are shapes."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import reduce
from itertools import product
from typing import Any

import numpy as np

from tensmith import sym
from tensmith.compute.evaluate import evaluate, from_array, terms_of
from tensmith.compute.tensor import Check, Guard, Read, Reduce, axes_over, identity, stored
from tensmith.dtypes import Array, bool_
from tensmith.errors import RunError
from tensmith.graph.ir import Value
from tensmith.graph.op import Halves, Kind, Op, Sizes, TensorType, symbols_of
from tensmith.loops.expr import Apply, Const, Expr, Index
from tensmith.sym import Dim, Symbol

_SMALL = 1 << 18  # elements that a folded constant may always have, however small its inputs
_MOST_TERMS = 1 << 23  # NumPy holds all the terms of a reduction at once
_MOST_SIZES = 64
_EXACT_FLOATS = 1 << 24


def known(value: Value) -> Array | None:
    """The elements of a constant, or of a tensor of sizes as an array of `Dim`s; otherwise None."""
    if isinstance(value.op, Sizes):
        return np.array(value.op.values, object).reshape([n for n in value.shape if isinstance(n, int)])
    return value.data


def tests_for_infinity(inputs: Sequence[Value], output: TensorType) -> bool:
    """Whether a node compares with infinity. It has to see 16-bit floats rounded, since that is when they overflow."""
    scalars = (x.data for x in inputs if x.data is not None and x.data.size == 1 and x.unrounded is None)
    return output.dtype == bool_ and any(np.isinf(x).all() for x in scalars)


def fold_constant(op: Op, inputs: Sequence[Value], output: TensorType, small: int = _SMALL) -> Value | None:
    """Declines when the result would be larger than both its inputs and `small`, or slow to compute."""
    if any(value.data is None for value in inputs):
        return None
    exact = all(value.unrounded is None for value in inputs)
    halves = Halves.STORED if tests_for_infinity(inputs, output) else op.halves
    wide = halves == Halves.COMPUTED or (halves == Halves.MOVED and not exact)
    arrays = [value.unrounded if wide and value.unrounded is not None else value.data for value in inputs]
    computed = replace(output, dtype=output.dtype.arithmetic) if wide else output
    if (array := _evaluated(op, [x for x in arrays if x is not None], computed, small)) is None:
        return None
    return Value(output, data=array) if computed == output else _rounded(array, output)


def _rounded(array: Array, type: TensorType) -> Value:
    with np.errstate(all="ignore"):
        data = array.astype(type.dtype.numpy)
    return Value(type, data=data, unrounded=None if np.array_equal(data, array) else array)


def _evaluated(op: Op, arrays: Sequence[Array], output: TensorType, small: int) -> Array | None:
    if not isinstance(output.size, int) or symbols_of((op, output)):
        return None
    if output.size > max(small, sum(array.size for array in arrays)):
        return None
    if (array := op.fold(*arrays)) is not None:
        return array
    tensor = op.tensor(output, *map(from_array, arrays))
    if op.kind not in (Kind.VIEW, Kind.ELEMENTWISE) and output.size:
        terms = terms_of(tensor[axes_over(output.shape)])
        if terms > 1 and terms * output.size > _MOST_TERMS:
            return None
    try:
        return evaluate(tensor)
    except RunError:
        return None  # it may sit in a branch that is never taken, so the error is left for the run


def fold_sizes(op: Op, inputs: Sequence[Value], output: TensorType) -> tuple[Dim, ...] | None:
    """The elements of shape arithmetic. A boolean is 0 or 1, and a float must be a whole number."""
    if not all(isinstance(n, int) for n in output.shape) or not sym.at_most(output.size, _MOST_SIZES):
        return None
    arrays = [known(value) for value in inputs]
    if any(array is None for array in arrays) or not (symbols_of(op) or any(v.data is None for v in inputs)):
        return None
    tensor = op.tensor(output, *(stored(array, v.shape, v.dtype) for array, v in zip(arrays, inputs, strict=True)))
    try:
        indices = product(*(range(n) for n in output.shape if isinstance(n, int)))
        return tuple(_symbolic(tensor[index], {}) for index in indices)
    except _NotSymbolicError:
        return None


class _NotSymbolicError(Exception):
    pass


def _require(condition: object) -> None:
    if not condition:
        raise _NotSymbolicError


def _less(a: Dim, b: Dim) -> Dim:
    return sym.clamp(b - a, 0, 1)


def _equal(a: Dim, b: Dim) -> Dim:
    return 1 - _less(a, b) - _less(b, a)


def _divide(a: Dim, b: Dim) -> Dim:
    """Truncates, as the operator does."""
    if isinstance(b, int) and b < 0:
        return -_divide(a, -b)
    _require(sym.nonnegative(b))
    return sym.trunc_div(a, b)


def _divide_exactly(a: Dim, b: Dim) -> Dim:
    _require(isinstance(b, int) and b != 0 and a // b * b == a)
    return a // b


_RULES: dict[str, Callable[..., Dim]] = {
    "add": lambda a, b: a + b,
    "sub": lambda a, b: a - b,
    "mul": lambda a, b: a * b,
    "div": _divide_exactly,
    "fma": lambda a, b, c: a * b + c,
    "neg": lambda a: -a,
    "abs": lambda a: sym.maximum(a, -a),
    "min": sym.minimum,
    "max": sym.maximum,
    "lt": _less,
    "le": lambda a, b: _less(a, b + 1),
    "eq": _equal,
    "select": lambda condition, a, b: condition * a + (1 - condition) * b,
    **dict.fromkeys(["cast", "floor", "ceil", "round", "trunc"], lambda a: a),
}
_INTEGER_RULES: dict[str, Callable[..., Dim]] = {"div": _divide, "rem": lambda a, b: a - _divide(a, b) * b}
_LOGIC_RULES: dict[str, Callable[..., Dim]] = {
    "and": sym.minimum,
    "or": sym.maximum,
    "xor": lambda a, b: 1 - _equal(a, b),
    "not": lambda a: 1 - a,
    "cast": lambda a: 1 - _equal(a, 0),
}


def _symbolic(x: Expr, bound: dict[Symbol, Dim]) -> Dim:
    def resolve(dim: Dim) -> Dim:
        looked_up = {s: _symbolic(s.source, bound) for s in sym.free(dim) if isinstance(s.source, Expr)}
        return sym.substitute(dim, bound | looked_up)

    match x:
        case Const():
            return _whole(x.value)
        case Index():
            return resolve(x.dim)
        case Read(source=np.ndarray() as array):
            index = [resolve(i) for i in x.index]
            _require(all(isinstance(i, int) and 0 <= i < n for i, n in zip(index, array.shape, strict=True)))
            return _whole(array[tuple(index)])  # type: ignore[arg-type]
        case Guard():
            _require(isinstance(condition := _symbolic(x.condition, bound), int))
            return _symbolic(x.then if condition else x.otherwise, bound)
        case Check():
            # A size that is zero only for an empty tensor still divides: `sym` divides by zero as by one.
            _require(_symbolic(x.ok, bound) != 0)
            return _symbolic(x.value, bound)
        case Reduce():
            extents = [n for n in map(resolve, x.extents) if isinstance(n, int)]
            _require(len(extents) == len(x.axes) and sym.at_most(sym.product(extents), _MOST_SIZES))
            points = [dict(zip(x.axes, point, strict=True)) for point in product(*map(range, extents))]
            terms = [_symbolic(x.body, bound | point) for point in points]
            return reduce(_RULES[x.combine], terms) if terms else _whole(identity(x.combine, x.dtype))
        case Apply():
            rules = _RULES | (_LOGIC_RULES if x.dtype == bool_ else _INTEGER_RULES if x.dtype.is_integer else {})
            # Narrow and unsigned types wrap, and narrow floats round, at sizes that models really have.
            _require(x.op in rules and (x.dtype == bool_ or (x.dtype.size >= 4 and x.dtype.kind != "uint")))
            return rules[x.op](*(_symbolic(arg, bound) for arg in x.args))
    raise _NotSymbolicError


def _whole(number: Any) -> Dim:
    if isinstance(number, sym.Sym):
        return number
    # A large float is whole too, but arithmetic on it rounds, and as an int64 it may overflow.
    _require(isinstance(number, int | np.integer) or (float(number).is_integer() and abs(number) <= _EXACT_FLOATS))
    return int(number)
