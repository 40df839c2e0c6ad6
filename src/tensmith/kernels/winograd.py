"""Winograd convolution: transform tiles of the input, multiply at each position of a tile, transform back.

A strided convolution is an unstrided one with a smaller window over the input's phases, taken as more channels.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import reduce
from itertools import product

import numpy as np

from tensmith import sym
from tensmith.compute.regions import Cut, Region, Span, Tiling, each_index
from tensmith.compute.schedule import fill
from tensmith.compute.tensor import axes_over, flatten
from tensmith.compute.view import Layout, View
from tensmith.dtypes import Array, float32
from tensmith.kernels import transforms as tf
from tensmith.kernels.base import CACHE_LINE, Operands, Problem, Scratch, Space, require, spaced_rows
from tensmith.kernels.blocking import MEMORY_BYTES, overlapped, register_space, shares
from tensmith.kernels.contraction import TALLEST_OPEN, Tile, best_tile, step_cycles
from tensmith.kernels.output import Output
from tensmith.kernels.product import Left, Product, Results
from tensmith.kernels.windowed import WindowedKernel, halo, image_tiling
from tensmith.loops import expr as e
from tensmith.loops.builder import Pointer, Register, cases, loop, when
from tensmith.loops.expr import Expr
from tensmith.loops.vectors import lane_mask, vector_steps
from tensmith.ops.windows import Conv
from tensmith.sym import Dim, Shape
from tensmith.target import Dot

_DOT = Dot(float32, float32, float32)
_TRANSFORM_CYCLES = 3.5  # for each position of a tile and vector of channels, most of them spent moving it through L2


@dataclass(frozen=True)
class WinogradConfig:
    tile_height: int  # outputs of one transform
    tile_width: int
    late_weights: bool  # transform the weights in registers as they are used, and store them at their own size
    rows: int  # of the register tile
    vectors: int
    unroll: int
    prefetch: bool
    task_pixels: int
    task_width: int  # 0 is the image's
    task_channels: int
    by_pixels: bool  # what the threads divide


class WinogradKernel(WindowedKernel[Conv, WinogradConfig]):
    name, runs = "winograd", Conv

    def __init__(self, problem: Problem[Conv], config: WinogradConfig) -> None:
        super().__init__(problem, config)
        self.geometry = geometry = Geometry(problem, (config.tile_height, config.tile_width))
        require(min(config.task_pixels, config.task_channels) > 0 <= config.task_width, "a task cannot be empty")
        self.product = Product(self.target, _DOT, config.rows, config.vectors, geometry.depth, 0, config.unroll)
        self.lanes = self.product.lanes
        if config.late_weights:
            sums = config.rows * geometry.transforms[-1].size
            require(config.vectors == 1 and sums + 6 <= self.target.registers, "the sums do not fit in the registers")

    @classmethod
    def accepts(cls, problem: Problem[Conv]) -> bool:
        op, window = problem.op, problem.op.window
        plain = op.groups == 1 and set(window.dilations) == {1} and len(window.size) <= 2
        floats = {x.dtype for x in problem.inputs} == {float32} and problem.constant[1] and problem.inputs[1].size != 0
        return plain and floats and 1 < max(phase_taps(problem)) < tf.LARGEST

    @classmethod
    def preference(cls, problem: Problem[Conv]) -> int:
        return 2 if _fastest(problem)[0] < 0.9 * _direct_cycles(problem) else -1

    @classmethod
    def default(cls, problem: Problem[Conv]) -> WinogradConfig:
        return _fastest(problem)[1]

    @classmethod
    def space(cls, problem: Problem[Conv]) -> Space:
        default, lanes = cls.default(problem), problem.target.lanes(float32)
        batch, channels, *space = map(problem.likely, problem.output.shape)
        heights, widths = _tile_sizes(problem)
        registers = register_space(problem.target, 14, -(-channels // lanes), 0)
        return {
            "tile_height": heights,
            "tile_width": widths,
            "late_weights": [False, True],
            "rows": sorted({default.rows, 4, *registers["rows"]}),
            "vectors": sorted({1, *registers["vectors"]}),
            "unroll": registers["unroll"],
            "prefetch": [False, True],
            "task_pixels": shares(batch * math.prod(space), space[-1] if len(space) > 1 else 1, [default.task_pixels]),
            "task_width": [*sorted({default.task_width, *(n for n in (28, 56, 112) if 2 * n <= space[-1])} - {0}), 0],
            "task_channels": shares(channels, lanes, [default.task_channels]),
            "by_pixels": [False, True],
        }

    def packing(self) -> Mapping[int, Callable[[Array], Array]]:
        """The weights for the product, then as they were for `_redo`, with output channels innermost."""

        def pack(weights: Array) -> Array:
            phased = self.geometry.phased(weights)
            if self.config.late_weights:  # [panel][depth][taps][lanes], so that one stream serves all taps
                packed = np.moveaxis(self.product.pack(phased)[:, 0], 1, 2)
            else:
                matrix = reduce(np.kron, (t.weights_array() for t in self.geometry.transforms))
                packed = self.product.pack(np.tensordot(matrix, phased, 1).astype(np.float32))
            return np.concatenate([packed, np.moveaxis(weights, 0, -1)], axis=None)

        return {1: pack}

    def tiling(self) -> Tiling:
        config, shape = self.config, self.problem.output.shape
        channels = Cut(config.task_channels, self.product.width)
        return image_tiling(
            shape, config.task_pixels, config.task_width, channels, config.by_pixels, self.geometry.tile
        )

    def needs(self, region: Region) -> Region:
        """Whole tiles: every value in one reaches all its outputs, if only to cancel out."""
        geometry, window = self.geometry, self.op.window
        axes = zip(region[2:], geometry.tile, strict=True)
        covered = tuple(Span(span.start, sym.round_up(span.size, m), sym.round_up(span.most, m)) for span, m in axes)
        phased = replace(window, size=tuple(n * s for n, s in zip(geometry.taps, window.strides, strict=True)))
        return (region[0], self.input_channels(region[1]), *halo(phased, covered))

    def reads(self, source: View) -> bool:
        return super().reads(source) and (not self._joins_phases() or source.stride(-1) == source.shape[1])

    def _joins_phases(self) -> bool:
        """With few channels, the phases along a row are adjacent in memory and share a vector."""
        return sym.at_most(self.problem.inputs[0].shape[1], self.lanes // 2)

    def compute(self, region: Region, source: View, operands: Operands, output: Output, scratch: Scratch) -> None:
        geometry, channels, width = self.geometry, region[1], self.product.width
        tiles = _Tiles(region, geometry.tile)
        pitch = spaced_rows(Layout.row_major(2), (2, geometry.depth), float32).size((1, geometry.depth))
        inputs = _planes(scratch, geometry.positions, tiles.most, pitch)
        sums = _planes(scratch, geometry.positions, tiles.most, width)
        with scratch.unless_held(*(dim for span in (region[0], *region[2:]) for dim in (span.start, span.size))):
            self._transform_inputs(tiles, source, inputs)
        poison = Register(e.const(0, float32, self.lanes))
        with loop(sym.ceil_div(channels.size, width)) as panel:
            first = channels.start + panel * width
            columns = Span(first, sym.minimum(channels.stop - first, width), width)
            multiply = self._multiply_late if self.config.late_weights else self._multiply
            multiply(operands.packed[1], inputs, tiles, columns, sums, scratch)
            self._transform_outputs(tiles, sums, columns, output, poison)
        with when(e.any_lane(e.is_nan(poison.get()))):
            self._redo(region, source, operands.packed[1], output)

    def _transform_inputs(self, tiles: _Tiles, source: View, inputs: View) -> None:
        window, geometry, channels = self.op.window, self.geometry, self.problem.inputs[0].shape[1]
        phases, run = list(window.strides), channels
        if self._joins_phases():
            phases[-1], run = 1, channels * phases[-1]
        with tiles.each() as (tile, image, corner), each_index([Span.whole(n) for n in phases]) as phase:
            for start, active in vector_steps(run, self.lanes):
                mask = lane_mask(active, self.lanes)

                def read(at: Shape, start: Dim = start, mask: Expr | None = mask) -> Expr:
                    position = window.position([c + i for c, i in zip(corner, at, strict=True)], phase)
                    return (source.at(image, 0, *position) + start).load(self.lanes, mask)

                grid = tf.along_each_axis([t.inputs for t in geometry.transforms], read)
                for at, value in grid.items():
                    inputs.at(geometry.position(at), tile, flatten(phase, phases) * run + start).store(value, mask)

    def _multiply(
        self, weights: Pointer, inputs: View, tiles: _Tiles, columns: Span, sums: View, scratch: Scratch
    ) -> None:
        packed = self.product.packed(weights, self.geometry.positions, self.config.prefetch)
        with loop(self.geometry.positions) as position:
            left = Left(lambda _, tile: inputs.at(position, tile, 0), tiles.count, 1)
            right = replace(packed, at=lambda column, following, _: packed.at(column, 0, position + following))
            results = Results(
                lambda _, tile, column, value, __: sums.at(position, tile, column - columns.start).store(value)
            )
            self.product.multiply(left, right, columns, results, scratch)

    def _multiply_late(
        self, weights: Pointer, inputs: View, tiles: _Tiles, columns: Span, sums: View, _: Scratch
    ) -> None:
        """A row of positions at a time, each with a tile of sums. The next panel is prefetched meanwhile."""
        geometry, lanes = self.geometry, self.lanes
        down, across = (tf.transforms(1, 1), *geometry.transforms)[-2:]
        taps, cut = math.prod(geometry.taps), Cut(self.config.rows)
        panel = weights + columns.start * geometry.depth * taps
        with loop(cut.count(Span.whole(tiles.count))) as number:
            rows = cut.piece(Span.whole(tiles.count), number)
            for height, i in (
                (h, i) for h in cases(rows.size, range(1, self.config.rows + 1)) for i in range(down.size)
            ):
                row = [Tile(_DOT, lanes, height, 1) for _ in range(across.size)]
                with loop(geometry.depth) as k:
                    share = -(-taps * lanes // down.size)
                    for line in range(0, share if self.config.prefetch else 0, CACHE_LINE // float32.size):
                        (panel + geometry.depth * (taps * lanes + i * share) + k * share + line).prefetch(2)
                    g = [(panel + (k * taps + tap) * lanes).load(lanes) for tap in range(taps)]
                    step = geometry.taps[-1]
                    line_weights = [tf.times((down.weights[i],), g[j::step])[0] for j in range(step)]
                    for j, weight in enumerate(tf.times(across.weights, line_weights)):
                        row[j].add(
                            [inputs.at(i * across.size + j, rows.start + m, k).load() for m in range(height)], [weight]
                        )
                for j, tile in enumerate(row):
                    for m, _n, total in tile:
                        sums.at(i * across.size + j, rows.start + m, 0).store(
                            total.get() * float(down.scales[i] * across.scales[j])
                        )

    def _transform_outputs(self, tiles: _Tiles, sums: View, columns: Span, output: Output, poison: Register) -> None:
        geometry, lanes = self.geometry, self.lanes
        with tiles.each() as (tile, image, corner), loop(sym.ceil_div(columns.size, lanes)) as vector:
            first, active = columns.start + vector * lanes, sym.minimum(columns.size - vector * lanes, lanes)
            grid = tf.along_each_axis(
                [t.outputs for t in geometry.transforms],
                lambda at: sums.at(geometry.position(at), tile, vector * lanes).load(lanes),
            )
            # Between them the corners take in every position, and x - x is NaN for any x that is not finite.
            corners = reduce(
                Expr.__add__, (grid[at] for at in dict.fromkeys(product(*((0, m - 1) for m in geometry.tile))))
            )
            poison.set(poison.get() + (corners - corners))
            for at, value in grid.items():
                position = [c + i for c, i in zip(corner, at, strict=True)]
                with when(tiles.holds(position, at)):
                    output.put((image, first, *position), 1, value, active)

    def _redo(self, region: Region, source: View, packed: Pointer, output: Output) -> None:
        """The transforms spread a NaN or infinity over a whole tile, so the plain definition has the last word."""
        weights = self.problem.inputs[1]
        planes = math.prod(self.geometry.taps) if self.config.late_weights else self.geometry.positions
        original = packed + self.product.packed_size(planes, weights.shape[0])
        view = Layout((*range(1, weights.rank), 0)).view(original, weights.shape)
        fill(
            output.epilogue(self.op.tensor(self.problem.output, source.tensor(), view.tensor())),
            output.view,
            region,
            self.lanes,
        )


def phase_taps(problem: Problem[Conv]) -> tuple[int, ...]:
    window = problem.op.window
    return tuple(-(-size // stride) for size, stride in zip(window.size, window.strides, strict=True))


class Geometry:
    def __init__(self, problem: Problem[Conv], tile: tuple[int, int]) -> None:
        self.window, self.taps = problem.op.window, phase_taps(problem)
        self.tile = tile[-len(self.taps) :]
        fits = all(0 < m <= tf.LARGEST + 1 - r for m, r in zip(self.tile, self.taps, strict=True))
        require(fits, f"a transform has at most {tf.LARGEST} points")
        self.transforms = [tf.transforms(m, r) for m, r in zip(self.tile, self.taps, strict=True)]
        self.positions = math.prod(t.size for t in self.transforms)
        self.depth = problem.likely(problem.inputs[1].shape[1]) * math.prod(self.window.strides)

    def position(self, at: Shape) -> Dim:
        return flatten(at, [t.size for t in self.transforms])

    def phased(self, weights: Array) -> Array:
        """[outputs, channels, *window] -> [taps of a phase, (phase, channel), outputs]"""
        pairs = list(zip(self.taps, self.window.strides, strict=True))
        padded = np.pad(
            weights, [(0, 0), (0, 0), *((0, r * s - n) for (r, s), n in zip(pairs, self.window.size, strict=True))]
        )
        split = padded.reshape(*weights.shape[:2], *(n for pair in pairs for n in pair))
        order = (*range(2, split.ndim, 2), *range(3, split.ndim, 2), 1, 0)
        return split.transpose(order).reshape(math.prod(self.taps), self.depth, -1)


class _Tiles:
    """The transform tiles that cover a region, numbered in row-major order."""

    def __init__(self, region: Region, tile: tuple[int, ...]) -> None:
        self.spans, self.tile = (region[0], *region[2:]), (1, *tile)
        self.counts = [sym.ceil_div(span.size, m) for span, m in zip(self.spans, self.tile, strict=True)]
        self.count = sym.product(self.counts)
        self.most = sym.product(sym.ceil_div(span.most, m) for span, m in zip(self.spans, self.tile, strict=True))

    @contextmanager
    def each(self) -> Iterator[tuple[Dim, Dim, Shape]]:
        """Its number, its image and its first output."""
        with each_index([Span.whole(count) for count in self.counts]) as index:
            image, *corner = (span.start + i * m for span, i, m in zip(self.spans, index, self.tile, strict=True))
            yield flatten(index, self.counts), image, tuple(corner)

    def holds(self, position: Sequence[Dim], at: Sequence[int]) -> Expr:
        """Whether the output at `at` in its tile is in the region. The last tile may stick out."""
        inside: Expr = e.TRUE
        for span, m, i, offset in zip(self.spans[1:], self.tile[1:], position, at, strict=True):
            if offset >= min(rest or m for rest in sym.possible_values(span.size % m) or [1]):
                inside = inside & e.less(i, span.stop)
        return inside


def _planes(scratch: Scratch, positions: int, tiles: Dim, pitch: Dim) -> View:
    """[position, tile, channel]. An odd number of lines between positions spreads a tile over all cache sets."""
    line = CACHE_LINE // float32.size
    plane = sym.round_up(tiles * pitch, 2 * line) + line
    axes = axes_over((positions, tiles, pitch))
    return View(
        scratch.take(float32, positions * plane),
        (positions, tiles, pitch),
        axes,
        axes[0] * plane + axes[1] * pitch + axes[2],
    )


def _tile_sizes(problem: Problem[Conv]) -> tuple[list[int], list[int]]:
    sizes = [list(range(1, tf.LARGEST + 2 - r)) if r > 1 else [1] for r in (1, *phase_taps(problem))[-2:]]
    return sizes[0], sizes[1]


def _direct_cycles(problem: Problem[Conv]) -> float:
    target, lanes = problem.target, problem.target.lanes(float32)
    batch, channels, *space = map(problem.likely, problem.output.shape)
    weights = problem.likely(problem.inputs[1].size)
    multiplying = batch * math.prod(space) * (weights // channels) * -(-channels // lanes) / 2
    return overlapped(1.05 * multiplying / target.cores, 4 * weights / MEMORY_BYTES)


def _fastest(problem: Problem[Conv]) -> tuple[float, WinogradConfig]:
    options = product(*_tile_sizes(problem), (False, True))
    return min((_estimate(problem, (h, w), late) for h, w, late in options), key=lambda estimate: estimate[0])


def _estimate(problem: Problem[Conv], tile: tuple[int, int], late: bool) -> tuple[float, WinogradConfig]:
    """Cycles, and the config, for the best split of the work with this transform."""
    target, lanes, geometry = problem.target, problem.target.lanes(float32), Geometry(problem, tile)
    batch, channels, *space = map(problem.likely, problem.output.shape)
    positions, depth, vectors = geometry.positions, geometry.depth, -(-channels // lanes)
    weights = 4 * depth * channels * (math.prod(geometry.taps) if late else positions)
    grid = [batch, *(-(-n // m) for n, m in zip(space, geometry.tile, strict=True))]
    resident = weights <= 0.6 * target.l2
    room = target.l2 // 4 if resident else target.l2 * 5 // 8
    most = max(4, room // (4 * positions * (depth + 2 * lanes)))
    across = _even(grid[-1], max(most, 8))
    lines = math.prod(grid[:-1])
    down = _even(lines, max(1, most // across), target.cores if lines * grid[-1] >= 14 * target.cores else 1)
    tiles, blocks = across * down, -(-lines // down) * -(-grid[-1] // across)
    if late:
        rows, columns = max(1, min(tiles, (target.registers - 6) // geometry.transforms[-1].size)), 1
        step = (
            0.65 * (tiles + -(-tiles // rows) * math.prod(geometry.taps) / geometry.transforms[-1].size + 0.5) * vectors
        )
    else:
        fixed = all(isinstance(n, int) for n in problem.output.shape)
        rows, columns = (
            best_tile(target, tiles, min(vectors, 4)) if fixed else best_tile(target, 60, min(vectors, 4), TALLEST_OPEN)
        )
        step = step_cycles(target, tiles, vectors, (rows, columns))
    repeats = -(-target.cores // blocks)
    phases = math.prod(geometry.window.strides[:-1])
    moving = _TRANSFORM_CYCLES * tiles * (repeats * phases * -(-depth // phases // lanes) + vectors)
    # Larger transforms take more additions for each position, and round less well.
    largest = max(t.size for t in geometry.transforms)
    computing = blocks * positions * (step * (depth + 2) + moving) * (1 + 0.08 * max(0, largest - 6))
    passes = 1 if resident else 1 + 0.3 * (blocks - 1)
    pixels = down * across * math.prod(geometry.tile)
    width = 0 if across == grid[-1] else across * geometry.tile[-1]
    task_channels = channels if resident and blocks >= target.cores else columns * lanes
    config = WinogradConfig(*tile, late, rows, columns, 2, True, pixels, width, task_channels, True)
    return overlapped(computing / target.cores, passes * weights / MEMORY_BYTES), config


def _even(total: int, most: int, multiple: int = 1) -> int:
    """The size of even pieces of `total`, at most `most` each, that come to a multiple of `multiple` pieces."""
    return -(-total // (-(-total // most // multiple) * multiple))
