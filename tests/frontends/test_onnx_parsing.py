"""Large weights are read where they lie in the file."""

import errno
import gc
import tracemalloc
from copy import deepcopy
from pathlib import Path

import numpy as np
import onnx
import pytest
from google.protobuf.message import DecodeError
from onnx import numpy_helper
from onnx_text import floats, model

import tensmith as ts
from tensmith.frontends.onnx import import_onnx, read_onnx
from tensmith.frontends.onnx.parsing import parse_model
from tensmith.frontends.onnx.tensors import TensorReader
from tensmith.runtime.memory import FileMap

COUNT = 20_000
WEIGHTS = {"w": floats(COUNT), "small": floats(1), "b": floats(COUNT, seed=1), "unused": np.arange(COUNT) > 5}
X = floats(COUNT, seed=2)
EXPECTED = X * WEIGHTS["w"] + WEIGHTS["b"]


def scaling(inputs="", result="y = Identity(s)", weights=WEIGHTS):
    proto = model(f"(float[n] x{inputs}) => (float[?] y) {{ p = Mul(x, w) s = Add(p, b) {result} }}")
    proto.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in weights.items())
    proto.graph.doc_string, proto.model_version = "after the initializers", -3
    return proto


def test_it_gives_what_protobuf_does():
    file = read_onnx((proto := scaling()).SerializeToString())
    assert file.model.ByteSize() < 2 * COUNT
    for tensor, (name, array) in zip(file.model.graph.initializer, WEIGHTS.items(), strict=True):
        assert tensor.name == name
        np.testing.assert_array_equal(TensorReader(file).read(tensor), array, strict=True)
    del file.model.graph.initializer[:], proto.graph.initializer[:]
    assert file.model == proto


def test_damage_is_refused_where_protobuf_refuses_it():
    content, rng = scaling().SerializeToString(), np.random.default_rng(0)
    damaged = [content[:end] for end in (*range(200), *range(len(content) - 50, len(content)), len(content) // 2)]
    damaged += [content[:at] + rng.bytes(1) + content[at + 1 :] for at in range(200)]
    for data in damaged:
        try:
            onnx.ModelProto.FromString(data)
        except DecodeError:
            with pytest.raises(DecodeError):
                parse_model(memoryview(data))


KEEPERS = {
    "a graph": (scaling(), lambda path: (graph := import_onnx(path), lambda: ts.compile(graph)(X))[1]),
    "a model that compiles when it runs": (
        scaling(", int64[1] axes", "y = Unsqueeze(s, axes)"),
        lambda path: (compiled := ts.compile(path), lambda: compiled(X, [0])[0])[1],
    ),
    "a session with defaults": (
        scaling(", float[1] small"),
        lambda path: (x := ts.InferenceSession(path), lambda: x.run(None, {"x": X, "small": X[:1]})[0])[1],
    ),
}


@pytest.mark.parametrize("external", [False, True])
@pytest.mark.parametrize(("proto", "keep"), KEEPERS.values(), ids=KEEPERS)
def test_what_is_kept_outlives_the_files(tmp_path, proto, keep, external):
    onnx.save(deepcopy(proto), path := tmp_path / "m.onnx", save_as_external_data=external)
    run = keep(path)
    for file in tmp_path.iterdir():
        file.write_bytes(bytes(file.stat().st_size))
    np.testing.assert_allclose(run(), EXPECTED, atol=1e-5)


def test_a_session_makes_no_copy_of_the_weights_but_its_own(tmp_path):
    large = np.ones(1 << 22, np.float32)
    onnx.save(scaling(weights={"w": large, "b": large}), path := tmp_path / "m.onnx")
    ts.InferenceSession(path)  # imports
    threshold = gc.get_threshold()
    tracemalloc.start()
    try:
        ts.InferenceSession(path)
        _, peak = tracemalloc.get_traced_memory()  # the model's own block is mapped, and does not count
    finally:
        tracemalloc.stop()
    assert peak < large.nbytes and gc.get_threshold() == threshold


def test_pages_that_are_locked_in_memory_break_nothing(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EINVAL, "Invalid argument")

    monkeypatch.setattr(FileMap, "madvise", refuse)
    large = floats(1 << 20)
    onnx.save(scaling(weights={"w": large, "b": large}), path := tmp_path / "m.onnx")
    np.testing.assert_array_equal(ts.compile(path)(np.ones_like(large)), 2 * large)


def test_a_stateful_model_lets_go_of_its_file(tmp_path):
    large = np.ones(1 << 22, np.float32)
    onnx.save(scaling(weights={"w": large, "b": large}), path := tmp_path / "m.onnx")
    stateful = ts.StatefulModel(path, {"y": "x"})
    assert stateful.ties and str(path) not in Path("/proc/self/maps").read_text()
