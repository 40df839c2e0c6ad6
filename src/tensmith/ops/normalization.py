"""Normalisations over channels, groups and whole vectors."""

from collections.abc import Iterable

from tensmith import sym
from tensmith.graph import Value
from tensmith.ops.arithmetic import add, div, equal, mul, power, sqrt, where
from tensmith.ops.elementwise import as_result, cast, widen
from tensmith.ops.reductions import mean, norm, standardize
from tensmith.ops.views import reshape
from tensmith.ops.windows import Window, pool
from tensmith.sym import Dim


def scale_and_shift(x: Value, scale: Value, bias: Value | None) -> Value:
    """In the type of `x`, whatever the parameters are stored in."""
    y = mul(x, cast(scale, x.dtype))
    return add(y, cast(bias, x.dtype)) if bias else y


def rms_norm(x: Value, scale: Value, axes: Iterable[int] = (-1,), epsilon: float = 1e-5) -> Value:
    """The result has the type of `scale`."""
    wide = widen(x)
    factor = div(1.0, sqrt(add(mean(mul(wide, wide), axes), epsilon)))
    return as_result(scale_and_shift(mul(wide, factor), scale, None), scale.dtype)


def group_norm(x: Value, groups: Dim, scale: Value, bias: Value, epsilon: float = 1e-5) -> Value:
    """`scale` and `bias` have an element for each channel. With a group for each channel, this is instance norm."""
    batch, channels, *space = x.shape
    if groups == channels:
        normal = standardize(x, range(2, x.rank), epsilon)[0]
    else:
        grouped = reshape(x, (batch, groups, channels // groups, *space))
        normal = reshape(standardize(grouped, range(2, grouped.rank), epsilon)[0], x.shape)
    scale, bias = (reshape(parameter, (channels, *[1] * len(space))) for parameter in (scale, bias))
    return as_result(scale_and_shift(normal, scale, bias), x.dtype)


def unit_norm(x: Value, axis: int, p: float) -> Value:
    """Vectors of norm 1. Those of norm 0 stay as they are."""
    length = norm(widen(x), [axis], p)
    return as_result(div(widen(x), where(equal(length, 0), 1, length)), x.dtype)


def local_response_norm(x: Value, size: int, alpha: float, beta: float, bias: float) -> Value:
    wide = widen(x)
    squares = reshape(mul(wide, wide), (x.shape[0], 1, x.shape[1], sym.product(x.shape[2:])))
    across_channels = Window((size, 1), (1, 1), (1, 1), ((size - 1) // 2, 0), (size // 2, 0))
    energy = reshape(pool("add", squares, across_channels), x.shape)
    return as_result(div(wide, power(add(mul(energy, alpha / size), bias), beta)), x.dtype)
