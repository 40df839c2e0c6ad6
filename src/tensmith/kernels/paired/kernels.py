"""Matmul and direct convolution on the paired product, and where they pay."""

import math
from dataclasses import replace
from typing import Any

from tensmith import sym
from tensmith.dtypes import float32
from tensmith.kernels.base import C, O, Problem
from tensmith.kernels.blocking import FP32
from tensmith.kernels.contraction import best_tile, step_cycles
from tensmith.kernels.conv import ConvConfig, ConvKernel
from tensmith.kernels.converting import ConvertsRows
from tensmith.kernels.matmul import MatmulConfig, MatmulKernel
from tensmith.kernels.paired.product import PairedProduct
from tensmith.kernels.winograd import WinogradKernel
from tensmith.kernels.winograd import config as winograd
from tensmith.ops.products import Matmul
from tensmith.ops.windows import Conv

_SHORTEST, _LONGEST_BLOCK = 16, 512  # terms of the sum
_FEWEST_ROWS = 12  # with fewer, either product only waits for its weights
_SCALING_STEPS = 5  # what scaling a block's results costs, in steps of the sum
_VECTOR_CYCLES, _ROW_CYCLES = 6, 32  # to convert a row: for each vector of it, and once
_PAYS_BELOW = 0.93  # of the next best kernel's cycles


class _Paired(ConvertsRows[O, C]):
    def __init__(self, problem: Problem[O], config: C) -> None:
        super().__init__(problem, config)
        self.product = PairedProduct(self.target, self.product)

    @classmethod
    def accepts(cls, problem: Problem[O]) -> bool:
        return problem.is_float32 and problem.constant[1] and super().accepts(problem)

    @classmethod
    def share(cls, problem: Problem[O]) -> float:
        """Its estimated cycles over the next best kernel's, on a processor with separate adders."""
        raise NotImplementedError

    @classmethod
    def preference(cls, problem: Problem[O]) -> int:
        return 2 if problem.target.has_adders and cls.share(problem) < _PAYS_BELOW else -2

    @classmethod
    def competes(cls, problem: Problem[O]) -> bool:
        """The tuner tries it on other processors too, since they may have such adders without being known to."""
        return problem.target.has_fma and cls.share(problem) < (1 if problem.target.has_adders else _PAYS_BELOW)

    @classmethod
    def default(cls, problem: Problem[O]) -> C:
        """Each tap is summed on its own, so only L2 shortens the blocks of a window."""
        config: Any = super().default(problem)
        taps = problem.op.window.taps if isinstance(problem.op, Conv) else 1
        in_cache = problem.target.l2 // 3 // (taps * config.vectors * problem.target.vector_bytes)
        return replace(config, depth=max(_SHORTEST, min(in_cache, _LONGEST_BLOCK)), unroll=1)  # type: ignore[no-any-return]


class PairedMatmul(_Paired[Matmul, MatmulConfig], MatmulKernel):
    name, paired = "matmul_paired", True

    @classmethod
    def accepts(cls, problem: Problem[Matmul]) -> bool:
        weights = problem.inputs[1]
        return super().accepts(problem) and weights.rank == 2 and sym.at_most(_SHORTEST, weights.shape[0])

    @classmethod
    def share(cls, problem: Problem[Matmul]) -> float:
        rows, columns, depth, _ = cls._sizes(problem)
        config, batch = cls.default(problem), problem.likely(sym.product(problem.output.shape[:-2]))
        parts = batch * -(-rows // config.task_rows)
        return _share(problem, (config.rows, config.vectors), rows, columns, depth, parts)


class PairedConv(_Paired[Conv, ConvConfig], ConvKernel):
    name, paired = "conv_paired", True

    @classmethod
    def accepts(cls, problem: Problem[Conv]) -> bool:
        weights = problem.inputs[1]
        return super().accepts(problem) and problem.op.groups == 1 and sym.at_most(_SHORTEST, weights.shape[1])

    @classmethod
    def share(cls, problem: Problem[Conv]) -> float:
        (pixels, columns, depth, _), config, window = cls._sizes(problem), cls.default(problem), problem.op.window
        reuse = window.taps / math.prod(map(min, window.size, window.strides))
        parts = -(-pixels // config.task_pixels)
        share = _share(problem, (config.rows, config.vectors), pixels, columns, depth, parts, reuse)
        if WinogradKernel.accepts(problem):
            share *= max(1, _PAYS_BELOW * winograd.plain_cycles(problem, FP32) / winograd.fastest(problem, FP32)[0])
        return share

    def takes_scale(self) -> bool:
        """The scale costs nothing here, since it joins the factors that every row is multiplied by anyway."""
        return self._can_take_scale()


def _share(
    problem: Problem[Any], tile: tuple[int, int], rows: int, columns: int, depth: int, parts: int, reuse: float = 1
) -> float:
    """The paired product's cycles over the plain one's.

    Threads that share one of the `parts` of the rows each convert it.
    """
    if rows < _FEWEST_ROWS:
        return math.inf
    target, lanes = problem.target, problem.target.lanes(float32)
    vectors, steps = -(-columns // lanes), depth + _SCALING_STEPS * -(-depth // _LONGEST_BLOCK)
    converting = rows * -(-target.cores // parts) * (_VECTOR_CYCLES * depth / lanes + _ROW_CYCLES) / reuse
    plain = depth * step_cycles(target, rows, vectors, best_tile(target, rows, vectors))
    return (steps * step_cycles(target, rows, vectors, tile, paired=True) + converting) / plain
