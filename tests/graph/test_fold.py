"""Folding, of constants and of arithmetic on sizes."""

import numpy as np
import pytest
from reference import run_reference

import tensmith as ts
from tensmith import ops, sym
from tensmith.dtypes import float32, int64
from tensmith.graph import GraphBuilder, constant, known, sizes

STEPS = [
    (ops.add, np.add),
    (ops.sub, np.subtract),
    (ops.mul, np.multiply),
    (ops.minimum, np.minimum),
    (ops.maximum, np.maximum),
    (lambda a, _: ops.div(a, 3), lambda a, _: np.trunc(a / 3)),
    (lambda a, _: ops.div(a, -2), lambda a, _: np.trunc(a / -2)),
    (lambda a, _: ops.mod(a, 4), lambda a, _: a % 4),
    (lambda a, b: ops.where(ops.less(a, b), ops.abs_(a), -1), lambda a, b: np.where(a < b, abs(a), -1)),
    (lambda a, b: ops.cast(ops.equal(a, b), int64), lambda a, b: 1 * (a == b)),
]


@pytest.mark.parametrize("seed", range(40))
def test_arithmetic_on_sizes_folds_to_the_right_formula(seed):
    rng, symbols = np.random.default_rng(seed), [sym.symbol("m"), sym.symbol("n")]
    grid = dict(zip(symbols, np.mgrid[:7, :7], strict=True))
    with GraphBuilder():
        pool = [(sizes([symbol]), grid[symbol]) for symbol in symbols] + [(constant([5]), np.int64(5))]
        for _ in range(4):
            (build, compute), (a, x), (b, y) = STEPS[rng.integers(len(STEPS))], pool[-1], pool[rng.integers(len(pool))]
            pool.append((build(a, b), compute(x, y)))
    for value, expected in pool:
        (formula,) = known(value).tolist()
        np.testing.assert_array_equal(sym.evaluate(formula, grid.__getitem__), expected)


@pytest.mark.parametrize("factor", [0.5, -3e38])
def test_float_arithmetic_that_is_not_exact_is_left_for_the_run(factor):
    with GraphBuilder() as builder:
        length = ops.cast(sizes(builder.input("x", ["n"]).shape), float32)
        graph = builder.finish([ops.mul(length, factor)])
    assert known(graph.outputs[0]) is None
    assert run_reference(graph, {"x": np.ones(1, np.float32)})[0] == np.float32(factor)


def test_a_view_of_a_weight_is_not_a_copy():
    weights = np.arange(24, dtype=np.float32).reshape(4, 6)
    with GraphBuilder():
        view = ops.transpose(ops.reshape(constant(weights), (8, 3)), (1, 0))
    np.testing.assert_array_equal(view.data, weights.reshape(8, 3).T)
    assert np.shares_memory(view.data, weights)


@pytest.mark.parametrize("data", [np.array([1, 2]), np.array([1.5, 2]), np.empty(0)], ids=["whole", "real", "empty"])
def test_a_condition_on_a_constant_is_still_checked(data):
    with GraphBuilder() as builder:
        (size,) = builder.input("x", ("n",)).shape
        model = ts.compile(builder.finish([ops.require(constant(data), 3, size, "too short")]))
    np.testing.assert_array_equal(model(np.zeros(3, np.float32)), data, strict=True)
    with pytest.raises(ts.InputError, match="too short"):
        model(np.zeros(2, np.float32))
