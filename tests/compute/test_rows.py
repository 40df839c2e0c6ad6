"""Reductions over short, long and outer axes, against float64 NumPy, with NaN and infinity."""

import numpy as np
import pytest
from graphs import traced
from guarded import run_guarded
from native import RUNNABLE

from tensmith import compiler, ops
from tensmith.dtypes import float16, float32

SHAPES = [(37, 5), (3, 11, 49), (100, 256), (2, 4100), (9, 7, 7, 3), (33, 2, 96), (70, 67)]


def log_softmax(x, axis):
    shifted = x - x.max(axis, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))


def standardize(x, axis):
    return (x - x.mean(axis, keepdims=True)) / np.sqrt(x.var(axis, keepdims=True) + 1e-5)


FORMULAS = [
    (ops.softmax, lambda x, axis: np.exp(log_softmax(x, axis))),
    (
        lambda x, axis: ops.mul(ops.softmax(ops.mul(x, 2), axis), x),
        lambda x, axis: np.exp(log_softmax(2 * x, axis)) * x,
    ),
    (ops.log_softmax, log_softmax),
    (lambda x, axis: ops.standardize(x, [axis], 1e-5)[0], standardize),
    (
        lambda x, axis: ops.sub(ops.reduce("max", x, [axis]), ops.reduce("min", x, [axis])),
        lambda x, axis: np.ptp(x, axis, keepdims=True),
    ),
    (lambda x, axis: ops.mean(x, range(1, x.rank)), lambda x, axis: x.mean(tuple(range(1, x.ndim)), keepdims=True)),
]


@pytest.mark.parametrize("seed", range(len(SHAPES) * len(FORMULAS)))
def test_reductions(seed):
    rng, shape, (ours, oracle) = np.random.default_rng(seed), SHAPES[seed % len(SHAPES)], FORMULAS[seed % len(FORMULAS)]
    x, axis = rng.standard_normal(shape, np.float32), int(rng.choice([-1, -1, -1, 0, 1]))
    x.flat[rng.integers(0, x.size, 3)] = [-np.inf, np.inf, np.nan] if shape[0] > 2 else 3
    declared = tuple("open" if rng.random() < 0.15 and i == seed % 2 else n for i, n in enumerate(shape))
    artifact = compiler.compile_graph(traced(lambda x: ours(x, axis), x=(declared, float32)), rng.choice(RUNNABLE))
    with np.errstate(all="ignore"):
        expected = oracle(x.astype(np.float64), axis)
    np.testing.assert_allclose(run_guarded(artifact, {"x": x})[0], expected, rtol=2e-5, atol=2e-6)


@pytest.mark.parametrize("target", RUNNABLE[:2], ids=lambda target: target.name)
@pytest.mark.parametrize("shape", [(1, 601, 1100), (5, "terms", 2001), (7, 333, 257)])
def test_large_tensors(shape, target):
    def model(x):
        return [ops.sub(ops.reduce("max", x, [1]), ops.mean(x, [1])), ops.softmax(x)]

    x = np.random.default_rng(0).standard_normal([70 if n == "terms" else n for n in shape], np.float32)
    x[0, 5, 3] = np.nan
    peaks, shares = run_guarded(compiler.compile_graph(traced(model, x=shape), target), {"x": x})
    x = x.astype(np.float64)
    np.testing.assert_allclose(peaks, x.max(1, keepdims=True) - x.mean(1, keepdims=True), rtol=1e-5)
    np.testing.assert_allclose(shares, np.exp(log_softmax(x, -1)), rtol=2e-5)


@pytest.mark.parametrize("shape", [(3, 5), (100, 40)])
def test_a_softmax_along_an_axis_that_was_expanded(shape):
    graph = traced(lambda x: ops.softmax(ops.expand(x, shape)), x=(shape[0], 1))
    x = np.random.default_rng(0).standard_normal((shape[0], 1), np.float32)
    (y,) = run_guarded(compiler.compile_graph(graph, RUNNABLE[0]), {"x": x})
    np.testing.assert_allclose(y, np.full(shape, 1 / shape[1]), rtol=1e-6)


def test_a_softmax_beside_a_streamed_reduction():
    x, y = (np.random.default_rng(0).standard_normal(shape, np.float32) for shape in [(8, 2048), (40, 8, 2048)])
    graph = traced(lambda x, y: ops.add(ops.softmax(x), ops.reduce("max", y, [0], False)), x=x.shape, y=y.shape)
    (result,) = run_guarded(compiler.compile_graph(graph, RUNNABLE[0]), {"x": x, "y": y})
    np.testing.assert_allclose(result, np.exp(log_softmax(x.astype(np.float64), -1)) + y.max(0), rtol=1e-6)


@pytest.mark.parametrize("shape", [(20, 21), (2, 300)])
def test_a_float16_softmax_rounds_once(shape):
    x = np.random.default_rng(0).standard_normal(shape).astype(np.float16)
    (y,) = run_guarded(compiler.compile_graph(traced(ops.softmax, x=(shape, float16)), RUNNABLE[0]), {"x": x})
    np.testing.assert_allclose(y, np.exp(log_softmax(x.astype(np.float64), -1)), rtol=2.0**-11, atol=2.0**-25)


def test_log_softmax_keeps_small_terms_and_counts_ties():
    x = np.float32([[0, -30, -31], [2, 2, 2]])
    (y,) = run_guarded(compiler.compile_graph(traced(ops.log_softmax, x=x.shape), RUNNABLE[0]), {"x": x})
    np.testing.assert_allclose(y[:, 0], [-np.exp(-30) - np.exp(-31), -np.log(3)], rtol=3e-6)
