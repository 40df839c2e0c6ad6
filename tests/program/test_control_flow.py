import numpy as np
import pytest
from graphs import traced
from guarded import run_guarded
from native import HOST
from onnx_text import floats, ints

from tensmith import compiler, ops
from tensmith.dtypes import bool_, int64
from tensmith.errors import InputError
from tensmith.graph import constant
from tensmith.runtime.executable import Executable


def compiled(function, **inputs):
    return compiler.compile_graph(traced(function, **inputs), HOST)


def test_if_loop_and_nonzero_run_in_one_native_call():
    def model(x, trips):
        def body(trip, kept):
            positive = ops.gather(kept, ops.flat_nonzero(ops.less(0, kept)))
            even = ops.equal(ops.mod(trip, 2), 0)
            (kept,) = ops.cond(even, lambda: [ops.concat([positive, x], 0)], lambda: [ops.sub(positive, 1)])
            return [constant(True), kept, ops.reduce("add", kept, [0])]

        return ops.loop(trips, constant(True), [x], body)

    artifact = compiled(model, x=("n",), trips=((), int64))
    executable, calls = Executable(artifact), []
    native = executable._run
    executable._run = lambda *args: calls.append(args) or native(*args)
    cases = [(floats(50), 5), (floats(3000), 4), (-abs(floats(7)), 2), (floats(0), 3), (floats(9), 0)]
    for x, trips in cases:
        kept, sums = x, []
        for trip in range(trips):
            kept = kept[kept > 0] - 1 if trip % 2 else np.concatenate([kept[kept > 0], x])
            sums.append(kept.sum(dtype=np.float64))
        feeds = {"x": x, "trips": np.int64(trips)}
        for last, stacked in (executable.run(feeds), run_guarded(artifact, feeds)):
            np.testing.assert_array_equal(last, kept, strict=True)
            np.testing.assert_allclose(stacked.ravel(), sums, rtol=1e-4)
    assert len(calls) == len(cases)


def test_carried_values_may_change_places():
    def model(a, b):
        return ops.loop(constant(3), constant(True), [a, b], lambda _, p, q: [constant(True), q, p])

    a, b = floats(5), floats(300)
    first, second = run_guarded(compiled(model, a=("m",), b=("n",)), {"a": a, "b": b})
    assert (first.tolist(), second.tolist()) == (b.tolist(), a.tolist())


def test_a_value_from_outside_a_loop_lasts_through_its_trips():
    def model(x):
        outer = ops.softmax(x, 0)

        def body(_, total):
            return [constant(True), ops.softmax(ops.softmax(ops.softmax(ops.add(total, outer), 1), 0), 1)]

        return ops.loop(constant(3), constant(True), [x], body)

    def softmax(a, axis):
        return np.exp(a) / np.exp(a).sum(axis, keepdims=True)

    x = total = floats(6, 7)
    for _ in range(3):
        total = softmax(softmax(softmax(total + softmax(x, 0), 1), 0), 1)
    np.testing.assert_allclose(run_guarded(compiled(model, x=x.shape), {"x": x})[0], total, rtol=1e-5)


def test_a_branch_that_is_not_taken_requires_nothing():
    def model(x, split):
        return ops.cond(split, lambda: [ops.neg(ops.reshape(x, (2, 3)))], lambda: [ops.reshape(x, (1, -1))])

    executable = Executable(compiled(model, x=("n",), split=((), bool_)))
    assert executable.run({"x": floats(7), "split": np.False_})[0].shape == (1, 7)
    with pytest.raises(InputError, match="cannot be reshaped"):
        executable.run({"x": floats(7), "split": np.True_})


def test_nothing_is_written_to_an_output_that_it_turns_out_not_to_fit():
    artifact = compiled(lambda x: ops.reshape(ops.neg(ops.flat_nonzero(x)), (2, 2)), x=("n",))
    assert run_guarded(artifact, {"x": np.float32([0, 1, 1, 1, 1])})[0].tolist() == [[-1, -2], [-3, -4]]
    with pytest.raises(InputError, match="cannot be reshaped"):
        run_guarded(artifact, {"x": np.ones(5000, np.float32)})


def test_requirements_with_the_same_message_are_each_checked():
    def model(a, b):
        return [ops.arg_extreme("max", x, 0) for x in (a, b)]

    executable = Executable(compiled(model, a=(("m",), int64), b=(("n",), int64)))
    for a, b in ((ints(), ints(1)), (ints(1), ints())):
        with pytest.raises(InputError, match="an empty axis"):
            executable.run({"a": a, "b": b})
