"""Constants are packed into one block, by several threads if they are large."""

import subprocess
import sys
import threading

import numpy as np
import pytest

import tensmith as ts
from tensmith.dtypes import int8, int32, uint8
from tensmith.graph import constant
from tensmith.program import weights
from tensmith.runtime import parallel

AFTER_THE_MAIN_THREAD = """
import threading

def serve():
    threading.main_thread().join()
    import numpy as np, tensmith as ts
    with ts.GraphBuilder() as builder:
        x = builder.input("x", ())
        graph = builder.finish({"y": ts.ops.mul(x, ts.constant(np.ones(1 << 22, np.float32)))})
    print(ts.compile(graph)(2.0).min())

threading.Thread(target=serve).start()
"""


def test_a_thread_compiles_after_the_main_one_has_ended():
    assert subprocess.check_output([sys.executable, "-c", AFTER_THE_MAIN_THREAD], text=True) == "2.0\n"


def test_a_failure_in_another_thread_is_raised(monkeypatch):
    monkeypatch.setattr(parallel, "available_cores", lambda: 2)
    monkeypatch.setattr(parallel, "_BYTES_FOR_A_THREAD", 1)
    here, failed, block = threading.current_thread(), threading.Event(), weights.Weights()

    def pack(array):
        if threading.current_thread() is not here:
            failed.set()
            raise MemoryError
        if array[0]:  # the first is packed as it is placed
            failed.wait(60)
        return array

    for number in range(3):
        block.place(constant(np.full(4, number)), weights.Packing("any", pack))
    with pytest.raises(MemoryError):
        block.block()


@pytest.mark.parametrize("shared", [False, True])
def test_weights_are_packed_for_the_type_that_they_multiply(shared):
    rng = np.random.default_rng(0)
    w, x = rng.integers(-9, 9, (70, 16), np.int8), rng.integers(0, 9, (4, 70), np.int8)
    with ts.GraphBuilder() as builder:
        first, inputs = constant(w), [builder.input(dtype.name, x.shape, dtype) for dtype in (uint8, int8)]
        products = {x.name: ts.ops.matmul(x, first if shared else constant(w), int32) for x in inputs}
        graph = builder.finish({f"of {name}": y for name, y in products.items()})
    for y in ts.compile(graph)(x.astype(np.uint8), x):
        np.testing.assert_array_equal(y, x.astype(np.int32) @ w)
