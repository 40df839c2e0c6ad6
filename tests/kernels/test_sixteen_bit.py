"""What a user can rely on with `precision="int16"` and `"bf16"`."""

import ml_dtypes
import numpy as np
import pytest
from native import HOST, RUNNABLE
from one_product import implementations, on_microkernel, product

import tensmith as ts

each_target = pytest.mark.parametrize(
    "target", [x for x in (*RUNNABLE, HOST) if x.dot_in("int16")], ids=lambda x: x.name
)
RNG = np.random.default_rng(0)


def row_errors(result, x, weights):
    expected = x.astype(np.float64) @ np.float32(weights)
    return np.abs(result - expected).max(1) / np.abs(expected).max(1)


@each_target
@pytest.mark.parametrize("name", ["int16", "paired_int16"])
def test_no_input_overflows_a_sum(target, name):
    """A row that is parallel to a column reaches the bound, and so does one with a single element."""
    signs = RNG.choice([-1.0, 1.0], (1100, 24))
    weights = np.concatenate([signs, np.eye(1100, 24), np.ones((1100, 16))], 1)
    model = on_microkernel(name, weights, target=target, precision="int16")
    lengths = np.linspace(1, 4, 24)[:, None]  # the estimate of a length errs most at some of these
    for x in (signs.T, -signs.T, np.eye(24, 1100), np.ones((24, 1100))):
        assert row_errors(model(x := np.float32(x * lengths)), x, weights).max() < 1e-3


@each_target
def test_rows_of_any_magnitude_keep_their_precision(target):
    weights = RNG.standard_normal((200, 64)) / 15
    x = np.float32(RNG.standard_normal((24, 200)) * np.logspace(-30, 37, 24)[:, None])
    assert row_errors(product(weights, target=target, precision="int16")(x), x, weights).max() < 1e-3


def test_what_is_not_finite_spoils_its_own_row_or_column_only():
    weights, x = RNG.standard_normal((200, 64)), np.float32(RNG.standard_normal((24, 200)))
    x[1, 7], x[2, 199], x[3, 0], x[4] = np.nan, np.inf, -np.inf, 0
    weights[5, 9], weights[6, 10], weights[:, 11] = np.nan, np.inf, 0
    result = product(weights, precision="int16")(x)
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(np.isfinite(result), np.isfinite(x @ weights))
    assert not result[4, 11:].any() and not result[4:, 11].any()


def test_only_a_build_that_asks_is_narrowed():
    assert implementations(product(RNG.standard_normal((200, 64)))) == {"matmul"}


def test_a_product_too_small_to_gain_stays_in_float32():
    assert implementations(product(RNG.standard_normal((4, 16)), 4096, precision="int16")) == {"matmul"}


def test_a_product_with_too_few_columns_for_the_lanes_stays_in_float32():
    assert implementations(product(RNG.standard_normal((768, 1)), 128, precision="int16")) == {"generic"}


@pytest.mark.skipif(not HOST.dot_in("bf16"), reason="this CPU has no bf16")
def test_bf16_rounds_the_operands_and_sums_in_float32():
    weights, x = np.float32(RNG.standard_normal((301, 64))), np.float32(RNG.standard_normal((24, 301)))
    rounded = (a.astype(ml_dtypes.bfloat16).astype(np.float32) for a in (x, weights))
    assert row_errors(product(weights, precision="bf16")(x), *rounded).max() < 1e-5


def test_a_target_without_bf16_says_so():
    with pytest.raises(ts.TensmithError, match="needs AVX-512 BF16, which avx2 lacks"):
        product(np.ones((8, 8)), target="avx2", precision="bf16")
