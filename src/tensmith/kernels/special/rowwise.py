"""What the kernels share that run a serial algorithm on each of many independent rows."""

from collections.abc import Callable

from tensmith import sym
from tensmith.compute.regions import Cut, Span
from tensmith.compute.view import Layout
from tensmith.kernels.base import Kernel, Launch, NoKnobs, O, Scratch
from tensmith.loops.builder import loop
from tensmith.sym import Dim

_TASK_STEPS = 1 << 12  # dependent scalar steps, a few microseconds of them


class Rowwise(Kernel[O, NoKnobs]):
    def layout(self) -> Layout:
        return Layout.row_major(self.problem.output.rank)


def for_each_row(rows: Dim, steps: Dim, body: Callable[[Dim, Scratch], None]) -> Launch:
    """`steps` is roughly the work in one row."""
    span, cut = Span.whole(rows), Cut(sym.maximum(_TASK_STEPS // sym.maximum(steps, 1), 1))

    def task(number: Dim, scratch: Scratch) -> None:
        piece = cut.piece(span, number)
        with loop(piece.size, piece.start) as row:
            body(row, scratch)

    return Launch(cut.count(span), task)
