"""The paired product is as exact as the plain one, whatever the sizes of its operands."""

import numpy as np
import pytest

import tensmith as ts
from tensmith import ops
from tensmith.graph import GraphBuilder, constant
from tensmith.kernels.paired import PairedMatmul
from tensmith.kernels.paired.balance import balance

ROWS, DEPTH, COLUMNS = 28, 601, 192
FIFTH, FIRST_NINE, FIRST_COLUMN = np.arange(DEPTH) == 4, np.arange(DEPTH) < 9, np.arange(COLUMNS) == 0


@pytest.fixture(autouse=True)
def on_any_processor(monkeypatch):
    monkeypatch.setattr(PairedMatmul, "preference", classmethod(lambda *_: 9))


def product(x, weights):
    with GraphBuilder() as builder:
        graph = builder.finish([ops.matmul(builder.input("x", x.shape), constant(np.float32(weights)))])
    model = ts.compile(graph)
    assert [kernel.config.split()[0] for kernel in model.artifact.kernels] == ["matmul_paired"]
    return model(np.float32(x))


def normal(seed=0):
    rng = np.random.default_rng(seed)
    return rng.standard_normal((ROWS, DEPTH), np.float32), rng.standard_normal((DEPTH, COLUMNS), np.float32)


def decades(count, widest):
    return np.random.default_rng(count).permutation(np.logspace(-widest, widest, count))


OPERANDS = {
    "normal": lambda x, w: (x, w),
    "positive": lambda x, w: (x + 50, w + 3),
    "rectified": lambda x, w: (np.maximum(x - 1.5, 0), w),
    "rows of many sizes": lambda x, w: (x * decades(ROWS, 12)[:, None], w),
    "rows of any size": lambda x, w: (x * decades(ROWS, 33)[:, None], w),
    "columns of any size": lambda x, w: (x, w * decades(COLUMNS, 25)),
    "features in any unit": lambda x, w: (x * decades(DEPTH, 9), w / decades(DEPTH, 9)[:, None]),
    "an ignored feature": lambda x, w: (x + 1e30 * FIFTH, w * ~FIFTH[:, None]),
    "an ignored sentinel": lambda x, w: (x / 100 + 3e38 * FIFTH, w * ~FIFTH[:, None]),
    "a feature that some ignore": lambda x, w: (x + 1e9 * FIFTH, w * ~np.outer(FIFTH, np.arange(COLUMNS) < 9)),
    "a column with fewer features": lambda x, w: (x * 1e5**FIRST_NINE, w * ~np.outer(FIRST_NINE, FIRST_COLUMN)),
    "a switch for one column": lambda x, w: (x * ~FIFTH, w - 1e9 * np.outer(FIFTH, FIRST_COLUMN)),
    "a filter bank": lambda x, w: (abs(x) * np.logspace(8, -8, DEPTH), np.eye(COLUMNS).repeat(4, 0)[:DEPTH]),
    "huge weights": lambda x, w: (x * 1e-6, w * 3e37),
}


@pytest.mark.parametrize("name", OPERANDS)
def test_errors_are_small_beside_the_terms_of_each_sum(name):
    x, weights = (np.float32(each).astype(np.float64) for each in OPERANDS[name](*normal()))
    size = np.maximum(np.sqrt(x**2 @ weights**2), abs(x @ weights))
    assert (abs(product(x, weights) - x @ weights) <= 5e-6 * size).all()


def test_a_table_of_whole_numbers_is_looked_up_exactly():
    table = np.random.default_rng(0).integers(1, 50_000, (DEPTH, COLUMNS))
    np.testing.assert_array_equal(product(np.eye(ROWS, DEPTH), table), table[:ROWS])


def test_short_numbers_and_zeros_are_exact():
    x, weights = (np.rint(4 * each) + 0.5 for each in normal())
    x[3], weights[:, 5] = 0, 0
    np.testing.assert_array_equal(product(x, weights), x @ weights)


def test_dense_weights_are_paired_despite_dead_features_and_stray_zeros():
    weights = normal()[1]
    weights[7] = weights[:, 5] = weights[[1, 2, 3], [9, 9, 80]] = 0
    assert balance(weights[None]).pairable


@pytest.mark.parametrize("spoiled", [0, 1], ids=["rows", "weights"])
def test_nan_and_infinity_reach_what_they_would_in_the_plain_sum(spoiled):
    operands = normal()
    operands[spoiled][[1, 2, 20, 21, 21], [0, 7, 150, 3, 100]] = np.nan, np.inf, -np.inf, np.inf, np.inf
    with np.errstate(all="ignore"):
        expected = (operands[0][..., None].astype(np.float64) * operands[1]).sum(1)
    np.testing.assert_allclose(product(*operands), expected, rtol=0, atol=2e-4)
