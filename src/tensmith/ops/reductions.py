"""Reductions, and the softmax and normalisations made of them."""

from collections.abc import Iterable
from dataclasses import dataclass

from tensmith import sym
from tensmith.compute import tensor
from tensmith.compute.tensor import Combine, Tensor
from tensmith.graph import Kind, Op, TensorType, Value, apply
from tensmith.loops import expr as e
from tensmith.loops.expr import Expr
from tensmith.ops.arithmetic import add, div, mul, sqrt, sub
from tensmith.ops.elementwise import cast, widen
from tensmith.ops.views import normal_axis, replaced, reshape, squeeze
from tensmith.sym import Shape


@dataclass(frozen=True)
class Reduce(Op):
    """Reduced axes stay, with size 1."""

    kind = Kind.REDUCTION
    combine: Combine
    axes: tuple[int, ...]

    def infer(self, x: TensorType) -> TensorType:
        return TensorType(x.dtype, tuple(1 if axis in self.axes else n for axis, n in enumerate(x.shape)))

    def element(self, index: Shape, x: Tensor) -> Expr:
        def term(along: Shape) -> Expr:
            return x[[along[self.axes.index(axis)] if axis in self.axes else i for axis, i in enumerate(index)]]

        return tensor.reduce(self.combine, [x.shape[axis] for axis in self.axes], term)

    def simplify(self, x: Value) -> Value | None:
        return x if all(x.shape[axis] == 1 for axis in self.axes) else None


@dataclass(frozen=True)
class Softmax(Op):
    kind = Kind.REDUCTION
    axis: int

    def infer(self, x: TensorType) -> TensorType:
        return x

    def element(self, index: Shape, x: Tensor) -> Expr:
        extent = [x.shape[self.axis]]
        largest = tensor.reduce("max", extent, lambda k: x[replaced(index, self.axis, *k)])
        total = tensor.reduce("add", extent, lambda k: e.apply("exp", x[replaced(index, self.axis, *k)] - largest))
        return e.apply("exp", x[index] - largest) * (1 / total)


def reduce(combine: Combine, x: Value, axes: Iterable[int], keepdims: bool = True) -> Value:
    reduced = tuple(sorted({normal_axis(axis, x.rank) for axis in axes}))
    result = apply(Reduce(combine, reduced), x)
    return result if keepdims else squeeze(result, reduced)


def mean(x: Value, axes: Iterable[int], keepdims: bool = True) -> Value:
    reduced = {normal_axis(axis, x.rank) for axis in axes}
    average = div(reduce("add", widen(x), reduced), sym.product(x.shape[axis] for axis in reduced))
    return cast(average if keepdims else squeeze(average, reduced), x.dtype)


def softmax(x: Value, axis: int = -1) -> Value:
    return apply(Softmax(normal_axis(axis, x.rank)), x)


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
    return cast(add(mul(standardize(x, [-1], epsilon)[0], widen(scale)), widen(bias)), x.dtype)


def batch_norm(x: Value, scale: Value, bias: Value, centre: Value, variance: Value, epsilon: float = 1e-5) -> Value:
    """With running statistics, over axis 1."""
    dtype, shape = x.dtype.arithmetic, (-1, *[1] * (x.rank - 2))
    scale, bias, centre, variance = (reshape(cast(v, dtype), shape) for v in (scale, bias, centre, variance))
    factor = div(scale, sqrt(add(variance, epsilon)))
    return cast(add(mul(widen(x), factor), sub(bias, mul(centre, factor))), x.dtype)
