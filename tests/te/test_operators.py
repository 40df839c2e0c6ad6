"""Users' kernels inside models: as new operators, and as rivals of the package's kernels."""

import cloudpickle
import numpy as np
import onnx_text
import pytest
from onnx_text import floats

import tensmith as ts
from tensmith import autotune, ops, te
from tensmith.autotune import ApplyConfig, Choice
from tensmith.frontends.onnx.registry import CONVERTERS
from tensmith.kernels.registry import REGISTERED, with_registered


def configs(model):
    return [kernel.config for kernel in model.artifact.kernels if kernel.config]


@pytest.fixture
def norm():
    @te.operator(onnx="test.te.Norm")
    def norm(x, epsilon=0.0):
        k = te.reduce_axis((0, x.shape[1]))
        squares = te.compute(x.shape[:1], lambda i: te.sum(x[i, k] * x[i, k], axis=k))
        return te.compute(x.shape, lambda i, j: x[i, j] * te.rsqrt(squares[i] + epsilon))

    yield norm
    del CONVERTERS["test.te", "Norm"]


def normed(x, epsilon=0.0):
    return x / np.sqrt((x * x).sum(1, keepdims=True) + epsilon)


def test_an_operator_runs_a_custom_onnx_node_between_others(norm):
    graph = """(float[n, 20] x) => (float[20, n] y) {
        t = Transpose(x)  u = test.te.Norm <epsilon = 0.5> (t)  y = Relu(u)
    }"""
    model = ts.compile(onnx_text.model(graph, imports=', "test.te": 1'))
    for x in (floats(3, 20), floats(37, 20)):
        np.testing.assert_allclose(model(x), np.maximum(normed(x.T, 0.5), 0), atol=1e-6)
    assert configs(model) == ["direct"]


def test_an_operator_folds_constants_and_gives_several_results(norm):
    @te.operator
    def both(a, b):
        return te.compute(a.shape, lambda *i: a[i] + b[i]), te.compute(a.shape, lambda *i: a[i] - b[i])

    w, x = floats(4, 5), floats(4, 5, seed=1)
    with ts.GraphBuilder() as builder:
        folded = norm(ts.constant(w))
        graph = builder.finish(both(builder.input("x", x.shape), folded))
    assert folded.data is not None
    np.testing.assert_allclose(ts.compile(graph)(x), [x + normed(w), x - normed(w)], atol=1e-6)


def test_an_operator_takes_the_override_of_the_target_that_it_is_built_for():
    @te.generic_func
    def filled(x):
        return te.compute(x.shape, lambda i: x[i] + 1)

    filled.register("mine")(lambda x: te.compute(x.shape, lambda i: x[i] + 2))
    with ts.GraphBuilder() as builder:
        graph = builder.finish([te.operator(filled)(builder.input("x", (3,)))])
    assert [ts.compile(graph, target=x)(np.zeros(3, np.float32))[0] for x in ("llvm", "llvm -keys=mine")] == [1, 2]


def test_an_operator_cannot_take_a_standard_ones_place():
    for name in ("Relu", "com.microsoft.Gelu"):
        with pytest.raises(ts.InputError, match="a domain of your own"):
            te.operator(lambda x: x, onnx=name)


@pytest.fixture
def matmul():
    registry = autotune.dispatcher("matmul")

    def implementation(sign):
        def rows(cfg, a, b):
            if a.ndim != 2:
                return None
            k = te.reduce_axis((0, b.shape[0]))
            c = te.compute((a.shape[0], b.shape[1]), lambda i, j: te.sum(sign * a[i, k] * b[k, j], axis=k))
            s = te.create_schedule(c.op)
            cfg.define_knob("unroll", [False, True])
            s[c].vectorize(c.op.axis[1])
            if cfg["unroll"].val:
                s[c].unroll(k)
            return s, [a, b, c]

        return rows

    registry.register("rows", implementation(1))
    registry.register("wrong", implementation(-1))
    yield registry
    for name in list(registry.kernels):
        registry.unregister(name)


