"""The native entry point, as its callers see it."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from graphs import mixed, traced, weight
from guarded import run_guarded
from native import HOST
from onnx_text import floats
from reference import run_reference

from tensmith import compiler, ops
from tensmith.dtypes import int64
from tensmith.errors import RunError
from tensmith.plan import make_plan
from tensmith.runtime.executable import Executable
from tensmith.target import get_target


@pytest.fixture(scope="module")
def artifact():
    return compiler.compile_graph(mixed(), HOST)


def test_every_thread_count_up_to_64_gives_the_right_result(artifact):
    feeds = {"image": floats(5, 3, 5, 33)}
    (expected,) = run_reference(mixed(), feeds)
    for threads in range(1, 65):
        np.testing.assert_allclose(Executable(artifact, threads).run(feeds)[0], expected, atol=1e-4)


def test_a_workspace_full_of_nan_changes_no_result(artifact):
    feeds, used = {"image": floats(2, 3, 5, 9)}, Executable(artifact, 2)
    assert np.isnan(used.run({"image": np.full((4, 3, 5, 40), np.nan, np.float32)})[0]).all()
    (result,) = used.run(feeds)
    assert np.isfinite(result).all()
    np.testing.assert_array_equal(result, Executable(artifact, 2).run(feeds)[0])


def test_concurrent_calls_agree(artifact):
    executable, feeds = Executable(artifact, 2), [{"image": floats(1 + i % 3, 3, 5, 5 + 4 * i)} for i in range(8)]
    expected = [executable.run(x)[0] for x in feeds]
    with ThreadPoolExecutor(4) as threads:
        for result, wanted in zip(threads.map(executable.run, feeds * 25), expected * 25, strict=True):
            np.testing.assert_array_equal(result[0], wanted)


@pytest.mark.parametrize("after", [ops.neg, lambda rows: ops.matmul(rows, weight(64, 32))], ids=["generic", "matmul"])
def test_a_bad_index_in_any_task_raises_an_error(after):
    """The caller starts on the first tasks and a worker on the last ones."""
    graph = traced(lambda index: after(ops.gather(weight(10, 64), index)), index=((20_000,), int64))
    executable, good = Executable(compiler.compile_graph(graph, HOST), 2), np.arange(20_000) % 20 - 10
    (expected,) = executable.run({"index": good})
    for position, bad in [(-1, 10), (10_001, -11), (15_000, 2**40), (0, 10)] * 5:
        index = good.copy()
        index[position] = bad
        with pytest.raises(RunError, match="an index is out of range"):
            executable.run({"index": index})
    np.testing.assert_array_equal(executable.run({"index": good})[0], expected)
    assert np.float32(1e-38) * np.float32(0.01) > 0, "the failed task left subnormals flushed"


def test_the_entry_points_grow_only_in_their_tables():
    def lines(count):
        def layers(*inputs):
            return [ops.matmul(ops.matmul(x, weight(8, 8)), weight(8, 8)) for x in inputs]

        graph = traced(layers, **{f"x{number}": ("rows", 8) for number in range(count)})
        return compiler.show(graph, make_plan(graph, HOST), "llvm").count("\n")

    assert lines(30) == lines(3)


@pytest.mark.parametrize("count", [20, 70])
def test_tensors_of_many_open_lengths_are_joined(count):
    graph = traced(lambda *parts: ops.concat(parts, 0), **{f"x{i}": (f"n{i}", 3) for i in range(count)})
    feeds = {f"x{i}": floats(i * 7 % 5, 3, seed=i) for i in range(count)}
    (result,) = run_guarded(compiler.compile_graph(graph, HOST), feeds)
    np.testing.assert_array_equal(result, np.concatenate(list(feeds.values())))
    assert compiler.compile_graph(graph, get_target("aarch64")).objects
