"""Operators that run a sliding window backwards, spreading each element over the window that it came from."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np

from tensmith import sym
from tensmith.compute.tensor import Tensor, flatten, guard, reduce
from tensmith.errors import ModelError, UnsupportedError
from tensmith.graph import Halves, Kind, Op, Requirement, TensorType, Value, apply, constant
from tensmith.loops import expr as e
from tensmith.ops.elementwise import as_result, widen
from tensmith.ops.indexing import concat, gather
from tensmith.ops.products import matmul
from tensmith.ops.requirements import expect_rank, has_shape
from tensmith.ops.views import full, narrow, not_negative, reshape, swap_axes, transpose
from tensmith.ops.windows import Window, add_bias, conv
from tensmith.sym import Dim, Shape

_MOST_PHASES = 1 << 20  # each is looked at while compiling


def spread_size(window: Window, space: Shape) -> Shape:
    """The least input for which the window gives an output of size `space`."""
    if len(space) != len(window.size):
        raise ModelError(f"a window of size {window.size} cannot spread over {space}")
    axes = zip(space, window.strides, window.reach, window.before, window.after, strict=True)
    return tuple((n - 1) * stride + reach - before - after for n, stride, reach, before, after in axes)


@dataclass(frozen=True)
class _Phases:
    """Neighbouring phases of one axis that read the same inputs, and so can share a convolution.

    Output q * stride + phase, before any is cropped, reads inputs `dilation` apart from q - back on.
    """

    taps: list[list[int]]  # for each phase, the tap of the weights that each of those inputs meets
    back: int
    dilation: int


def _phases(size: int, stride: int, dilation: int) -> list[_Phases]:
    taps = [[k for k in reversed(range(size)) if k * dilation % stride == phase] for phase in range(stride)]
    runs = groupby(taps, key=lambda own: (len(own), own[0] * dilation // stride if own else 0))
    return [_Phases(list(run), back, dilation // math.gcd(stride, dilation)) for (_, back), run in runs]


def conv_transpose(x: Value, w: Value, bias: Value | None, window: Window, groups: int = 1) -> Value:
    """Weights are [input channels, output channels of a group, *window]. Padding crops, and if negative extends.

    Outputs that are a whole number of strides apart meet the same taps, so each such phase is an ordinary convolution.
    No zeros are stuffed into the input or the weights.
    """
    if w.rank != x.rank or w.shape[2:] != window.size or groups < 1 or x.dtype != w.dtype:
        raise ModelError(f"weights {w.type} do not fit input {x.type}, window {window}, {groups} groups")
    if math.prod(window.strides) > _MOST_PHASES:
        raise UnsupportedError(f"the product of the strides {window.strides} is over the limit of {_MOST_PHASES}")
    space, rank = spread_size(window, x.shape[2:]), len(window.size)
    if w.data is not None and not np.isfinite(w.data).all():
        return as_result(add_bias(_spread_products(widen(x), widen(w), window, groups), bias), x.dtype)
    crops = [before % stride for before, stride in zip(window.before, window.strides, strict=True)]
    counts = tuple(sym.ceil_div(crop + n, stride) for crop, n, stride in zip(crops, space, window.strides, strict=True))
    weights = reshape(widen(w), (groups, w.shape[0] // groups, *w.shape[1:]))

    def all_phases(chosen: list[_Phases]) -> Value:
        if (axis := len(chosen)) == rank:
            return _convolve_phases(widen(x), weights, window, chosen, counts)
        runs = _phases(window.size[axis], window.strides[axis], window.dilations[axis])
        return concat([all_phases([*chosen, run]) for run in runs], 2 + axis)

    interleaved = [axis for i in range(rank) for axis in (3 + rank + i, 2 + i)]
    y = transpose(all_phases([]), [0, 1, 2 + rank, *interleaved])
    y = reshape(y, (x.shape[0], groups * w.shape[1], *(n * s for n, s in zip(counts, window.strides, strict=True))))
    for axis in range(rank):
        y = narrow(y, 2 + axis, crops[axis], space[axis])
    return as_result(add_bias(y, bias), x.dtype)


def _spread_products(x: Value, w: Value, window: Window, groups: int) -> Value:
    """By the definition. Phases pad the input with zeros, of which a weight that is not finite would make NaN."""
    batch, inputs, pixels = x.shape[0], w.shape[0] // groups, sym.product(x.shape[2:])
    rows = w.shape[1] * window.taps
    columns = matmul(swap_axes(reshape(w, (groups, inputs, rows))), reshape(x, (batch, groups, inputs, pixels)))
    return fold_columns(reshape(columns, (batch, groups * rows, pixels)), spread_size(window, x.shape[2:]), window)


def _convolve_phases(x: Value, weights: Value, window: Window, chosen: Sequence[_Phases], counts: Shape) -> Value:
    """[batch, groups, *phases, channels, *counts], from weights of [groups, inputs, channels, *window]."""
    groups, inputs, channels = weights.shape[:3]
    assert isinstance(groups, int)
    phases, size = zip(*(np.shape(run.taps) for run in chosen), strict=True)
    shape, rank = (x.shape[0], groups, *phases, channels, *counts), len(chosen)
    if 0 in size:
        return full(shape, 0, x.dtype)
    before, after = [], []
    for axis, run in enumerate(chosen):
        weights = gather(weights, constant(run.taps), 3 + 2 * axis)
        before.append(run.back - window.before[axis] // window.strides[axis])
        after.append(counts[axis] + (size[axis] - 1) * run.dilation - x.shape[2 + axis] - before[axis])
    weights = transpose(weights, [0, *range(3, 3 + 2 * rank, 2), 2, 1, *range(4, 3 + 2 * rank, 2)])
    weights = reshape(weights, (groups * math.prod(phases) * channels, inputs, *size))
    plain = Window(size, (1,) * rank, tuple(run.dilation for run in chosen), tuple(before), tuple(after))
    return reshape(conv(x, weights, None, plain, groups), shape)


@dataclass(frozen=True)
class FoldColumns(Op):
    """Adds [batch, channels * taps, windows] into the image of size `space` that the windows slid over."""

    kind = Kind.REDUCTION
    halves = Halves.COMPUTED
    window: Window
    space: Shape

    def infer(self, x: TensorType) -> TensorType:
        expect_rank(x, 3, "the columns")
        return TensorType(x.dtype, (x.shape[0], x.shape[1] // self.window.taps, *self.space))

    def requires(self, x: TensorType) -> Iterator[Requirement]:
        yield from not_negative(self.space)
        yield from self.window.requires(self.space)
        taps, windows = self.window.taps, sym.product(self.window.output(self.space))
        yield from has_shape(x, (x.shape[0], x.shape[1] // taps * taps, windows), "the columns")

    def element(self, index: Shape, x: Tensor) -> e.Expr:
        window, grid = self.window, self.window.output(self.space)
        # Without dilation, only every stride-th tap can land on a given pixel.
        steps = [stride if apart == 1 else 1 for stride, apart in zip(window.strides, window.dilations, strict=True)]

        def term(numbers: Shape) -> e.Expr:
            taps: list[Dim] = []
            origins: list[Dim] = []
            lands: e.Expr = e.TRUE
            for axis, stride in enumerate(window.strides):
                padded = index[2 + axis] + window.before[axis]
                taps.append(padded % steps[axis] + numbers[axis] * steps[axis])
                start = padded - taps[axis] * window.dilations[axis]
                origins.append(start // stride)
                lands &= e.less(taps[axis], window.size[axis]) & e.equal(start % stride, 0)
                lands &= e.in_range(origins[axis], 0, grid[axis])
            row = index[1] * window.taps + flatten(taps, window.size)
            return guard(lands, lambda: x[index[0], row, flatten(origins, grid)], 0)

        return reduce("add", [sym.ceil_div(size, step) for size, step in zip(window.size, steps, strict=True)], term)


def fold_columns(x: Value, space: Sequence[Dim], window: Window) -> Value:
    return apply(FoldColumns(window, tuple(space)), x)
