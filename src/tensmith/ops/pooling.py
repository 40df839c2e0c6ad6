"""The pools that are made of a sum or a maximum over windows."""

from dataclasses import dataclass, replace
from functools import reduce as fold

from tensmith import sym
from tensmith.compute import tensor
from tensmith.compute.tensor import Tensor, flatten, guard
from tensmith.dtypes import int64
from tensmith.graph import Halves, Kind, Op, TensorType, Value, apply
from tensmith.loops import expr as e
from tensmith.ops.arithmetic import abs_, add, and_, div, fmod, less, less_equal, mul, power
from tensmith.ops.elementwise import as_result, as_value, cast, widen
from tensmith.ops.reductions import reduce
from tensmith.ops.views import iota_along, reshape
from tensmith.ops.windows import Window, pool
from tensmith.sym import Dim, Shape


def round_up_windows(window: Window, space: Shape) -> Window:
    """With the padding that lets a last, partial window in, unless it would start beyond the input: "ceil mode"."""
    axes = zip(window.after, window.strides, window.reach, strict=True)
    padded = replace(window, after=tuple(sym.minimum(after + stride - 1, reach - 1) for after, stride, reach in axes))
    return window if padded.output(space) == window.output(space) else padded


def average_pool(x: Value, window: Window, count_padding: bool = False, round_up: bool = False) -> Value:
    """The padding that only `round_up` adds is never counted."""
    return average_of_windows(x, window, round_up_windows(window, x.shape[2:]) if round_up else window, count_padding)


def average_of_windows(x: Value, window: Window, sliding: Window, count_padding: bool) -> Value:
    """`sliding` is `window` with more padding at the end, which lets a partial window in and is never counted."""
    space, counts = x.shape[2:], []
    for axis, size in enumerate(space):
        start, stop = (-window.before[axis], size + window.after[axis]) if count_padding else (0, size)
        counts.append(_taps_within(sliding, space, axis, start, stop))
    return as_result(div(pool("add", widen(x), sliding), cast(fold(mul, counts), x.dtype.arithmetic)), x.dtype)


def _taps_within(window: Window, space: Shape, axis: int, start: Dim, stop: Dim) -> Value:
    """For each output position on one axis, how many of its taps lie from `start` up to `stop`."""
    if start == -window.before[axis] and stop == space[axis] + window.after[axis]:
        return as_value(window.size[axis], int64)
    grid = window.output(space)[axis], window.size[axis]
    offset = add(mul(iota_along(grid, 1), window.dilations[axis]), -window.before[axis])
    position = add(mul(iota_along(grid, 0), window.strides[axis]), offset)
    inside = cast(and_(less_equal(start, position), less(position, stop)), int64)
    return reshape(reduce("add", inside, [1]), (grid[0], *[1] * (len(space) - axis - 1)))


def norm_pool(x: Value, window: Window, p: float) -> Value:
    return as_result(power(pool("add", power(abs_(widen(x)), p), window), 1 / p), x.dtype)


@dataclass(frozen=True)
class PoolWinner(Op):
    """From a tensor and its max pool, the row-major position in the tensor of the first maximum of each window."""

    kind = Kind.REDUCTION
    halves = Halves.COMPUTED
    window: Window

    def infer(self, x: TensorType, largest: TensorType) -> TensorType:
        return TensorType(int64, largest.shape)

    def element(self, index: Shape, x: Tensor, largest: Tensor) -> e.Expr:
        def candidate(tap: Shape) -> e.Expr:
            position = (*index[:2], *self.window.position(index[2:], tap))
            inside = e.all_of(map(e.in_range, position[2:], [0] * len(tap), x.shape[2:]))
            wins = guard(inside, lambda: e.equal(x[position], largest[index]) | e.is_nan(x[position]), False)
            return e.select(wins, e.as_expr(flatten(position, x.shape)), int64.highest)

        return tensor.reduce("min", self.window.size, candidate)


def max_pool_indices(x: Value, window: Window, column_major: bool = False) -> Value:
    """Flat positions in `x`. With `column_major`, the spatial axes are numbered in reverse."""
    flat = apply(PoolWinner(window), x, pool("max", x, window))
    if not column_major:
        return flat
    space = x.shape[2:]
    position = div(flat, sym.maximum(sym.product(space), 1))
    for size in reversed(space):
        extent = sym.maximum(size, 1)
        position, flat = add(mul(position, extent), fmod(flat, extent)), div(flat, extent)
    return position
