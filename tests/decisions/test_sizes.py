"""Choices by size: a layer with a dynamic dimension runs another choice in each range of its sizes."""

import json
from dataclasses import replace
from itertools import pairwise, product
from pathlib import Path

import numpy as np
import pytest
from native import HOST
from tunable import changed
from twins import assert_close, convolved

import tensmith as ts
from tensmith import compiler, kernels, ops, sym
from tensmith.dispatch import DEFAULT, ApplyConfig, Choice, Range
from tensmith.dispatch.history import ApplyChoices
from tensmith.dispatch.record_json import from_json, to_json
from tensmith.dispatch.records import Machine, Verdict
from tensmith.kernels.gemm.matmul import MatmulKernel
from tensmith.kernels.generic import Generic
from tensmith.plan import Plan, make_plan
from tensmith.plan.planner import plan_and_sites, problem_of
from tensmith.program import make_program
from tensmith.target import get_target

TARGET = replace(HOST, cores=2)
RNG = np.random.default_rng(0)
WEIGHTS = RNG.standard_normal((40, 48), np.float32)
POINTWISE, DEPTHWISE = RNG.standard_normal((32, 16, 1, 1), np.float32), RNG.standard_normal((32, 1, 3, 3), np.float32)
MIXING = RNG.standard_normal((32, 32, 1, 1), np.float32)
WINDOWS = ops.Window.square(1), ops.Window.square(3, padding=1)


def prepared(function, *shape):
    with ts.GraphBuilder() as builder:
        x = builder.input("x", [sym.symbol(n) if isinstance(n, str) else n for n in shape])
        return compiler.prepare(builder.finish([function(x)]))


def dense(rows="rows"):
    return prepared(lambda x: ops.relu(ops.matmul(x, ts.constant(WEIGHTS))), rows, 40)


def default_of(graph, name, op="matmul"):
    problem = problem_of(next(node for node in graph.nodes if node.op.name == op), TARGET)
    return kernels.default_choice(problem, next(x for x in kernels.kernels_for(problem) if x.name == name))


def forced(graph, choice):
    with ApplyConfig(choice):
        return make_plan(graph, TARGET)


def built(graph, plan):
    stored = Plan.from_json(json.loads(json.dumps(plan.to_json())))
    assert stored == plan
    return ts.Model(compiler.build(graph, stored), 2)


def profiled(model, x):
    return model.profile({"x": x}, seconds=0, peak=1e9).kernels


def test_each_range_runs_its_own_choice_and_no_other(tmp_path):
    graph = dense()
    whole = changed(default_of(graph, "matmul"), task_rows=1000, task_columns=1000)
    generic, by_row = default_of(graph, "generic"), changed(whole, task_rows=1)
    plan = forced(graph, replace(whole, ranges=(Range(0, 2, generic), Range(5, 7, by_row))))
    built(graph, plan).save(tmp_path / "model.tsm")
    model = ts.load(tmp_path / "model.tsm")
    assert model(np.zeros((0, 40), np.float32)).shape == (0, 48)
    for rows, choice, tasks in [(2, generic, 1), (3, whole, 1), (5, by_row, 5), (7, by_row, 7), (8, whole, 1)]:
        x = RNG.standard_normal((rows, 40), np.float32)
        assert_close(model(x), (x.astype(np.float64) @ WEIGHTS).clip(0))
        assert [(kernel.config, kernel.tasks) for kernel in profiled(model, x)] == [(str(choice), (tasks,))]
    assert "instead, where rows is 5 to 7:" in compiler.show(graph, plan, "plan")


def test_ranges_that_pack_alike_share_the_weights():
    graph = dense()
    choice = changed(default_of(graph, "matmul"), rows=4, vectors=3)
    others = [(), (Range(0, 1, changed(choice, rows=1, task_rows=1)),), (Range(0, 1, changed(choice, vectors=1)),)]
    alone, alike, unlike = (
        compiler.build(graph, forced(graph, replace(choice, ranges=x))).weights.size for x in others
    )
    assert alone == alike < unlike


