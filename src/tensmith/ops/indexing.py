"""Operators that pick or join elements."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from tensmith.compute.tensor import Tensor, checked_lookup, guard
from tensmith.errors import ModelError
from tensmith.graph import Op, Requirement, TensorType, Value, apply
from tensmith.loops.expr import Expr, equal, less, truth
from tensmith.ops.views import narrow, normal_axis, replaced, reshape
from tensmith.sym import Dim, Shape


@dataclass(frozen=True)
class Concat(Op):
    axis: int

    def infer(self, *inputs: TensorType) -> TensorType:
        if len({(x.dtype, x.rank) for x in inputs}) > 1:
            raise ModelError(f"cannot join {', '.join(map(str, inputs))}")
        columns = zip(*(x.shape for x in inputs), strict=True)
        shape = tuple(next((n for n in column if isinstance(n, int)), column[0]) for column in columns)
        return TensorType(inputs[0].dtype, replaced(shape, self.axis, sum(x.shape[self.axis] for x in inputs)))

    def requires(self, *inputs: TensorType) -> Iterator[Requirement]:
        shape = self.infer(*inputs).shape
        for x in inputs:
            for axis, (size, wanted) in enumerate(zip(x.shape, shape, strict=True)):
                if axis != self.axis and size != wanted:
                    yield Requirement(equal(size, wanted), f"{x.shape} does not join into {shape} on axis {self.axis}")

    def element(self, index: Shape, *inputs: Tensor) -> Expr:
        if len(inputs) == 1:
            return inputs[0][index]
        front, back = inputs[: len(inputs) // 2], inputs[len(inputs) // 2 :]
        middle: Dim = sum(x.shape[self.axis] for x in front)
        first = partial(self.element, index, *front)
        second = partial(self.element, replaced(index, self.axis, index[self.axis] - middle), *back)
        in_front = less(index[self.axis], middle)
        if (known := truth(in_front)) is not None:
            return first() if known else second()
        return guard(in_front, first, guard(~in_front, second, 0))

    def simplify(self, *inputs: Value) -> Value | None:
        filled = [x for x in inputs if x.shape[self.axis] != 0] or [inputs[0]]
        return filled[0] if len(filled) == 1 else concat(filled, self.axis) if len(filled) < len(inputs) else None


@dataclass(frozen=True)
class Gather(Op):
    """NumPy's `take`."""

    axis: int

    def infer(self, x: TensorType, indices: TensorType) -> TensorType:
        if not indices.dtype.is_integer:
            raise ModelError(f"indices must be integers, not {indices.dtype}")
        return TensorType(x.dtype, replaced(x.shape, self.axis, *indices.shape))

    def element(self, index: Shape, x: Tensor, indices: Tensor) -> Expr:
        end = self.axis + len(indices.shape)
        picked = checked_lookup(indices[index[self.axis : end]], x.shape[self.axis])
        return x[(*index[: self.axis], picked, *index[end:])]

    def simplify(self, x: Value, indices: Value) -> Value | None:
        size = x.shape[self.axis]
        if indices.data is None or indices.data.size != 1:
            return None
        i = int(indices.data.item())
        if isinstance(size, int) and not -size <= i < size:
            return None
        return reshape(narrow(x, self.axis, i + size if i < 0 else i, 1), replaced(x.shape, self.axis, *indices.shape))


def concat(inputs: Sequence[Value], axis: int) -> Value:
    return apply(Concat(normal_axis(axis, inputs[0].rank)), *inputs)


def gather(x: Value, indices: Value, axis: int = 0) -> Value:
    return apply(Gather(normal_axis(axis, x.rank)), x, indices)