def dense(shape):
    with ts.GraphBuilder() as builder:
        return builder.finish([ops.tanh(ops.matmul(builder.input("x", shape), ts.constant(floats(6, 21))))])


def test_an_implementation_runs_only_where_it_is_chosen(matmul, caplog):
    x = floats(5, 6)
    assert configs(ts.compile(dense(x.shape)))[0].startswith("matmul ")
    with ApplyConfig(Choice("rows", {"unroll": True})):
        model = ts.compile(dense(("n", 6)))
    assert configs(model) == ["rows unroll=True"]
    np.testing.assert_allclose(model(x), np.tanh(x @ floats(6, 21)), atol=1e-5)
    matmul.register("direct", matmul.kernels["rows"].function)
    matmul.register("misshapen", lambda cfg, a, b: te.compute((1, 1), lambda i, j: a[i, j]))
    assert (
        configs(ts.compile(dense(x.shape))) == ["direct unroll=False"] and caplog.text.count("'misshapen' is left") == 1
    )
    with pytest.raises(ts.InputError, match="Tensmith's own"):
        matmul.register("generic", print)
    with pytest.raises(ts.InputError, match=r"take implementations: .*conv"):
        autotune.dispatcher("matmull")


def test_a_build_names_the_context_that_chose_an_implementation(matmul):
    class Mine(autotune.DispatchContext):
        def query(self, query):
            return [Choice("rows", {"unroll": False})]

    with Mine():
        kernels = ts.compile(dense((5, 6))).artifact.kernels
    assert [(x.config, x.source) for x in kernels if x.config] == [("rows unroll=False", "Mine")]


def test_a_worker_forgets_the_implementations_of_an_earlier_program():
    sent = cloudpickle.dumps(with_registered(lambda: autotune.dispatcher("softmax").kernels))
    autotune.dispatcher("softmax").register("earlier", print)
    before = dict(REGISTERED)
    try:
        assert cloudpickle.loads(sent)() == {}
    finally:
        REGISTERED.update(before, softmax={})


def test_the_tuner_measures_and_checks_implementations_in_its_workers(matmul):
    (task,) = autotune.extract_from_program(dense((5, 6)))
    tuner = autotune.BayesianTuner(task)
    tuner.tune(3, autotune.measure_option(autotune.LocalBuilder(n_parallel=1), autotune.LocalRunner(repeat=1)))
    errors = {choice.implementation: trial.error for choice, trial in tuner.trials.items()}
    assert errors == {"matmul": None, "rows": None, "wrong": "wrong"}


def test_tune_finds_an_operators_better_implementation(tmp_path, monkeypatch):
    """The run ends when both are measured, long before its budget, which only a very slow machine would need."""
    monkeypatch.setattr("tensmith.autotune.verifier._LONGEST_TIMING", 0.1)
    monkeypatch.setattr("tensmith.autotune.verifier._LONGEST_COMPARISON", 0.1)

    def product(a, b, repeats):
        k, r = te.reduce_axis((0, 64)), te.reduce_axis((0, repeats))
        return te.compute((64, 64), lambda i, j: te.sum(a[i, k] * b[k, j] / repeats, axis=[r, k]))

    @te.operator
    def square(a):
        c = product(a, a, 8)
        return te.create_schedule(c.op), [a, c]

    square.register("once")(lambda cfg, a: product(a, a, 1))
    with ts.GraphBuilder() as builder:
        graph = builder.finish([square(builder.input("x", (64, 64)))])
    tuned, x = ts.tune(graph, budget=600, log=tmp_path / "log.jsonl"), floats(64, 64)
    assert configs(tuned) == configs(ts.compile(graph, records=tmp_path / "log.jsonl")) == ["once"]
    np.testing.assert_allclose(tuned(x), x @ x, atol=1e-4)
