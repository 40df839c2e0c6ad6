"""The rules that split, merge or reorder heavy nodes."""

import numpy as np
import pytest
from graphs import simplified, weight

from tensmith import ops
from tensmith.graph import constant


def dense(x, columns, seed):
    return ops.add(ops.matmul(x, weight(x.shape[-1], columns, seed=seed)), weight(columns, seed=seed))


def test_products_of_one_input_are_merged():
    assert simplified(lambda x: [dense(x, 16 * n, n) for n in (1, 2, 3)], (2, 5, 8)).count("matmul") == 1


def test_merging_keeps_a_product_that_is_also_read_without_its_bias():
    def model(x):
        product = ops.matmul(x, weight(8, 16))
        return [ops.add(product, weight(16)), product, dense(x, 16, 1), ops.matmul(x, weight(8, 32))]

    assert "matmul" in simplified(model, (5, 8))


@pytest.mark.parametrize("stride", [1, 2])
def test_taps_that_meet_only_padding_are_skipped(stride):
    def model(x, weights):
        return [ops.conv(x, weights, None, ops.Window.square(3, stride, padding=36, dilation=36))]

    infinite = constant(np.full((2, 2, 3, 3), np.inf, np.float32))
    assert simplified(lambda x: model(x, weight(2, 2, 3, 3)), (1, 2, 48, 48)).count("conv") == 9
    assert simplified(lambda x: model(x, infinite), (1, 2, 48, 48)) == ["conv"]


@pytest.mark.parametrize("groups", [1, 2, 3])
def test_a_group_norm_sums_over_space_first(groups):
    def model(x):
        normal = ops.standardize(ops.reshape(x, (2, groups, -1)), [2], 1e-5)[0]
        return [ops.reshape(normal, x.shape)]

    assert simplified(model, (2, 6, 4, 5)).count("reduce") == 4


@pytest.mark.parametrize(("shape", "axes"), [((3, 1 << 16), [1]), ((2, 256, 300), [1, 2])])
@pytest.mark.parametrize("combine", ["add", "max"])
def test_a_long_reduction_is_shared_out(combine, shape, axes):
    assert simplified(lambda x: [ops.reduce(combine, x, axes)], shape).count("reduce") == 2
