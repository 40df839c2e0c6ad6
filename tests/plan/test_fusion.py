import numpy as np
import pytest
from graphs import conv, mixed, traced, weight
from guarded import run_guarded
from native import HOST
from onnx_text import floats
from reference import run_reference

from tensmith import compiler, ops
from tensmith.dispatch import Choice
from tensmith.dispatch.history import ApplyChoices
from tensmith.plan import make_plan
from tensmith.plan.planner import plan_and_sites


def groups(function, **inputs):
    graph = traced(function, **inputs)
    return [" ".join(graph.nodes[i].op.name for i in group.nodes) for group in make_plan(graph, HOST).groups()]


def test_a_product_takes_its_views_bias_activation_and_residual():
    def model(x, skip):
        return ops.relu(ops.add(ops.add(ops.matmul(ops.swap_axes(x), weight(8, 16)), weight(16)), skip))

    assert groups(model, x=(8, 30), skip=(30, 16)) == ["transpose matmul add add relu"]


def test_a_normalisation_is_one_kernel():
    assert len(groups(lambda x: ops.layer_norm(x, weight(64), weight(64, seed=1)), x=("n", 64))) == 1


def test_an_epilogue_ends_at_a_value_that_the_caller_wants():
    def model(x):
        hidden = ops.relu(ops.matmul(x, weight(8, 16)))
        return [hidden, ops.tanh(hidden)]

    assert groups(model, x=(4, 8)) == ["matmul relu", "tanh"]


def test_a_costly_value_with_two_readers_is_computed_once():
    def model(x):
        shared = ops.tanh(x)
        return [ops.reduce("add", shared, [0]), ops.reduce("max", shared, [1])]

    assert sum("tanh" in group for group in groups(model, x=(40, 50))) == 1


@pytest.mark.parametrize("fusion", [True, False])
def test_fusion_changes_no_result(fusion):
    graph, feeds = mixed(), {"image": floats(2, 3, 5, 6)}
    (result,) = run_guarded(compiler.build(graph, make_plan(graph, HOST, fusion=fusion)), feeds)
    np.testing.assert_allclose(result, run_reference(graph, feeds)[0], atol=1e-4)


def test_two_convolutions_are_chained_by_regions():
    graph = traced(lambda x: conv(ops.relu(conv(x, 8)), 5, seed=1), x=(1, 3, 21, 18))
    *_, site = plan_and_sites(graph, HOST)[1]
    ((default, space),) = site.spaces()
    smallest = {knob: values[0] for knob, values in space.items()}
    with ApplyChoices({site.query.place: Choice(default.implementation, smallest | {"length": 2})}):
        plan = make_plan(graph, HOST)
    assert [graph.nodes[group.anchor].op.name for group in plan.steps[0].groups] == ["conv", "conv"]
    feeds = {"x": floats(1, 3, 21, 18)}
    (result,) = run_guarded(compiler.build(graph, plan), feeds)
    np.testing.assert_allclose(result, run_reference(graph, feeds)[0], atol=1e-3)


def test_a_wide_concatenation_is_cut_into_small_kernels():
    def model(x):
        return ops.concat([ops.narrow(x, 1, i, 1) for i in reversed(range(200))], 1)

    graph, feeds = traced(model, x=(3, 200)), {"x": floats(3, 200)}
    plan = make_plan(graph, HOST)
    assert max(sum(len(graph.nodes[i].inputs) for i in group.nodes) for group in plan.groups()) < 100
    np.testing.assert_array_equal(run_guarded(compiler.build(graph, plan), feeds)[0], feeds["x"][:, ::-1])
