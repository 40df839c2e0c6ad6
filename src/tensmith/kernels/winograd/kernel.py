"""The Winograd kernel. Its product runs on the shared register tile."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial, reduce
from itertools import product

import numpy as np

from tensmith import sym
from tensmith.compute.regions import Cut, Region, Span, Tiling, each_index, whole
from tensmith.compute.schedule import fill
from tensmith.compute.tensor import axes_over, flatten
from tensmith.compute.view import Layout, View
from tensmith.dtypes import Array, DType, float32
from tensmith.kernels.base import Operands, Problem, Scratch, Space, require, spaced_rows
from tensmith.kernels.blocking import FP32, PRECISIONS
from tensmith.kernels.contraction import FLOAT_DOT, Ahead, Tile
from tensmith.kernels.output import Output
from tensmith.kernels.product import Left, Product, Results
from tensmith.kernels.windowed import WindowedKernel, image_tiling
from tensmith.kernels.winograd import config as configs
from tensmith.kernels.winograd.config import WinogradConfig
from tensmith.kernels.winograd.geometry import Geometry, Tiles, phase_taps, rounding
from tensmith.kernels.winograd.transforms import LARGEST, along_each_axis, times, transforms
from tensmith.limits import require_room_for_product
from tensmith.loops import expr as e
from tensmith.loops.builder import Pointer, Register, cases, loop, when
from tensmith.loops.expr import Expr
from tensmith.loops.vectors import lane_mask, vector_steps
from tensmith.ops.windows import Conv
from tensmith.sym import Dim, Shape
from tensmith.target import CACHE_LINE

_LINE = CACHE_LINE // float32.size  # floats in one
_BLOCKS_AHEAD = 3  # of late weights: enough to cover main memory's latency, and little of L2


class WinogradKernel(WindowedKernel[Conv, WinogradConfig]):
    name, runs = "winograd", Conv
    single_epilogue = False  # see `_redo`

    def __init__(self, problem: Problem[Conv], config: WinogradConfig) -> None:
        super().__init__(problem, config)
        self.geometry = geometry = Geometry(problem, config.tile_height, config.tile_width)
        growth = rounding(self.op.window, config.tile_height, config.tile_width)
        require(growth <= configs.most_rounding(PRECISIONS[self.precision]), "such tiles would round too badly")
        require(min(config.task_pixels, config.task_channels) > 0 <= config.task_width, "a task cannot be empty")
        self.product = Product(self.target, FLOAT_DOT, config.rows, config.vectors, geometry.depth, 0, config.unroll)
        self.lanes, self.block = self.product.lanes, geometry.depth
        if config.late_weights:
            registers = config.rows * geometry.transforms[-1].size + configs.LATE_SPARE_REGISTERS
            require(config.vectors == 1 and registers <= self.target.registers, "the sums do not fit in the registers")
            self.block = self._late_block()

    def _late_block(self) -> int:
        """Late weights are read once for each row of positions, so they come in blocks of the sum that stay in L1."""
        channels = self.problem.likely(self.problem.inputs[1].shape[1])
        most = self.target.l1 // 2 // (math.prod(self.geometry.taps) * self.target.vector_bytes)
        blocks = [n for n in range(self.lanes, most + 1, self.lanes) if channels % n == 0]
        return max(blocks, default=self.geometry.depth)

    @classmethod
    def accepts(cls, problem: Problem[Conv]) -> bool:
        op, window = problem.op, problem.op.window
        plain = op.groups == 1 and len(window.size) <= 2 and 1 in (max(window.dilations), max(window.strides))
        floats = {x.dtype for x in problem.inputs} == {float32} and problem.constant[1] and problem.inputs[1].size != 0
        return plain and floats and 1 < max(phase_taps(window)) < LARGEST

    @classmethod
    def preference(cls, problem: Problem[Conv]) -> int:
        return 2 if configs.cycles(problem, FP32) < configs.plain_cycles(problem, FP32) else -1

    @classmethod
    def default(cls, problem: Problem[Conv]) -> WinogradConfig:
        return configs.fastest(problem, PRECISIONS[cls.precision])[1]

    @classmethod
    def space(cls, problem: Problem[Conv]) -> Space:
        return configs.space(problem, PRECISIONS[cls.precision])

    def packing(self) -> Mapping[int, Callable[[Array], Array]]:
        """The weights for the product, then as they were for `_redo`, with output channels innermost."""

        def pack(weights: Array) -> Array:
            phased = self.geometry.phased(weights)
            if self.config.late_weights:  # [panel][depth][taps][lanes], so that one stream serves all taps
                packed = np.moveaxis(self.product.pack(phased)[:, 0], 1, 2)
            else:  # [panel][position][block], in the order of their use
                matrix = reduce(np.kron, (t.weights_array() for t in self.geometry.transforms))
                require_room_for_product(sum(matrix.shape) * phased[0].size * matrix.itemsize)  # and a wider operand
                packed = self.product.pack(np.tensordot(matrix, phased, 1).astype(np.float32)).swapaxes(1, 2)
            return np.concatenate([packed, np.moveaxis(weights, 0, -1)], axis=None)

        return {1: pack}

    def tiling(self) -> Tiling:
        config, shape, blocks = self.config, self.problem.output.shape, self.geometry.blocks
        channels = Cut(config.task_channels, self.product.width)
        return image_tiling(shape, config.task_pixels, config.task_width, channels, config.by_pixels, blocks)

    def keeps_its_tiles(self) -> bool:
        """A larger part's sums would overflow L2.

        Each tile of channels transforms the input again, so this pays only where the input has few channels.
        """
        return self.geometry.depth < self.product.width

    def needs(self, region: Region) -> Region:
        return (region[0], self.input_channels(region[1]), *self.geometry.needs(region[2:]))

    def reads(self, source: View) -> bool:
        return super().reads(source) and (not self._joins_phases() or source.stride(-1) == source.shape[1])

    def _joins_phases(self) -> bool:
        """With few channels, the phases along a row are adjacent in memory and share a vector."""
        return sym.at_most(self.problem.inputs[0].shape[1], self.lanes // 2)

    def compute(self, region: Region, source: View, operands: Operands, output: Output, scratch: Scratch) -> None:
        geometry, channels, width = self.geometry, region[1], self.product.width
        tiles = Tiles(geometry, region)
        inputs = self.input_planes(tiles, scratch)
        sums = planes(scratch, float32, geometry.positions, tiles.most, width, width)
        held = scratch.unless_region_held((region[0], *region[2:]))
        with held, tiles.each() as (tile, image, corner):
            self.transform_input(source, image, corner, inputs, tile, scratch)
        poison = Register(e.const(0, float32, self.lanes))
        with loop(sym.ceil_div(channels.size, width)) as panel:
            first = channels.start + panel * width
            columns = Span(first, sym.minimum(channels.stop - first, width), width)
            if self.config.late_weights:
                self._multiply_late(operands.packed[1], inputs, tiles.count, first, sums)
            else:
                with loop(geometry.positions) as position:
                    if output.distant:
                        self._prefetch((region[0], columns, *region[2:]), position, output, scratch)
                    self._multiply(operands.packed[1], inputs, position, tiles, columns, sums, scratch)
            self._transform_outputs(tiles, sums, columns, output, poison)
        with when(e.any_lane(e.is_nan(poison.get()))):
            self._redo(region, source, operands.packed[1], output)

    def input_planes(self, tiles: Tiles, scratch: Scratch) -> View:
        return planes(scratch, float32, self.geometry.positions, tiles.most, self.geometry.depth, self.block)

    def transform_input(
        self, source: View, image: Dim, corner: Shape, inputs: View, tile: Dim, scratch: Scratch
    ) -> None:
        window, geometry = self.op.window, self.geometry
        phases, run = list(window.strides), self.problem.inputs[0].shape[1]
        if self._joins_phases():
            phases[-1], run = 1, run * phases[-1]

        def read(start: Dim, mask: Expr | None, at: Shape) -> Expr:
            position = window.position(geometry.output(corner, at), phase)
            return (source.at(image, 0, *position) + start).load(self.lanes, mask)

        with each_index(whole(tuple(phases))) as phase:
            for start, active in vector_steps(run, self.lanes):
                mask = lane_mask(active, self.lanes)
                grid = along_each_axis([t.inputs for t in geometry.transforms], partial(read, start, mask))
                for at, value in grid.items():
                    inputs.at(geometry.position(at), tile, flatten(phase, phases) * run + start).store(value, mask)

    def _prefetch(self, region: Region, position: Dim, output: Output, scratch: Scratch) -> None:
        """Each position's product hides the wait for its share of the places that the results will go to."""
        images, channels, *lines, across = region
        share = sym.ceil_div(across.size, self.geometry.positions)
        part = Span(across.start + position * share, sym.clamp(across.size - position * share, 0, share), share)
        with each_index((images, *lines, part)) as (image, *pixel), loop(sym.ceil_div(channels.size, _LINE)) as line:
            output.prefetch((image, channels.start + line * _LINE, *pixel), 1, scratch)

    def _multiply(
        self, weights: Pointer, inputs: View, position: Dim, tiles: Tiles, columns: Span, sums: View, scratch: Scratch
    ) -> None:
        def put(line: Dim, tile: Dim, column: Dim, value: Expr, active: Dim) -> None:
            sums.at(position, tile, column - columns.start).store(value)

        packed = self.product.packed(weights, self.geometry.positions, self.config.prefetch)
        blocks = self.product.blocks
        left = Left(lambda _, tile: inputs.at(position, tile, 0), tiles.count, 1, most_rows=tiles.most)
        right = replace(packed, at=lambda column, block, _: packed.at(column, 0, position * blocks + block))
        self.product.multiply(left, right, columns, Results(put), scratch)

    def _multiply_late(self, weights: Pointer, inputs: View, tiles: Dim, column: Dim, sums: View) -> None:
        geometry, cut, span = self.geometry, Cut(self.config.rows), Span.whole(tiles)
        lines, step = geometry.positions // geometry.transforms[-1].size, math.prod(geometry.taps) * self.lanes
        with loop(geometry.depth // self.block) as block, loop(cut.count(span)) as number:
            rows, start = (
                cut.piece(span, number),
                weights + (column // self.lanes * geometry.depth + block * self.block) * step,
            )
            share = sym.ceil_div(step, lines * cut.count(span))
            for height in cases(rows.size, range(1, self.config.rows + 1)):
                for line in range(lines):
                    following = start + self.block * (_BLOCKS_AHEAD * step + (number * lines + line) * share)
                    ahead = Ahead(following, share, sym.interval(share)[1] / _LINE) if self.config.prefetch else None
                    self._late_line(line, start, inputs, block, rows.start, height, sums, ahead)

    def _late_line(
        self,
        line: int,
        weights: Pointer,
        inputs: View,
        block: Dim,
        first: Dim,
        height: int,
        sums: View,
        ahead: Ahead | None,
    ) -> None:
        """One row of positions, each with a register tile of its own, over one block of the sum."""
        geometry, lanes, taps = self.geometry, self.lanes, math.prod(self.geometry.taps)
        down, across = (transforms(1, 1), *geometry.transforms)[-2:]
        tiles = {line * across.size + j: Tile(FLOAT_DOT, lanes, height, 1) for j in range(across.size)}
        totals = [
            (position, sums.at(position, first + m, 0), total) for position in tiles for m, _, total in tiles[position]
        ]
        with when(e.less(0, block)):
            for _, place, total in totals:
                total.set(place.load(lanes))
        with loop(self.block) as k:
            if ahead:
                ahead(k, 1)
            window, width = [(weights + (k * taps + tap) * lanes).load(lanes) for tap in range(taps)], geometry.taps[-1]
            row = [times((down.weights[line],), window[j::width])[0] for j in range(width)]
            for (position, tile), weight in zip(tiles.items(), times(across.weights, row), strict=True):
                tile.add(
                    [inputs.at(position, first + m, block * self.block + k).load() for m in range(height)], [weight]
                )
        last = e.equal(block, geometry.depth // self.block - 1)
        for position, place, total in totals:
            scale = float(down.scales[line] * across.scales[position % across.size])
            place.store(total.get() * e.select(last, scale, 1.0))

    def _transform_outputs(self, tiles: Tiles, sums: View, columns: Span, output: Output, poison: Register) -> None:
        geometry, lanes = self.geometry, self.lanes
        with tiles.each() as (tile, image, corner), loop(sym.ceil_div(columns.size, lanes)) as vector:
            first, active = columns.start + vector * lanes, sym.minimum(columns.size - vector * lanes, lanes)
            matrices = [t.outputs for t in geometry.transforms]
            grid = along_each_axis(
                matrices, lambda at: sums.at(geometry.position(at), tile, vector * lanes).load(lanes)
            )
            # Between them the corners take in every position, and x - x is NaN for any x that is not finite.
            corners = dict.fromkeys(product(*((0, m - 1) for m in geometry.tile)))
            total = reduce(Expr.__add__, map(grid.__getitem__, corners))
            poison.set(poison.get() + (total - total))
            for at, value in grid.items():
                with when(tiles.holds(position := geometry.output(corner, at), at)):
                    output.put((image, first, *position), 1, value, active)

    def _redo(self, region: Region, source: View, packed: Pointer, output: Output) -> None:
        """The transforms spread a NaN or infinity over a whole tile, so the plain definition has the last word."""
        weights = self.problem.inputs[1]
        planes = math.prod(self.geometry.taps) if self.config.late_weights else self.geometry.positions
        original = packed + self.product.packed_size(planes, weights.shape[0])
        view = Layout((*range(1, weights.rank), 0)).view(original, weights.shape)
        result = self.op.tensor(self.problem.output, source.tensor(), view.tensor())
        fill(output.epilogue(result), output.view, region, self.lanes)


def planes(scratch: Scratch, dtype: DType, positions: int, tiles: Dim, channels: int, block: int) -> View:
    """[position, tile, channel], stored tile by tile in blocks of channels, so that no stride is an open size.

    An odd count of lines for each tile spreads the rows of a register tile over the cache's sets.
    """
    shape = (positions, tiles, channels)
    position, tile, channel = axes = axes_over(shape)
    pitch = spaced_rows(Layout.row_major(2), (2, block), dtype).size((1, block))
    line = CACHE_LINE // dtype.size
    size = sym.round_up(positions * pitch, 2 * line) + line
    offset = (channel // block * tiles + tile) * size + position * pitch + channel % block
    return View(scratch.take(dtype, channels // block * tiles * size), shape, axes, offset)
