"""The element-wise functions that are derived from primitives, compiled, over their whole domains."""

import numpy as np
import pytest

import tensmith as ts
from tensmith import ops
from tensmith.graph import GraphBuilder, constant


def softplus(x):
    return np.logaddexp(x, 0)


FUNCTIONS = {
    ops.tan: np.tan, ops.asin: np.arcsin, ops.acos: np.arccos, ops.sinh: np.sinh, ops.cosh: np.cosh,
    ops.asinh: np.arcsinh, ops.acosh: np.arccosh, ops.atanh: np.arctanh, ops.sign: np.sign, ops.softplus: softplus,
    ops.mish: lambda x: x * np.tanh(softplus(x)), ops.elu: lambda x: np.where(x < 0, np.expm1(x), x),
}  # fmt: skip


def run(function, *arrays):
    with GraphBuilder() as builder:
        graph = builder.finish([function(*(builder.input(f"x{i}", x.shape, x.dtype) for i, x in enumerate(arrays)))])
    return ts.compile(graph)(*arrays)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("function", FUNCTIONS, ids=str)
def test_functions_are_within_a_few_ulp(function, dtype):
    info = np.finfo(dtype)
    near_one = 1 + np.outer([-1, 1], np.geomspace(info.eps, 1, 50)).ravel()
    large = [] if function is ops.tan else [np.log(info.max) + 0.5, 1e10, 1e30, info.max]
    x = np.concatenate([np.geomspace(1e-30, 80, 2000), near_one, [0, 1, np.inf, np.nan], large]).astype(dtype)
    x = np.concatenate([x, -x])
    with np.errstate(all="ignore"):
        expected = FUNCTIONS[function](x.astype(np.longdouble)).astype(dtype)
    np.testing.assert_allclose(run(function, x), expected, rtol=6 * info.eps, atol=1000 * info.tiny)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int64, np.float32])
def test_remainders(dtype):
    values = np.array([-128, -7, -3, -1, 0, 1, 2, 3, 7, 127]).astype(dtype)
    a, b = values[:, None], values[values != 0]
    np.testing.assert_array_equal(run(ops.mod, a, b), np.mod(a, b), strict=True)
    np.testing.assert_array_equal(run(ops.fmod, a, b), np.fmod(a, b), strict=True)


@pytest.mark.parametrize("exponent", [-2, -1, -0.5, 0, 0.5, 1, 2, 3, 4, 2.5, 7])
def test_powers_with_a_fixed_exponent(exponent):
    x = np.float32([-3, -0.5, 0, 0.25, 1, 9, np.inf, np.nan])
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(run(lambda x: ops.power(x, exponent), x), x ** np.float32(exponent), rtol=1e-6)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize("exponent", [-0.5, 0.5])
def test_half_powers_differ_from_square_roots_as_in_c(dtype, exponent):
    x = np.array([-np.inf, -0.0, 4], dtype)
    expected = np.array([np.inf, 0, 2] if exponent > 0 else [0, np.inf, 0.5], dtype)
    folded = ops.power(constant(x), exponent).data
    for y in (run(lambda x: ops.power(x, exponent), x), folded):
        assert y.tobytes() == expected.tobytes()


def test_integer_powers_wrap_and_truncate():
    x, y = np.arange(-4, 5, dtype=np.int32)[:, None], np.array([0, 1, 2, 5, 31, 77], np.int32)
    np.testing.assert_array_equal(run(ops.power, x, y), x**y, strict=True)
    np.testing.assert_array_equal(run(ops.power, np.int32([-1, 1, 2]), np.int32([-3])), [-1, 1, 0])
