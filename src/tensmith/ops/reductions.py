"""Reductions, and the softmax and normalisations made of them."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Literal

from tensmith import sym
from tensmith.compute import tensor
from tensmith.compute.tensor import Combine, Tensor
from tensmith.dtypes import bool_, float64, uint8
from tensmith.graph import Halves, Kind, Op, TensorType, Value, apply
from tensmith.loops import expr as e
from tensmith.loops.expr import Expr
from tensmith.ops.arithmetic import abs_, add, div, equal, exp, is_nan, mul, or_, power, sqrt, sub, where
from tensmith.ops.elementwise import as_result, cast, widen
from tensmith.ops.transcendental import log
from tensmith.ops.views import iota_along, normal_axis, require, reshape, squeeze
from tensmith.sym import Shape


@dataclass(frozen=True)
class Reduce(Op):
    """Reduced axes stay, with size 1."""

    kind = Kind.REDUCTION
    halves = Halves.COMPUTED
    combine: Combine
    axes: tuple[int, ...]

    def infer(self, x: TensorType) -> TensorType:
        return TensorType(x.dtype, tuple(1 if axis in self.axes else n for axis, n in enumerate(x.shape)))

    def element(self, index: Shape, x: Tensor) -> Expr:
        return _over(self.combine, x, index, self.axes, lambda value: value)

    def simplify(self, x: Value) -> Value | None:
        return x if all(x.shape[axis] == 1 for axis in self.axes) else None


@dataclass(frozen=True)
class Softmax(Op):
    kind = Kind.REDUCTION
    halves = Halves.COMPUTED
    axis: int

    @property
    def row_axes(self) -> tuple[int, ...]:
        return (self.axis,)

    def infer(self, x: TensorType) -> TensorType:
        return x

    def element(self, index: Shape, x: Tensor) -> Expr:
        largest = _over("max", x, index, self.row_axes, lambda value: value)
        total = _over("add", x, index, self.row_axes, lambda value: e.apply("exp", value - largest))
        return e.apply("exp", x[index] - largest) * (1 / total)


@dataclass(frozen=True)
class LogSoftmax(Op):
    kind = Kind.REDUCTION
    halves = Halves.COMPUTED
    axes: tuple[int, ...]

    @property
    def row_axes(self) -> tuple[int, ...]:
        return self.axes

    def infer(self, x: TensorType) -> TensorType:
        return x

    def element(self, index: Shape, x: Tensor) -> Expr:
        """The largest element's term of 1 is kept out of the sum, or it would swamp the small ones."""
        largest = _over("max", x, index, self.axes, lambda value: value)

        def total(term: Callable[[Expr], Expr]) -> Expr:
            return _over("add", x, index, self.axes, lambda value: term(value - largest))

        # Adding -0.0 changes nothing, which lets LLVM skip it with a mask.
        others = total(lambda shifted: e.select(e.equal(shifted, 0), -0.0, e.rough_exp(shifted)))
        ties = total(lambda shifted: e.select(e.equal(shifted, 0), e.const(1.0, shifted.dtype), -0.0))
        return x[index] - largest - e.apply("log1p", others + (ties - 1))


def _over(combine: Combine, x: Tensor, index: Shape, axes: tuple[int, ...], term: Callable[[Expr], Expr]) -> Expr:
    """Combines a term for each element that differs from `index` only along `axes`."""

    def body(along: Shape) -> Expr:
        return term(x[[along[axes.index(axis)] if axis in axes else i for axis, i in enumerate(index)]])

    return tensor.reduce(combine, [x.shape[axis] for axis in axes], body)


def reduce(combine: Combine, x: Value, axes: Iterable[int], keepdims: bool = True) -> Value:
    reduced = tuple(sorted({normal_axis(axis, x.rank) for axis in axes}))
    result = cast(apply(Reduce(combine, reduced), cast(x, uint8) if x.dtype == bool_ else x), x.dtype)
    return result if keepdims else squeeze(result, reduced)


