"""Scatter: copy the tensor, then apply the updates in order. Threads divide the columns, so none meets another's."""

from collections.abc import Iterator

from tensmith import sym
from tensmith.compute.lower import read
from tensmith.dtypes import float32
from tensmith.kernels.base import Launch, Operands, Scratch
from tensmith.kernels.generic import TASK_WORK, computing
from tensmith.kernels.special.rowwise import Rowwise, for_each_row
from tensmith.loops.builder import index_from, loop
from tensmith.loops.expr import apply
from tensmith.loops.vectors import lane_mask, vector_steps
from tensmith.ops.scattering import Scatter
from tensmith.sym import Dim
from tensmith.target import CACHE_LINE

_STRIP = 256  # columns


class ScatterKernel(Rowwise[Scatter]):
    name, runs = "scatter", Scatter

    def launches(self, operands: Operands) -> Iterator[Launch]:
        (x, rows, updates), (output,) = operands.inputs, operands.outputs
        count, width = updates.shape
        lanes = 1 if width == 1 else self.target.lanes(float32)

        def update_strip(strip: Dim, scratch: Scratch) -> None:
            with loop(count) as number:
                row = index_from(read(rows, [number]), 0, x.shape[0] - 1)
                for start, active in vector_steps(sym.minimum(width - strip * _STRIP, _STRIP), lanes):
                    column, mask = strip * _STRIP + start, lane_mask(active, lanes)
                    place, value = (
                        output.at(row, column),
                        read(updates, [number, column], 1 if lanes > 1 else None, lanes, active),
                    )
                    place.store(
                        apply(self.op.combine, place.load(lanes, mask), value) if self.op.combine else value, mask
                    )

        yield computing(x, output, self.target, sym.LARGEST if self._stays_on_one_core() else TASK_WORK)
        yield for_each_row(sym.ceil_div(width, _STRIP), count * _STRIP // lanes, update_strip)

    def _stays_on_one_core(self) -> bool:
        """Whether one task updates most lines of a small tensor. It would have to fetch those that others copied."""
        x, _, updates = self.problem.inputs
        (count, width), size = map(self.problem.likely, updates.shape), self.problem.likely(x.size) * x.dtype.size
        return not self.target.gpu and width <= _STRIP and size <= min(self.target.l2, count * CACHE_LINE)
