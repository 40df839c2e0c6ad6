"""Pointwise convolution to as many channels as fill an odd number of half vectors, such as 24 or 40 with 16 lanes.

A vector holds half as many channels, for two steps of the sum at once, so that no lane idles.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from tensmith.dtypes import float32, uint32, uint64
from tensmith.kernels.base import Problem
from tensmith.kernels.contraction import FLOAT_DOT, Tile
from tensmith.kernels.conv import ConvConfig, ConvKernel
from tensmith.kernels.product import Product
from tensmith.loops import expr as e
from tensmith.loops.builder import Pointer
from tensmith.ops.windows import Conv
from tensmith.sym import Dim
from tensmith.target import Dot, Target

_TWO_STEPS = Dot(float32, float32, float32, depth=2)
_MOST_HALVES = 5  # with more, the lanes that would idle are too few to matter
_SHORTEST = 32  # fewer terms or pixels do not repay adding up the two halves


class _HalvesProduct(Product):
    def __init__(self, target: Target, config: ConvConfig, depth: Dim) -> None:
        super().__init__(target, _TWO_STEPS, config.rows, config.vectors, depth, config.depth, config.unroll)
        self.lanes, self.width, self.totals = self.lanes // 2, self.width // 2, FLOAT_DOT

    @contextmanager
    def summing(self, tile: Tile, rows: Sequence[Pointer], block: Dim, weights: Pointer) -> Iterator[Tile]:
        yield (part := Tile(self.dot, 2 * self.lanes, len(rows), len(tile.sums[0])))
        for m, n, total in tile:
            both = part.sums[m][n].get()
            # As shuffles these would become x86's horizontal addition, which cannot reach half of the registers.
            both = both + e.bitcast(e.bitcast(both, uint64) >> 32, float32)
            total.set(e.bitcast(e.cast(e.bitcast(both, uint64), uint32), float32))


class HalvesKernel(ConvKernel):
    name = "conv_halves"

    def __init__(self, problem: Problem[Conv], config: ConvConfig) -> None:
        super().__init__(problem, config)
        self.product = _HalvesProduct(self.target, config, self.depth)

    @classmethod
    def accepts(cls, problem: Problem[Conv]) -> bool:
        plain = problem.op.window.taps == problem.op.groups == 1 and problem.constant[1]
        return problem.is_float32 and plain and super().accepts(problem)

    @classmethod
    def competes(cls, problem: Problem[Conv]) -> bool:
        pixels, columns, depth, lanes = cls._sizes(problem)
        halves = -(-columns // lanes)
        return halves % 2 == 1 and halves <= _MOST_HALVES and min(depth, pixels) >= _SHORTEST

    @classmethod
    def preference(cls, problem: Problem[Conv]) -> int:
        return 2 if cls.competes(problem) else -2

    @staticmethod
    def _sizes(problem: Problem[Conv]) -> tuple[int, int, int, int]:
        pixels, columns, depth, lanes = ConvKernel._sizes(problem)
        return pixels, columns, depth, lanes // 2
