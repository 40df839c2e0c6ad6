import numpy as np
from one_node import OneNode, Open, assert_close
from onnx_text import floats


def test_matches_numpy_at_any_size():
    node = OneNode("Det", Open(floats(1, 1, 1, dtype=np.float64), "bnn"))
    for shape in [(300, 3, 3), (2, 21, 21), (1, 1, 1), (2, 0, 0)]:
        x = floats(*shape, dtype=np.float64)
        assert_close(node.run(x0=x), [np.linalg.det(x)], 1e-11)


def test_swaps_singular_matrices_and_nan():
    x = np.float32([[[0, 2], [3, 0]], [[0, 1], [0, 5]], [[1, 2], [2, 4]], [[1, 0], [np.nan, 1]]])
    np.testing.assert_array_equal(OneNode("Det", x).run()[0], [-6, 0, 0, np.nan])
