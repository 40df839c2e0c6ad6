"""Scales a product's weights to one size, so that adding them to the other operand loses little."""

from typing import NamedTuple

import numpy as np

from tensmith.dtypes import Array

_SMALL = 2.0**-6  # of normally distributed weights, about 1% are that small
_MOST_SMALL, _MOST_SMALL_IN_A_COLUMN = 0.1, 0.5
_MOST_ZEROS = 3  # at one depth or in one column; weights that were trained in float16 have a few by chance
_LEAST, _MOST = 2.0**-100, 2.0**100


class Balanced(NamedTuple):
    """The original weights are exactly `weights * factors[:, None] * scales`."""

    weights: Array
    factors: Array
    scales: Array
    pairable: bool


def balance(weights: Array) -> Balanced:
    """[taps, depth, columns], with a mean size near 1 at each depth and in each column.

    Weights that must not be paired stay as they are. Besides those that are not finite, that is a table of whole
    numbers, whose plain sums may be exact, and weights that skip terms.

    Every other pair has its sign turned. Otherwise the products of positive neighbours would swell the running sum.
    """
    taps, depth, columns = weights.shape
    with np.errstate(all="ignore"):
        sizes = np.abs(weights, dtype=np.float32)
        unbalanced = sizes.mean((0, 1))
        if (unbalanced < _MOST).all() and any((row % 1).any() for tap in weights for row in tap):
            at_depths = np.einsum("tkc,c->k", sizes, _inverse(unbalanced)) / (taps * columns)
            in_columns = np.einsum("tkc,k->c", sizes, _inverse(at_depths)) / (taps * depth)
            factors = _power_of_two(at_depths) * np.resize(np.array([1, 1, -1, -1], np.float32), depth)
            balanced = weights * _inverse(scales := _power_of_two(in_columns))
            balanced *= _inverse(factors)[:, None]
            if not _skips_terms(np.abs(balanced, out=sizes), factors != 0, scales != 0):
                return Balanced(balanced, factors, scales, True)
    return Balanced(weights, np.ones(depth, np.float32), np.ones(columns, np.float32), False)


def _skips_terms(sizes: Array, used_depths: Array, used_columns: Array) -> bool:
    """Whether some columns leave out terms that others take, as a filter bank's or a head's with its own features do.

    A pair rounds as if each weight had the usual size, so a large input would spoil the columns that skip it.
    """
    terms = len(sizes) * np.count_nonzero(used_depths)
    small = terms - (sizes > _SMALL).sum((0, 1), np.int32)[used_columns]
    if small.sum() > _MOST_SMALL * terms * len(small) or (small > _MOST_SMALL_IN_A_COLUMN * terms).any():
        return True
    if sizes.min() > 0:
        return False
    zeros = (sizes == 0) & used_depths[:, None] & used_columns
    return any(zeros.sum((0, axis), np.int32).max() > _MOST_ZEROS for axis in (1, 2))


def _inverse(x: Array) -> Array:
    return np.sign(x) / np.maximum(abs(x), _LEAST)  # type: ignore[no-any-return]


def _power_of_two(x: Array) -> Array:
    """A power of two close to each size, or 0 for 0."""
    return np.where(x == 0, x, np.ldexp(np.float32(1), np.frexp(np.maximum(x, _LEAST) * 0.75)[1]))
