import numpy as np
import pytest
from graphs import simplified, traced, weight

from tensmith import ops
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
    assert "gather" in [node.op.name for node in traced(frames, x=(1697,)).nodes]  # the last is out of range


def test_a_product_keeps_only_the_columns_that_are_gathered():
    def relative(x):
        return [ops.gather_elements(ops.matmul(x, weight(3, 40)), constant(20 + ROWS - COLUMNS), 1)]

    assert simplified(relative, (5, 3)) == ["matmul", "strided"]
    assert traced(relative, x=(5, 3)).nodes[0].output.shape == (5, 8)
