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


@pytest.mark.parametrize(
    ("shape", "exclusive", "reverse"), [((600_001,), 0, 0), ((200_003, 3), 1, 1), ((50_000, 40), 0, 1)]
)
def test_long_sums_do_not_drift(shape, exclusive, reverse):
    x = np.full(shape, 0.03, np.float32)
    (sums,) = OneNode("CumSum", x, fixed(0), exclusive=exclusive, reverse=reverse).run()
    counts = np.arange(len(x))[:: -1 if reverse else 1] + 1 - exclusive
    np.testing.assert_allclose(sums.T, np.broadcast_to(counts * np.float64(x.flat[0]), shape[::-1]), rtol=1e-7)


def test_long_products_neither_drift_nor_stay_infinite():
    x = np.concatenate([[1e30, 1e30, 1e-30, 1e-30], np.full(100_001, 1.0001)]).astype(np.float32)
    (products,) = OneNode("CumProd", x, fixed(0), opset=26).run()
    np.testing.assert_allclose(products[2:], np.cumprod(x, dtype=np.float64)[2:], rtol=1e-7)


def test_a_long_constant_sum_does_not_drift():
    x = np.full(100_000, 0.03, np.float32)
    sums = import_onnx(OneNode("CumSum", fixed(x), fixed(0)).model).outputs[0].data
    np.testing.assert_allclose(sums, np.arange(1, len(x) + 1) * np.float64(x[0]), rtol=1e-7)
