"""Sums of millions of like terms, which drift by percents in one chain, against float64 NumPy."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from onnx_text import floats

import tensmith as ts
from tensmith import ops
from tensmith.graph import GraphBuilder, constant


def compiled(function, shape):
    with GraphBuilder() as builder:
        return ts.compile(builder.finish([function(builder.input("x", shape))]))


def near_210(*shape):
    return np.float32(210.3) + np.random.default_rng(0).random(shape, np.float32) / 64


def opened(shape):
    return [f"n{axis}" for axis in range(len(shape))]


@pytest.mark.parametrize("declare", [list, opened])
@pytest.mark.parametrize(
    ("shape", "axes"),
    [
        ((3_000_017,), (0,)),
        ((300_007, 5), (0,)),
        ((1_000_003, 3), (0, 1)),
        ((20_011, 300), (0,)),  # streamed, with fixed sizes
        ((501, 2, 1003), (0, 2)),
        ((701, 303, 17), (0, 1)),
    ],
)
def test_a_sum_over_any_axes(shape, axes, declare):
    x = near_210(*shape)
    result = compiled(lambda x: ops.reduce("add", x, axes), declare(shape))(x)
    np.testing.assert_allclose(result, x.sum(axes, np.float64, keepdims=True), rtol=5e-6)


def test_every_term_counts_once_around_the_ends_of_blocks():
    rows, columns = (compiled(lambda x, a=a: ops.reduce("add", x, a), opened((0, 0, 0))) for a in ([1, 2], [0, 1]))
    for shape in [
        (2, 0, 3),
        (2, 3, 0),
        (1, 255, 1),
        (1, 257, 3),
        (17, 15, 20),
        (3, 513, 2),
        (2, 2, 8191),
        (1, 3, 8225),
    ]:
        x = np.random.default_rng(0).integers(-99, 99, shape).astype(np.float32)
        np.testing.assert_array_equal(rows(x), x.sum((1, 2), keepdims=True))
        np.testing.assert_array_equal(columns(x), x.sum((0, 1), keepdims=True))


def test_infinities_and_nan_pass_from_block_to_block():
    x = np.ones((2000, 4), np.float32)
    x[5], x[900, 3] = [np.inf, -np.inf, np.nan, np.inf], -np.inf
    result = compiled(lambda x: ops.reduce("add", x, [0], keepdims=False), ["n", 4])(x)
    np.testing.assert_array_equal(result, [np.inf, -np.inf, np.nan, np.nan])


def test_the_global_mean_of_a_convolution_of_a_large_image():
    weights, x = abs(floats(16, 3, 1, 1)), near_210(1, 3, 1080, 1920)
    model = compiled(
        lambda x: ops.mean(ops.conv(x, constant(weights), None, ops.Window.square(1)), [2, 3], False), [1, 3, "h", "w"]
    )
    np.testing.assert_allclose(model(x), x.mean((2, 3), np.float64) @ weights[..., 0, 0].T, rtol=5e-6)


@pytest.mark.parametrize(("shape", "axis"), [((2, 1_000_003), 1), ((200_003, 16), 0)])
def test_softmax_and_normalisation(shape, axis):
    x = np.zeros(shape, np.float32)
    x[0, :] = x[:, 0] = 0.37
    wide = x.astype(np.float64)
    softmax = compiled(lambda x: ops.softmax(x, axis), opened(shape))(x)
    np.testing.assert_allclose(softmax, np.exp(wide) / np.exp(wide).sum(axis, keepdims=True), rtol=5e-6)
    x = np.where(floats(*shape) < 0, np.float32(3.3), np.float32(-0.7))
    normal, wide = compiled(lambda x: ops.standardize(x, [axis], 0.0)[0], opened(shape))(x), x.astype(np.float64)
    np.testing.assert_allclose(normal, (wide - wide.mean(axis, keepdims=True)) / wide.std(axis, keepdims=True), 1e-5)


@pytest.mark.parametrize(("channels", "size"), [(16, (300, 300)), (16, (60_000, 1)), (1, (3000, 30))])
def test_a_pool_with_a_huge_window(channels, size):
    x, window = near_210(1, channels, size[0] + 1, size[1] + 2), ops.Window(size, (1, 1), (1, 1), (0, 0), (0, 0))
    result = compiled(lambda x: ops.average_pool(x, window), x.shape)(x)
    np.testing.assert_allclose(result, sliding_window_view(x, size, (2, 3)).mean((4, 5), np.float64), rtol=5e-6)
