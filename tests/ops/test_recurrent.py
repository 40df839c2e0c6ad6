import numpy as np
import pytest
from one_node import OneNode, Open, fixed
from onnx_text import floats

from tensmith.errors import RunError

WIDTH = 19


def layer(op_type, x, *rest, direction="forward", **attributes):
    count, rows = 1 + (direction == "bidirectional"), {"RNN": 1, "GRU": 3, "LSTM": 4}[op_type] * WIDTH
    weights = [fixed(0.3 * floats(count, *shape)) for shape in [(rows, 5), (rows, WIDTH), (2 * rows,)]]
    outputs = 3 if op_type == "LSTM" else 2
    return OneNode(op_type, x, *weights, *rest, outputs=outputs, hidden_size=WIDTH, direction=direction, **attributes)


@pytest.mark.parametrize(
    ("op_type", "attributes"),
    [
        ("RNN", {"direction": "reverse", "activations": ["LeakyRelu"], "activation_alpha": [0.3]}),
        ("GRU", {"clip": 0.7}),
        ("GRU", {"linear_before_reset": 1, "direction": "bidirectional"}),
        ("LSTM", {"input_forget": 1, "clip": 0.7}),
    ],
)
def test_any_length_and_batch(op_type, attributes):
    node = layer(op_type, Open(floats(6, 3, 5), "tb."), **attributes)
    node.matches_runtime()
    node.matches_runtime(x0=floats(1, 1, 5))


def test_sequences_of_different_lengths_with_states_and_peepholes():
    states = [floats(2, 3, WIDTH, seed=seed) for seed in (1, 2)]
    rest = np.int32([6, 1, 4]), *states, fixed(floats(2, 3 * WIDTH))
    node = layer("LSTM", floats(6, 3, 5), *rest, direction="bidirectional")
    node.matches_runtime()
    with pytest.raises(RunError):
        node.run(x4=np.int32([7, 1, 4]))


def test_batch_first():
    layer("GRU", floats(3, 6, 5), layout=1).matches_reference()
