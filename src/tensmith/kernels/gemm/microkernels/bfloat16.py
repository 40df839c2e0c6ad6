"""Operands rounded to bfloat16, and sums in float32."""

from tensmith.dtypes import Array, bfloat16, float32
from tensmith.kernels.gemm.microkernels.base import Gemm
from tensmith.kernels.gemm.microkernels.rounding import SixteenBitMicrokernel
from tensmith.loops import expr as e
from tensmith.loops.builder import Pointer
from tensmith.sym import ceil_div


class Bfloat16Microkernel(SixteenBitMicrokernel):
    name = precision = "bf16"
    longest_block = 2048
    most_amplification = 0  # it has no bits to spare

    @classmethod
    def converting_cycles(cls, gemm: Gemm) -> float:
        return ceil_div(gemm.depth, gemm.target.lanes(float32)) + 1

    def _convert(self, row: Pointer, into: Pointer) -> None:
        assert self.dot.conversion
        for start, low, high in self._pairs(row, self.length):
            (into + start).store(e.intrinsic(self.dot.conversion, bfloat16, 2 * self.lanes, high, low))

    def _words(self, weights: Array) -> Array:
        return weights.astype(bfloat16.numpy, order="C")
