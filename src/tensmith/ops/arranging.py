"""Slicing, repeating, masking and counting, all made of views and element-wise operators."""

from collections.abc import Sequence
from itertools import accumulate

from tensmith import sym
from tensmith.dtypes import DType, float64, int64
from tensmith.errors import ModelError
from tensmith.graph import Value
from tensmith.ops.arithmetic import add, ceil, div, equal, fmod, less, less_equal, maximum, mul, sign, sub, where
from tensmith.ops.control import flat_nonzero, read_sizes
from tensmith.ops.elementwise import Like, as_result, as_value, cast, scalar_of, widen
from tensmith.ops.indexing import concat, gather, gather_elements
from tensmith.ops.views import (
    expand,
    full,
    iota,
    iota_along,
    narrow,
    normal_axis,
    replaced,
    require,
    reshape,
    transpose,
    unsqueeze,
)  # fmt: skip
from tensmith.sym import Dim

_ANY_RATIO = 1 << 10  # between a size and a bound that grows with it. Any positive number is sound.


def slice_(x: Value, axis: int, start: Dim, stop: Dim, step: int = 1) -> Value:
    """A negative bound counts from the end, and both bounds are clamped to the axis."""
    if step == 0:
        raise ModelError("the step of a slice cannot be 0")
    size = x.shape[normal_axis(axis, x.rank)]
    step = max(-sym.LARGEST, min(step, sym.LARGEST))
    if step > 0:
        start, stop = _position(start, size, 0, size), _position(stop, size, 0, size)
    else:
        start, stop = _position(start, size, 0, size - 1), _position(stop, size, -1, size - 1)
    count = sym.ceil_div(stop - start if step > 0 else start - stop, abs(step))
    return narrow(x, axis, start, sym.maximum(count, 0), step)


def _position(bound: Dim, size: Dim, low: Dim, high: Dim) -> Dim:
    """Where a slice's bound lies on an axis of this size: counted from the end if negative, then clamped."""
    if isinstance(bound, int) and abs(bound) >= sym.LARGEST and not isinstance(size, int):
        return high if bound > 0 else sym.minimum(low, high)  # how models say "to the end"
    if bound == 0 and high == size:
        return 0
    if sym.at_most(size, (bound + 1) * _ANY_RATIO - 1) and sym.at_most(bound, high):
        return bound  # were it negative, the size would be too
    if sym.at_most(size, (bound + 1) * _ANY_RATIO):
        return sym.clamp(bound, low, high)  # it is negative only for an empty axis
    return sym.clamp(bound + sym.clamp(-bound, 0, 1) * size, low, high)


def flip(x: Value, axis: int) -> Value:
    size = x.shape[normal_axis(axis, x.rank)]
    return narrow(x, axis, size - 1, size, -1)


def split(x: Value, axis: int, counts: Sequence[Dim]) -> list[Value]:
    """Pieces of these sizes, which must use up the axis."""
    size = x.shape[normal_axis(axis, x.rank)]
    starts = list(accumulate(counts, initial=0))
    x = require(x, size, starts[-1], f"pieces of sizes {list(counts)} do not add up to {size}")
    return [narrow(x, axis, start, count) for start, count in zip(starts, counts, strict=False)]


def move_axis(x: Value, source: int, destination: int) -> Value:
    order = list(range(x.rank))
    order.insert(normal_axis(destination, x.rank), order.pop(normal_axis(source, x.rank)))
    return transpose(x, order)


def flatten(x: Value, axis: int) -> Value:
    """A matrix: the axes before `axis` make its rows."""
    if not -x.rank <= axis <= x.rank:
        raise ModelError(f"axis {axis} is out of range for {x.rank} dimensions")
    return reshape(x, [sym.product(x.shape[:axis]), sym.product(x.shape[axis:])])


def tile(x: Value, repeats: Sequence[Dim]) -> Value:
    if len(repeats) != x.rank:
        raise ModelError(f"repeats {list(repeats)} do not fit shape {x.shape}")
    pairs = list(zip(repeats, x.shape, strict=True))
    copies = expand(unsqueeze(x, range(0, 2 * x.rank, 2)), [size for pair in pairs for size in pair])
    return reshape(copies, [count * size for count, size in pairs])


