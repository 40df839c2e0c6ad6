"""Operators that pick or join elements."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from tensmith.compute.tensor import Tensor, checked_lookup, guard
from tensmith.errors import ModelError
from tensmith.graph import Halves, Op, Requirement, TensorType, Value, apply
from tensmith.loops.expr import Expr, equal, less, less_equal, truth
from tensmith.ops.views import narrow, normal_axis, replaced, reshape
from tensmith.sym import Dim, Shape


@dataclass(frozen=True)
class Concat(Op):
    halves = Halves.MOVED
    reads_once = True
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

    halves = Halves.MOVED
    axis: int

    def infer(self, x: TensorType, indices: TensorType) -> TensorType:
        _check_indices(indices)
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


@dataclass(frozen=True)
class GatherElements(Op):
    """NumPy's `take_along_axis`, without its broadcasting: the result has the shape of the indices."""

    halves = Halves.MOVED
    axis: int

    def infer(self, x: TensorType, indices: TensorType) -> TensorType:
        _check_indices(indices)
        if x.rank != indices.rank:
            raise ModelError(f"indices of shape {indices.shape} do not have the rank of the data, {x.shape}")
        return TensorType(x.dtype, indices.shape)

    def requires(self, x: TensorType, indices: TensorType) -> Iterator[Requirement]:
        for axis, (count, size) in enumerate(zip(indices.shape, x.shape, strict=True)):
            if axis != self.axis:
                yield Requirement(less_equal(count, size), f"indices {indices.shape} are larger than data {x.shape}")

    def element(self, index: Shape, x: Tensor, indices: Tensor) -> Expr:
        return x[replaced(index, self.axis, checked_lookup(indices[index], x.shape[self.axis]))]


@dataclass(frozen=True)
class GatherNd(Op):
    """The last axis of the indices holds positions on `depth` axes, after `batch` axes that both inputs share."""

    halves = Halves.MOVED
    batch: int
    depth: int

    def infer(self, x: TensorType, indices: TensorType) -> TensorType:
        _check_indices(indices)
        if not 0 <= self.batch < indices.rank or self.batch + self.depth > x.rank:
            raise ModelError(f"indices {indices.shape} with {self.batch} batch axes do not fit data {x.shape}")
        return TensorType(x.dtype, indices.shape[:-1] + x.shape[self.batch + self.depth :])

    def requires(self, x: TensorType, indices: TensorType) -> Iterator[Requirement]:
        for count, size in zip(indices.shape[: self.batch], x.shape, strict=False):
            yield Requirement(equal(count, size), f"indices {indices.shape} and data {x.shape} differ in their batch")

    def element(self, index: Shape, x: Tensor, indices: Tensor) -> Expr:
        outer, inner = index[: len(indices.shape) - 1], index[len(indices.shape) - 1 :]
        picked = [checked_lookup(indices[(*outer, k)], x.shape[self.batch + k]) for k in range(self.depth)]
        return x[(*outer[: self.batch], *picked, *inner)]


def _check_indices(indices: TensorType) -> None:
    if not indices.dtype.is_integer:
        raise ModelError(f"indices must be integers, not {indices.dtype}")


def concat(inputs: Sequence[Value], axis: int) -> Value:
    return apply(Concat(normal_axis(axis, inputs[0].rank)), *inputs)


def gather(x: Value, indices: Value, axis: int = 0) -> Value:
    return apply(Gather(normal_axis(axis, x.rank)), x, indices)


def gather_elements(x: Value, indices: Value, axis: int = 0) -> Value:
    return apply(GatherElements(normal_axis(axis, x.rank)), x, indices)


def gather_nd(x: Value, indices: Value, batch: int = 0) -> Value:
    if not indices.shape or not isinstance(depth := indices.shape[-1], int):
        raise ModelError(f"the last axis of indices {indices.shape} must have a fixed size")
    return apply(GatherNd(batch, depth), x, indices)
