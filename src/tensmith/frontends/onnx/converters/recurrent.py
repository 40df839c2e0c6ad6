"""RNN, GRU and LSTM."""

from collections.abc import Iterator
from functools import partial

from tensmith import ops
from tensmith.dtypes import int64
from tensmith.errors import ModelError
from tensmith.frontends.onnx.converters.named_activations import named_activation
from tensmith.frontends.onnx.registry import Node, converter
from tensmith.graph import Kind, Value
from tensmith.ops.recurrent import Activation
from tensmith.ops.requirements import expect_rank
from tensmith.sym import Dim

_GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
_USUAL_ACTIVATIONS = {"RNN": ("Tanh",), "GRU": ("Sigmoid", "Tanh"), "LSTM": ("Sigmoid", "Tanh", "Tanh")}
_REVERSALS = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}


@converter(*_GATES)
def _recurrent(node: Node) -> list[Value]:
    for position in range(3):
        expect_rank(node[position], 3, f"input {position}")
    reversals = node.choice("direction", _REVERSALS)
    activations = _activations(node, len(reversals))
    runs = [_run(node, direction, reverse, next(activations)) for direction, reverse in enumerate(reversals)]
    outputs, *states = zip(*runs, strict=True)
    every_step = ops.concat([ops.unsqueeze(y, [1]) for y in outputs], 1)
    last = [ops.concat([ops.unsqueeze(y, [0]) for y in state], 0) for state in states]
    return [ops.move_axis(y, -2, 0) if node.attribute("layout", 0) else y for y in (every_step, *last)]


def _activations(node: Node, directions: int) -> Iterator[list[Activation]]:
    """Those of each direction in turn."""
    usual = _USUAL_ACTIVATIONS[node.op_type]
    names = node.attribute("activations", usual * directions)
    if len(names) < len(usual) * directions:
        raise ModelError(f"it needs {len(usual) * directions} activations, not {names}")
    alphas, betas = (iter(node.attribute(f"activation_{name}", ())) for name in ("alpha", "beta"))
    for direction in range(directions):
        own = [named_activation(name, alphas, betas) for name in names[direction * len(usual) :][: len(usual)]]
        if (bound := node.attribute("clip", None)) is not None:
            own[:2] = [partial(_clipped, activation, bound) for activation in own[:2]]  # an LSTM's cell is left whole
        yield own


def _clipped(activation: Activation, bound: float, x: Value) -> Value:
    return activation(ops.clip(x, -bound, bound))


def _run(node: Node, direction: int, reverse: bool, activations: list[Activation]) -> list[Value]:
    def given(position: int) -> Value:
        batch_first = node.attribute("layout", 0) and position in (0, 5, 6)
        return ops.widen(ops.swap_axes(node[position], 0, 1) if batch_first else node[position])

    def own(position: int, *shape: Dim) -> Value:
        if node.optional(position) is None:
            return ops.full(shape, 0, x.dtype)
        return ops.reshape(ops.narrow(given(position), 0, direction, 1), shape)

    x, width = given(0), node[2].shape[2]
    rows, state_shape = _GATES[node.op_type] * width, (x.shape[1], width)
    biases = ops.split(own(3, 2 * rows), 0, [rows, rows])
    layer = ops.Recurrence(
        own(1, rows, node[1].shape[2]), own(2, rows, width), biases[0], biases[1], reverse, node.optional(4)
    )
    if node.op_type == "RNN":
        results = layer.rnn(x, own(5, *state_shape), activations[0])
    elif node.op_type == "GRU":
        reset_last = bool(node.attribute("linear_before_reset"))
        results = layer.gru(x, own(5, *state_shape), activations[0], activations[1], reset_last)
    else:
        gate, candidate, squash = activations
        peepholes, coupled = node.optional(7) and own(7, 3 * width), bool(node.attribute("input_forget"))
        results = layer.lstm(x, own(5, *state_shape), own(6, *state_shape), gate, candidate, squash, peepholes, coupled)
    outputs, *states = results
    lengths = ops.reshape(node[4], (-1, 1)) if node.optional(4) else ops.as_value(x.shape[0], int64)
    if not all(map(_is_zero, filter(None, map(node.optional, (5, 6))))):
        # ONNX Runtime gives an empty sequence zeros as its last states, not its first ones.
        states = [_zero_where(ops.equal(lengths, 0), state) for state in states]
    return [ops.as_result(y, node[0].dtype) for y in (outputs, *states)]


def _is_zero(state: Value) -> bool:
    """Exporters spell the default state out, as zeros that are spread over the batch."""
    while state.op and state.op.kind == Kind.VIEW and state.inputs:
        state = state.inputs[0]
    return state.data is not None and not state.data.any()


def _zero_where(condition: Value, x: Value) -> Value:
    return x if condition.data is not None and not condition.data.any() else ops.where(condition, 0, x)
