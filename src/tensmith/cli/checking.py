"""How far an output in reduced precision is from the same in fp32."""

import math

import numpy as np

from tensmith.autotune.metrics import l2_error, relative_error
from tensmith.bench.reports import Deviation
from tensmith.dtypes import Array


def deviation(name: str, got: Array, expected: Array) -> Deviation:
    """The relative error and the RMS error are the metrics "max" and "l2" of `tune`."""
    if math.isinf(relative := relative_error(got, expected)):
        return Deviation(name, problem="it differs in shape, in what is not finite, or where all should be zero")
    got, expected = got.astype(np.float64), expected.astype(np.float64)
    finite = np.isfinite(expected)
    errors, has_rows = np.abs(got[finite] - expected[finite]), got.size and got.shape[-1:] > (1,)
    return Deviation(
        name,
        largest_error=float(errors.max(initial=0)),
        relative_error=relative,
        rms_error=l2_error(got, expected),
        same_argmax=float(np.mean(got.argmax(axis=-1) == expected.argmax(axis=-1))) if has_rows else None,
    )
