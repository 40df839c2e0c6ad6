"""Recurrent layers: one product for the inputs of all steps, then a loop that multiplies only the state."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tensmith.compute.tensor import check
from tensmith.dtypes import int64
from tensmith.graph import Value, constant
from tensmith.loops import expr as e
from tensmith.loops.expr import Expr
from tensmith.ops.activations import sigmoid, tanh
from tensmith.ops.arithmetic import add, less, mul, sub, where
from tensmith.ops.arranging import flip
from tensmith.ops.control import loop
from tensmith.ops.elementwise import as_value, elementwise
from tensmith.ops.indexing import gather
from tensmith.ops.products import matmul
from tensmith.ops.views import expand, narrow, reshape, swap_axes
from tensmith.runtime.abi import Fault

Activation = Callable[[Value], Value]


@dataclass(frozen=True)
class Recurrence:
    """One direction of one layer. Weights are [gates * width, inputs], and `lengths` holds each sequence's steps.

    Its methods take x as [steps, batch, inputs] and the first states as [batch, width]. They give the output of every
    step, which is zero past a sequence's length, followed by the last states.
    """

    input_weights: Value
    state_weights: Value
    input_bias: Value
    state_bias: Value
    reverse: bool = False
    lengths: Value | None = None

    def rnn(self, x: Value, state: Value, activation: Activation = tanh) -> list[Value]:
        return self._run(
            x, [state], lambda given, h: [activation(add(matmul(h, swap_axes(self.state_weights)), given))]
        )

    def gru(
        self, x: Value, state: Value, gate: Activation = sigmoid, candidate: Activation = tanh, reset_last: bool = False
    ) -> list[Value]:
        """The gates are update, reset, candidate. With `reset_last`, the reset applies after the state's product."""
        weights = swap_axes(self.state_weights)

        def step(given: Value, h: Value) -> list[Value]:
            own = add(matmul(h, weights), self.state_bias) if reset_last else matmul(h, self._gates(weights, 0, 2))
            update, reset = (gate(add(self._gates(given, i), self._gates(own, i))) for i in (0, 1))
            kept = mul(reset, self._gates(own, 2)) if reset_last else matmul(mul(reset, h), self._gates(weights, 2))
            return [add(mul(sub(1, update), candidate(add(self._gates(given, 2), kept))), mul(update, h))]

        return self._run(x, [state], step, with_state_bias=not reset_last)

    def lstm(
        self, x: Value, state: Value, cell: Value, gate: Activation = sigmoid, candidate: Activation = tanh,
        squash: Activation = tanh, peepholes: Value | None = None, coupled: bool = False,
    ) -> list[Value]:  # fmt: skip
        """The gates are input, output, forget, candidate. If `coupled`, it forgets as much as it takes in."""

        def step(given: Value, h: Value, c: Value) -> list[Value]:
            sums = add(matmul(h, swap_axes(self.state_weights)), given)

            def opening(i: int, c: Value) -> Value:
                own = self._gates(sums, i)
                return gate(add(own, mul(self._gates(peepholes, i), c)) if peepholes else own)

            taken = opening(0, c)
            c = add(mul(sub(1, taken) if coupled else opening(2, c), c), mul(taken, candidate(self._gates(sums, 3))))
            return [mul(opening(1, c), squash(c)), c]

        return self._run(x, [state, cell], step)

    def _gates(self, x: Value, first: int, count: int = 1) -> Value:
        width = self.state_weights.shape[1]
        return narrow(x, -1, first * width, count * width)

    def _run(
        self, x: Value, states: Sequence[Value], step: Callable[..., list[Value]], with_state_bias: bool = True
    ) -> list[Value]:
        steps, batch = x.shape[:2]
        shape = (batch, self.state_weights.shape[1])
        bias = add(self.input_bias, self.state_bias) if with_state_bias else self.input_bias
        given = add(matmul(reshape(x, (steps * batch, x.shape[2])), swap_axes(self.input_weights)), bias)
        lengths = self.lengths and _checked_length(steps, reshape(self.lengths, (batch, 1)))

        def trip(number: Value, *old: Value) -> list[Value]:
            time = sub(steps - 1, number) if self.reverse else number
            new = step(gather(reshape(given, (steps, batch, given.shape[1])), time), *old)
            if lengths is None:
                return [constant(True), *new, new[0]]
            live = less(time, lengths)
            return [
                constant(True),
                *(where(live, *pair) for pair in zip(new, old, strict=True)),
                where(live, new[0], 0),
            ]

        first = [reshape(expand(state, shape), shape) for state in states]
        *last, outputs = loop(as_value(steps, int64), constant(True), first, trip)
        outputs = reshape(outputs, (steps, *shape))
        return [flip(outputs, 0) if self.reverse else outputs, *last]


@elementwise
def _checked_length(steps: Expr, length: Expr) -> Expr:
    return e.cast(check(length, e.in_range(length, 0, steps + 1), Fault.BAD_VALUE), int64)
