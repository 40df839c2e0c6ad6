import numpy as np
import pytest
from one_node import OneNode, Open, fixed
from onnx_text import floats


@pytest.mark.parametrize(
    ("shape", "length", "attributes"),
    [
        ((2, 12, 3, 1), 20, {"onesided": 1}),
        ((2, 12, 3, 2), 7, {"inverse": 1}),
        ((2, 9, 2), 17, {"inverse": 1, "onesided": 1}),
        ((2, 1200, 1), None, {"onesided": 1}),  # factors
        ((1, 521, 2), None, {"inverse": 1}),  # a prime
    ],
)
def test_fixed_lengths(shape, length, attributes):
    OneNode("DFT", floats(*shape), length and fixed(length), fixed(1), **attributes).matches_reference()


def test_a_length_known_only_at_run_time():
    node = OneNode("DFT", Open(floats(2, 5, 2), "bn."))
    for length in (1, 2, 64, 3001):
        node.matches_reference(x0=floats(2, length, 2))


def test_short_time_transform():
    node = OneNode("STFT", Open(floats(2, 100, 1), "bn."), fixed(7), fixed(floats(24)))
    node.matches_reference()
    node.matches_reference(x0=floats(1, 24, 1))


def test_mel_weights():
    inputs = fixed(20), np.array(400), fixed(16000), fixed(20, np.float32), np.array(7600, np.float32)
    OneNode("MelWeightMatrix", *inputs).matches_reference()
