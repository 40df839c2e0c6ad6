"""Direct convolution: a product whose rows are pixels and whose sum runs over taps and channels."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise, permutations, takewhile
from typing import ClassVar

import numpy as np

from tensmith import sym
from tensmith.compute.regions import Cut, Region, Span, Tiling
from tensmith.compute.tensor import Read, Tensor, axes_over, unflatten
from tensmith.compute.view import Layout, View, index_of
from tensmith.dtypes import Array, float32
from tensmith.kernels.base import Launch, Operands, Problem, Scratch, Space, require
from tensmith.kernels.blocking import (
    Split,
    dot_for,
    precision_of,
    register_space,
    shares,
    sparing_registers,
    split_product,
    widths,
)
from tensmith.kernels.contraction import TALLEST_OPEN, best_tile, step_cycles
from tensmith.kernels.output import Output
from tensmith.kernels.product import Left, Product, Results, Right
from tensmith.kernels.windowed import WindowedKernel, evenly_spaced, image_tiling
from tensmith.loops.builder import Pointer, loop
from tensmith.loops.expr import Apply, Expr
from tensmith.loops.expr import operands as operands_of
from tensmith.ops.windows import Conv, Window
from tensmith.sym import Dim, Shape

_REPAY_PACKING = 1024  # pixels
_TALLEST_SCATTERED = 8  # rows that each need a register for their address
_FEW_PIXELS, _JOINED_PIXELS = 16, 256  # in an image that shares a task with others, and in that task


@dataclass(frozen=True)
class ConvConfig:
    rows: int  # of the register tile
    vectors: int
    depth: int  # input channels in a block of the sum; 0 is all of them
    unroll: int
    prefetch: bool  # the next block of weights
    wrap: bool  # a register tile may run on from one row of the image into the next
    task_pixels: int
    task_width: int  # 0 is the image's
    task_channels: int
    by_pixels: bool  # what the threads divide


class ConvKernel(WindowedKernel[Conv, ConvConfig]):
    name, runs = "conv", Conv
    paired: ClassVar[bool] = False

    def __init__(self, problem: Problem[Conv], config: ConvConfig) -> None:
        super().__init__(problem, config)
        require(min(config.task_pixels, config.task_channels) > 0 <= config.task_width, "a task cannot be empty")
        channels, self.depth = problem.inputs[1].shape[:2]
        assert isinstance(channels, int)
        self.columns = channels // self.op.groups
        dot = dot_for(problem)
        self.product = Product(self.target, dot, config.rows, config.vectors, self.depth, config.depth, config.unroll)

    @classmethod
    def accepts(cls, problem: Problem[Conv]) -> bool:
        return all(isinstance(size, int) and size > 0 for size in problem.inputs[1].shape)

    @staticmethod
    def _sizes(problem: Problem[Conv]) -> tuple[int, int, int, int]:
        """Likely pixels, then output and input channels of a group, and lanes."""
        batch, channels, *space = map(problem.likely, problem.output.shape)
        depth, lanes = problem.likely(problem.inputs[1].shape[1]), problem.target.lanes(problem.output.dtype)
        return batch * int(np.prod(space)), channels // problem.op.groups, depth, lanes

    @classmethod
    def default(cls, problem: Problem[Conv]) -> ConvConfig:
        problem = sparing_registers(problem, dot_for(problem))
        target, window, (pixels, columns, depth, lanes) = problem.target, problem.op.window, cls._sizes(problem)
        (rows, vectors), wrap = cls._tile(problem, pixels, -(-columns // lanes))
        precision = precision_of(problem, cls.precision)
        tile = (rows, vectors * lanes)
        split = split_product(target, pixels, columns, depth, window.taps, tile, precision.size, cls.paired)
        if not problem.constant[1] and pixels <= _REPAY_PACKING and columns >= target.cores * tile[1]:
            split = Split(pixels, tile[1], False)  # or each thread would pack all the weights
        unroll = depth if depth <= 4 else 2
        block = precision.depth_block(target, depth, window.taps, vectors * lanes)
        channels = split.columns if problem.op.groups == 1 else max(columns, 4 * lanes)
        return ConvConfig(rows, vectors, block, unroll, True, wrap, *cls._task(problem, split), channels, split.by_rows)

    @classmethod
    def _task(cls, problem: Problem[Conv], split: Split) -> tuple[int, int]:
        """Its pixels and its width. Its staged input has to fit in L2, and its halo to be a small part of that."""
        target, window, (pixels, _, depth, _) = problem.target, problem.op.window, cls._sizes(problem)
        width, has_lines = problem.likely(problem.output.shape[-1]), problem.output.rank > 3
        pixel_bytes = problem.inputs[0].dtype.size * depth * problem.op.groups
        staged = pixel_bytes * width * window.strides[-1] * (window.reach[0] + 1)
        pieces = -(-staged // (target.l2 // 2)) if has_lines else 1
        task_width = max(-(-width // pieces), 16, 2 * window.reach[-1]) if pieces > 1 and window.taps > 1 else 0
        halo = window.reach[0] // window.strides[0] * (task_width or width if has_lines else 1)
        task_pixels = max(split.rows, min(halo, pixels // (2 * target.cores))) if window.taps > 1 else split.rows
        if has_lines and pixels <= task_pixels * target.cores:  # cut in whole lines, and no more often
            task_pixels += -task_pixels % (task_width or width)
        if _joins_images(problem) and task_pixels >= pixels:
            in_cache = target.l2 // 2 // (pixel_bytes * int(np.prod(window.strides)))
            task_pixels = max(task_pixels, min(_JOINED_PIXELS, in_cache))
        return task_pixels, task_width

    @classmethod
    def _tile(cls, problem: Problem[Conv], pixels: int, vectors: int) -> tuple[tuple[int, int], bool]:
        best = partial(best_tile, problem.target, paired=cls.paired)
        cycles = partial(step_cycles, problem.target, paired=cls.paired)
        width = problem.output.shape[-1]
        if _joins_images(problem) or not all(isinstance(size, int) and size for size in problem.output.shape[2:]):
            tallest = TALLEST_OPEN if vectors > 2 else _TALLEST_SCATTERED  # too few sums would wait on each other
            return best(60 * tallest, vectors, tallest), True
        assert isinstance(width, int)
        if _is_pointwise(problem.op):
            straight = wrapped = best(pixels, vectors)
        else:
            straight, wrapped = best(width, vectors), best(pixels, vectors, _TALLEST_SCATTERED)
        by_line = cycles(width, vectors, straight) * pixels / width
        return (straight, False) if by_line <= 1.02 * cycles(pixels, vectors, wrapped) else (wrapped, True)

    @classmethod
    def space(cls, problem: Problem[Conv]) -> Space:
        (pixels, columns, depth, lanes), default = cls._sizes(problem), cls.default(problem)
        width = problem.likely(problem.output.shape[-1])
        return register_space(problem.target, max(pixels, default.rows), -(-columns // lanes), depth) | {
            "unroll": sorted({1, 2, 4, default.unroll}),
            "wrap": [False, True],
            "task_pixels": shares(pixels, width if problem.output.rank > 3 else 1, [default.task_pixels]),
            "task_width": widths([problem.likely(n) for n in problem.output.shape[2:]], default.task_width),
            "task_channels": shares(columns * problem.op.groups, lanes, [default.task_channels]),
            "by_pixels": [False, True],
        }

    def packing(self) -> Mapping[int, Callable[[Array], Array]]:
        def pack(weights: Array) -> Array:
            grouped = weights.reshape(self.op.groups, self.columns, weights.shape[1], self.op.window.taps)
            return self.product.pack(grouped.transpose(0, 3, 2, 1))

        return {1: pack} if self.problem.constant[1] else {}

    def tiling(self) -> Tiling:
        config = self.config
        channels = Cut(config.task_channels, self.product.width if self.op.groups == 1 else self.columns)
        return image_tiling(
            self.problem.output.shape, config.task_pixels, config.task_width, channels, config.by_pixels
        )

    def launches(self, operands: Operands) -> Iterator[Launch]:
        """Where squeeze-and-excite scales each channel of the input, the scaled map is never made."""
        if self.takes_scale() and (factors := _channel_scale(operands.inputs[0])):
            operands = replace(operands, inputs=(factors[0], *operands.inputs[1:]), scale=factors[1])
        return super().launches(operands)

    def takes_scale(self) -> bool:
        """Whether each thread scales a copy of the weights instead. That pays if pixels far outnumber the columns."""
        pixels = self.problem.likely(sym.product(self.problem.output.shape[2:]))
        return self._can_take_scale() and pixels >= 4 * self.target.cores * self.columns

    def _can_take_scale(self) -> bool:
        window, one_image = self.op.window, self.problem.output.shape[0] == 1 or self.tiling().cuts[0].size == 1
        plain = self.product.dot.left == self.product.dot.right == float32 and self.problem.constant[1]
        return plain and one_image and self.op.groups == 1 and window == Window.square(1, rank=len(window.size))

    def _groups(self, channels: Span) -> Span:
        if self.op.groups == 1:
            return Span.whole(1)
        return Span(*(n // self.columns for n in (channels.start, channels.size, channels.most)))

    def input_channels(self, channels: Span) -> Span:
        groups = self._groups(channels)
        return Span(*(n * self.depth for n in (groups.start, groups.size, groups.most)))

    def _any_order(self) -> bool:
        """Inputs are broadcast one at a time, so a few channels need not be adjacent."""
        return self.product.dot.depth == 1 and sym.at_most(self.depth * self.op.groups, self.product.lanes // 2)

    def reads(self, source: View) -> bool:
        return super().reads(source) or (self._any_order() and evenly_spaced(source))

    def staging_layout(self, source: View | None, shape: Shape) -> Layout:
        if self._any_order() and not (source and source.is_dense_along(1)):
            return Layout.row_major(len(shape))
        return super().staging_layout(source, shape)

    def compute(self, region: Region, source: View, operands: Operands, output: Output, scratch: Scratch) -> None:
        window, groups, pixels = self.op.window, self._groups(region[1]), (region[0], *region[2:])
        outer, inner = (
            ((), pixels)
            if self.config.wrap or self._runs_on(region, source, output.view)
            else (pixels[:-1], pixels[-1:])
        )

        def pixel(line: Dim, row: Dim) -> list[Dim]:
            offsets = (*_position(line, outer), *_position(row, inner))
            return [span.start + offset for span, offset in zip(pixels, offsets, strict=True)]

        with loop(groups.size, groups.start) as group:

            def first_tap(line: Dim, row: Dim) -> Pointer:
                image, *position = pixel(line, row)
                return source.at(image, group * self.depth, *window.position(position, [0] * len(position)))

            def index(line: Dim, row: Dim, column: Dim) -> Shape:
                image, *position = pixel(line, row)
                return (image, group * self.columns + column, *position)

            steps = [source.stride(axis) or 0 for axis in range(1, len(region))]
            taps = [(n, step * gap) for n, step, gap in zip(window.size, steps[1:], window.dilations, strict=True)]
            lines, length = (sym.product(span.size for span in spans) for spans in (outer, inner))
            left = Left(
                first_tap,
                length,
                steps[0],
                lines,
                sym.product(span.most for span in pixels),
                taps,
                not scratch.holds(source.base),
            )
            results = Results.into(output, index, 1, scratch)
            columns = region[1] if self.op.groups == 1 else Span.whole(self.columns)
            right = self._right(operands, region[0].start, group, columns, scratch)
            self.product.multiply(left, right, columns, results, scratch)

    def _runs_on(self, region: Region, *views: View) -> bool:
        """Whether the region's pixels are evenly spaced in each view, so that wrapping costs nothing."""
        axes = [axis for axis in (0, *range(2, len(region))) if region[axis].size != 1]
        pairs = [(view.stride(a), view.stride(b), region[b].size) for view in views for a, b in pairwise(axes)]
        return _is_pointwise(self.op) and all(inner is not None and outer == inner * n for outer, inner, n in pairs)

    def _right(self, operands: Operands, image: Dim, group: Dim, columns: Span, scratch: Scratch) -> Right:
        product, window, weights = self.product, self.op.window, operands.inputs[1]
        if operands.scale:
            return product.scaled(operands.packed[1], operands.scale, image, columns, scratch)
        if self.problem.constant[1]:
            start = group * product.packed_size(window.taps, self.columns)
            return product.packed(operands.packed[1] + start, window.taps, self.config.prefetch)

        def element(index: Shape) -> Expr:
            tap, channel, column = index
            return weights[(group * self.columns + column, channel, *unflatten(tap, window.size))]

        matrix = Tensor((window.taps, self.depth, self.columns), weights.dtype, element)
        return product.staged(matrix, columns, scratch, group)


