"""The parts of index expressions that read a tensor between its elements."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Literal

from tensmith.dtypes import DType, float32, float64, int64
from tensmith.loops import expr as e
from tensmith.loops.expr import Expr
from tensmith.sym import Dim, Shape

Filter = Literal["nearest", "linear", "cubic"]
RADIUS = {"linear": 1, "cubic": 2}
USUAL_CUBIC = -0.75


@dataclass(frozen=True)
class Tap:
    """One element along one axis. It counts as zero unless it is `inside`, but its index is valid either way."""

    index: Dim
    weight: Expr | None = None
    inside: Expr = e.TRUE


def blend(
    read: Callable[[Shape], Expr], axes: Sequence[Sequence[Tap]], combine: str = "add", chosen: Shape = ()
) -> Expr:
    """The weighted elements at every combination of taps, combined."""
    if not axes:
        return read(chosen)

    def term(tap: Tap) -> Expr:
        value = blend(read, axes[1:], combine, (*chosen, tap.index))
        return e.select(tap.inside, value if tap.weight is None else value * tap.weight, 0)

    return reduce(partial(e.apply, combine), map(term, axes[0]))


def filter_weight(distance: Expr, filter: Filter, cubic: float = USUAL_CUBIC) -> Expr:
    """A tent, or Keys' cubic whose slope at distance 1 is `cubic`."""
    d = abs(distance)
    if filter == "linear":
        return e.maximum(1 - d, 0)
    near = ((cubic + 2) * d - (cubic + 3)) * d * d + 1
    return e.select(d >= 2, 0, e.select(d > 1, cubic * (d - 1) * (d - 2) * (d - 2), near))


def clamped(position: Expr, size: Expr) -> Expr:
    """A whole number held in a float as an int64 from 0 to size - 1. NaN gives 0."""
    bounded = e.select(position > 0, e.minimum(position, 2.0**62), 0)
    return e.minimum(e.cast(bounded, int64), e.cast(size, int64) - 1)


def blending_type(dtype: DType) -> DType:
    """A floating-point type that holds the values of `dtype`."""
    return dtype.arithmetic if dtype.is_float else float32 if dtype.size < 4 else float64
