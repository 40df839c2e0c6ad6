"""Decides which rows the paired microkernel may pair, within the bound on each output's error.

Besides an output's own terms, its running sum holds the sums of `x0 * x1` and `w0 * w1` until they are subtracted, and
each step rounds those. The guard takes these errors as independent. Its lower bound on the terms assumes nothing.
"""

import math

import numpy as np

from tensmith.compute.error_bound import ROUNDINGS
from tensmith.dtypes import Array, float32
from tensmith.kernels.guards import least_sum
from tensmith.loops import expr as e
from tensmith.loops.builder import Pointer
from tensmith.loops.expr import Expr

_FLOORS = (1 / 4, 1 / 16, 1 / 64)  # for balanced weights, whose mean size is 1
# Beside a few huge values, a sum loses small terms of one sign whole, and those errors are not independent. So only a
# row with more large values than this gets the highest floor, even where no weight is below it.
_FEWEST_LARGE = 9
SIZE = len(_FLOORS) + 1  # of what `describe` gives
# A rounding errs by 0.42 * 2**-24 of its value, as a standard deviation. The guard allows four of those in the column
# whose sums swell most, and leaves a quarter of the bound to the rounding of the output's own terms.
_MARGIN = 4 * 0.42 / (0.75 * ROUNDINGS)


def describe(panels: Array, blocks: Array, terms: Array, running_squares: float) -> list[float]:
    """What the guard needs of the weights: the largest shortfall at each floor, and the largest rounding.

    `panels` is [panel, block, tap, term, column], and each block ends in its scales. `blocks` and `terms` list the
    terms that some column reads. `running_squares` is the most that a column's squares of `sum(w0 * w1)` come to over
    all steps. Each tap is summed apart, so each has to keep the bound.
    """
    largest = np.array([_FEWEST_LARGE * _FLOORS[0] ** 2, 0, 0])
    for panel in panels:
        sizes, live = np.abs(panel[blocks, :, terms]), panel[0, :, -1] != 0
        for number, floor in enumerate(_FLOORS):
            short = floor - np.minimum(sizes, floor, out=sizes)
            largest[number] = np.einsum("ktc,ktc->tc", short, short)[live].max(initial=largest[number])
    return [*np.sqrt(largest), math.sqrt(running_squares)]


def is_accurate(described: Pointer, mass: Expr, length: Expr, swelling: Expr) -> Expr:
    """For a scaled row. `swelling` is the root of the squares of its `sum(x0 * x1)`, added up over all steps."""
    floors = e.const((*_FLOORS, 0.0), float32)  # the last lane, which holds no shortfall, never passes
    least = least_sum(floors, described.load(SIZE), mass, length)
    return e.any_lane(least > (described[SIZE - 1] + swelling) * _MARGIN)
