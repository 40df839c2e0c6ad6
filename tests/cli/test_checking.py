"""`tensmith bench --check`."""

import json

import numpy as np
import onnx
import pytest
from onnx.numpy_helper import from_array
from onnx_text import model

import tensmith as ts
from tensmith.bench.reports import Deviation
from tensmith.cli import main
from tensmith.cli.checking import deviation


def bench(capsys, *arguments):
    with pytest.raises(SystemExit):
        main(["bench", *map(str, arguments), "--seconds", "0", "--check"])
    return capsys.readouterr()


def test_the_error_is_that_of_the_narrow_build_on_the_given_inputs(tmp_path, capsys):
    rng, net = np.random.default_rng(0), model("(float[128, 256] x) => (float[128, 256] y) { y = MatMul(x, w) }")
    x, w = rng.standard_normal((128, 256), np.float32), rng.standard_normal((256, 256), np.float32)
    net.graph.initializer.append(from_array(w, "w"))
    onnx.save(net, path := tmp_path / "net.onnx")
    np.save(inputs := tmp_path / "x.npy", x)
    exact = x.astype(np.float64) @ w
    error = np.abs(ts.compile(path, precision="int16")(x) - exact).max() / np.abs(exact).max()
    report = json.loads(bench(capsys, path, inputs, "--precision", "int16", "--json").out)
    assert report["median_ms"] > 0 and report["check"][0]["relative_error"] == pytest.approx(error, abs=2e-6)
    assert "int16 against fp32, on made-up inputs" in bench(capsys, path, "--precision", "int16").out
    assert "--precision other than fp32" in bench(capsys, path).err


def test_the_figures():
    got, expected = np.float32([[3, 4.5], [4, 3]]), np.float32([[3, 4], [3, 4]])
    assert deviation("y", got, expected) == Deviation("y", 1, 0.25, pytest.approx(1.5 / 50**0.5), 0.5)
    assert deviation("y", *np.float32([[np.nan], [np.nan]])) == Deviation("y", 0, 0, 0)
    assert deviation("y", *np.float32([[np.inf], [1]])).problem and deviation("y", np.ones(1), np.ones(2)).problem
