"""Whole models with dynamic sizes: each assembles for two architectures, and one build matches the processor's."""

from functools import cache

import decoders
import numpy as np
import onnx_text
import pytest
from onnx import numpy_helper
from onnx_text import floats
from ptxas import assemble

import tensmith as ts


def words(batch, length):
    ids = np.random.default_rng(length).integers(30000, size=(batch, length))
    return {
        "input_ids": ids,
        "attention_mask": np.int64(np.arange(length) <= length - 1 - np.arange(batch)[:, None] % 2),
    }


def image(*shape):
    return {"x": floats(shape[0], 3, *shape[1:])}


def lstm_in_a_loop():
    """Each trip takes a chunk of the sequence through the layer, and passes its state on."""
    proto = onnx_text.model("""
    (int64 chunks, float[n, t, b, 6] x, float[1, b, 8] first)
    => (float[?, t, 1, b, 8] y, float[1, b, 8] h) <bool go = {1}> {
        h, c, y = Loop (chunks, go, first, first)
            <body = trip (int64 i, bool more, float[1, b, 8] h0, float[1, b, 8] c0)
            => (bool again, float[1, b, 8] h1, float[1, b, 8] c1, float[t, 1, b, 8] ys) {
            again = Identity(more)
            chunk = Gather(x, i)
            ys, h1, c1 = LSTM <hidden_size = 8> (chunk, w, r, bias, "", h0, c0)
        }>
    }""")
    weights = {"w": floats(1, 32, 6), "r": floats(1, 32, 8), "bias": floats(1, 64)}
    proto.graph.initializer.extend(numpy_helper.from_array(array / 2, name) for name, array in weights.items())
    return proto


def chunks(count, steps, batch):
    return {"chunks": np.array(count), "x": floats(count, steps, batch, 6), "first": floats(1, batch, 8)}


def tokens(batch, past, new):
    (feeds,) = decoders.steps([new], [past] * batch)
    return feeds | decoders.caches(batch, past, 0.5)


# Each with its dynamic shapes, what makes its inputs, the sizes for the simulator, and more for a real GPU.
MODELS = {
    "minilm": ("minilm", {"input_ids": (None, None)}, words, [(1, 1), (1, 9), (2, 5)], [(1, 128), (32, 77), (3, 512)]),
    "resnet18": (
        "resnet18",
        {"x": (None, 3, None, None)},
        image,
        [(1, 9, 32), (2, 33, 7)],
        [(1, 224, 224), (9, 97, 300)],
    ),
    "lstm": (lstm_in_a_loop(), None, chunks, [(1, 1, 1), (3, 4, 2), (2, 1, 35)], [(20, 9, 130)]),
    "decoder": (decoders.decoder(), None, tokens, [(1, 0, 5), (1, 5, 1), (2, 70, 2)], [(3, 0, 300), (8, 1200, 1)]),
}


@cache
def on_the_processor(name):
    return ts.compile(*MODELS[name][:2])


@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
@pytest.mark.parametrize("name", MODELS)
def test_it_assembles(name, arch, tmp_path):
    assert assemble(ts.compile(*MODELS[name][:2], target=arch).artifact, arch, tmp_path, optimize=False)


@pytest.mark.parametrize("gpu", ["lazily", "hardware"], indirect=True)
@pytest.mark.parametrize("name", MODELS)
def test_one_build_matches_the_processor_at_several_sizes(gpu, name, request):
    source, shapes, make, small, large = MODELS[name]
    model = ts.compile(source, shapes, target=gpu)
    for sizes in small + large * ("hardware" in request.fixturenames):
        feeds = make(*sizes)
        for result, wanted in zip(model.run(feeds), on_the_processor(name).run(feeds), strict=True):
            np.testing.assert_allclose(result, wanted, rtol=0, atol=1e-4 * abs(wanted).max(), strict=True)
