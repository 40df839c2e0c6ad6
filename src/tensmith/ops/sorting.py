"""Sorting. Elements become integer keys first, so that the order is total even among NaNs."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from tensmith import sym
from tensmith.dtypes import int32, int64
from tensmith.graph import Kind, Op, Requirement, TensorType, Value, apply, constant
from tensmith.loops import expr as e
from tensmith.loops.expr import Expr
from tensmith.ops import control
from tensmith.ops.arithmetic import equal, maximum, sub, where
from tensmith.ops.cumulative import accumulate
from tensmith.ops.elementwise import as_value, cast, elementwise
from tensmith.ops.indexing import concat, gather, gather_elements
from tensmith.ops.reductions import arg_extreme, reduce
from tensmith.ops.scattering import scatter_elements
from tensmith.ops.views import full, iota, narrow, normal_axis, reshape, swap_axes, transpose
from tensmith.sym import Dim


@dataclass(frozen=True)
class Smallest(Op):
    """The indices of the `count` lowest keys in each row, lowest first. Equal keys keep their order."""

    kind = Kind.OPAQUE
    count: Dim

    def infer(self, keys: TensorType) -> TensorType:
        return TensorType(int64, (keys.shape[0], self.count))

    def requires(self, keys: TensorType) -> Iterator[Requirement]:
        size = keys.shape[1]
        yield Requirement(e.in_range(self.count, 0, size + 1), f"cannot take the top {self.count} of {size} elements")
        yield Requirement(e.less(size, 2**32), f"{size} elements are too many to sort")


@elementwise
def sort_keys(x: Expr, *, descending: bool = False) -> Expr:
    """Signed integers in the same order as the elements. The two zeros are equal, and NaN is above infinity."""
    signed = int64 if x.dtype.size == 8 else int32
    if x.dtype.is_float:
        magnitude = e.bitcast(abs(x), signed)
        key = e.select(e.is_nan(x), signed.highest, e.select(x < 0, -magnitude, magnitude))
    elif x.dtype.kind == "uint" and x.dtype.size == signed.size:
        key = e.bitcast(x, signed) ^ signed.lowest
    else:
        key = e.cast(x, signed)
    return ~key if descending else key


def top_k(x: Value, count: Dim, axis: int = -1, largest: bool = True) -> tuple[Value, Value]:
    """(elements, their indices), in order. With the size of the axis as `count`, it is a stable sort."""
    axis = normal_axis(axis, x.rank)
    if count == 1 and sym.at_most(1, x.shape[axis]):  # a reduction can take many short rows at once
        best = arg_extreme("min", sort_keys(x, descending=largest), axis)
        return gather_elements(x, best, axis), best
    x = swap_axes(x, axis, -1)
    rows, size = sym.product(x.shape[:-1]), x.shape[-1]
    indices = apply(Smallest(count), reshape(sort_keys(x, descending=largest), (rows, size)))
    indices = reshape(indices, (*x.shape[:-1], count))
    return swap_axes(gather_elements(x, indices, -1), axis, -1), swap_axes(indices, axis, -1)


class Unique(NamedTuple):
    values: Value
    first_indices: Value
    inverse_indices: Value
    counts: Value


def unique(x: Value, axis: int = 0, in_order_of_value: bool = True) -> Unique:
    """The distinct slices along an axis, sorted or else in the order in which they first appear."""
    axis = normal_axis(axis, x.rank)
    size, others = x.shape[axis], [other for other in range(x.rank) if other != axis]
    keys = reshape(transpose(sort_keys(x), [*others, axis]), (sym.product(x.shape[other] for other in others), size))
    order = _lexical_order(keys)
    previous = gather(order, maximum(sub(iota(size), 1), 0))
    same = reduce("min", cast(equal(gather(keys, order, 1), gather(keys, previous, 1)), int32), [0], keepdims=False)
    is_new = where(equal(iota(size), 0), 1, cast(equal(same, 0), int64))
    starts = control.flat_nonzero(is_new)
    (count,) = starts.shape
    counts = sub(narrow(concat([starts, full([1], size, int64)], 0), 0, 1, count), starts)
    first, groups = gather(order, starts), sub(accumulate("add", is_new, 0), 1)
    if not in_order_of_value:
        first, by_appearance = top_k(first, count, largest=False)
        counts, groups = gather(counts, by_appearance), gather(_placed(iota(count), by_appearance), groups)
    return Unique(gather(x, first, axis), first, _placed(groups, order), counts)


def _placed(values: Value, positions: Value) -> Value:
    return scatter_elements(full(values.shape, 0, values.dtype), positions, values)


def _lexical_order(keys: Value) -> Value:
    """The order of the columns: one stable sort by each row, from the last row to the first."""
    depth, size = keys.shape

    def by_row(row: Value) -> Value:
        return reshape(apply(Smallest(size), reshape(row, (1, size))), [size])

    def trip(number: Value, order: Value) -> list[Value]:
        return [constant(True), gather(order, by_row(gather(gather(keys, sub(depth - 1, number)), order)))]

    if depth == 1:
        return by_row(keys)
    return control.loop(as_value(depth, int64), constant(True), [iota(size)], trip)[0]
