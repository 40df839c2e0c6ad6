import numpy as np
import pytest
from one_node import OneNode, Open, fixed
from onnx_text import floats


@pytest.mark.parametrize(
    ("mode", "border", "corners"),
    [
        ("linear", "zeros", 0),
        ("linear", "reflection", 1),
        ("nearest", "border", 0),
        ("nearest", "reflection", 0),
        ("cubic", "zeros", 1),
        ("cubic", "reflection", 0),
    ],
)
def test_grid_sample(mode, border, corners):
    x, grid = Open(floats(2, 3, 5, 7), "n.hw"), Open(2 * floats(2, 4, 19, 2), "npq.")
    OneNode("GridSample", x, grid, mode=mode, padding_mode=border, align_corners=corners).matches_runtime()


@pytest.mark.parametrize(("mode", "border"), [("linear", "zeros"), ("nearest", "reflection"), ("cubic", "zeros")])
def test_grid_sample_of_many_channels(mode, border):
    x, grid = Open(floats(2, 19, 5, 7), "n.hw"), Open(2 * floats(2, 4, 19, 2), "npq.")
    OneNode("GridSample", x, grid, mode=mode, padding_mode=border).matches_runtime()


def test_a_tap_outside_the_image_brings_in_no_nan():
    (y,) = OneNode("GridSample", np.full((1, 8, 2, 2), np.nan, np.float32), np.float32([[[[3, 0], [0, -3]]]])).run()
    assert not y.any()


def test_grid_sample_in_a_volume():
    OneNode("GridSample", floats(1, 2, 3, 4, 5), floats(1, 2, 3, 4, 3), padding_mode="border").matches_runtime()


def test_wild_positions_read_nothing_outside_the_image():
    grid = np.array([[[[np.inf, 0], [-1e30, 1e30], [np.nan, 0]]]], np.float32)
    (y,) = OneNode("GridSample", floats(1, 1, 4, 4), grid).run()
    np.testing.assert_array_equal(y.ravel(), [0, 0, np.nan])


@pytest.mark.parametrize(("size", "corners"), [((2, 1, 4, 5), 0), ((2, 1, 3, 4, 5), 1)])
def test_affine_grid(size, corners):
    theta = floats(2, len(size) - 2, len(size) - 1)
    OneNode("AffineGrid", theta, np.array(size), align_corners=corners).matches_reference()


def test_deformable_convolution():
    x, weights, bias = Open(floats(2, 4, 6, 7), "n..."), fixed(floats(6, 2, 2, 3)), fixed(floats(6))
    offsets, mask = Open(floats(2, 24, 3, 5), "n..."), Open(floats(2, 12, 3, 5), "n...")
    attributes = {"group": 2, "offset_group": 2, "strides": [2, 1], "pads": [1, 1, 0, 1], "dilations": [1, 2]}
    OneNode("DeformConv", x, weights, offsets, bias, mask, **attributes).matches_runtime()
