"""The determinant."""

from collections.abc import Iterator
from dataclasses import dataclass

from tensmith import sym
from tensmith.errors import ModelError
from tensmith.graph import Kind, Op, Requirement, TensorType, Value, apply
from tensmith.loops.expr import equal
from tensmith.ops.elementwise import as_result, widen
from tensmith.ops.views import reshape


@dataclass(frozen=True)
class Determinant(Op):
    """Of each matrix in [count, size, size]."""

    kind = Kind.OPAQUE

    def infer(self, x: TensorType) -> TensorType:
        return TensorType(x.dtype, x.shape[:1])

    def requires(self, x: TensorType) -> Iterator[Requirement]:
        yield Requirement(equal(x.shape[1], x.shape[2]), f"a matrix of shape {x.shape[1:]} has no determinant")


def determinant(x: Value) -> Value:
    if x.rank < 2 or not x.dtype.is_float:
        raise ModelError(f"a determinant takes matrices of floats, not {x.type}")
    matrices = reshape(widen(x), (sym.product(x.shape[:-2]), *x.shape[-2:]))
    return as_result(reshape(apply(Determinant(), matrices), x.shape[:-2]), x.dtype)
