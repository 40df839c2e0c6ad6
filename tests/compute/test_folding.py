"""Short last axes, several rows of which share a vector, against NumPy."""

import numpy as np
import pytest
from graphs import traced
from guarded import run_guarded
from native import RUNNABLE

from tensmith import compiler, ops
from tensmith.dtypes import as_dtype


def moves(x):
    """Of a tensor of [planes, rows, width]."""
    planes = ops.transpose(x, (1, 2, 0))
    columns = ops.narrow(x, 2, 0, 1)
    return [planes, ops.flip(x, 2), ops.add(x, columns), ops.add(x, ops.narrow(x, 1, 0, 1)), ops.repeat(x, 2, 2)]


@pytest.mark.parametrize("seed", range(12))
def test_moves(seed):
    rng = np.random.default_rng(seed)
    shape = int(rng.integers(2, 9)), int(rng.choice([7, 64, 3001])), int(rng.integers(2, 9))
    x = rng.integers(0, 50, shape).astype([np.float32, np.uint8, np.int64, np.float16][seed % 4])
    declared = (shape[0], "rows" if seed % 5 == 0 else shape[1], shape[2])
    artifact = compiler.compile_graph(traced(moves, x=(declared, as_dtype(x.dtype))), RUNNABLE[seed % len(RUNNABLE)])
    expected = [x.transpose(1, 2, 0), x[..., ::-1], x + x[..., :1], x + x[:, :1], x.repeat(2, 2)]
    for edge in ("start", "end"):
        for result, wanted in zip(run_guarded(artifact, {"x": x}, edge=edge), expected, strict=True):
            np.testing.assert_array_equal(result, wanted, strict=True)


@pytest.mark.parametrize(("shape", "order"), [((1031, 1029), (1, 0)), ((19, 5, 600), (2, 1, 0))])
def test_a_transposition_in_many_tiles(shape, order):
    x = np.random.default_rng(0).standard_normal(shape, np.float32)
    artifact = compiler.compile_graph(traced(lambda x: ops.transpose(x, order), x=shape), RUNNABLE[0])
    np.testing.assert_array_equal(run_guarded(artifact, {"x": x})[0], x.transpose(order))
