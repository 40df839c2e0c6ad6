"""Subnormal floats are kept, unless the target asks for them to be flushed."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from graphs import traced
from native import run
from onnx_text import floats
from onnx_text import model as parse

import tensmith as ts
from tensmith import ops
from tensmith.codegen import subnormals
from tensmith.dispatch.records import Machine

TINY = np.float32(2.0**-140)
FLUSHING = ts.Target(flush_subnormals=True)
ONES = np.ones((16, 16), np.float32)


def summing(x):
    image, window = ops.reshape(x, (1, 16, 8, 8)), ops.Window.square(1)
    return (
        ops.matmul(x, ts.constant(ONES)),
        ops.conv(image, ts.constant(ONES[..., None, None]), None, window),
        ops.mul(x, 16.0),
    )


def test_the_target_decides_whatever_is_in_the_caches():
    for target, expected in [(None, 16 * TINY), (FLUSHING, 0), ("host -flush-subnormals=1", 0), ("host", 16 * TINY)]:
        for y in ts.compile(traced(summing, x=(64, 16)), target=target)(np.full((64, 16), TINY)):
            assert (y == expected).all()
        assert TINY * np.float32(2) > 0, "the caller has its own mode back"


def test_tuning_records_apply_either_way():
    assert Machine.of(FLUSHING) == Machine.of(ts.Target())


def test_a_flag_that_is_neither_on_nor_off_is_refused():
    with pytest.raises(ts.TargetError, match="must be 0 or 1"):
        ts.Target("host -flush-subnormals=no")
    with pytest.raises(ts.TargetError, match="must be True or False"):
        ts.Target(flush_subnormals="0")


@pytest.mark.parametrize(("entry", "expected"), [(None, 2 * TINY), ("0", 2 * TINY), ("1", 0)])
def test_a_session_flushes_if_its_config_entry_says_so(entry, expected):
    options = ts.SessionOptions()
    if entry:
        options.add_session_config_entry("session.set_denormal_as_zero", entry)
    session = ts.InferenceSession(parse("(float[4] x) => (float[4] y) { y = Add(x, x) }"), options)
    assert (session.run(None, {"x": np.full(4, TINY)})[0] == expected).all()


def test_the_logarithm_of_a_subnormal_probability_is_finite():
    weights, logits = np.eye(4, dtype=np.float32).repeat(8, 0), np.zeros((64, 32), np.float32)
    logits[:, 0] = np.linspace(60, 95, 64)
    graph = traced(lambda x: ops.log(ops.matmul(ops.softmax(x), ts.constant(weights))), x=logits.shape)
    np.testing.assert_allclose(ts.compile(graph)(logits)[:, 1], np.log(8) - logits[:, 0], rtol=1e-5)


@pytest.mark.parametrize("queries", [1, 20], ids=["decoding", "blocks"])
def test_attention_keeps_subnormal_inputs_and_results(queries):
    def model(query, keys, values):
        return ops.mul(ops.attention(query, keys, values, scale=2.0**10).output, 2.0)

    feeds = {
        "query": floats(1, 2, queries, 8) * np.float32(2.0**-134),
        "keys": floats(1, 2, 9, 8) * np.float32(2.0**123),
        "values": floats(1, 2, 9, 8, seed=1) * np.float32(2.0**-132),
    }
    graph = traced(model, **{name: x.shape for name, x in feeds.items()})
    assert "attention" in str(graph)
    query, keys, values = (x.astype(np.float64) for x in feeds.values())
    weights = np.exp(query @ keys.swapaxes(-1, -2) * 2.0**10)
    expected = 2 * weights @ values / weights.sum(-1, keepdims=True)
    np.testing.assert_allclose(ts.compile(graph).run(feeds)[0], expected, rtol=0, atol=1e-3 * abs(expected).max())


def call_in_a_thread_that_flushes(path):
    model, x = ts.load(path, threads=2), np.full(1 << 20, TINY)
    expected, target = (2 * x).tobytes(), ts.Target()
    run(lambda: subnormals._write_mode(target, subnormals._read_mode(target) | subnormals._flush_bits(target)))
    assert all(model(x).tobytes() == expected for _ in range(20))
    assert not (2 * x).view(np.int32).any(), "the caller has its own mode back"


def test_neither_the_caller_nor_the_workers_flush_because_some_library_does(tmp_path):
    ts.compile(parse("(float[n] x) => (float[n] y) { y = Add(x, x) }"), threads=2).save(tmp_path / "m.tsm")
    folders = [str(Path(__file__).parent), str(Path(__file__).parents[1] / "support")]
    code = f"import sys; sys.path += {folders}; import test_subnormals as t; t.call_in_a_thread_that_flushes('m.tsm')"
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True, timeout=300)
