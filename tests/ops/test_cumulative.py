import numpy as np
import pytest
from one_node import OneNode, Open, fixed
from onnx_text import floats

from tensmith.frontends.onnx import import_onnx


@pytest.mark.parametrize(("axis", "exclusive", "reverse"), [(0, 0, 0), (1, 1, 1), (-1, 0, 1)])
def test_sums_at_any_size(axis, exclusive, reverse):
    node = OneNode("CumSum", Open(floats(3, 5, 37), "abc"), fixed(axis), exclusive=exclusive, reverse=reverse)
    for shape in [(3, 5, 37), (40, 9, 300), (2, 0, 1)]:
        node.matches_runtime(x0=floats(*shape))


@pytest.mark.parametrize("shape", [(2, 5, 2100), (1, 9, 777), (3, 4, 17)])
def test_sums_down_wide_rows(shape):
    OneNode("CumSum", floats(*shape), fixed(1), reverse=1).matches_runtime()


def test_an_axis_given_at_run_time():
    assert OneNode("CumSum", np.array([1, 2, 3, 4]), np.array(0), exclusive=1).run()[0].tolist() == [0, 1, 3, 6]


def test_products():
    x = np.arange(1, 9, dtype=np.int32).reshape(4, 2)
    OneNode("CumProd", x, fixed(0), exclusive=1, opset=26).matches_reference()


def test_a_constant_sum_folds():
    assert import_onnx(OneNode("CumSum", fixed([1, 2, 3]), fixed(0)).model).outputs[0].data.tolist() == [1, 3, 6]
