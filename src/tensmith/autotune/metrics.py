"""Ways to tell how far one output is from the same in fp32."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import wraps
from numbers import Real
from statistics import fmean

import numpy as np

from tensmith.dtypes import Array
from tensmith.errors import InputError

Distance = Callable[[Array, Array], float]  # (got, expected)

_ROUNDING = 1e-4  # by which a user's metric may fall below 0, as 1 less a cosine does


def _of_finite_values(distance: Distance) -> Distance:
    """The shapes and what is not finite have to be the same in both. The rest is compared in float64."""

    @wraps(distance)
    def checked(got: Array, expected: Array) -> float:
        got, expected = got.astype(np.float64), expected.astype(np.float64)
        finite = np.isfinite(expected)
        if got.shape != expected.shape or not np.array_equal(got[~finite], expected[~finite], equal_nan=True):
            return math.inf
        if not np.isfinite(got[finite]).all():
            return math.inf
        return distance(np.where(finite, got, 0), np.where(finite, expected, 0))

    return checked


def _over(difference: float, size: float) -> float:
    return difference and (difference / size if size else math.inf)


@_of_finite_values
def relative_error(got: Array, expected: Array) -> float:
    """The largest difference over the largest value."""
    return _over(*(float(np.abs(x).max(initial=0)) for x in (got - expected, expected)))


@_of_finite_values
def l2_error(got: Array, expected: Array) -> float:
    return _over(*(math.sqrt(np.square(x).sum()) for x in (got - expected, expected)))


@_of_finite_values
def cosine_distance(got: Array, expected: Array) -> float:
    """1 less the cosine between vectors along the last axis, at the worst. Those of one number have no angle."""
    if not _has_vectors(expected):
        return l2_error(got, expected)
    lengths = [np.sqrt(np.square(x).sum(-1, keepdims=True)) for x in (got, expected)]
    first, second = (x / np.where(length > 0, length, 1) for x, length in zip((got, expected), lengths, strict=True))
    return float(np.square(first - second).sum(-1).max() / 2)


def changed_top1(got: Array, expected: Array) -> float:
    """The share of vectors along the last axis whose largest element is another. Integers are labels already."""
    if math.isinf(relative_error(got, expected)) and expected.dtype.kind not in "biu":
        return math.inf
    if expected.dtype.kind in "biu":
        return float(np.mean(got != expected)) if got.shape == expected.shape and got.size else l2_error(got, expected)
    return float(np.mean(got.argmax(-1) != expected.argmax(-1))) if _has_vectors(expected) else l2_error(got, expected)


def _has_vectors(x: Array) -> bool:
    return x.size > 0 and x.shape[-1:] > (1,)


@dataclass(frozen=True)
class Metric:
    name: str
    distance: Distance
    over_samples: Callable[[Sequence[float]], float] = max

    def of_outputs(self, got: Sequence[Array], expected: Sequence[Array]) -> float:
        """For the worst of them."""
        return max(map(self._checked, got, expected), default=0.0)

    def _checked(self, got: Array, expected: Array) -> float:
        error = self.distance(got, expected)
        if not isinstance(error, Real | np.bool_) or error < -_ROUNDING:
            raise InputError(f"the metric {self.name} must return a number from 0 up, not {error!r:.60}")
        return math.inf if math.isnan(error) else max(0.0, float(error))


L2 = Metric("l2", l2_error)
_METRICS = {
    metric.name: metric
    for metric in (
        Metric("max", relative_error),
        L2,
        Metric("cosine", cosine_distance),
        Metric("top1", changed_top1, fmean),
    )
}


def metric_for(metric: str | Distance) -> Metric:
    if callable(metric):
        return Metric(getattr(metric, "__name__", type(metric).__name__), metric)
    if not isinstance(metric, str) or metric not in _METRICS:
        raise InputError(f"there is no metric {metric!r}; it is one of {', '.join(_METRICS)}, or a function")
    return _METRICS[metric]
