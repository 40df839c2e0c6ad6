"""Running sums and products."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from tensmith import sym
from tensmith.dtypes import DType, float64
from tensmith.graph import Kind, Op, TensorType, Value, apply, constant
from tensmith.ops.elementwise import as_result, widen
from tensmith.ops.views import normal_axis, reshape


@dataclass(frozen=True)
class Accumulate(Op):
    """Along the middle of three axes. If `exclusive`, a result leaves out the element at its own place."""

    kind = Kind.OPAQUE
    combine: Literal["add", "mul"]
    exclusive: bool
    reverse: bool

    def infer(self, x: TensorType) -> TensorType:
        return x

    @staticmethod
    def total_type(dtype: DType) -> DType:
        """In float32, a long line drifts by percents, since a large total rounds every term the same way."""
        return float64 if dtype.is_float else dtype

    def simplify(self, x: Value) -> Value | None:
        """Position encodings count along a constant mask."""
        if x.data is None or self != Accumulate("add", exclusive=False, reverse=False):
            return None
        with np.errstate(all="ignore"):
            return constant(np.cumsum(x.data, axis=1, dtype=self.total_type(x.dtype).numpy), x.dtype)


def accumulate(
    combine: Literal["add", "mul"], x: Value, axis: int, exclusive: bool = False, reverse: bool = False
) -> Value:
    axis = normal_axis(axis, x.rank)
    lines = reshape(widen(x), (sym.product(x.shape[:axis]), x.shape[axis], sym.product(x.shape[axis + 1 :])))
    return as_result(reshape(apply(Accumulate(combine, exclusive, reverse), lines), x.shape), x.dtype)
