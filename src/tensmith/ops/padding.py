"""Padding."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from tensmith import sym
from tensmith.compute.tensor import Tensor, guard
from tensmith.errors import ModelError
from tensmith.graph import Halves, Op, Requirement, TensorType, Value, apply
from tensmith.loops.expr import Expr, all_of, equal, in_range, less
from tensmith.ops.elementwise import Like, as_value
from tensmith.ops.views import narrow, not_negative, reshape
from tensmith.sym import Dim, Shape

PadMode = Literal["constant", "edge", "reflect", "wrap"]


@dataclass(frozen=True)
class Pad(Op):
    """Takes the tensor and, in constant mode, a scalar to pad with. Only that mode can have negative amounts."""

    halves = Halves.MOVED
    reads_once = True
    before: Shape
    after: Shape
    mode: PadMode

    def infer(self, x: TensorType, *fill: TensorType) -> TensorType:
        return TensorType(x.dtype, tuple(map(sum, zip(self.before, x.shape, self.after, strict=True))))

    def requires(self, x: TensorType, *fill: TensorType) -> Iterator[Requirement]:
        shape = self.infer(x).shape
        yield from not_negative(shape)
        for size, padded in zip(x.shape, shape, strict=True):
            if self.mode != "constant" and size != padded:
                yield Requirement(less(0, size) | equal(padded, 0), f"an empty axis has no {self.mode} padding")

    def element(self, index: Shape, x: Tensor, *fill: Tensor) -> Expr:
        position = [i - before for i, before in zip(index, self.before, strict=True)]
        if self.mode != "constant":
            return x[list(map(self._source, position, x.shape, self.before, self.after))]
        axes = zip(position, x.shape, self.before, self.after, strict=True)
        inside = all_of(in_range(i, 0, size) for i, size, *amounts in axes if amounts != [0, 0])
        return guard(inside, lambda: x[position], fill[0][()])

    def _source(self, i: Dim, size: Dim, before: Dim, after: Dim) -> Dim:
        if before == after == 0:
            return i
        if self.mode == "edge":
            return sym.clamp(i, 0, size - 1)
        if self.mode == "wrap":
            return i % size
        once = sym.at_most(before, size - 1) and sym.at_most(after, size - 1)
        i = sym.maximum(i, -i) if once else i % sym.maximum(2 * size - 2, 1)
        return sym.minimum(i, 2 * size - 2 - i)

    def simplify(self, x: Value, *fill: Value) -> Value | None:
        return x if all(amount == 0 for amount in self.before + self.after) else None


def pad(x: Value, before: Sequence[Dim], after: Sequence[Dim], mode: PadMode = "constant", fill: Like = 0) -> Value:
    """Pads each axis by these amounts. A negative amount crops, and what is cropped is not there to be mirrored."""
    if not len(before) == len(after) == x.rank:
        raise ModelError(f"padding of {before} and {after} does not fit shape {x.shape}")
    if mode == "constant":
        return apply(Pad(tuple(before), tuple(after), mode), x, reshape(as_value(fill, x.dtype), ()))
    for axis, size in enumerate(x.shape):
        front, back = (sym.maximum(-amounts[axis], 0) for amounts in (before, after))
        x = narrow(x, axis, front, size - front - back)
    before, after = (tuple(sym.maximum(amount, 0) for amount in amounts) for amounts in (before, after))
    return apply(Pad(before, after, mode), x)
