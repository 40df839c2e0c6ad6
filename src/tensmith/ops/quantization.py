"""Linear quantisation. Scales and zero points are given ready to broadcast."""

from tensmith.dtypes import DType, float32, int32, uint8
from tensmith.graph import Value
from tensmith.ops.activations import clip
from tensmith.ops.arithmetic import add, div, equal, maximum, minimum, mul, neg, round_, sub, where
from tensmith.ops.elementwise import cast, widen
from tensmith.ops.reductions import reduce


def saturate(steps: Value, zero: Value | None, dtype: DType) -> Value:
    """The integer nearest to `steps` above the zero point, or the nearest that the type holds."""
    level = round_(widen(steps))
    level = add(level, cast(zero, level.dtype)) if zero else level
    return cast(clip(level, dtype.lowest, dtype.highest), dtype)


def quantize(x: Value, scale: Value, zero: Value | None, dtype: DType) -> Value:
    """The division is done in the type of `scale`."""
    return saturate(div(cast(x, scale.dtype), scale), zero, dtype)


def centre(x: Value, zero: Value | None) -> Value:
    """The steps above the zero point, as int32."""
    return sub(cast(x, int32), cast(zero, int32)) if zero else cast(x, int32)


def dequantize(x: Value, scale: Value, zero: Value | None, dtype: DType) -> Value:
    return cast(mul(cast(centre(x, zero), float32), cast(scale, float32)), dtype)


def dynamic_quantize(x: Value) -> tuple[Value, Value, Value]:
    """(x as uint8, scale, zero point), for the range of `x` stretched to hold 0."""
    low = minimum(reduce("min", x, range(x.rank), keepdims=False), 0)
    high = maximum(reduce("max", x, range(x.rank), keepdims=False), 0)
    span = sub(high, low)
    scale = where(equal(span, 0), 1, div(span, uint8.highest))
    zero = quantize(neg(low), scale, None, uint8)
    return quantize(x, scale, zero, uint8), scale, zero
