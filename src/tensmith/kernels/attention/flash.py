"""Flash attention: a block of queries meets the keys a block at a time, with an online softmax, and no more is stored.

Lanes run along the keys in the first product and along the channels in the second. So masks are read and results
written as they lie, and only the keys are transposed, once for each head. Too few queries to repay that go to
`flash_decode`.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from tensmith import sym
from tensmith.codegen.subnormals import flushing_subnormals
from tensmith.compute.regions import Cut, Region, Span, Tiling, whole
from tensmith.compute.schedule import fill
from tensmith.compute.tensor import Tensor
from tensmith.compute.view import Layout, View
from tensmith.dtypes import float32, float64
from tensmith.graph import TensorType
from tensmith.kernels.attention.flash_decode import FEW_QUERIES, decoding
from tensmith.kernels.attention.softmax import base_of, in_scratch, larger, largest_of, matrix_of, weigh
from tensmith.kernels.base import Kernel, Launch, Operands, Problem, Scratch, Space, require
from tensmith.kernels.gemm.blocking import register_space
from tensmith.kernels.gemm.macrokernel import Left, Results, multiply
from tensmith.kernels.gemm.microkernels import Microkernel
from tensmith.kernels.gemm.packing import Right, staged
from tensmith.kernels.gemm.tile import FLOAT_DOT
from tensmith.kernels.gemm.tile_shapes import TALLEST_OPEN, best_tile
from tensmith.kernels.long_sums import MOST_CHAINS
from tensmith.kernels.output import Output
from tensmith.loops import expr as e
from tensmith.loops.builder import Pointer, loop
from tensmith.loops.expr import Expr
from tensmith.ops.fused_attention import Attention
from tensmith.sym import Dim, Shape

_TASK_QUERIES = Cut(48, 12)  # enough to repay bringing keys and values into L1, in whole tiles of most heights
_BLOCK_KEYS = 512


@dataclass(frozen=True)
class AttentionConfig:
    rows: int  # of the register tile for the scores
    vectors: int
    keys: int  # in a block
    unroll: int


def _tile(problem: Problem[Attention], columns: int) -> tuple[int, int]:
    """The register tile for a product of a task's queries with so many columns."""
    target, queries, granule = problem.target, problem.output.shape[-2], _TASK_QUERIES.granule
    vectors = sym.ceil_div(columns, target.lanes(float32))
    if isinstance(queries, int):
        return best_tile(target, min(max(queries, 1), 4 * granule), vectors, granule)
    return best_tile(target, 4 * granule, vectors, TALLEST_OPEN)


class AttentionKernel(Kernel[Attention, AttentionConfig]):
    name, runs, keys = "attention", Attention, ("cpu",)

    def __init__(self, problem: Problem[Attention], config: AttentionConfig) -> None:
        super().__init__(problem, config)
        require(config.keys > 0, "a block needs keys")
        depth = problem.inputs[0].shape[-1]
        self.scoring = Microkernel(self.target, FLOAT_DOT, config.rows, config.vectors, depth, 0, config.unroll)
        self.lanes = self.scoring.lanes

    def mixing(self, keys: Dim) -> Microkernel:
        """The product of the weights and the values."""
        tile = _tile(self.problem, self.problem.likely(self.problem.output.shape[-1]))
        return Microkernel(self.target, FLOAT_DOT, *tile, keys, 0, self.config.unroll)

    @classmethod
    def default(cls, problem: Problem[Attention]) -> AttentionConfig:
        """An open number of queries may turn out to be one, and then threads need several blocks of keys to divide."""
        queries, keys = problem.output.shape[-2], problem.inputs[1].shape[-1]
        block = _BLOCK_KEYS if isinstance(queries, int) else _BLOCK_KEYS // 2
        return AttentionConfig(*_tile(problem, min(max(keys, 1), block) if isinstance(keys, int) else block), block, 2)

    @classmethod
    def space(cls, problem: Problem[Attention]) -> Space:
        registers = register_space(problem.target, 14, 4, 0)
        keys = [64, 128, 256, 512, 1024]
        return {"rows": registers["rows"], "vectors": registers["vectors"], "keys": keys, "unroll": registers["unroll"]}

    def layout(self) -> Layout:
        """Heads lie side by side, as the product after it wants them."""
        rank = self.problem.output.rank
        return Layout((0, 2, 1, 3)) if rank == 4 else Layout.row_major(rank)

    def launches(self, operands: Operands) -> Iterator[Launch]:
        """Where the number of queries is open, the launches that do not suit it have no tasks."""
        shape = self.problem.output.shape
        many = sym.clamp(shape[-2] - FEW_QUERIES, 0, 1)
        tiling = Tiling((*[Cut(1)] * (len(shape) - 2), _TASK_QUERIES, Cut()), tuple(range(len(shape))))

        def body(task: Dim, scratch: Scratch) -> None:
            *batch, queries, _ = tiling.tile(whole(shape), task)
            _Head(self, operands, tuple(span.start for span in batch), queries, scratch).attend()

        if many != 0:
            yield Launch(tiling.count(whole(shape)) * many, body)
        if many != 1:
            yield from decoding(self.problem, operands, self.config.keys, 1 - many)


