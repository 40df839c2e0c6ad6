"""Running sums and products: one pass along the axis, over a vector of neighbouring lines at a time."""

from collections.abc import Iterator

from tensmith import sym
from tensmith.compute.lower import read
from tensmith.compute.tensor import identity, unflatten
from tensmith.kernels.base import Launch, Operands, Scratch
from tensmith.kernels.rowwise import Rowwise, for_each_row
from tensmith.loops.builder import Register, index_from, loop
from tensmith.loops.expr import apply, as_expr, splat
from tensmith.loops.vectors import lane_mask
from tensmith.ops.cumulative import Accumulate
from tensmith.sym import Dim

_VECTORS = 4  # side by side, where lines are many: each step jumps a whole row, which the prefetcher does not follow


class AccumulateKernel(Rowwise[Accumulate]):
    name, runs = "accumulate", Accumulate

    def launches(self, operands: Operands) -> Iterator[Launch]:
        (x,), (output,), op = operands.inputs, operands.outputs, self.op
        outer, length, inner = x.shape
        lanes = 1 if inner == 1 else self.target.lanes(x.dtype)
        lanes *= _VECTORS if self.problem.likely(inner) >= 4 * _VECTORS * lanes else 1
        grid = (outer, sym.ceil_div(inner, lanes))

        def scan(number: Dim, scratch: Scratch) -> None:
            line, strip = (index_from(as_expr(i), 0, n - 1) for i, n in zip(unflatten(number, grid), grid, strict=True))
            active = sym.minimum(inner - strip * lanes, lanes)
            total = Register(splat(as_expr(identity(op.combine, x.dtype), x.dtype), lanes))
            with loop(length) as step:
                index = (line, length - 1 - step if op.reverse else step, strip * lanes)
                before = total.get()
                after = apply(op.combine, before, read(x, index, 2 if lanes > 1 else None, lanes, active))
                total.set(after)
                output.at(*index).store(before if op.exclusive else after, lane_mask(active, lanes))

        yield for_each_row(sym.product(grid), length, scan)
