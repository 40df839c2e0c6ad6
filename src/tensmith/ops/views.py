"""Operators that only move indices."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from tensmith import sym
from tensmith.compute.tensor import Tensor, reindex
from tensmith.dtypes import DType, int64
from tensmith.errors import ModelError
from tensmith.graph import Kind, Op, Requirement, TensorType, Value, apply
from tensmith.loops.expr import Expr, Operand, equal, in_range, less_equal
from tensmith.ops.broadcast import broadcast_index, broadcast_requirements, broadcast_shapes
from tensmith.ops.elementwise import Like, as_value
from tensmith.sym import Dim, Shape


def normal_axis(axis: int, rank: int) -> int:
    """An axis that may count from the end, as one that counts from the start."""
    if not -rank <= axis < rank:
        raise ModelError(f"axis {axis} is out of range for {rank} dimensions")
    return axis % rank


def replaced(values: Shape, axis: int, *new: Dim) -> Shape:
    return (*values[:axis], *new, *values[axis + 1 :])


def not_negative(shape: Shape) -> Iterator[Requirement]:
    for size in shape:
        if not sym.nonnegative(size):
            yield Requirement(less_equal(0, size), f"shape {shape} has a negative size")


@dataclass(frozen=True)
class Reshape(Op):
    kind = Kind.VIEW
    shape: Shape

    def infer(self, x: TensorType) -> TensorType:
        return TensorType(x.dtype, self.shape)

    def requires(self, x: TensorType) -> Iterator[Requirement]:
        yield from not_negative(self.shape)
        yield Requirement(equal(x.size, sym.product(self.shape)), f"{x.shape} cannot be reshaped to {self.shape}")

    def element(self, index: Shape, x: Tensor) -> Expr:
        return x[reindex(index, self.shape, x.shape)]

    def simplify(self, x: Value) -> Value | None:
        return x if x.shape == self.shape else reshape(x.inputs[0], self.shape) if isinstance(x.op, Reshape) else None


@dataclass(frozen=True)
class Transpose(Op):
    kind = Kind.VIEW
    order: tuple[int, ...]

    def infer(self, x: TensorType) -> TensorType:
        if sorted(self.order) != list(range(x.rank)):
            raise ModelError(f"{self.order} is not an order of {x.rank} axes")
        return TensorType(x.dtype, tuple(x.shape[axis] for axis in self.order))

    def element(self, index: Shape, x: Tensor) -> Expr:
        return x[[index[axis] for axis in inverse(self.order)]]

    def simplify(self, x: Value) -> Value | None:
        if isinstance(x.op, Transpose):
            return transpose(x.inputs[0], [x.op.order[axis] for axis in self.order])
        return x if list(self.order) == sorted(self.order) else None


def inverse(order: Sequence[int]) -> tuple[int, ...]:
    return tuple(order.index(axis) for axis in range(len(order)))


@dataclass(frozen=True)
class Slice(Op):
    """`count` elements along one axis, `step` apart from `start` on."""

    kind = Kind.VIEW
    axis: int
    start: Dim
    step: Dim
    count: Dim

    def infer(self, x: TensorType) -> TensorType:
        return TensorType(x.dtype, replaced(x.shape, self.axis, self.count))

    def requires(self, x: TensorType) -> Iterator[Requirement]:
        yield from not_negative((self.count,))
        size, last = x.shape[self.axis], self.start + (self.count - 1) * self.step
        inside = equal(self.count, 0) | (in_range(self.start, 0, size) & in_range(last, 0, size))
        yield Requirement(inside, f"elements {self.start} to {last} are not all within an axis of size {size}")

    def element(self, index: Shape, x: Tensor) -> Expr:
        return x[replaced(index, self.axis, self.start + index[self.axis] * self.step)]

    def simplify(self, x: Value) -> Value | None:
        return x if (self.start, self.step, self.count) == (0, 1, x.shape[self.axis]) else None


@dataclass(frozen=True)
class Expand(Op):
    kind = Kind.VIEW
    shape: Shape

    def infer(self, x: TensorType) -> TensorType:
        return TensorType(x.dtype, self.shape)

    def requires(self, x: TensorType) -> Iterator[Requirement]:
        yield from not_negative(self.shape)
        yield from broadcast_requirements(x.shape, self.shape)

    def element(self, index: Shape, x: Tensor) -> Expr:
        return x[broadcast_index(index, x.shape, self.shape)]

    def simplify(self, x: Value) -> Value | None:
        return x if x.shape == self.shape else None


@dataclass(frozen=True)
class Iota(Op):
    kind = Kind.VIEW
    count: Dim

    def infer(self) -> TensorType:
        return TensorType(int64, (self.count,))

    def requires(self) -> Iterator[Requirement]:
        return not_negative((self.count,))

    def element(self, index: Shape) -> Operand:
        return index[0]


@dataclass(frozen=True)
class Require(Op):
    """Its input, provided that `low <= high`."""

    kind, is_check = Kind.VIEW, True
    low: Dim
    high: Dim
    problem: str = field(repr=False)

    def infer(self, x: TensorType) -> TensorType:
        return x

    def requires(self, x: TensorType) -> Iterator[Requirement]:
        yield Requirement(less_equal(self.low, self.high), self.problem)

    def element(self, index: Shape, x: Tensor) -> Expr:
        return x[index]

    def simplify(self, x: Value) -> Value | None:
        return x if sym.at_most(self.low, self.high) else None


def require(x: Value, low: Dim, high: Dim, problem: str) -> Value:
    """For a decomposition with a condition on sizes, `low <= high`, that none of its steps would check."""
    return apply(Require(low, high, problem), x)


def reshape(x: Value, shape: Sequence[Dim]) -> Value:
    """One size may be -1, for whatever is left."""
    if list(shape).count(-1) == 1:
        rest = sym.product(size for size in shape if size != -1)
        shape = [x.type.size // (rest or 1) if size == -1 else size for size in shape]
    return apply(Reshape(tuple(shape)), x)


def squeeze(x: Value, axes: Iterable[int]) -> Value:
    dropped = {normal_axis(axis, x.rank) for axis in axes}
    return reshape(x, [size for axis, size in enumerate(x.shape) if axis not in dropped])


def unsqueeze(x: Value, axes: Sequence[int]) -> Value:
    """`axes` are the positions of the new axes in the result."""
    shape = list(x.shape)
    for axis in sorted(normal_axis(axis, x.rank + len(axes)) for axis in axes):
        shape.insert(axis, 1)
    return reshape(x, shape)


def transpose(x: Value, order: Iterable[int]) -> Value:
    return apply(Transpose(tuple(normal_axis(axis, x.rank) for axis in order)), x)


def swap_axes(x: Value, a: int = -1, b: int = -2) -> Value:
    order = list(range(x.rank))
    order[a], order[b] = order[b], order[a]
    return transpose(x, order)


def narrow(x: Value, axis: int, start: Dim, count: Dim, step: Dim = 1) -> Value:
    """Nothing is clamped: every element asked for must exist."""
    return apply(Slice(normal_axis(axis, x.rank), start, step, count), x)


def expand(x: Value, shape: Sequence[Dim]) -> Value:
    """Broadcasts `x` and `shape` against each other."""
    return apply(Expand(broadcast_shapes(x.shape, tuple(shape))), x)


def full(shape: Sequence[Dim], value: Like, dtype: DType) -> Value:
    return expand(as_value(value, dtype), shape)


def iota(count: Dim) -> Value:
    """0 to count - 1."""
    return apply(Iota(count))


def iota_along(shape: Shape, axis: int) -> Value:
    """Each element's position on one axis, to be broadcast against a tensor of `shape`."""
    axis = normal_axis(axis, len(shape))
    return reshape(iota(shape[axis]), replaced((1,) * len(shape), axis, shape[axis]))
