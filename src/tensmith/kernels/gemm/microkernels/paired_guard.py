"""Decides which rows the paired microkernel may pair, within the bound on each output's error.

Besides an output's own terms, its running sum holds the sums of `x0 * x1` and `w0 * w1` until they are subtracted, and
each step rounds those. The guard takes these errors as independent. Its lower bound on the terms assumes nothing.
"""

import numpy as np

from tensmith.compute.error_bound import ROUNDINGS
from tensmith.dtypes import Array, float32
from tensmith.kernels.gemm.balance import Balanced
from tensmith.kernels.guards import least_sum
from tensmith.loops import expr as e
from tensmith.loops.builder import Pointer
from tensmith.loops.expr import Expr

_FLOORS = (1 / 4, 1 / 16, 1 / 64)  # for balanced weights, whose mean size is 1
SIZE = len(_FLOORS) + 1  # of what `describe` gives
# A rounding errs by 0.42 * 2**-24 of its value, as a standard deviation. The guard allows five of those in the column
# whose sums swell most, and leaves a quarter of the bound to the rounding of the output's own terms.
_MARGIN = 5 * 0.42 / (0.75 * ROUNDINGS)
_AT_ONCE = 1 << 15  # weights, which then stay in cache


def describe(balanced: Balanced, running_squares: Array) -> list[float]:
    """What the guard needs of the weights: the largest shortfall at each floor, and the largest rounding.

    `running_squares` has, for each tap and column, the squares of `sum(w0 * w1)` added up over all steps. Each tap is
    summed apart, so each has to keep the bound.
    """
    taps, _, columns = balanced.weights.shape
    squares = np.zeros((len(_FLOORS), taps, columns), np.float32)
    read = np.flatnonzero(balanced.factors)
    for some in np.array_split(read, 1 + len(read) * taps * columns // _AT_ONCE):
        sizes = np.abs(balanced.weights[:, some])
        for floor, total in zip(_FLOORS, squares, strict=True):
            short = floor - np.minimum(sizes, floor, out=sizes)
            total += np.einsum("tkc,tkc->tc", short, short)
    shortfalls = np.sqrt(squares[:, balanced.scales != 0].max(1, initial=0))
    return [*shortfalls, np.sqrt(running_squares.max())]


def is_accurate(described: Pointer, mass: Expr, length: Expr, swelling: Expr) -> Expr:
    """For a scaled row. `swelling` is the root of the squares of its `sum(x0 * x1)`, added up over all steps."""
    floors = e.const((*_FLOORS, 0.0), float32)  # the last lane, which holds no shortfall, never passes
    least = least_sum(floors, described.load(SIZE), mass, length)
    return e.any_lane(least > (described[SIZE - 1] + swelling) * _MARGIN)