def _joins_images(problem: Problem[Conv]) -> bool:
    """One small image does not repay reading the weights, so a task takes several if a run brings them."""
    batch, _, *space = problem.output.shape
    return not isinstance(batch, int) and sym.at_most(sym.product(space), _FEW_PIXELS)


def _is_pointwise(op: Conv) -> bool:
    return op.window.taps == 1 and set(op.window.strides) == {1}


def _channel_scale(tensor: Tensor) -> tuple[Tensor, Tensor] | None:
    """If it is a stored tensor times a stored number for each image and channel: those two."""
    value = tensor[index_of(axes_over(tensor.shape))]
    if not isinstance(value, Apply) or value.op != "mul" or not all(isinstance(x, Read) for x in value.args):
        return None

    def factor(side: int) -> Tensor:
        return Tensor(tensor.shape, tensor.dtype, lambda index: operands_of(tensor[index])[side])

    for x, scale in permutations(map(factor, range(2))):
        if (view := View.behind(scale)) and View.behind(x) and sym.free(view.offset).isdisjoint(view.axes[2:]):
            return x, View(view.base, view.shape[:2], view.axes[:2], view.offset).tensor()
    return None


def _position(number: Dim, spans: Region) -> Shape:
    """`unflatten`, without a remainder for the outermost span that is longer than 1, whose size may be open."""
    single = len(list(takewhile(lambda span: span.size == 1, spans)))
    return (*[0] * single, *unflatten(number, [span.size for span in spans[single:]]))
