"""Matrix products."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from tensmith.compute.tensor import Tensor, reduce
from tensmith.dtypes import Array, DType
from tensmith.errors import ModelError
from tensmith.graph import Kind, Op, Requirement, TensorType, Value, apply
from tensmith.limits import require_room_for_product
from tensmith.loops import expr as e
from tensmith.ops.broadcast import broadcast_index, broadcast_requirements, broadcast_shapes
from tensmith.ops.elementwise import as_result, widen
from tensmith.ops.views import squeeze, unsqueeze
from tensmith.sym import Dim, Shape


@dataclass(frozen=True)
class Matmul(Op):
    """[..., m, k] times [..., k, n], with the leading axes broadcast and the sum taken in `total`."""

    kind = Kind.HEAVY
    total: DType

    def infer(self, a: TensorType, b: TensorType) -> TensorType:
        return TensorType(self.total, (*broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1]))

    def requires(self, a: TensorType, b: TensorType) -> Iterator[Requirement]:
        yield Requirement(e.equal(a.shape[-1], b.shape[-2]), f"cannot multiply {a.shape} by {b.shape}")
        for x in (a, b):
            yield from broadcast_requirements(x.shape[:-2], self.infer(a, b).shape[:-2])

    def element(self, index: Shape, a: Tensor, b: Tensor) -> e.Expr:
        batch = broadcast_shapes(a.shape[:-2], b.shape[:-2])
        left, right = (broadcast_index(index[:-2], x.shape[:-2], batch) for x in (a, b))

        def term(k: Shape) -> e.Expr:
            return e.cast(a[(*left, index[-2], *k)], self.total) * e.cast(b[(*right, *k, index[-1])], self.total)

        return reduce("add", [b.shape[-2]], term)

    def fold(self, a: Array, b: Array) -> Array:
        with np.errstate(all="ignore"):
            a, b = a.astype(self.total.numpy), b.astype(self.total.numpy)
            batch = math.prod(np.broadcast_shapes(a.shape[:-2], b.shape[:-2]))
            require_room_for_product(batch * a.shape[-2] * b.shape[-1] * a.itemsize)
            return np.asarray(a @ b)

    def flops(self, a: TensorType, b: TensorType) -> Dim:
        return 2 * self.infer(a, b).size * b.shape[-2]


def matmul(a: Value, b: Value, total: DType | None = None) -> Value:
    """NumPy's matmul. With `total`, the operands may have narrower types than it, and the result has that type."""
    if 0 in (a.rank, b.rank) or (total is None and a.dtype != b.dtype):
        raise ModelError(f"cannot multiply {a.type} by {b.type}")
    if b.rank == 1:
        return squeeze(matmul(a, unsqueeze(b, [1]), total), [-1])
    if a.rank == 1:
        return squeeze(matmul(unsqueeze(a, [0]), b, total), [-2])
    if total is None:
        return as_result(apply(Matmul(a.dtype.arithmetic), widen(a), widen(b)), a.dtype)
    return apply(Matmul(total), a, b)
