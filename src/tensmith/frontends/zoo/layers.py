"""The layers that own weights."""

from typing import cast

from tensmith import ops
from tensmith.frontends.zoo.weights import Weights
from tensmith.graph import Value


def channels(x: Value) -> int:
    return cast(int, x.shape[1])


def conv_norm(
    weights: Weights, x: Value, width: int, size: int, stride: int = 1, groups: int = 1, gain: float = 1.0
) -> Value:
    filters = weights.filters(width, channels(x) // groups, size)
    y = ops.conv(x, filters, None, ops.Window.square(size, stride, size // 2), groups)
    return ops.batch_norm(y, *weights.affine(width, gain), *weights.statistics(width))


def dense(weights: Weights, x: Value, width: int) -> Value:
    matrix, bias = weights.dense(cast(int, x.shape[-1]), width)
    return ops.add(ops.matmul(x, matrix), bias)