def repeat(x: Value, axis: int, count: Dim) -> Value:
    """Each element `count` times in a row."""
    axis = normal_axis(axis, x.rank)
    copies = expand(unsqueeze(x, [axis + 1]), replaced(x.shape, axis, x.shape[axis], count))
    return reshape(copies, replaced(x.shape, axis, x.shape[axis] * count))


def depth_to_space(x: Value, block: int, channels_first: bool) -> Value:
    """`channels_first` says that a channel's block lies together in the depth, as in PyTorch's pixel shuffle."""
    batch, depth, height, width = x.shape
    channels = depth // (block * block)
    digits = (channels, block, block) if channels_first else (block, block, channels)
    order = (0, 1, 4, 2, 5, 3) if channels_first else (0, 3, 4, 1, 5, 2)
    moved = transpose(reshape(x, (batch, *digits, height, width)), order)
    return reshape(moved, (batch, channels, height * block, width * block))


def space_to_depth(x: Value, block: int, channels_first: bool) -> Value:
    batch, channels, height, width = x.shape
    rows, columns = height // block, width // block
    order = (0, 1, 3, 5, 2, 4) if channels_first else (0, 3, 5, 1, 2, 4)
    moved = transpose(reshape(x, (batch, channels, rows, block, columns, block)), order)
    return reshape(moved, (batch, channels * block * block, rows, columns))


def arange(start: Value, stop: Value, step: Value) -> Value:
    """From three scalars of one type."""
    if scalar_of(step) == 0:
        raise ModelError("the step of a range cannot be 0")
    counting = float64 if start.dtype.is_float else int64
    first, end, stride = (cast(x, counting) for x in (start, stop, step))
    span = sub(end, first)
    steps = ceil(div(span, stride)) if counting.is_float else div(add(span, sub(stride, sign(stride))), stride)
    (count,) = read_sizes(cast(maximum(steps, 0), int64), 0, sym.LARGEST)
    values = cast(iota(count), start.dtype.arithmetic)
    values = values if scalar_of(step) == 1 else mul(values, widen(step))
    return as_result(values if scalar_of(start) == 0 else add(values, widen(start)), start.dtype)


def _diagonals(shape: Sequence[Dim]) -> Value:
    """Column less row, for each element of a matrix."""
    matrix = tuple(shape[-2:])
    return sub(iota_along(matrix, 1), iota_along(matrix, 0))


def triangle(x: Value, diagonal: Like = 0, upper: bool = True) -> Value:
    """Zeros below or above a diagonal of each matrix."""
    offsets = _diagonals(x.shape)
    return where(less_equal(diagonal, offsets) if upper else less_equal(offsets, diagonal), x, 0)


def eye(shape: Sequence[Dim], diagonal: int, dtype: DType) -> Value:
    return cast(equal(_diagonals(shape), diagonal), dtype)


def one_hot(indices: Value, depth: Dim, axis: int, on: Value, off: Value) -> Value:
    """A negative index counts from the end, and one out of range turns nothing on."""
    indices = unsqueeze(cast(indices, int64), [axis])
    classes = iota_along((depth,) * indices.rank, axis)
    return where(equal(where(less(indices, 0), add(indices, depth), indices), classes), on, off)


def reverse_sequences(x: Value, lengths: Value, time_axis: int, batch_axis: int) -> Value:
    """Reverses the first `lengths[b]` steps of each sequence b."""
    batch_axis = normal_axis(batch_axis, x.rank)
    lengths = reshape(cast(lengths, int64), replaced((1,) * x.rank, batch_axis, x.shape[batch_axis]))
    time = iota_along(x.shape, time_axis)
    source = where(less(time, lengths), sub(sub(lengths, 1), time), time)
    return gather_elements(x, expand(source, x.shape), time_axis)


def nonzero(x: Value) -> Value:
    """One row of positions for each axis."""
    flat = unsqueeze(flat_nonzero(x), [0])
    rows = []
    for size in reversed(x.shape):
        extent = as_value(sym.maximum(size, 1), int64)
        rows.append(fmod(flat, extent))
        flat = div(flat, extent)
    return concat(rows[::-1], 0) if rows else full((0, flat.shape[1]), 0, int64)


def compress(x: Value, condition: Value, axis: int) -> Value:
    return gather(x, flat_nonzero(condition), axis)
