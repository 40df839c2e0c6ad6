import numpy as np
import pytest
from one_node import OneNode, Open, fixed
from onnx_text import floats

from tensmith.errors import RunError
from tensmith.frontends.onnx import import_onnx

RNG = np.random.default_rng(0)


@pytest.mark.parametrize(("reduction", "dtype"), [("none", np.uint8), ("add", np.float32), ("min", np.int64)])
def test_elements(reduction, dtype):
    x, updates = (np.abs(20 * floats(*shape)).astype(dtype) for shape in [(4, 5, 6), (3, 7, 6)])
    inputs = Open(x, "abc"), Open(RNG.integers(-5, 5, updates.shape), "dec"), Open(updates, "dec")
    OneNode("ScatterElements", *inputs, axis=-2, reduction=reduction).matches_runtime()


@pytest.mark.parametrize(("reduction", "width"), [("none", 3000), ("mul", 37)])
def test_rows(reduction, width):
    indices = np.stack(np.unravel_index(RNG.permutation(20)[:6], (4, 5)), -1).reshape(2, 3, 2) - [0, 5]
    indices = indices if reduction == "none" else indices % 2
    node = OneNode(
        "ScatterND", Open(floats(4, 5, width), "..w"), indices, Open(floats(2, 3, width), "..w"), reduction=reduction
    )
    node.matches_reference()
    with pytest.raises(RunError, match="index"):
        node.run(x1=indices + 4)


def test_the_mean_of_integers_rounds_down_without_overflowing():
    x, updates = np.int8([100, -1, 7]), np.int8([120, 127, -2])
    (y,) = OneNode("ScatterElements", x, np.array([0, 0, 1]), updates, reduction="mean", opset=29).run()
    assert y.tolist() == [115, -2, 7]


def test_constants_fold():
    graph = import_onnx(OneNode("ScatterND", fixed([1, 2, 3]), fixed([[-1], [0]]), fixed([8, 9])).model)
    assert graph.outputs[0].data.tolist() == [9, 2, 8]


@pytest.mark.parametrize("mode", ["linear", "circular"])
def test_cache_updates(mode):
    inputs = Open(floats(3, 2, 6, 5), "b.m."), Open(floats(3, 2, 2, 5), "b.s."), Open(np.array([0, 4, 2]), "b")
    node = OneNode("TensorScatter", *inputs, mode=mode, opset=24)
    node.matches_reference()
    if mode == "circular":
        node.matches_reference(x2=np.array([5, 13, 6]))
    else:
        with pytest.raises(RunError, match="index"):
            node.run(x2=np.array([5, 0, 0]))
