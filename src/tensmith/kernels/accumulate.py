"""Running sums and products: one pass along the axis, over a strip of neighbouring lines at a time."""

from collections.abc import Iterator

from tensmith import sym
from tensmith.compute.lower import read
from tensmith.compute.regions import Cut, Span
from tensmith.compute.tensor import identity, unflatten
from tensmith.kernels.base import Launch, Operands, Scratch
from tensmith.kernels.rowwise import Rowwise, for_each_row
from tensmith.loops.builder import index_from, local, loop
from tensmith.loops.expr import apply, as_expr, splat
from tensmith.loops.vectors import lane_mask, vector_steps
from tensmith.ops.cumulative import Accumulate
from tensmith.sym import Dim

# Bytes of a row. Threads whose strips share a page slow each other down, as each prefetches the other's lines.
_STRIP = 8192
_OVERLAPPED = 4  # vectors of a row take about as long as one step that waits for the last


class AccumulateKernel(Rowwise[Accumulate]):
    name, runs = "accumulate", Accumulate

    def launches(self, operands: Operands) -> Iterator[Launch]:
        (x,), (output,), op = operands.inputs, operands.outputs, self.op
        outer, length, inner = x.shape
        lanes = 1 if inner == 1 else self.target.lanes(x.dtype)
        columns, cut = Span.whole(inner), Cut(width := self._strip(lanes), lanes)
        grid = (outer, cut.count(columns))

        def scan(number: Dim, scratch: Scratch) -> None:
            line, strip = (index_from(as_expr(i), 0, n - 1) for i, n in zip(unflatten(number, grid), grid, strict=True))
            span, totals = cut.piece(columns, strip), local(x.dtype, width // lanes, lanes)
            with loop(sym.ceil_div(span.size, lanes)) as vector:
                (totals + vector * lanes).store(splat(as_expr(identity(op.combine, x.dtype), x.dtype), lanes))
            with loop(length) as step:
                for start, active in vector_steps(span.size, lanes) if width > lanes else [(0, span.size)]:
                    index = (line, length - 1 - step if op.reverse else step, span.start + start)
                    before = (totals + start).load(lanes)
                    after = apply(op.combine, before, read(x, index, 2 if lanes > 1 else None, lanes, active))
                    (totals + start).store(after)
                    output.at(*index).store(before if op.exclusive else after, lane_mask(active, lanes))

        yield for_each_row(
            sym.product(grid), length * sym.maximum(sym.minimum(inner, width) // (lanes * _OVERLAPPED), 1), scan
        )

    def _strip(self, lanes: int) -> int:
        """How many neighbouring lines a task takes: a whole number of vectors."""
        output = self.problem.output
        if lanes == 1 or self.target.gpu:
            return lanes
        return -(-min(sym.interval(output.shape[2])[1], _STRIP // output.dtype.size) // lanes) * lanes
