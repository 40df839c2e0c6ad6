"""A blocked matrix product over register tiles: for each panel of columns, each block of the sum, each tile of rows.

The sum runs over taps as well as depth, a tap being a fixed offset into the left operand. That is all that a
convolution adds to a matmul.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial

import numpy as np

from tensmith import sym
from tensmith.compute.lower import read
from tensmith.compute.regions import Cut, Span
from tensmith.compute.schedule import fill
from tensmith.compute.tensor import Tensor, flatten
from tensmith.compute.view import Layout, View
from tensmith.dtypes import Array
from tensmith.kernels.base import Scratch, require
from tensmith.kernels.contraction import Ahead, Prefetching, Tile, fits_registers, repeated
from tensmith.kernels.output import Output
from tensmith.kernels.words import in_words
from tensmith.loops.builder import Pointer, cases, local, loop, otherwise, when
from tensmith.loops.expr import Expr, equal, less, select
from tensmith.loops.vectors import lane_mask, vector_steps
from tensmith.sym import Dim, Shape
from tensmith.target import CACHE_LINE, Dot, Target

_INLINED_EPILOGUE = 8  # a longer one would spill the sums, and be copied into every tile shape
_BLOCK_GRANULE = 16


@dataclass(frozen=True)
class Left:
    """`lines` runs of `length` rows; a tile stays within a line. `taps` are (count, offset between them) by axis."""

    row: Callable[[Dim, Dim], Pointer]
    length: Dim
    step: Dim
    lines: Dim = 1
    most_rows: Dim | None = None  # in all its lines; needed if the sum is blocked
    taps: Sequence[tuple[int, Dim]] = ()
    distant: bool = False  # its rows may be in another core's cache, or in none


@dataclass(frozen=True)
class Right:
    """`at(first column of a panel, block, tap)` and, `step` further on each, that block's rows."""

    at: Callable[[Dim, Dim, Dim], Pointer]
    step: Dim
    streamed: bool = False  # the next block follows in memory, and may have to come from far away
    masked: bool = False  # nothing may be read past the last column
    unpack: Callable[[Pointer, Dim, int], Expr] | None = None  # in place of a load: (what `at` gave, row, vector)
    fetch: Callable[[Span, Dim], None] | None = None  # (a panel's columns, block) puts that block where `at` says
    source: View | None = None  # what `fetch` reads, if that can be prefetched


@dataclass(frozen=True)
class Results:
    """`put(line, row, column, vector, active lanes)`. `cost` is that of its epilogue."""

    put: Callable[[Dim, Dim, Dim, Expr, Dim], None]
    cost: int = 0
    prefetch: Callable[[Dim, Dim, Dim], None] | None = None  # what `put` will touch, by (line, row, column)

    @classmethod
    def into(cls, output: Output, index: Callable[[Dim, Dim, Dim], Shape], axis: int, scratch: Scratch) -> Results:
        """`index` finds a line, row and column in the output. Columns lie along its `axis`."""

        def put(line: Dim, row: Dim, column: Dim, value: Expr, active: Dim) -> None:
            output.put(index(line, row, column), axis, value, active)

        def prefetch(line: Dim, row: Dim, column: Dim) -> None:
            output.prefetch(index(line, row, column), axis, scratch)

        return cls(put, output.cost, prefetch if output.distant else None)


