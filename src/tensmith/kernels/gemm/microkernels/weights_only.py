"""Weights rounded to 8 or 4 bits and multiplied as floats, for rows so few that they only wait for the weights."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import ClassVar

import numpy as np

from tensmith.dtypes import Array, float32, int32
from tensmith.kernels.gemm.codes import Weights
from tensmith.kernels.gemm.microkernels.base import Gemm, Microkernel
from tensmith.kernels.gemm.tile import FLOAT_DOT, Tile
from tensmith.kernels.gemm.tile_shapes import Step
from tensmith.loops import expr as e
from tensmith.loops.builder import Pointer
from tensmith.loops.expr import Expr
from tensmith.ops.weight_only import PackedMatmul, pack
from tensmith.sym import Dim, nearest_power_of_two
from tensmith.target import Dot, Target

_BLOCK = 32  # weights of a column that share a scale
_MOST_ROWS = 4
_UNPACKING_OPERATIONS = 2  # for a vector of weights


class _WeightsOnlyMicrokernel(Microkernel):
    """It unpacks the codes in registers. Each block of a panel is followed by its scales."""

    bits: ClassVar[int]
    unpacks = sums_taps_apart = True
    block_steps, most_amplification = 2, 0

    def __init__(self, target: Target, dot: Dot, rows: int, vectors: int, depth: Dim, block: int, unroll: int) -> None:
        super().__init__(target, dot, rows, vectors, depth, _BLOCK, int32.bits // self.bits)  # a word in each round
        self._words = _BLOCK * self.bits // int32.bits
        self.segment = self._words + 1
        self._ahead = nearest_power_of_two(target.costs.memory_rate(2) * target.costs.memory_latency)

    @classmethod
    def accepts(cls, gemm: Gemm) -> bool:
        is_allowed = cls.precision in gemm.target.precisions and gemm.prepacked and gemm.one_matrix
        return is_allowed and gemm.depth % _BLOCK == 0

    @classmethod
    def may_be_default(cls, gemm: Gemm) -> bool:
        return False

    @classmethod
    def may_gain(cls, gemm: Gemm) -> bool:
        return gemm.rows <= _MOST_ROWS

    @classmethod
    def step(cls, gemm: Gemm) -> Step:
        work = 1 + _UNPACKING_OPERATIONS / max(gemm.rows, 1)
        return Step(right_rows=2, spare_registers=4, multiplications=work, streaming=float32.bits / cls.bits)

    @classmethod
    def operand_size(cls, gemm: Gemm) -> int:
        return 1

    @classmethod
    def accurate_block(cls, gemm: Gemm, block: int) -> int:
        return _BLOCK

    def pack(self, weights: Array) -> Array:
        """The weight of the largest size becomes the lowest code, since that has no counterpart to spare."""
        blocks, zero = super().pack(weights)[..., 0], 2 ** (self.bits - 1)
        with np.errstate(all="ignore"):
            lowest, highest = blocks.min(-2, keepdims=True), blocks.max(-2, keepdims=True)
            extreme = np.where(highest > -lowest, highest, lowest)
            scales = extreme / np.float32(-zero) + (extreme - extreme)  # NaN unless it is finite
            codes = np.rint(np.nan_to_num(blocks / scales) + zero).clip(0, 2 * zero - 1).astype(np.uint8)
        words = np.ascontiguousarray(pack(codes, -2, self.bits).swapaxes(-1, -2)).view(np.float32).swapaxes(-1, -2)
        return np.concatenate([words, scales], -2)

    def unpack(self, block: Pointer, k: Dim, n: int) -> Expr:
        op, words = PackedMatmul(self.bits, _BLOCK, rounds=False), block.of(int32)
        return Weights(op, self.lanes, self.width, self._ahead, words, block, None).centered(0, k, n)

    @contextmanager
    def summing(self, tile: Tile, rows: Sequence[Pointer], block: Dim, weights: Pointer) -> Iterator[Tile]:
        yield (part := Tile(FLOAT_DOT, self.lanes, len(rows), len(tile.sums[0])))
        for m, n, total in tile:
            scales = (weights + self._words * self.width + n * self.lanes).load(self.lanes)
            total.set(e.fma(part.sums[m][n].get(), scales, total.get()))


class Int8WeightsMicrokernel(_WeightsOnlyMicrokernel):
    name = precision = "int8_weights"
    bits = 8


class Int4WeightsMicrokernel(_WeightsOnlyMicrokernel):
    name = precision = "int4_weights"
    bits = 4
