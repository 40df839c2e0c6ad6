"""The native entry point, as its callers see it."""

import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from graphs import mixed, traced, weight
from native import HOST
from onnx_text import floats
from reference import run_reference

from tensmith import compiler, ops
from tensmith.dtypes import int64
from tensmith.errors import RunError
from tensmith.runtime.executable import Executable

DRIVER = """
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

void *tensmith_create_pool(void);
void *tensmith_create_context(void *pool, int64_t threads, int64_t workers, int64_t arenas);
int32_t tensmith_destroy_context(void *context);
int32_t tensmith_sizes(int64_t *inputs, int64_t *outputs);
int32_t tensmith_run(void *context, void *weights, int64_t *inputs, int64_t *outputs);

static void *take(size_t bytes) {
    void *memory = aligned_alloc(64, bytes / 64 * 64 + 64);
    if (fread(memory, 1, bytes, stdin) != bytes) exit(1);
    return memory;
}

/* Reads the weights, then the shape and the elements of one image after another. Writes each result. */
int main(void) {
    void *weights = take(WEIGHT_BYTES), *context = tensmith_create_context(tensmith_create_pool(), 2, 1, ARENAS);
    int64_t in[5], out[5];
    while (fread(in + 1, sizeof *in, 4, stdin) == 4) {
        in[0] = (int64_t)take(sizeof(float) * in[1] * in[2] * in[3] * in[4]);
        if (tensmith_sizes(in, out)) return 2;
        size_t bytes = sizeof(float) * out[1] * out[2] * out[3] * out[4];
        out[0] = (int64_t)malloc(bytes);
        if (tensmith_run(context, weights, in, out)) return 3;
        fwrite((void *)out[0], 1, bytes, stdout);
    }
    tensmith_destroy_context(context);
    return 0;
}
"""


@pytest.fixture(scope="module")
def artifact():
    return compiler.compile_graph(mixed(), HOST)


@pytest.mark.skipif(not shutil.which("gcc"), reason="needs a C compiler")
def test_a_c_program_runs_the_objects_at_two_sizes(artifact, tmp_path):
    files = {f"{number}.o": code for number, code in enumerate([artifact.support, *artifact.objects])}
    for name, contents in (files := files | {"driver.c": DRIVER.encode()}).items():
        (tmp_path / name).write_bytes(contents)
    sizes = [f"-DWEIGHT_BYTES={artifact.weights.nbytes}", f"-DARENAS={artifact.arenas}"]
    subprocess.run(["gcc", *sizes, *files, "-pthread", "-lm", "-o", "driver"], cwd=tmp_path, check=True)

    images = [floats(1, 3, 5, 2), floats(3, 3, 5, 7)]
    stream = artifact.weights.tobytes() + b"".join(np.int64(x.shape).tobytes() + x.tobytes() for x in images)
    written = subprocess.run([tmp_path / "driver"], input=stream, capture_output=True, check=True).stdout
    expected = np.concatenate([run_reference(mixed(), {"image": x})[0] for x in images], axis=None)
    np.testing.assert_allclose(np.frombuffer(written, np.float32), expected, atol=1e-4)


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