def mean(x: Value, axes: Iterable[int], keepdims: bool = True) -> Value:
    reduced = {normal_axis(axis, x.rank) for axis in axes}
    average = div(reduce("add", widen(x), reduced), sym.product(x.shape[axis] for axis in reduced))
    return as_result(average if keepdims else squeeze(average, reduced), x.dtype)


def softmax(x: Value, axis: int = -1) -> Value:
    return apply(Softmax(normal_axis(axis, x.rank)), x)


def log_softmax(x: Value, axis: int = -1) -> Value:
    return apply(LogSoftmax((normal_axis(axis, x.rank),)), x)


def careful_log(x: Value) -> Value:
    """`log`, but as accurate as `log_softmax` where a model spells that out: log(sum(exp(y - max(y))))."""
    if isinstance(x.op, Reduce) and x.op.combine == "add" and exp.made(x.inputs[0]):
        (shifted,) = x.inputs[0].inputs
        y, largest = shifted.inputs if sub.made(shifted) else (x, x)
        if largest.op == Reduce("max", x.op.axes) and largest.inputs == (y,):
            return sub(0, reduce("max", apply(LogSoftmax(x.op.axes), y), x.op.axes))
    return log(x)


def as_real(x: Value) -> Value:
    """`x` in the float type that a reduction with a root or a logarithm works in."""
    return widen(x) if x.dtype.is_float else cast(x, float64)


def log_sum_exp(x: Value, axes: Iterable[int]) -> Value:
    axes, wide = list(axes), as_real(x)
    largest = reduce("max", wide, axes)
    shift = where(equal(abs_(largest), math.inf), 0, largest)  # an infinity less itself would be NaN
    return as_result(add(log(reduce("add", exp(sub(wide, shift)), axes)), shift), x.dtype)


def norm(x: Value, axes: Iterable[int], p: float = 2) -> Value:
    wide = x if p == 1 else as_real(x)
    total = reduce("add", power(wide if p == 2 else abs_(wide), p), axes)
    return as_result(sqrt(total) if p == 2 else power(total, 1 / p), x.dtype)


def arg_extreme(combine: Literal["min", "max"], x: Value, axis: int, last: bool = False) -> Value:
    """The first or last position of the least or greatest value, with the axis kept. NaN beats every number."""
    size = x.shape[normal_axis(axis, x.rank)]
    x = require(x, 1, size, "an empty axis has no least or greatest element")
    hit = equal(x, reduce(combine, x, [axis]))
    hit = or_(hit, is_nan(x)) if x.dtype.is_float else hit
    return reduce("max" if last else "min", where(hit, iota_along(x.shape, axis), 0 if last else size - 1), [axis])


def standardize(x: Value, axes: Iterable[int], epsilon: float) -> tuple[Value, Value, Value]:
    """(x with mean 0 and variance 1, its mean, 1 / its deviation), all in the arithmetic type.

    The variance is taken around the mean, since mean(x²) - mean(x)² cancels when the mean is large.
    """
    axes = list(axes)
    centre = mean(widen(x), axes)
    centred = sub(widen(x), centre)
    scale = div(1.0, sqrt(add(mean(mul(centred, centred), axes), epsilon)))
    return mul(centred, scale), centre, scale


def layer_norm(x: Value, scale: Value, bias: Value, epsilon: float = 1e-5) -> Value:
    """Over the last axis."""
    return as_result(add(mul(standardize(x, [-1], epsilon)[0], widen(scale)), widen(bias)), x.dtype)


def batch_norm(x: Value, scale: Value, bias: Value, centre: Value, variance: Value, epsilon: float = 1e-5) -> Value:
    """With running statistics, over axis 1."""
    dtype, shape = x.dtype.arithmetic, (-1, *[1] * (x.rank - 2))
    scale, bias, centre, variance = (reshape(cast(v, dtype), shape) for v in (scale, bias, centre, variance))
    factor = div(scale, sqrt(add(variance, epsilon)))
    return as_result(add(mul(widen(x), factor), sub(bias, mul(centre, factor))), x.dtype)