@pytest.mark.parametrize("lengths", [(2, 1), (1, 2)])
def test_a_chain_may_fall_apart_in_a_range_and_a_fused_reduction_with_it(lengths):
    def block(x):
        wide = ops.relu(ops.conv(x, ts.constant(POINTWISE), None, WINDOWS[0]))
        y = ops.conv(wide, ts.constant(DEPTHWISE), None, WINDOWS[1], groups=32)
        return ops.mul(y, ops.conv(ops.mean(y, [2, 3]), ts.constant(MIXING), None, WINDOWS[0]))

    graph = prepared(block, "batch", 16, 6, 6)
    _, depthwise, _, chain = (x for x in plan_and_sites(graph, TARGET)[1] if x.query.workload.op in ("conv", "chain"))
    usual, rare = (changed(chain.spaces()[0][0], length=n, task_pixels=36) for n in lengths)
    by_line = changed(depthwise.spaces()[0][0], task_pixels=6)
    with ApplyChoices({chain.query.place: replace(usual, ranges=(Range(2, 2, rare),)), depthwise.query.place: by_line}):
        plan = make_plan(graph, TARGET)
    assert plan.steps[0].fused_reduction and {len(x.steps) for x in plan.steps[0].variants} == {3}
    model = built(graph, plan)
    for batch in (1, 2, 3):
        x = RNG.standard_normal((batch, 16, 6, 6), np.float32)
        y = convolved(convolved(x, POINTWISE, WINDOWS[0]).clip(0), DEPTHWISE, WINDOWS[1], groups=32)
        assert_close(model(x), y * convolved(y.mean((2, 3), keepdims=True), MIXING, WINDOWS[0]))
        assert profiled(model, x)[0].config.startswith("chain") == (lengths[batch == 2] == 2)


def test_a_fixed_layer_has_no_ranges():
    graph = dense(8)
    choice = default_of(graph, "matmul")
    assert forced(graph, replace(choice, ranges=(Range(0, None, DEFAULT),))) == forced(graph, choice)


@pytest.mark.parametrize(
    "wrong",
    [
        Range(3, 2, DEFAULT),
        Range(-1, 2, DEFAULT),
        Range(0, 2**63, DEFAULT),
        Range(0, 2, Choice("winograd")),
        Range(0, 2, replace(DEFAULT, layout="blocked")),
    ],
    ids=str,
)
def test_a_choice_with_a_wrong_range_is_passed_over(wrong):
    graph = dense()
    choice = changed(default_of(graph, "matmul"), task_rows=3)
    assert forced(graph, replace(choice, ranges=(wrong,))) == make_plan(graph, TARGET) != forced(graph, choice)


def test_a_log_holds_ranges():
    graph = dense()
    choice, (site,) = default_of(graph, "matmul"), plan_and_sites(graph, TARGET)[1]
    ranges = Range(0, 3, DEFAULT), Range(90, None, changed(choice, task_rows=7))
    verdict = Verdict("graph", Machine.of(TARGET), {site.query.place: replace(choice, ranges=ranges)}, (), 1, 1)
    assert from_json(json.loads(json.dumps(to_json(verdict))), Path("log")) == verdict


def test_untuned_ranges_win_by_the_estimate_and_share_the_weights():
    def network(x):
        for depth, columns in pairwise((384, 1152, 384, 50, 3)):
            x = ops.softmax(ops.matmul(x, ts.constant(RNG.standard_normal((depth, columns), np.float32))), axis=1)
        return x

    graph, checked = prepared(network, "rows", 384), 0
    for name, likely in product(("znver5", "avx2"), (1, 128)):
        plan = make_plan(graph, target := get_target(name, 16), {"rows": likely})
        for (usual,), variant in [(step.groups, x) for step in plan.steps for x in step.variants]:
            (other,), node, checked = variant.steps[0].groups, graph.nodes[variant.node], checked + 1
            assert likely < variant.first or variant.last < likely
            problem = problem_of(node, target, {node.output.shape[0]: max(variant.first, 1)})
            assert kernels.estimated_cycles(problem, other.choice) < kernels.estimated_cycles(problem, usual.choice)
        plain = replace(plan, steps=tuple(replace(step, variants=()) for step in plan.steps))
        ranged, alone = (make_program(graph, x).weights.block().size for x in (plan, plain))
        assert ranged < 1.05 * alone
    assert checked


def test_a_narrow_layer_leaves_the_generic_kernel_as_its_batch_grows(monkeypatch):
    """With estimates that make the generic kernel the quickest for up to three rows."""
    monkeypatch.setattr(Generic, "cycles", classmethod(lambda _, x, config: 100 * x.likely_shapes[0][0]))
    monkeypatch.setattr(MatmulKernel, "cycles", classmethod(lambda _, x, config: 120 + 60 * x.likely_shapes[0][0]))
    graph = dense()
    model = built(graph, untuned := make_plan(graph, TARGET))
    for rows, implementation in [(1, "generic"), (3, "generic"), (8, "matmul"), (3000, "matmul")]:
        x = RNG.standard_normal((rows, 40), np.float32)
        assert_close(model(x), (x.astype(np.float64) @ WEIGHTS).clip(0))
        assert profiled(model, x)[0].config.startswith(implementation)
    # A range that is left to the default gets the default of that range.
    choice = replace(changed(default_of(graph, "matmul"), task_rows=3), ranges=(Range(100, None, DEFAULT),))
    (own,), (usual,) = (plan.steps[0].variants for plan in (forced(graph, choice), untuned))
    assert own.steps[0].groups[0].choice == usual.steps[0].groups[0].choice
