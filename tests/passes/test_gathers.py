import numpy as np
import pytest
from graphs import names, simplified, traced, weight

from tensmith import ops
from tensmith.dtypes import int64
from tensmith.graph import constant

ROWS, COLUMNS = np.ogrid[:5, :4]


@pytest.mark.parametrize(
    ("indices", "expected"),
    [
        (ROWS + COLUMNS, "strided"),
        (8 - 2 * ROWS + 0 * COLUMNS, "strided"),
        (ROWS - COLUMNS, "gather"),  # negative ones count from the end
        (ROWS * COLUMNS % 9, "gather"),
    ],
)
def test_evenly_spaced_indices_become_a_view(indices, expected):
    assert simplified(lambda x: [ops.gather(x, constant(indices), 1)], (2, 9, 3)) == [expected]
    (name,) = simplified(lambda x: [ops.gather_elements(x, constant(indices), 1)], (6, 9))
    assert name.startswith(expected)


def test_indices_too_many_to_fold_are_followed_through_a_sum():
    def frames(x):
        return [ops.gather(x, ops.add(constant(np.arange(600)[:, None] * 2), constant(np.arange(500))))]

    assert simplified(frames, (1698,)) == ["strided"]
    assert "gather" in names(traced(frames, x=(1697,)))  # the last is out of range


def test_a_product_keeps_only_the_columns_that_are_gathered():
    def relative(x):
        return [ops.gather_elements(ops.matmul(x, weight(3, 40)), constant(20 + ROWS - COLUMNS), 1)]

    assert simplified(relative, (5, 3)) == ["matmul", "strided"]
    assert traced(relative, x=(5, 3)).nodes[0].output.shape == (5, 8)


def test_a_transposed_gather_takes_a_transposed_table():
    def turned(x):
        return [ops.transpose(ops.gather_elements(x, constant((ROWS * COLUMNS % 9)[None]), 2), (2, 0, 1))]

    assert simplified(turned, (2, 6, 9)) == ["transpose", "gather_elements"]


def test_a_large_position_bias_is_computed_while_compiling_but_a_mask_is_not():
    def distances():
        return ops.sub(ops.iota_along((600, 600), 0), ops.iota_along((600, 600), 1))

    def biased(x):
        indices = ops.scatter_nd(distances(), constant([[0]]), ops.full((1, 600), 7, int64))
        return [ops.add(x, ops.gather(weight(1200), indices))]

    graph, indices = traced(biased, x=(600,)), np.subtract.outer(np.arange(600), np.arange(600))
    indices[0] = 7
    assert names(graph) == ["add"]
    np.testing.assert_array_equal(graph.nodes[0].inputs[1].data, weight(1200).data[indices])
    assert simplified(lambda x: [ops.where(ops.less(distances(), 0), x, 0)], (600,)) == ["sub", "less", "where"]
