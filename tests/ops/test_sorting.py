import numpy as np
import pytest
from one_node import OneNode, Open, fixed
from onnx_text import floats

from tensmith.errors import TensmithError


@pytest.mark.parametrize(("dtype", "axis", "largest"), [(np.float32, -1, 1), (np.float64, 0, 0), (np.uint64, 1, 1)])
def test_top_k_breaks_ties_by_index(dtype, axis, largest):
    def tied(*shape):
        return (20 * floats(*shape)).astype(np.int64).astype(dtype)

    node = OneNode("TopK", Open(tied(9, 300), "ab"), np.array([1]), axis=axis, largest=largest, outputs=2)
    for shape, count in [((9, 300), 1), ((70, 301), 7), ((33, 33), 33)]:
        node.matches_reference(tolerance=0, x0=tied(*shape), x1=np.array([count]))
    assert node.run(x1=np.array([0]))[1].size == 0
    with pytest.raises(TensmithError, match="top"):
        node.run(x1=np.array([301]))


@pytest.mark.parametrize(("count", "axis", "largest"), [(1, 0, 1), (1, 1, 0), (3, 0, 1)])
def test_a_fixed_few_are_the_first_of_their_equals(count, axis, largest):
    x = np.round(2 * floats(70, 37))
    OneNode("TopK", x, fixed([count]), axis=axis, largest=largest, outputs=2).matches_reference(tolerance=0)


def test_nan_sorts_above_infinity_and_zeros_are_equal():
    x = np.float16([0.0, np.nan, -np.inf, -0.0, np.inf, -np.nan, -3])
    assert OneNode("TopK", x, fixed([7]), outputs=2).run()[1].tolist() == [1, 5, 4, 0, 3, 6, 2]
    assert OneNode("TopK", x, fixed([1]), outputs=2).run()[1].tolist() == [1]


@pytest.mark.parametrize("attributes", [{}, {"axis": 1, "sorted": 0}])
def test_unique(attributes):
    x = np.random.default_rng(0).integers(-1, 2, (2, 40, 1)).astype(np.float32)
    node = OneNode("Unique", Open(x, "abc"), outputs=4, **attributes)
    node.matches_reference()
    node.matches_reference(x0=x[:, :1])
    assert [y.size for y in node.run(x0=x[:, :0])] == [0] * 4


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int8, np.int64])
@pytest.mark.parametrize("spread", [0, 3, 1e12])
def test_a_long_sort_is_stable(dtype, spread):
    x = (spread * floats(3, 1001)).astype(np.int64).astype(dtype)
    order = OneNode("TopK", x, fixed([900]), largest=0, outputs=2).run()[1]
    np.testing.assert_array_equal(order, np.argsort(x, kind="stable")[:, :900])
