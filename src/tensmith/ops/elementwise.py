"""Operators that work on each element alone, and the decorator that makes one from a scalar function."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import numpy as np

from tensmith.compute.tensor import Tensor
from tensmith.dtypes import DType, bool_, float32, int64, uint8
from tensmith.errors import ModelError
from tensmith.graph import Halves, Kind, Op, Requirement, TensorType, Value, apply, constant, sizes
from tensmith.loops import expr as e
from tensmith.loops.expr import Expr, Var
from tensmith.ops.broadcast import broadcast_index, broadcast_requirements, broadcast_shapes
from tensmith.sym import Shape, Sym

Like = Value | Sym | float


class Function:
    """A scalar function lifted to tensors. Operands broadcast, and keyword arguments are its attributes."""

    def __init__(self, scalar: Callable[..., Expr]) -> None:
        self.scalar, self.name, self.halves = scalar, scalar.__name__.strip("_"), Halves.COMPUTED
        self.__doc__ = scalar.__doc__

    def __call__(self, *operands: Like, **attributes: Hashable) -> Value:
        """A number or size takes the type of the last operand that is a tensor."""
        dtype = next((x.dtype for x in reversed(operands) if isinstance(x, Value)), None)
        op = Elementwise(self, tuple(sorted(attributes.items())))
        return apply(op, *(as_value(x, dtype) for x in operands))

    def made(self, value: Value) -> bool:
        """Whether `value` is the result of a call of this function."""
        return isinstance(value.op, Elementwise) and value.op.function is self

    def __reduce__(self) -> str:
        return self.scalar.__qualname__

    def __repr__(self) -> str:
        return self.name


def elementwise(scalar: Callable[..., Expr]) -> Function:
    """The type rule, kernel, epilogue form and constant folding all follow from the scalar function."""
    function = Function(scalar)
    function.__module__ = scalar.__module__
    return function


def selection(scalar: Callable[..., Expr]) -> Function:
    """As `elementwise`, for a function that gives one of its operands as it is."""
    function = elementwise(scalar)
    function.halves = Halves.MOVED
    return function


def as_value(x: Like, dtype: DType | None = None) -> Value:
    if isinstance(x, Value):
        return x
    if isinstance(x, Sym):
        return sizes([x], (), dtype or int64)
    return constant(x, dtype or (float32 if isinstance(x, float) else None))


def scalar_of(value: Value) -> Any:
    """The number that a one-element constant holds, or None."""
    return value.data.item() if value.data is not None and value.data.size == 1 else None


@dataclass(frozen=True)
class Elementwise(Op):
    kind = Kind.ELEMENTWISE
    function: Function
    settings: tuple[tuple[str, Hashable], ...] = ()

    @property
    def name(self) -> str:
        return self.function.name

    @property
    def halves(self) -> Halves:
        return self.function.halves

    def attributes(self) -> dict[str, Any]:
        return dict(self.settings)

    def infer(self, *inputs: TensorType) -> TensorType:
        dtype = _result_type(self, tuple(x.dtype for x in inputs))
        return TensorType(dtype, broadcast_shapes(*(x.shape for x in inputs)))

    def requires(self, *inputs: TensorType) -> Iterator[Requirement]:
        shape = broadcast_shapes(*(x.shape for x in inputs))
        for x in inputs:
            yield from broadcast_requirements(x.shape, shape)

    def element(self, index: Shape, *inputs: Tensor) -> Expr:
        shape = broadcast_shapes(*(x.shape for x in inputs))
        return self.function.scalar(*(x[broadcast_index(index, x.shape, shape)] for x in inputs), **self.attributes())


@lru_cache(1 << 10)
def _result_type(op: Elementwise, dtypes: tuple[DType, ...]) -> DType:
    try:
        result = op.function.scalar(*(Var(dtype.arithmetic, 1, "x") for dtype in dtypes), **op.attributes()).dtype
    except TypeError as error:
        raise ModelError(f"{op.name} cannot take {', '.join(map(str, dtypes))}: {error}") from None
    # Arithmetic on 16-bit floats is done in float32, and its result is stored as they were.
    return next((dtype for dtype in dtypes if dtype.arithmetic == result), result)


@dataclass(frozen=True)
class Cast(Op):
    """If `deferrable`, it only gives a result its 16-bit type, and readers may take the value before it instead."""

    kind = Kind.ELEMENTWISE
    dtype: DType
    deferrable: bool = field(default=False, repr=False)

    @property
    def halves(self) -> Halves:
        return Halves.STORED if self.dtype.is_half and not self.deferrable else Halves.COMPUTED

    def infer(self, x: TensorType) -> TensorType:
        return TensorType(self.dtype, x.shape)

    def element(self, index: Shape, x: Tensor) -> Expr:
        return x[index]  # every tensor converts its elements to its own type

    def simplify(self, x: Value) -> Value | None:
        if isinstance(x.op, Cast) and _holds_every(x.dtype, x.inputs[0].dtype):
            (source,) = x.inputs
            # Widening an operator's 16-bit result skips its rounding, so the cast back has that to do.
            rounds = self.halves == Halves.STORED and source.dtype == self.dtype and source.node is not None
            return None if rounds else apply(self, source)
        return x if x.dtype == self.dtype else None


def _holds_every(wide: DType, narrow: DType) -> bool:
    return bool(np.can_cast(narrow.numpy, wide.numpy)) and (wide.size > narrow.size or narrow.kind == "bool")


def cast(x: Value, dtype: DType) -> Value:
    return apply(Cast(dtype), x)


def as_result(x: Value, dtype: DType) -> Value:
    """The last step of a decomposition. Unlike `cast`, it need not round to 16 bits for the operators that follow."""
    return apply(Cast(dtype, deferrable=dtype.is_half), x)


@dataclass(frozen=True)
class Bitcast(Op):
    kind = Kind.ELEMENTWISE
    dtype: DType

    def infer(self, x: TensorType) -> TensorType:
        if x.dtype.size != self.dtype.size:
            raise ModelError(f"{x.dtype} and {self.dtype} do not have the same number of bits")
        return TensorType(self.dtype, x.shape)

    def element(self, index: Shape, x: Tensor) -> Expr:
        source, result = (uint8 if dtype == bool_ else dtype for dtype in (x.dtype, self.dtype))
        return e.bitcast(e.cast(x[index], source), result)


def bitcast(x: Value, dtype: DType) -> Value:
    return apply(Bitcast(dtype), x)


def widen(x: Value) -> Value:
    """`x` in its arithmetic type, for a decomposition whose steps must not each be rounded to 16 bits."""
    return cast(x, x.dtype.arithmetic)
