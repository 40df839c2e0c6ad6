import hashlib
import json
import os
import subprocess
import sys

import numpy as np
import pytest
from graphs import mixed, traced, weight
from native import HOST
from random_plans import random_plan

from tensmith import compiler, ops
from tensmith.dispatch import apply_history_best
from tensmith.dispatch.records import Machine, Setting, Trial
from tensmith.dispatch.space import ConfigSpace
from tensmith.dtypes import bool_
from tensmith.errors import ConfigError
from tensmith.graph import constant
from tensmith.kernels import chain
from tensmith.plan import Plan, make_plan
from tensmith.plan.planner import plan_and_sites

REBUILD = """
import hashlib, json, sys
from graphs import mixed
from tensmith import compiler
from tensmith.plan import Plan

artifact = compiler.build(mixed(), Plan.from_json(json.load(sys.stdin)))
print(hashlib.sha256(b"".join([*artifact.objects, artifact.weights])).hexdigest())
"""


def saved_and_loaded(plan):
    return Plan.from_json(json.loads(json.dumps(plan.to_json())))


def test_a_saved_plan_rebuilds_the_same_bytes(tmp_path):
    plan = random_plan(np.random.default_rng(0), mixed(), HOST)
    artifact, again = compiler.build(mixed(), plan), compiler.build(mixed(), saved_and_loaded(plan))
    assert plan != make_plan(mixed(), HOST)
    assert (again.objects, again.weights.tobytes()) == (artifact.objects, artifact.weights.tobytes())

    fresh = {"PYTHONHASHSEED": "12345", "PYTHONPATH": os.pathsep.join(sys.path), "TENSMITH_CACHE_DIR": str(tmp_path)}
    command, saved = [sys.executable, "-c", REBUILD], json.dumps(plan.to_json())
    digest = subprocess.check_output(command, input=saved, env=os.environ | fresh, text=True).strip()
    assert digest == hashlib.sha256(b"".join([*artifact.objects, artifact.weights])).hexdigest()


def test_a_plan_for_control_flow_is_saved_too():
    def graph():
        def model(x, flag):
            def body(_, y):
                return [flag, *ops.cond(flag, lambda: [ops.matmul(y, weight(8, 8))], lambda: [ops.concat([y, x], 0)])]

            return ops.loop(constant(3), flag, [x], body)

        return traced(model, x=("n", 8), flag=((), bool_))

    plan = make_plan(graph(), HOST)
    assert saved_and_loaded(plan) == plan
    assert compiler.show(graph(), saved_and_loaded(plan), "llvm") == compiler.show(graph(), plan, "llvm")


def test_a_plan_for_another_graph_is_refused():
    with pytest.raises(ConfigError, match="another graph"):
        compiler.build(traced(ops.neg, x=(4,)), make_plan(traced(ops.neg, x=(5,)), HOST))
    with pytest.raises(ConfigError, match="not a saved plan"):
        Plan.from_json({"steps": []})


def test_records_still_match_with_fusion_off():
    def valid(site, choice):
        try:
            return bool(site.steps(choice))
        except ConfigError:
            return False

    graph, records, wanted = mixed(), [], {}
    for site in plan_and_sites(graph, HOST)[1]:
        if (query := site.query).workload.op != chain.NAME:
            space = ConfigSpace(site.spaces())
            choice = next(x for x in space.neighbours(space.defaults[0]) if valid(site, x))
            setting = Setting(query.workload, query.epilogue, (query.sizes,), Machine.of(HOST))
            records.append(Trial(setting, choice, False, (1e-3,), 0.5))
            wanted[query.node[-1]] = choice
    for fusion in (True, False):
        with apply_history_best(records):
            plan = make_plan(graph, HOST, fusion=fusion)
        assert {group.anchor: group.choice for group in plan.groups()}.items() >= wanted.items()
    assert len(plan.steps) == len(graph.nodes) > len(wanted) >= 4
