"""Joined and padded tensors, which are computed a box at a time, against NumPy."""

import numpy as np
import pytest
from graphs import traced
from guarded import run_guarded
from native import RUNNABLE

from tensmith import compiler, ops
from tensmith.dtypes import as_dtype

SHAPES = [(70, 41, 3), (3, 5, 4001), (2100, 1), (40, 14, 14), (2, 3, 170, 67), (50021,)]
TYPES = [np.float32, np.uint8, np.int64, np.float16]


def case(seed):
    rng = np.random.default_rng(seed)
    dtype = TYPES[rng.integers(len(TYPES))]
    return rng, SHAPES[seed % len(SHAPES)], lambda shape: rng.integers(0, 100, shape).astype(dtype)


def run(function, arrays, seed, open_axis=None):
    def declared(name, x):
        return tuple(name if axis == open_axis else n for axis, n in enumerate(x.shape)), as_dtype(x.dtype)

    feeds = {f"x{i}": x for i, x in enumerate(arrays)}
    graph = traced(function, **{name: declared(f"{name}_size", x) for name, x in feeds.items()})
    artifact = compiler.compile_graph(graph, RUNNABLE[seed % len(RUNNABLE)])
    return run_guarded(artifact, feeds, edge=["start", "end"][seed // 2 % 2])[0]


@pytest.mark.parametrize("seed", range(14))
def test_concat(seed):
    rng, shape, values = case(seed)
    axis, is_open = int(rng.integers(len(shape))), seed % 7 > 3
    sizes = rng.permutation([shape[axis], *rng.choice([0, 1, 2, 13, 33], rng.integers(1, 7))])
    arrays = [values((*shape[:axis], n, *shape[axis + 1 :])) for n in sizes]
    result = run(lambda *xs: ops.add(ops.concat(xs, axis), 1), arrays, seed, axis if is_open else None)
    np.testing.assert_array_equal(result, np.concatenate(arrays, axis) + 1, strict=True)


@pytest.mark.parametrize("seed", range(20))
def test_pad(seed):
    rng, shape, values = case(seed)
    x, mode = values(shape), ["constant", "edge", "reflect", "wrap", "constant"][seed % 5]
    before, after = ([int(rng.choice([0, 0, 1, 2, 19])) if n > 2 else 0 for n in shape] for _ in range(2))
    open_axis = int(rng.integers(len(shape))) if seed % 7 > 4 else None
    result = run(lambda x: ops.pad(x, before, after, mode), [x], seed, open_axis)
    np.testing.assert_array_equal(result, np.pad(x, list(zip(before, after, strict=True)), mode), strict=True)


def test_a_join_that_is_sliced_backwards_and_turned():
    a, b = np.arange(2 * 90 * 50, dtype=np.float32).reshape(2, 90, 50)
    result = run(lambda a, b: ops.transpose(ops.slice_(ops.concat([a, b], 1), 1, -2, 0, -3), (1, 0)), [a, b], 0)
    np.testing.assert_array_equal(result, np.concatenate([a, b], 1)[:, -2:0:-3].T)