class _Head:
    """One task: some queries of one head.

    Each query has its largest score so far, and relative to that, its total weight and its weighted values. Those two
    are `wide`: float64 where the blocks of keys may be too many to add up in float32.
    """

    def __init__(
        self, kernel: AttentionKernel, operands: Operands, batch: Shape, queries: Span, scratch: Scratch
    ) -> None:
        self.kernel, self.operands, self.batch, self.queries, self.scratch = kernel, operands, batch, queries, scratch
        self.lanes, self.shape = kernel.lanes, kernel.problem.output.shape
        self.query, self.keys, self.values = (matrix_of(x, batch, self.shape) for x in operands.inputs[:3])
        self.key_count, self.channels = self.keys.shape[1], Span.whole(self.shape[-1])
        self.cut = Cut(kernel.config.keys, kernel.scoring.width)
        self.wide = float32 if sym.at_most(self.cut.count(Span.whole(self.key_count)), MOST_CHAINS) else float64
        rows = sym.round_up(queries.most, self.lanes)
        self.largest, self.base, self.shrink = (scratch.take(float32, rows) for _ in range(3))
        self.total = scratch.take(self.wide, rows)
        self.sums = in_scratch(scratch, self._region(self.channels), self.shape, self.lanes, self.wide)

    def attend(self) -> None:
        queries, keys, values = self._queries(), self._packed(self.kernel.scoring, self.keys), self._values()
        cut, all_keys = self.cut, Span.whole(self.key_count)
        with loop(cut.count(all_keys)) as number:
            block, first = cut.piece(all_keys, number), e.equal(number, 0)
            scores = self._score(queries, keys, block)
            with flushing_subnormals(self.kernel.target):  # such weights are negligible, and would slow the product
                self._weigh(scores, block, first)
            self._mix(scores, values, block, first)
        self._finish()

    def _region(self, columns: Span) -> Region:
        return (*(Span(i, 1, 1) for i in self.batch), self.queries, columns)

    def _row(self, view: View, row: Dim, column: Dim) -> Pointer:
        return view.at(*self.batch, self.queries.start + row, column)

    def _each_vector(self) -> Iterator[Dim]:
        """The start of each vector of queries. Lanes past the last query hold garbage, which nothing reads."""
        with loop(sym.ceil_div(self.queries.size, self.lanes)) as vector:
            yield vector * self.lanes

    def _queries(self) -> Left:
        view = View.behind(self.query)
        if not view or None in (view.stride(0), view.stride(1)):
            region = (self.queries, Span.whole(self.query.shape[1]))
            fill(self.query, view := in_scratch(self.scratch, region, self.query.shape, self.lanes), region, self.lanes)
        start, size = self.queries.start, self.queries.size
        return Left(lambda _, row: view.at(start + row, 0), size, view.stride(1) or 0, distant=True)

    def _values(self) -> Right:
        view = View.behind(self.values)
        if view and view.is_dense_along(1) and (step := view.stride(0)) is not None:
            return Right(lambda channel, *_: view.at(0, channel), step, masked=True)
        return self._packed(self.kernel.mixing(self.key_count), self.values)

    def _packed(self, micro: Microkernel, matrix: Tensor) -> Right:
        """Packs keys or values into scratch, once for all of this thread's tasks on the head."""
        one_tap = Tensor((1, *matrix.shape), float32, lambda index: matrix[index[1:]])
        return staged(micro, one_tap, Span.whole(matrix.shape[1]), self.scratch, *self.batch)

    def _score(self, queries: Left, keys: Right, block: Span) -> View:
        kernel, shape = self.kernel, (*self.shape[:-1], self.key_count)
        scores = in_scratch(self.scratch, self._region(block), shape, self.lanes)
        output = Output(TensorType(float32, shape), lambda x: kernel.op.adjusted(x, *self.operands.inputs), scores)
        first = self.queries.start
        results = Results.into(output, lambda _, row, key: (*self.batch, first + row, key), -1, self.scratch)
        multiply(kernel.scoring, queries, keys, block, results, self.scratch)
        return scores

    def _weigh(self, scores: View, block: Span, first: Expr) -> None:
        """Turns a block's scores into weights. Each step has a loop of its own, so that its rows overlap in time."""
        lanes, zero_nan = self.lanes, self.kernel.op.zero_nan
        with loop(self.queries.size) as row:
            self.base[row] = largest_of(self._row(scores, row, block.start), block.size, lanes)
        for at in self._each_vector():
            before = e.select(first, -math.inf, (self.largest + at).load(lanes))
            (self.largest + at).store(largest := larger(before, (self.base + at).load(lanes)))
            (self.base + at).store(base := base_of(largest))
            shrink = e.rough_exp(before - base)
            (self.shrink + at).store(larger(e.const(0, float32), shrink) if zero_nan else shrink)
            (self.total + at).store(e.select(first, 0, (self.total + at).load(lanes) * e.cast(shrink, self.wide)))
        with loop(self.queries.size) as row:
            total = weigh(self._row(scores, row, block.start), block.size, lanes, self.base[row], zero_nan)
            self.total[row] += e.cast(total, self.wide)

    def _mix(self, weights: View, values: Right, block: Span, first: Expr) -> None:
        def put(_: Dim, row: Dim, channel: Dim, value: Expr, __: Dim) -> None:
            place, value = self._row(self.sums, row, channel), e.cast(value, self.wide)
            shrink = e.cast(self.shrink[row], self.wide)
            place.store(e.select(first, value, e.fma(place.load(self.lanes), shrink, value)))

        left = Left(lambda _, row: self._row(weights, row, block.start), self.queries.size, 1)
        right = replace(values, at=lambda *index: values.at(*index) + block.start * values.step)
        multiply(self.kernel.mixing(block.size), left, right, self.channels, Results(put), self.scratch)

    def _finish(self) -> None:
        """Where all weights count as zero, so does the result, unless a value is not finite."""
        for at in self._each_vector():
            total = (self.total + at).load(self.lanes)
            (self.total + at).store(e.select(total > 0, 1 / total, 0) if self.kernel.op.zero_nan else 1 / total)
        by_query = Layout.row_major(1).view(self.total, (self.queries.most,))
        sums, scales = self.sums.tensor(), by_query.placed_at((self.queries.start,), self.shape[-2:-1]).tensor()
        no_keys = e.equal(self.key_count, 0)
        result = Tensor(self.shape, float32, lambda index: e.select(no_keys, 0, sums[index] * scales[index[-2]]))
        fill(self.operands.epilogue(result), self.operands.outputs[0], self._region(self.channels), self.lanes)
