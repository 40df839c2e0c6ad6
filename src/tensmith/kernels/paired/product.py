"""Winograd's inner product of 1968, which trades a multiplication for two additions:

    x0 * w0 + x1 * w1 = (x0 + w1) * (x1 + w0) - x0 * x1 - w0 * w1

The last two terms depend on one operand each, so they are summed once for a row and once for a column. Two thirds of a
sum's terms are paired and the rest are plain, which keeps two adders and two multipliers equally busy.

It rounds as well as the plain sum only if `x` and `w` are of a size, so both are scaled by powers of two. A tile takes
plain steps throughout where scaling cannot make them so.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import numpy as np

from tensmith.dtypes import Array, float32, int32
from tensmith.kernels.base import Operands, Scratch
from tensmith.kernels.contraction import FLOAT_DOT, Prefetching, RightRow, Tile
from tensmith.kernels.converting import ConvertingProduct
from tensmith.kernels.paired.balance import balance
from tensmith.kernels.product import Product, Right, scale_vector
from tensmith.loops import expr as e
from tensmith.loops.builder import Pointer, Register, index_from, loop, otherwise, when
from tensmith.loops.expr import Expr
from tensmith.loops.vectors import across_lanes, lane_mask, vector_steps
from tensmith.sym import Dim
from tensmith.target import Target

_FEWEST_SQUARES, _MOST_SQUARES = 2.0**-100, 2.0**100
_FRACTION_BITS, _BIAS = 23, 127


class PairedProduct(ConvertingProduct):
    """The tiles and blocks of `plain`. In each block, the first two of every three terms are a pair.

    The packed weights start with a factor for each element of a row, and then a 1 for each that ends a pair, or NaN if
    the weights must not be paired. Each block is followed by its columns' sums of `w0 * w1`, and their scales. A row is
    followed by the same two numbers, and its sum is NaN if it must not be paired.
    """

    def __init__(self, target: Target, plain: Product) -> None:
        assert isinstance(plain.depth, int) and isinstance(plain.blocks, int)
        block = -(-plain.depth // plain.blocks)  # all alike, with zeros at the end of the last
        super().__init__(target, FLOAT_DOT, plain.rows, plain.vectors, block * plain.blocks, 0, plain.unroll)
        self.block, self.blocks, self.segment, self._pairs = block, plain.blocks, block + 2, block // 3
        self._run = self.lanes * (2 if plain.depth > 4 * self.lanes else 1)  # one sum alone waits on its own latency
        self._length, self._written = plain.depth, -(-block * plain.blocks // self._run) * self._run

    @property
    def row_size(self) -> Dim:
        return self._written + self.lanes

    def pack(self, weights: Array) -> Array:
        taps, depth, columns = weights.shape[-3:]
        balanced, factors, scales, pairable = balance(weights.reshape(taps, depth, columns))
        plain = super().pack(balanced)[..., 0]
        panels, blocks, _, block, width = plain.shape
        packed = np.zeros(2 * self._written + plain.size // block * (block + 2), np.float32)
        rows, segments = packed[: 2 * self._written].reshape(2, -1), packed[2 * self._written :]
        segments = segments.reshape(panels, blocks, taps, block + 2, width)
        segments[..., :block, :] = plain
        segments[..., -1, :] = np.pad(scales, (0, -columns % width)).reshape(panels, 1, 1, width)
        rows[0, :depth] = factors
        rows[1, np.add.outer(np.arange(blocks) * block, np.arange(self._pairs) * 3 + 1)] = 1 if pairable else np.nan
        w0, w1 = (segments[..., first : 3 * self._pairs : 3, :] for first in (0, 1))
        segments[..., -2, :] = np.einsum("...kc,...kc->...c", w0, w1)
        return packed

    def packed(self, weights: Pointer, taps: int, streamed: bool) -> Right:
        return super().packed(weights + 2 * self._written, taps, streamed)

    def converter(self, operands: Operands, image: Dim, scratch: Scratch) -> Callable[[Pointer, Pointer], None]:
        factors = weights = operands.packed[1]
        if operands.scale:
            factors = scratch.take(float32, self._written)
            with scratch.unless_held(image):
                for start, active in vector_steps(self._length, self._run):
                    scale = scale_vector(operands.scale, image, start, self._run, active)
                    (factors + start).store((weights + start).load(self._run) * scale)
        return partial(self._convert, factors, weights + self._written)

    def _convert(self, factors: Pointer, ends: Pointer, row: Pointer, into: Pointer) -> None:
        """Scales a row by a power of two, so that its elements are about as large as the balanced weights."""
        mean, products, bits = self._measure(factors, ends, row)
        root_exponent = (e.bitcast(abs(mean), int32) >> (_FRACTION_BITS + 1)) - _BIAS // 2  # half of the mean's
        plain_weights = e.is_nan(ends[1])
        exponent = e.select(plain_weights, 0, root_exponent)
        factor, scale = (e.bitcast((_BIAS + n) << _FRACTION_BITS, float32) for n in (-exponent, exponent))
        for start, x in self._vectors(row):  # `x * factor` could overflow where the weights are zero or tiny
            (into + start).store(x * (factor * (factors + start).load(self._run)))
        for start in range(-(-self._length // self._run) * self._run, self._written, self._run):
            (into + start).store(e.const(0, float32, self._run))
        into[self._written], into[self._written + 1] = products * factor * factor, scale
        with when(~e.in_range(mean, _FEWEST_SQUARES, _MOST_SQUARES)):
            with when(e.any_lane(~e.equal(bits << 1, 0))):  # too large, too small or not finite, so it is not paired
                into[self._written] = np.nan
            with otherwise():  # all zeros, as padding is, and so are its results
                into[self._written + 1] = 0.0

    def _measure(self, factors: Pointer, ends: Pointer, row: Pointer) -> tuple[Expr, Expr, Expr]:
        """Of the row times the factors: half its mean square, its sum of `x0 * x1`, and each lane's bits or-ed."""
        squares, products, last, bits = (Register(e.const(0, dtype, self._run)) for dtype in (*[float32] * 3, int32))
        for start, x in self._vectors(row):
            x = x * (factors + start).load(self._run)
            partner = e.shuffle(last.get(), x, range(self._run - 1, 2 * self._run - 1))
            last.set(x)
            squares.set(e.fma(x, x, squares.get()))
            products.set(e.fma(x * partner, (ends + start).load(self._run), products.get()))
            bits.set(bits.get() | e.bitcast(x, int32))
        mean = across_lanes("add", squares.get()) * (0.5 / self._length)
        return mean, across_lanes("add", products.get()), bits.get()

    def _vectors(self, row: Pointer) -> Iterator[tuple[Dim, Expr]]:
        for start, active in vector_steps(self._length, self._run):
            yield start, (row + start).load(self._run, lane_mask(active, self._run))

    @contextmanager
    def summing(self, tile: Tile, rows: Sequence[Pointer], block: Dim, weights: Pointer) -> Iterator[Tile]:
        vectors, trailers = len(tile.sums[0]), [row + self._written for row in rows]
        columns = [weights + self.block * self.width + n * self.lanes for n in range(vectors)]
        yield (part := _PairedTile(self.lanes, trailers, columns, e.equal(block, 0)))
        scales = [(column + self.width).load(self.lanes) for column in columns]
        for trailer, sums, totals in zip(trailers, part.sums, tile.sums, strict=True):
            scale = trailer[1]
            for column, own, total in zip(scales, sums, totals, strict=True):
                total.set(e.fma(own.get() * column, scale, total.get()))


