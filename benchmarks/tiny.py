"""What one call from Python costs, on a model so small that little else counts: a three-layer MLP of width 64."""

from functools import partial

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper
from timing import alternate

import tensmith

WIDTH, LAYERS = 64, 3


def mlp(rng: np.random.Generator) -> onnx.ModelProto:
    nodes, weights, x = [], [], "x"
    for layer in range(LAYERS):
        for name, shape in ((f"w{layer}", (WIDTH, WIDTH)), (f"b{layer}", (WIDTH,))):
            weights.append(numpy_helper.from_array(rng.standard_normal(shape, np.float32) / WIDTH**0.5, name))
        nodes.append(helper.make_node("Gemm", [x, f"w{layer}", f"b{layer}"], [x := f"sum{layer}"]))
        if layer < LAYERS - 1:
            nodes.append(helper.make_node("Relu", [x], [x := f"hidden{layer}"]))
    first, last = (helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, (1, WIDTH)) for name in ("x", x))
    graph = helper.make_graph(nodes, "mlp", [first], [last], weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def main() -> None:
    rng = np.random.default_rng(0)
    model, feeds = mlp(rng), {"x": rng.standard_normal((1, WIDTH), np.float32)}
    calls = {
        "ONNX Runtime": partial(onnxruntime.InferenceSession(model.SerializeToString()).run, None, feeds),
        "Model.run": partial(tensmith.compile(model).run, feeds),
        "InferenceSession.run": partial(tensmith.InferenceSession(model.SerializeToString()).run, None, feeds),
    }
    for call in calls.values():
        np.testing.assert_allclose(call(), calls["ONNX Runtime"](), atol=1e-5)
    for name, seconds in alternate(calls, rounds=3, seconds=0.3).items():
        print(f"{name:22}{seconds * 1e6:6.2f} µs")


if __name__ == "__main__":
    main()
