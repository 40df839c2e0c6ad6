"""Growing a tensor inside a buffer that has room to spare."""

from collections.abc import Iterator
from dataclasses import dataclass

from tensmith.graph import Kind, Op, Requirement, TensorType
from tensmith.loops.expr import less_equal
from tensmith.ops.requirements import has_shape
from tensmith.ops.views import replaced
from tensmith.sym import Dim


@dataclass(frozen=True)
class Append(Op):
    """Writes rows into a graph's input, from `start` on along one axis. Its result is that input's own memory.

    So nothing else may read the input from `start` on.
    """

    kind = Kind.OPAQUE
    in_place = True
    axis: int
    start: Dim

    def infer(self, buffer: TensorType, rows: TensorType) -> TensorType:
        return buffer

    def requires(self, buffer: TensorType, rows: TensorType) -> Iterator[Requirement]:
        count = rows.shape[self.axis]
        yield from has_shape(rows, replaced(buffer.shape, self.axis, count), "the new rows")
        yield Requirement(less_equal(self.start + count, buffer.shape[self.axis]), "the new rows do not fit the buffer")
