"""What the guards of fast algorithms share. They keep the bound that `compute.error_bound` states.

A plain sum keeps it by itself, if it is not too long. A fast algorithm also rounds values that are no terms of the
output, so a guard holds an estimate of that rounding against a lower bound on `sum(|x * w|)`, and sends what fails down
a plain path.

The lower bound takes only two statistics of `x`. For any floor `t`, with `shortfall` the length of `max(t - |w|, 0)`:

    sum(|x * w|) >= t * sum(|x|) - shortfall * sqrt(sum(x * x))

Dense data does best with a high floor and sparse data with a low one, so a guard tries a few.
"""

import numpy as np

from tensmith.dtypes import Array
from tensmith.loops.expr import Expr

_SAME = 2.0**-12  # weights that differ by less than this part round alike


def least_sum(floor: Expr, shortfall: Expr, mass: Expr, length: Expr) -> Expr:
    """`mass` is the sum of the sizes of the values, and `length` the root of the sum of their squares."""
    return floor * mass - shortfall * length


def may_count(weights: Array) -> bool:
    """Whether a column or a row of [taps, depth, columns] is mostly whole numbers, whose plain sums would be exact."""
    whole = np.rint(weights) == weights
    if not whole.any():
        return False
    used = weights != 0
    whole &= used
    return any((2 * whole.sum((0, axis), np.int32) > used.sum((0, axis), np.int32)).any() for axis in (1, 2))


def rounds_one_way(weights: Array, sizes: Array) -> Array:
    """Which columns of [taps, depth, columns] repeat a few weights, mostly of one sign, as an average does.

    On flat data they add equal terms, whose errors all fall the same way. A guard cannot take those as independent.
    """
    columns = np.abs(weights.sum(1)).sum(0) > sizes.sum((0, 1)) / 2
    ordered = np.sort(weights[..., columns], 1)
    repeated = np.diff(ordered, axis=1) < _SAME * np.abs(ordered[:, 1:])
    columns[columns] = 2 * repeated.sum((0, 1)) > np.count_nonzero(ordered, (0, 1))
    return columns  # type: ignore[no-any-return]