class Product:
    """`block` is the most of the depth that is summed in one go; 0 is all of it."""

    def __init__(self, target: Target, dot: Dot, rows: int, vectors: int, depth: Dim, block: int, unroll: int) -> None:
        require(fits_registers(target, rows, vectors), f"{rows} rows of {vectors} vectors do not fit in the registers")
        require(block >= 0 and 0 < unroll <= 16, "the block cannot be negative, and unrolling is from 1 to 16")
        self.dot, self.rows, self.vectors, self.depth, self.unroll = dot, rows, vectors, depth, unroll
        self.lanes = target.lanes(dot.total)
        self.width = vectors * self.lanes
        self.blocks: Dim = 1
        self.block = sym.round_up(depth, dot.depth)
        if block and isinstance(depth, int) and depth > block:
            self.block = sym.round_up(sym.ceil_div(depth, sym.ceil_div(depth, block)), _BLOCK_GRANULE)
            self.blocks = sym.ceil_div(depth, self.block)
        self.totals = dot  # of the tile that gathers the blocks and taps
        self.segment = self.block  # elements of a packed column for each block and tap

    @contextmanager
    def summing(self, tile: Tile, rows: Sequence[Pointer], block: Dim, weights: Pointer) -> Iterator[Tile]:
        """The tile in which to sum one block at one tap, so that it ends up in `tile`."""
        yield tile

    def pack(self, weights: Array) -> Array:
        """[..., taps, depth, columns] -> [..., panels, blocks, taps, steps, width, the values of one dot step]"""
        *batch, taps, depth, columns = weights.shape
        assert isinstance(self.block, int) and isinstance(self.blocks, int)
        spare = (self.blocks * self.block - depth, -columns % self.width)
        if any(spare):
            weights = np.pad(weights, [*[(0, 0)] * (len(batch) + 1), *((0, n) for n in spare)])
        steps, panels = self.block // self.dot.depth, -(-columns // self.width)
        split = weights.reshape(*batch, taps, self.blocks, steps, self.dot.depth, panels, self.width)
        return np.moveaxis(split, [-2, -5, -6, -4, -1, -3], range(-6, 0))

    def packed_size(self, taps: int, columns: Dim) -> Dim:
        return sym.round_up(columns, self.width) * self.blocks * taps * self.segment

    def packed(self, weights: Pointer, taps: int, streamed: bool) -> Right:
        def at(column: Dim, block: Dim, tap: Dim) -> Pointer:
            return weights + ((column // self.width * self.blocks + block) * taps + tap) * self.segment * self.width

        return Right(at, self.width, streamed)

    def scaled(self, weights: Pointer, scale: Tensor, image: Dim, columns: Span, scratch: Scratch) -> Right:
        """Packed weights of one tap, times `scale[image]` along the depth. A thread keeps them for its next task."""
        size = self.packed_size(1, self.width)
        copy, first = scratch.take(weights.dtype, self.packed_size(1, columns.most)), columns.start // self.width * size
        held = scratch.unless_held(image, columns.start)
        group = self.dot.depth
        with held, loop(sym.ceil_div(columns.size, self.width)) as panel:
            for k, active in vector_steps(self.depth, group):
                factor = repeated(scale_vector(scale, image, k, group, active), group * self.lanes)
                for column in range(0, self.width, self.lanes):
                    offset = panel * size + k * self.width + column * group
                    (copy + offset).store((weights + first + offset).load(group * self.lanes) * factor)
        return self.packed(copy + -first, 1, streamed=False)

    def staged(self, right: Tensor, columns: Span, scratch: Scratch, *key: Dim) -> Right:
        """Packs columns of [taps, depth, columns] at run time, unless this thread has them from its last task."""
        words = in_words(right, 1, self.dot.depth)
        taps, steps, _ = words.shape
        depth = steps * self.dot.depth
        size = taps * depth * self.width
        panels = scratch.take(right.dtype, sym.ceil_div(columns.most, self.width) * size)
        with scratch.unless_held(columns.start, *key), loop(sym.ceil_div(columns.size, self.width)) as p:
            span = Span(
                columns.start + p * self.width, sym.minimum(columns.size - p * self.width, self.width), self.width
            )
            self._pack_panel(words, panels + p * size, Span.whole(steps), span)

        def at(column: Dim, block: Dim, tap: Dim) -> Pointer:
            return (
                panels + (column - columns.start) // self.width * size + (tap * depth + block * self.block) * self.width
            )

        return Right(at, self.width)

    def fetched(self, right: Tensor, scratch: Scratch) -> Right:
        """Packs one block of [taps, depth, columns] just before it is used, so that it never leaves the cache."""
        words, most = in_words(right, 1, self.dot.depth), self.block // self.dot.depth
        panel = scratch.take(right.dtype, words.shape[0] * self.block * self.width)

        def fetch(columns: Span, block: Dim) -> None:
            steps = Span(block * most, sym.minimum(words.shape[1] - block * most, most), most)
            self._pack_panel(words, panel, steps, columns)

        view = View.behind(right)
        strides = {view.stride(1), view.stride(2)} if view else set()
        source = view if 1 in strides and None not in strides else None
        return Right(lambda _, __, tap: panel + tap * self.block * self.width, self.width, fetch=fetch, source=source)

    def _pack_panel(self, words: Tensor, panel: Pointer, steps: Span, columns: Span) -> None:
        taps = words.shape[0]
        view = Layout.row_major(3).view(panel.of(words.dtype), (taps, steps.most, self.width))
        placed = view.placed_at((0, steps.start, columns.start), words.shape)
        source = View.behind(words)
        # The columns of a transposed operand lie far apart, and the hardware follows only a few such streams.
        cut = Cut(self.lanes, self.lanes) if source and source.stride(1) == 1 else Cut()
        with loop(cut.count(columns)) as number:
            fill(words, placed, (Span.whole(taps), steps, cut.piece(columns, number)), self.lanes)

    def multiply(self, left: Left, right: Right, columns: Span, results: Results, scratch: Scratch) -> None:
        partial_sums = None
        if self.blocks != 1:
            assert left.most_rows is not None
            partial_sums = scratch.take(self.totals.total, left.most_rows * self.width)
        with loop(sym.ceil_div(columns.size, self.width)) as panel:
            count = sym.minimum(columns.size - panel * self.width, self.width)
            for width in cases(count, range(1, self.width + 1)) if sym.possible_values(count) else [count]:
                span = Span(columns.start + panel * self.width, width, self.width)
                _Panel(self, left, right, span, results, partial_sums).multiply()


@dataclass(frozen=True)
class _Panel:
    product: Product
    left: Left
    right: Right
    columns: Span
    results: Results
    partial_sums: Pointer | None

    @property
    def active(self) -> list[Dim]:
        """The lanes in use in each vector of a row."""
        lanes, size = self.product.lanes, self.columns.size
        vectors = -(-size // lanes) if isinstance(size, int) else self.product.vectors
        return [sym.clamp(size - n * lanes, 0, lanes) for n in range(vectors)]

    def multiply(self) -> None:
        product, left, cut = self.product, self.left, Cut(self.product.rows)
        line_span = Span.whole(left.length)
        tiles = cut.count(line_span)
        with loop(product.blocks) as block, loop(left.lines) as line, loop(tiles) as tile:
            if self.right.fetch:
                with when(equal(line * tiles + tile, 0)):
                    self.right.fetch(self.columns, block)
            rows = cut.piece(line_span, tile)
            heights = sym.possible_values(rows.size)
            inline = self.results.cost <= _INLINED_EPILOGUE and heights is not None and len(heights) <= 2
            if self.partial_sums:
                sums = self.partial_sums + (line * left.length + rows.start) * product.width
            else:
                sums = local(product.totals.total, product.rows * product.vectors, product.lanes)
            last = equal(block, product.blocks - 1)
            with when(last):
                self._prefetch_results(line, rows)
            for height in cases(rows.size, range(1, product.rows + 1)):
                registers = self._tile(block, line, rows.start, height, sums, (line * tiles + tile, left.lines * tiles))
                if inline:
                    with when(last):
                        for m, n, total in registers:
                            self._put(line, rows.start + m, n, total.get())
                with otherwise() if inline else ExitStack():
                    for m, n, total in registers:
                        (sums + m * product.width + n * product.lanes).store(total.get())
            if not inline:
                with when(last), loop(rows.size) as row:
                    values = [
                        (sums + row * product.width + n * product.lanes).load(product.lanes)
                        for n in range(len(self.active))
                    ]
                    for n, value in enumerate(values):
                        self._put(line, rows.start + row, n, value)

    def _prefetch_results(self, line: Dim, rows: Span) -> None:
        """They arrive while the tile is summed."""
        if self.results.prefetch:
            product = self.product
            with loop(rows.size, rows.start) as row:
                for column in range(0, len(self.active) * product.lanes, CACHE_LINE // product.totals.total.size):
                    self.results.prefetch(line, row, self.columns.start + column)

    def _put(self, line: Dim, row: Dim, vector: int, value: Expr) -> None:
        column = self.columns.start + vector * self.product.lanes
        with when(less(0, self.active[vector])):
            self.results.put(line, row, column, value, self.active[vector])

    def _tile(self, block: Dim, line: Dim, first: Dim, height: int, sums: Pointer, turn: tuple[Dim, Dim]) -> Tile:
        product, left = self.product, self.left
        tile = Tile(product.totals, product.lanes, height, len(self.active))
        rows = [left.row(line, first + m) for m in range(height)]
        next_rows = left.row(line, first + height).offset - rows[0].offset if left.distant else None
        rows = rows if _evenly_spaced(rows) else [Pointer(row.address, row.dtype) for row in rows]
        depth = sym.minimum(product.depth - block * product.block, product.block)
        for tap, offset in self._taps():
            start = self.right.at(self.columns.start, block, tap)
            at_tap = [row + offset for row in rows]
            in_block = [row + block * product.block * left.step for row in at_tap]
            ahead: Prefetching | None = self._ahead(block, tap, *turn) if self.right.streamed else None
            if self.right.source:
                ahead = partial(self._prefetch_source, self.right.source, block + 1, *turn)
            right = partial(self._right_row, start)
            with product.summing(tile, at_tap, block, start) as part:
                part.accumulate(in_block, left.step, right, depth, product.unroll, ahead, next_rows)
        with when(less(0, block)):  # each block sums from zero, which rounds less than one long chain of additions
            for m, n, total in tile:
                total.set(total.get() + (sums + m * product.width + n * product.lanes).load(product.lanes))
        return tile

    def _taps(self) -> Iterator[tuple[Dim, Dim]]:
        with ExitStack() as loops:
            index = [loops.enter_context(loop(count)) for count, _ in self.left.taps]
            offset = sum(i * step for i, (_, step) in zip(index, self.left.taps, strict=True))
            yield flatten(index, [count for count, _ in self.left.taps]), offset

    def _right_row(self, start: Pointer, k: Dim) -> list[Expr]:
        if self.right.unpack:
            return [self.right.unpack(start, k, n) for n in range(len(self.active))]
        lanes = self.product.lanes * self.product.dot.depth
        masks = [lane_mask(active, lanes) if self.right.masked else None for active in self.active]
        return [(start + k * self.right.step + n * lanes).load(lanes, mask) for n, mask in enumerate(masks)]

    def _ahead(self, block: Dim, tap: Dim, turn: Dim, turns: Dim) -> Ahead:
        """The tiles that use this block of weights share out the prefetching of the next."""
        product, taps = self.product, math.prod(count for count, _ in self.left.taps)
        following = self.right.at(self.columns.start, block + 1, 0)
        step = sym.ceil_div(product.width, turns)
        widest = max(sym.possible_values(step) or [product.width // 4])
        start = following + (turn * taps + tap) * product.block * step
        return Ahead(start, step, widest * start.dtype.size / CACHE_LINE)

    def _prefetch_source(self, source: View, block: Dim, turn: Dim, turns: Dim, k: Dim, steps: int) -> None:
        """Each tile asks for a strip of the next block, a cache line wide, or for several if tiles are few."""
        product, line = self.product, CACHE_LINE // source.dtype.size
        down, across = source.stride(1) or 0, source.stride(2) or 0
        column = self.columns.start + block // product.blocks * product.width
        corner = source.at(0, 0, 0) + block % product.blocks * product.block * down + column * across
        strips = -(-product.width // line) + (down != 1)  # a row that is not aligned ends in one more line
        each = -(-strips // max(1, min(sym.possible_values(turns) or [strips])))
        for strip in range(each):
            first = corner + (turn * each + strip) % strips * line * across
            for step in range(steps):
                within = (k + step) % line if down == 1 else 0
                (first + (k + step - within) * down + within * across).prefetch(2)


def scale_vector(scale: Tensor, image: Dim, first: Dim, lanes: int, active: Dim) -> Expr:
    """From `scale[image, first]` onwards, and zero past the end, where an infinity would make NaN of the padding."""
    factors, mask = read(scale, (image, first), 1, lanes, active), lane_mask(active, lanes)
    return factors if mask is None else select(mask, factors, 0)


def _evenly_spaced(rows: Sequence[Pointer]) -> bool:
    return all(isinstance(row.offset - rows[0].offset, int) for row in rows)
