"""Reading images at positions that come from data: grid sampling and deformable convolution."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from tensmith import sym
from tensmith.compute.tensor import Tensor, lookup, unflatten
from tensmith.errors import ModelError
from tensmith.graph import Halves, Kind, Op, Requirement, TensorType, Value, apply
from tensmith.loops import expr as e
from tensmith.loops.expr import Expr
from tensmith.ops.arithmetic import add, div, mul, sub
from tensmith.ops.arranging import move_axis
from tensmith.ops.elementwise import as_result, cast, widen
from tensmith.ops.indexing import concat
from tensmith.ops.interpolation import RADIUS, Filter, Tap, blend, blending_type, clamped, filter_weight
from tensmith.ops.products import matmul
from tensmith.ops.requirements import can_be_sampled, expect_rank, has_shape
from tensmith.ops.views import expand, full, iota, replaced, reshape, swap_axes, transpose
from tensmith.ops.windows import Window, add_bias
from tensmith.sym import Dim, Shape

Border = Literal["zeros", "border", "reflection"]


@dataclass(frozen=True)
class GridSample(Op):
    """[batch, channels, *space] at a grid of [batch, *points, axes] with positions from -1 to 1, last axis first."""

    kind = Kind.REDUCTION  # it reads each element several times, so its inputs are better stored
    halves = Halves.COMPUTED
    filter: Filter
    border: Border
    align_corners: bool

    def infer(self, x: TensorType, grid: TensorType) -> TensorType:
        if x.rank < 3:
            raise ModelError(f"an image needs a batch, channels and a spatial axis, not shape {x.shape}")
        expect_rank(grid, x.rank, "the grid")
        return TensorType(x.dtype, (*x.shape[:2], *grid.shape[1:-1]))

    def requires(self, x: TensorType, grid: TensorType) -> Iterator[Requirement]:
        yield from has_shape(grid, (x.shape[0], *grid.shape[1:-1], x.rank - 2), "the grid")
        yield from can_be_sampled(x.shape[2:], self.infer(x, grid).size)

    def element(self, index: Shape, x: Tensor, grid: Tensor) -> Expr:
        axes = []
        for axis, size in enumerate(x.shape[2:]):
            shifted = grid[(index[0], *index[2:], len(index) - 3 - axis)] + 1
            position = shifted * 0.5 * (size - 1) if self.align_corners else (shifted * size - 1) * 0.5
            axes.append(_taps_around(position, size, self.filter, self.border, self.align_corners))
        return blend(lambda chosen: x[(*index[:2], *chosen)], axes)


@dataclass(frozen=True)
class DeformedColumns(Op):
    """What a window sees when each group of channels has its taps moved: [batch, *output, taps, groups, channels]."""

    kind = Kind.REDUCTION
    window: Window
    groups: int

    def infer(self, x: TensorType, offsets: TensorType) -> TensorType:
        column = (self.window.taps, self.groups, x.shape[1] // self.groups)
        return TensorType(x.dtype, (x.shape[0], *self.window.output(x.shape[2:]), *column))

    def requires(self, x: TensorType, offsets: TensorType) -> Iterator[Requirement]:
        space = x.shape[2:]
        yield Requirement(e.equal(x.shape[1] % self.groups, 0), f"{x.shape[1]} channels are not {self.groups} groups")
        yield from self.window.requires(space)
        yield from can_be_sampled(space, self.infer(x, offsets).size)
        shape = (x.shape[0], self.groups * self.window.taps * len(space), *self.window.output(space))
        yield from has_shape(offsets, shape, "the offsets")

    def element(self, index: Shape, x: Tensor, offsets: Tensor) -> Expr:
        batch, *output, tap, group, channel = index
        first = (group * self.window.taps + tap) * len(output)
        regular = self.window.position(output, unflatten(tap, self.window.size))
        axes = [
            _taps_around(offsets[(batch, first + axis, *output)] + regular[axis], size, "linear", "zeros")
            for axis, size in enumerate(x.shape[2:])
        ]
        return blend(lambda chosen: x[(batch, group * (x.shape[1] // self.groups) + channel, *chosen)], axes)


def _taps_around(position: Expr, size: Dim, filter: Filter, border: Border, align_corners: bool = False) -> list[Tap]:
    def tap(at: Expr, weight: Expr | None) -> Tap:
        if border == "reflection":
            edge = 0 if align_corners else 1  # whether the mirror repeats the outermost element
            period = sym.maximum(2 * (size - 1 + edge), 1)
            at = at - e.apply("floor", at / period) * period
            at = e.minimum(at, e.as_expr(period - edge, at.dtype) - at)
        inside = ~((at < 0) | (at >= size)) if border == "zeros" else e.TRUE
        return Tap(lookup(clamped(at, e.as_expr(size)), size), weight, inside)

    if filter == "nearest":
        return [tap(e.apply("round", position), None)]
    radius = RADIUS[filter]
    if border != "reflection":
        position = e.clip(position, -radius - 1, size + radius)  # an infinite position would give NaN weights
    left = e.apply("floor", position)
    return [tap(left + k, filter_weight(position - left - k, filter)) for k in range(1 - radius, radius + 1)]


def grid_sample(
    x: Value, grid: Value, filter: Filter = "linear", border: Border = "zeros", align_corners: bool = False
) -> Value:
    op = GridSample(filter, border, align_corners)
    if filter == "nearest":
        return apply(op, x, grid)
    dtype = blending_type(x.dtype)
    return as_result(apply(op, cast(x, dtype), cast(grid, dtype)), x.dtype)


def affine_grid(theta: Value, space: Sequence[Dim], align_corners: bool = False) -> Value:
    """The grid for `grid_sample` that applies the maps [batch, axes, axes + 1] to an image of size `space`."""
    expect_rank(theta, 3, "an affine map")
    dtype, rank, count = theta.dtype.arithmetic, len(space), sym.product(space)
    columns = [full((*space, 1), 1, dtype)]
    for axis, size in enumerate(space):
        doubled = mul(cast(iota(size), dtype), 2)
        line = div(doubled, sym.maximum(size - 1, 1)) if align_corners else div(add(doubled, 1), size)
        columns.insert(0, expand(reshape(sub(line, 1), replaced((1,) * (rank + 1), axis, size)), (*space, 1)))
    moved = matmul(reshape(concat(columns, -1), (count, rank + 1)), swap_axes(widen(theta)))
    return as_result(reshape(moved, (theta.shape[0], *space, rank)), theta.dtype)


def deform_conv(
    x: Value, w: Value, offsets: Value, mask: Value | None, bias: Value | None, window: Window, groups: int = 1,
    offset_groups: int = 1,
) -> Value:  # fmt: skip
    if min(groups, offset_groups) < 1 or w.shape[2:] != window.size:
        raise ModelError(f"weights {w.shape} do not fit window {window}, {groups} groups, {offset_groups} of offsets")
    columns = apply(DeformedColumns(window, offset_groups), widen(x), widen(offsets))
    batch, *output, taps, _, _ = columns.shape
    count, inputs, outputs = batch * sym.product(output), w.shape[1], w.shape[0] // groups
    if mask is not None:
        mask = reshape(widen(mask), (batch, offset_groups, taps, 1, *output))
        columns = mul(columns, transpose(mask, [0, *range(4, mask.rank), 2, 1, 3]))
    rows = reshape(move_axis(reshape(columns, (count, taps, groups, inputs)), 2, 0), (groups, count, taps * inputs))
    weights = swap_axes(reshape(widen(w), (groups, outputs, inputs, taps)), 1, 3)
    y = swap_axes(matmul(rows, reshape(weights, (groups, taps * inputs, outputs))), 0, 1)
    y = move_axis(reshape(y, (batch, *output, w.shape[0])), -1, 1)
    return as_result(add_bias(y, bias), x.dtype)
