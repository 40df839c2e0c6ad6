import numpy as np
import pytest
from graphs import conv, names, traced, weight
from guarded import _GuardedExecutable, run_guarded
from native import HOST
from onnx_text import floats
from reference import run_reference

from tensmith import compiler, ops
from tensmith.graph import constant


def working_bytes(artifact, feeds):
    """Of the workspace and the scratch that a first run asks for."""
    executable = _GuardedExecutable(artifact, 1, "end")
    executable.run(feeds)
    return sum(block.bytes.size for block in executable.arenas.values())


@pytest.mark.parametrize("rows", [200, "rows"])
def test_a_deep_model_needs_no_more_memory_than_a_shallow_one(rows):
    def layers(count):
        def model(x):
            for layer in range(count):
                x = ops.log_softmax(ops.matmul(x, weight(48, 48, seed=layer)))
            return x

        return working_bytes(compiler.compile_graph(traced(model, x=(rows, 48)), HOST), {"x": floats(200, 48)})

    assert 0 < layers(30) == layers(3)


def test_the_memory_of_attention_grows_linearly_with_the_length():
    graph = traced(lambda x: ops.attention(x, x, x, [ops.band_mask(x.shape[2], x.shape[2])]).output, x=(1, 2, "n", 16))
    artifact = compiler.compile_graph(graph, HOST)
    short, long = (working_bytes(artifact, {"x": floats(1, 2, n, 16)}) for n in (500, 4000))
    assert "attention" in names(graph)
    assert long <= 8 * short < 4000 * 4000


@pytest.mark.parametrize("later", [None, "output", "reader"])
def test_a_residual_is_overwritten_only_by_its_last_reader(later):
    def model(x):
        skip = ops.relu(conv(x, 16, 1))
        y = conv(ops.add(conv(conv(skip, 16, seed=1), 16, 1, seed=2), skip), 16, 1, seed=3)
        return {None: [y], "output": [y, skip], "reader": [ops.mul(y, skip)]}[later]

    graph, feeds = traced(model, x=(1, 4, 6, 6)), {"x": floats(1, 4, 6, 6)}
    results = run_guarded(compiler.compile_graph(graph, HOST), feeds)
    for result, expected in zip(results, run_reference(graph, feeds), strict=True):
        np.testing.assert_allclose(result, expected, atol=1e-4 * abs(expected).max())


def test_a_weight_with_many_readers_is_stored_once():
    def stored(count):
        def model(x):
            shared = weight(64, 64)
            for _ in range(count):
                x = ops.log_softmax(ops.matmul(x, shared))
            return x

        return compiler.compile_graph(traced(model, x=(8, 64)), HOST).weights.nbytes

    assert stored(5) == stored(1)


def test_an_output_may_be_an_input_a_constant_or_another_output():
    def model(x):
        y = ops.neg(x)
        return [x, y, y, ops.reshape(y, (-1,)), ops.reshape(y, (1, -1)), weight(3)]

    x = floats(5, 3)
    results = run_guarded(compiler.compile_graph(traced(model, x=("n", 3)), HOST), {"x": x})
    for result, expected in zip(results, [x, -x, -x, -x.ravel(), -x.reshape(1, -1), weight(3).data], strict=True):
        np.testing.assert_array_equal(result, expected, strict=True)


def test_a_long_model_shares_its_kernels_and_needs_no_recursion():
    x = expected = np.arange(64, dtype=np.float32).reshape(8, 8)
    shuffle = np.roll(np.eye(8, dtype=np.float32), 3, 0)

    def model(y):
        matrix = constant(shuffle)
        for _ in range(501):
            y = ops.swap_axes(ops.add(ops.matmul(y, matrix), 1))
        for _ in range(1500):
            y = ops.sub(y, 2)
        return y

    for _ in range(501):
        expected = (expected @ shuffle + 1).T
    artifact = compiler.compile_graph(traced(model, y=(8, 8)), HOST)
    assert len(artifact.objects) < 12
    np.testing.assert_array_equal(run_guarded(artifact, {"y": x})[0], expected - 3000)
