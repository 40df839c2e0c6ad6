"""Operands scaled to whole numbers of 16 bits, whose products are summed exactly."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import ClassVar

import numpy as np

from tensmith import sym
from tensmith.dtypes import Array, float32, int16, int32
from tensmith.kernels.base import require
from tensmith.kernels.gemm.microkernels.base import Gemm
from tensmith.kernels.gemm.microkernels.integers import integer_step
from tensmith.kernels.gemm.microkernels.paired_integers import (
    PairedIntegerMicrokernel,
    PairedIntegerTile,
    column_products,
    paired_terms,
)
from tensmith.kernels.gemm.microkernels.rounding import ROUNDER, SixteenBitMicrokernel
from tensmith.kernels.gemm.tile import FLOAT_DOT, Tile, dot_step
from tensmith.kernels.gemm.tile_shapes import Step
from tensmith.loops import expr as e
from tensmith.loops.builder import Pointer, Register, loop, when
from tensmith.loops.expr import Expr
from tensmith.loops.vectors import across_lanes
from tensmith.sym import Dim
from tensmith.target import Dot, Target

# By Cauchy and Schwarz, a sum is at most the product of the two lengths. These leave room for the rounding of the
# longest block, and for the error of `_inverse_root`, below 2**31.
_ROW_LENGTH, _COLUMN_LENGTH, _LONGEST_BLOCK = 31400.0, 65000.0, 1 << 16
_FEWEST_SQUARES, _MOST_SQUARES, _RESCALE = 2.0**-80, 2.0**100, 2.0**70
_VECTOR_INSTRUCTIONS, _BLOCK_INSTRUCTIONS = 4, 32  # to convert a row: for each vector of it, and to measure each block


class Int16Microkernel(SixteenBitMicrokernel):
    """Each block of a row, and of a column, is scaled on its own to a length at which no sum can overflow.

    A column's scale is one more step after its block, and a row's scales follow the row. The scale of a block that
    holds a NaN or an infinity is NaN.
    """

    name = precision = "int16"
    sums_taps_apart, longest_block = True, 512
    block_steps = 4  # to convert and scale a block's sums
    most_amplification = 8

    largest_weight: ClassVar[int] = 32767
    trailer: ClassVar[int] = 1  # words for each block of a row or a column, of which the first is its scale

    def __init__(self, target: Target, dot: Dot, rows: int, vectors: int, depth: Dim, block: int, unroll: int) -> None:
        super().__init__(target, dot, rows, vectors, depth, block, unroll)
        require(sym.at_most(self.block, _LONGEST_BLOCK), f"a block of the sum is at most {_LONGEST_BLOCK} long")
        self.totals, self.segment = FLOAT_DOT, self.block + self.trailer * dot.depth

    @classmethod
    def step(cls, gemm: Gemm) -> Step:
        return integer_step(gemm.target, cls.dot_for(gemm))

    @classmethod
    def converting_cycles(cls, gemm: Gemm) -> float:
        vectors = sym.ceil_div(gemm.depth, gemm.target.lanes(float32))
        blocks = sym.ceil_div(gemm.depth, cls.longest_block)
        return (_VECTOR_INSTRUCTIONS * vectors + _BLOCK_INSTRUCTIONS * blocks) / gemm.target.costs.multipliers

    @property
    def row_size(self) -> Dim:
        return sym.round_up(self._written + 2 * self.trailer * self.blocks, 2 * self.lanes)

    @property
    def _written(self) -> Dim:
        last = (self.blocks - 1) * self.block
        return last + sym.round_up(self.length - last, 2 * self.lanes)

    def _row_scale(self, row: Pointer, block: Dim) -> Pointer:
        return (row + self._written + 2 * self.trailer * block).of(float32)

    def _words(self, weights: Array) -> Array:
        *outer, steps, width, pair = weights.shape
        words = np.empty((*outer, steps + self.trailer, width, pair), np.int16)
        for index in np.ndindex(*outer[:-2]):  # a panel at a time stays in cache
            words[index][..., :steps, :, :], scales = self._scaled(np.ascontiguousarray(weights[index]))
            words[index][..., steps, :, :] = scales[..., None].view(np.int16)
        return words

    def _convert(self, row: Pointer, into: Pointer) -> None:
        with loop(self.blocks) as block:
            start = block * self.block
            count = sym.minimum(self.length - start, self.block)
            factor = self._factor(row + start, count)
            for at, low, high in self._pairs(row + start, count):
                first, second = (e.bitcast(e.fma(x, factor, ROUNDER), int16) for x in (low, high))
                (into + start + at).store(e.shuffle(first, second, range(0, 4 * self.lanes, 2)))
            self._row_scale(into, block).store(1 / factor)

    def _squares(self, first: Pointer, count: Dim, factor: Expr | None = None) -> Expr:
        totals = [Register(e.const(0, float32, self.lanes)) for _ in range(2)]
        for _, *vectors in self._pairs(first, count):
            for total, vector in zip(totals, vectors, strict=True):
                x = vector if factor is None else vector * factor
                total.set(e.fma(x, x, total.get()))
        return across_lanes("add", totals[0].get() + totals[1].get())

    def _factor(self, first: Pointer, count: Dim) -> Expr:
        """What brings these elements to the length of a row."""
        squares = self._squares(first, count)
        factor = Register(_inverse_root(squares) * _ROW_LENGTH)
        with when(~e.in_range(squares, _FEWEST_SQUARES, _MOST_SQUARES)):  # the squares left the range of float32
            rescale = e.select(squares < 1, _RESCALE, 1 / _RESCALE)
            squares = e.maximum(self._squares(first, count, rescale), _FEWEST_SQUARES)
            factor.set(_inverse_root(squares) * _ROW_LENGTH * rescale + (squares - squares))
        return factor.get()

    @contextmanager
    def summing(self, tile: Tile, rows: Sequence[Pointer], block: Dim, weights: Pointer) -> Iterator[Tile]:
        scales = [(weights + self.block * self.width).of(float32) + n * self.lanes for n in range(len(tile.sums[0]))]
        yield (part := self._tile([self._row_scale(row, block) for row in rows], scales))
        columns = [first.load(self.lanes) for first in scales]
        for row, sums, totals in zip(rows, part.sums, tile.sums, strict=True):
            scale = self._row_scale(row, block).load()
            for column, whole, total in zip(columns, sums, totals, strict=True):
                total.set(e.fma(e.cast(whole.get(), float32) * column, scale, total.get()))

    def _tile(self, rows: Sequence[Pointer], columns: Sequence[Pointer]) -> Tile:
        """For one block, from the scales of its rows and of its vectors of columns."""
        return Tile(self.dot, self.lanes, len(rows), len(columns))

    def _scaled(self, blocks: Array) -> tuple[Array, Array]:
        """[..., steps, width, 2] -> the same in whole numbers, and the scale of each column."""
        with np.errstate(all="ignore"):
            largest = np.abs(blocks).max(-3, keepdims=True).max(-1, keepdims=True)
            unit = blocks / np.where(largest > 0, largest, 1)
            length = np.sqrt(np.square(unit).sum(-3, keepdims=True).sum(-1, keepdims=True, dtype=np.float64))
            factor = np.minimum(_COLUMN_LENGTH / length, self.largest_weight).astype(np.float32)
            scales = np.where(np.isfinite(largest), largest / factor, np.nan)
            return np.rint(unit * factor).astype(np.int16), np.ascontiguousarray(scales[..., 0, :, 0], np.float32)


class PairedInt16Microkernel(PairedIntegerMicrokernel, Int16Microkernel):
    """No element takes more than half the range, so that any two add up in 16 bits. Most blocks keep to that anyway.

    After a block's scale comes its product with itself.
    """

    name = "paired_int16"
    largest_weight, trailer = 16383, 2
    block_steps, converting_factor = 6, 1.6

    @property
    def _paired(self) -> int:
        return paired_terms(self.shortest_block, 2 * self.lanes)

    def _words(self, weights: Array) -> Array:
        words = super()._words(weights)
        words[..., -1, :, :] = column_products(words, self._paired // self.dot.depth)[..., None].view(np.int16)
        return words

    def _factor(self, first: Pointer, count: Dim) -> Expr:
        largest = Register(e.const(0, int32, self.lanes))  # as integers, sizes compare in one instruction
        for _, *vectors in self._pairs(first, count):
            largest.set(e.maximum(largest.get(), e.maximum(*(e.bitcast(abs(x), int32) for x in vectors))))
        most = self.largest_weight / e.bitcast(across_lanes("max", largest.get()), float32)
        return e.select(most < (factor := super()._factor(first, count)), most, factor)

    def _convert(self, row: Pointer, into: Pointer) -> None:
        super()._convert(row, into)
        with loop(self.blocks) as block:
            total, run = Register(e.const(0, int32, self.lanes)), 2 * self.lanes
            with loop(self._paired // run) as i:
                first = into + block * self.block + i * run
                total.set(dot_step(self.dot, total.get(), first.load(run), (first + self._paired).load(run)))
            self._row_scale(into, block).of(int32)[1] = across_lanes("add", total.get())

    def _tile(self, rows: Sequence[Pointer], columns: Sequence[Pointer]) -> Tile:
        of_rows = [row.of(int32)[1] for row in rows]
        of_columns = [(first + self.width).of(int32).load(self.lanes) for first in columns]
        return PairedIntegerTile(self.dot, of_rows, of_columns, self._paired, self.shortest_block)


def _inverse_root(x: Expr) -> Expr:
    """Within 3.5%, by halving and negating the exponent. A scale has to be safe, not exact."""
    return e.bitcast(0x5F3759DF - (e.bitcast(x, int32) >> 1), float32)
