"""Matrix products, batched or not, with a constant or a run-time right operand."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from tensmith import sym
from tensmith.compute.regions import Cut, Region, Span, Tiling, each_index
from tensmith.compute.schedule import fill
from tensmith.compute.tensor import Tensor, flatten
from tensmith.compute.view import Layout, View
from tensmith.dtypes import Array
from tensmith.kernels.base import Operands, Problem, Scratch, Space, require, spaced_rows
from tensmith.kernels.gemm.blocking import Split, dot_for, register_space, shares, split_product
from tensmith.kernels.gemm.kernel import GemmKernel, Kind
from tensmith.kernels.gemm.macrokernel import Left, Results, multiply
from tensmith.kernels.gemm.microkernels import Gemm, Microkernel
from tensmith.kernels.gemm.packing import Right, fetched, prepacked, staged
from tensmith.kernels.gemm.tile_shapes import TALLEST_OPEN, best_tile
from tensmith.kernels.output import Output
from tensmith.ops.broadcast import broadcast_index
from tensmith.ops.products import Matmul
from tensmith.sym import Shape

_REPAY_PACKING = 512  # rows
_FEW_ROWS = 6  # they do not repay packing the right operand, and half as many do not repay turning it
_SHALLOW, _LONG_ROW = 16, 512


@dataclass(frozen=True)
class MatmulConfig:
    rows: int  # of the register tile
    vectors: int
    depth: int  # of a block of the sum; 0 is all of it
    unroll: int
    prefetch: bool  # the next block of constant weights; a run-time operand is packed instead
    task_rows: int
    task_columns: int
    by_rows: bool  # what the threads divide
    microkernel: str = Microkernel.name


class MatmulKernel(GemmKernel[Matmul, MatmulConfig]):
    name, runs = "matmul", Matmul

    def __init__(self, problem: Problem[Matmul], config: MatmulConfig) -> None:
        super().__init__(problem, config)
        require(config.task_rows > 0 and config.task_columns > 0, "a task needs rows and columns")
        self._set_microkernel(problem.inputs[1].shape[-2], config.depth)

    @classmethod
    def accepts(cls, problem: Problem[Matmul]) -> bool:
        return problem.inputs[1].shape[-2] != 0

    @classmethod
    def preference(cls, problem: Problem[Matmul]) -> int:
        """With almost no columns the lanes are better spent on the sum, as the generic kernel spends them.

        That also reads run-time integers where they lie, and one row does not repay interleaving them.
        """
        rows, columns = problem.output.shape[-2:]
        interleaves_once = rows == 1 and not problem.constant[1] and dot_for(problem).depth > 1
        return -1 if interleaves_once or (isinstance(columns, int) and columns <= 2) else 1

    @classmethod
    def gemm(cls, problem: Problem[Matmul]) -> Gemm:
        (*batch, rows, columns), weights = problem.output.shape, problem.inputs[1]
        return Gemm(
            problem.target,
            dot_for(problem),
            problem.likely(rows),
            problem.likely(columns),
            problem.likely(weights.shape[-2]),
            batch=problem.likely(sym.product(batch)),
            prepacked=problem.is_float32 and problem.constant[1],
            one_matrix=weights.rank == 2,
        )

    @staticmethod
    def _stays_packed(problem: Problem[Matmul], columns: int) -> bool:
        """Whether a thread keeps so many columns of a run-time operand, or each block of rows packs them again."""
        right = problem.inputs[1]
        return columns * problem.likely(right.shape[-2]) * right.dtype.size <= problem.target.l2 // 3

    @classmethod
    def default_for(cls, problem: Problem[Matmul], kind: Kind) -> MatmulConfig:
        target, gemm = problem.target, cls.gemm(problem)
        rows, columns, depth, lanes = gemm.rows, gemm.columns, gemm.depth, kind.lanes_for(target, kind.dot_for(gemm))
        in_a_row, step = sym.ceil_div(columns, lanes), kind.step(gemm)
        if isinstance(problem.output.shape[-2], int):
            height, vectors = best_tile(target, rows, in_a_row, step=step)
        else:
            rows = max(rows, 16 * TALLEST_OPEN)
            height, vectors = best_tile(target, 60 * TALLEST_OPEN, in_a_row, TALLEST_OPEN, step)
        tile, size = (height, vectors * lanes), kind.operand_size(gemm)
        split = split_product(target, rows, columns, depth, 1, tile, size, kind.row_blocking)
        if gemm.batch >= 2 * target.cores:
            split = Split(max(split.rows, min(rows, 128)), max(split.columns, min(columns, 256)), False)
        elif not problem.constant[1] and (split.columns < columns or not cls._stays_packed(problem, columns)):
            split = replace(split, rows=max(split.rows, min(_REPAY_PACKING, sym.ceil_div(rows, target.cores))))
        elif depth <= _SHALLOW and split.columns >= _LONG_ROW:  # storing is the cost, and is quickest row after row
            split = replace(split, rows=height)
        block, unroll = kind.default_block(gemm, vectors), kind.default_unroll or 2
        prefetch = problem.constant[1] or rows > _FEW_ROWS
        by_rows = split.by_rows or kind.converts_rows  # tasks that share converted rows then follow one another
        return MatmulConfig(height, vectors, block, unroll, prefetch, split.rows, split.columns, by_rows, kind.name)

    @classmethod
    def relative_cycles(cls, problem: Problem[Matmul], kind: Kind) -> float:
        config = cls.default_for(problem, kind)
        return kind.relative_cycles(cls.gemm(problem), (config.rows, config.vectors), config.task_rows)

    @classmethod
    def space(cls, problem: Problem[Matmul]) -> Space:
        gemm, default, lanes = cls.gemm(problem), cls.default(problem), problem.target.lanes(problem.output.dtype)
        rows, vectors = max(gemm.rows, default.rows), sym.ceil_div(gemm.columns, lanes)
        return register_space(problem.target, rows, vectors, gemm.depth) | {
            "task_rows": shares(gemm.rows, 1, [default.task_rows]),
            "task_columns": shares(gemm.columns, lanes, [default.task_columns]),
            "by_rows": [False, True],
        }

    def layout(self) -> Layout:
        return Layout.row_major(self.problem.output.rank)

    def packing(self) -> Mapping[int, Callable[[Array], Array]]:
        return {1: lambda weights: self.micro.pack(weights[..., None, :, :])} if self.problem.constant[1] else {}

    def tiling(self) -> Tiling:
        batch = self.problem.output.rank - 2
        cuts = (*[Cut(1)] * batch, Cut(self.config.task_rows), Cut(self.config.task_columns, self.micro.width))
        return Tiling(cuts, (*range(batch), *((batch, batch + 1) if self.config.by_rows else (batch + 1, batch))))

    def _batch_index(self, index: Shape, operand: int) -> Shape:
        return broadcast_index(index, self.problem.inputs[operand].shape[:-2], self.problem.output.shape[:-2])

    def needs(self, region: Region) -> Region:
        *batches, rows, _ = region
        first = self._batch_index(tuple(span.start for span in batches), 0)
        last = self._batch_index(tuple(span.stop - 1 for span in batches), 0)
        spans = zip(first, last, batches[len(batches) - len(first) :], strict=True)
        depth = Span.whole(self.problem.inputs[0].shape[-1])
        return (*(Span(a, b - a + 1, 1 if a == b else span.most) for a, b, span in spans), rows, depth)

    def reads(self, source: View) -> bool:
        one_at_a_time = self.micro.dot.depth == 1 and not self.micro.converts_rows
        return source.is_dense_along(-1) or (one_at_a_time and source.stride(-1) is not None)

    def staging_layout(self, source: View | None, shape: Shape) -> Layout:
        return spaced_rows(Layout.row_major(len(shape)), shape, self.problem.inputs[0].dtype)

    def compute(self, region: Region, source: View, operands: Operands, output: Output, scratch: Scratch) -> None:
        *batches, rows, columns = region
        if self._sums_along_lanes(operands):
            result = self.op.tensor(self.problem.output, source.tensor(), operands.inputs[1])
            fill(output.epilogue(result), output.view, region, self.micro.lanes)
            return
        if self.micro.converts_rows:
            needed = self.needs(region)
            source = self._converted(needed, source, len(needed) - 1, [1] * len(needed), operands, scratch)
        with each_index(batches) as batch:
            at = self._batch_index(batch, 0)
            step = source.stride(-1) or 0
            left = Left(
                lambda _, row: source.at(*at, rows.start + row, 0),
                rows.size,
                step,
                most_rows=rows.most,
                distant=not scratch.holds(source.base),
            )
            results = Results.into(output, lambda _, row, column: (*batch, rows.start + row, column), -1, scratch)
            right = self._right(operands, self._batch_index(batch, 1), columns, scratch)
            multiply(self.micro, left, right, columns, results, scratch)

    def _sums_along_lanes(self, operands: Operands) -> bool:
        """For very few rows, long sums over a transposed operand are best taken as the generic schedule would."""
        gemm, in_place = self.gemm(self.problem), not self.problem.constant[1] and not self.config.prefetch
        few = in_place and gemm.rows <= _FEW_ROWS // 2 and gemm.depth >= 4 * self.micro.lanes
        view = View.behind(operands.inputs[1]) if few else None
        return view is not None and view.is_dense_along(-2) and not view.is_dense_along(-1)

    def _right(self, operands: Operands, batch: Shape, columns: Span, scratch: Scratch) -> Right:
        micro, tensor = self.micro, operands.inputs[1]
        if self.problem.constant[1]:
            start = flatten(batch, tensor.shape[:-2]) * micro.packed_size(1, tensor.shape[-1])
            return prepacked(micro, operands.packed[1] + start, 1, self.config.prefetch)
        view = View.behind(tensor) if micro.dot.depth == 1 else None
        if view and view.is_dense_along(-1) and (step := view.stride(-2)) is not None and not self.config.prefetch:
            return Right(lambda column, block, _: view.at(*batch, block * micro.block, column), step, masked=True)
        matrix = Tensor((1, *tensor.shape[-2:]), tensor.dtype, lambda index: tensor[(*batch, *index[1:])])
        has_next = self.gemm(self.problem).rows > self.config.task_rows
        if has_next and self._stays_packed(self.problem, self.problem.likely(columns.most)):
            return staged(micro, matrix, columns, scratch, *batch)
        return fetched(micro, matrix, scratch)