class _PairedTile(Tile):
    """`rows` point to each row's sum of `x0 * x1`, and `columns` to each column's sum of `w0 * w1`.

    A row's sum covers all blocks, so it is subtracted only in the `first`.
    """

    def __init__(self, lanes: int, rows: Sequence[Pointer], columns: Sequence[Pointer], first: Expr) -> None:
        super().__init__(FLOAT_DOT, lanes, len(rows), len(columns))
        self._rows, self._columns, self._first = rows, columns, first

    def accumulate(
        self,
        left: Sequence[Pointer],
        left_step: Dim,
        right: RightRow,
        depth: Dim,
        unroll: int,
        ahead: Prefetching | None = None,
        next_rows: Dim | None = None,
    ) -> None:
        pairs = depth // 3
        pairable = ~e.is_nan(sum((row.load() for row in self._rows[1:]), self._rows[0].load()))
        with when(pairable):
            with loop(pairs) as i:
                if ahead:
                    ahead(3 * i, 3)
                self._pair([row + 3 * i for row in left], right(3 * i), right(3 * i + 1))
                self._step(left, 1, right, 3 * i + 2, 1)
            self._correct()
        done = index_from(e.select(pairable, e.as_expr(3 * pairs), 0), 0, depth)
        self._run(left, 1, right, 1, ahead, done, depth - done)

    def _pair(self, left: Sequence[Pointer], firsts: Sequence[Expr], seconds: Sequence[Expr]) -> None:
        for row, sums in zip(left, self.sums, strict=True):
            x0, x1 = row[0], row[1]
            for w0, w1, total in zip(firsts, seconds, sums, strict=True):
                total.set(e.fma(x0 + w1, x1 + w0, total.get()))

    def _correct(self) -> None:
        columns = [column.load(self.lanes) for column in self._columns]
        for _, n, total in self:
            total.set(total.get() - columns[n])
        with when(self._first):
            for row, sums in zip(self._rows, self.sums, strict=True):
                products = row.load()
                for total in sums:
                    total.set(total.get() - products)
