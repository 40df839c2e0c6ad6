"""Scales a product's weights to one size, so that adding them to the other operand loses little."""

from typing import NamedTuple

import numpy as np

from tensmith.dtypes import Array

_SMALL, _MOST_SMALL = 2.0**-6, 0.1  # of normally distributed weights, about 1% are that small
_LEAST, _MOST = 2.0**-100, 2.0**100


class Balanced(NamedTuple):
    """The original weights are exactly `weights * factors[:, None] * scales`."""

    weights: Array
    factors: Array
    scales: Array
    pairable: bool


def balance(weights: Array) -> Balanced:
    """[taps, depth, columns], with a mean size near 1 at each depth and in each column.

    A pair rounds as if each weight had the usual size. That would spoil a sum that skips large terms, as a filter bank
    or a selection does, so weights of which many are small stay as they are, like those that are not finite.

    Every other pair has its sign turned. Otherwise the products of positive neighbours would swell the running sum.
    """
    taps, depth, columns = weights.shape
    with np.errstate(all="ignore"):
        sizes = np.abs(weights, dtype=np.float32)
        unbalanced = sizes.mean((0, 1))
        if (unbalanced < _MOST).all():
            at_depths = np.einsum("tkc,c->k", sizes, _inverse(unbalanced)) / (taps * columns)
            in_columns = np.einsum("tkc,k->c", sizes, _inverse(at_depths)) / (taps * depth)
            factors = _power_of_two(at_depths) * np.resize(np.array([1, 1, -1, -1], np.float32), depth)
            balanced = weights * _inverse(scales := _power_of_two(in_columns))
            balanced *= _inverse(factors)[:, None]
            in_use = taps * np.count_nonzero(factors) * np.count_nonzero(scales)
            if np.count_nonzero(np.abs(balanced, out=sizes) > _SMALL) >= (1 - _MOST_SMALL) * in_use:
                return Balanced(balanced, factors, scales, True)
    return Balanced(weights, np.ones(depth, np.float32), np.ones(columns, np.float32), False)


def _inverse(x: Array) -> Array:
    return np.sign(x) / np.maximum(abs(x), _LEAST)  # type: ignore[no-any-return]


def _power_of_two(x: Array) -> Array:
    """One that is close, or 0."""
    return np.where(x == 0, x, np.ldexp(np.float32(1), np.frexp(np.maximum(x, _LEAST) * 0.75)[1]))
