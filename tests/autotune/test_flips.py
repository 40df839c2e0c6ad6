"""The search of a model's structure, with made-up clocks in the place of measurements."""

import math
from dataclasses import replace

import numpy as np
import pytest
from reference import run_reference
from tunable import TARGET, weights

import tensmith as ts
from tensmith import compiler, ops
from tensmith.autotune import baseline, restructuring
from tensmith.autotune.builds import Build
from tensmith.autotune.clocks import Clocks, Comparison
from tensmith.autotune.flips import Flips, winning_answers
from tensmith.autotune.significance import Ratio
from tensmith.autotune.structure import find_questions
from tensmith.dispatch import Choice
from tensmith.dispatch.history import ApplyChoices
from tensmith.plan import make_plan


def blocks(count, rows=256):
    """Each has two siblings, a softmax and an epilogue."""
    with ts.GraphBuilder() as builder:
        x = builder.input("x", (rows, 32))
        for seed in range(0, 2 * count, 2):
            a, b = (ops.matmul(x, weights(32, 32, seed=seed + n)) for n in range(2))
            x = ops.tanh(ops.matmul(ops.softmax(a, axis=0), ops.matmul(ops.swap_axes(x), b)))
        return builder.finish({"y": x})


def flips_of(model):
    build = Build(compiler.prepare(model, TARGET), TARGET, {})
    times = np.full((1, 1, len(build.artifact.kernels)), 1e-5)
    return build, Flips(build, times, find_questions(model, TARGET), "test")


class MadeUp:
    """Replicas in which a step's time is `cost` of it and the whole Plan's steps."""

    count, least_seconds, are_broken = 2, 0, False

    def __init__(self, build, cost):
        self._graph, self._cost = build.graph, cost

    def compare(self, builds):
        return [Comparison(self._clocks({}), self._clocks(changes.structure)) for changes in builds]

    def _clocks(self, structure):
        with ApplyChoices({}, structure):
            steps = make_plan(self._graph, TARGET).steps
        seconds = [self._cost(self._graph, step, steps) for step in steps]
        return Clocks(tuple(frozenset(step.nodes) for step in steps), np.array([[seconds]]))


def alone_is_quicker(readers_pay):
    def cost(graph, step, steps):
        results = [graph.nodes[max(x.nodes)] for x in steps if x.threads == 1]
        alone = {node.output for node in results if node.op.name == "softmax"}
        nodes = [graph.nodes[i] for i in step.nodes]
        reads = any(x in alone for node in nodes for x in node.inputs)
        return 1 + step.threads - 1.5 * (nodes[-1].output in alone) + readers_pay * reads

    return cost


@pytest.mark.parametrize(("readers_pay", "places"), [(0.1, 3), (0.6, 0)])
def test_a_flip_wins_at_all_equal_places_unless_its_readers_lose_more(readers_pay, places):
    build, flips = flips_of(blocks(3))
    answers = winning_answers(flips.planned, MadeUp(build, alone_is_quicker(readers_pay)), math.inf)
    assert list(answers.values()) == [Choice("limit_threads", {"most": 1})] * places
    assert not winning_answers(flips.planned, MadeUp(build, pytest.fail), deadline=0)


def test_a_step_with_dynamic_sizes_keeps_its_threads():
    names = [{flip.choice.implementation for flip in flips_of(blocks(1, rows))[1].planned} for rows in (128, "rows")]
    assert "limit_threads" in names[0] - names[1] and "fuse_epilogue" in names[0] & names[1]


def test_a_rewrite_and_a_fusion_that_win_go_through_the_log(tmp_path, monkeypatch):
    def unfused(flips, replicas, deadline):
        return next(flip for flip in flips if flip.choice == Choice("fuse_epilogue", {"nodes": 0})).answers

    def only_a_verdict(self, measurer, replicas):
        self._journal.budget = 0

    gain = Ratio(0.9, 0.89, 0.91)
    monkeypatch.setattr(baseline, "_measure", lambda *_: (gain, [gain], lambda: 0))
    monkeypatch.setattr(restructuring, "winning_answers", unfused)
    monkeypatch.setattr("tensmith.autotune.flips._LEAST_REWRITTEN", 0)
    monkeypatch.setattr("tensmith.autotune.flips._LEAST_STAKE", 0)
    monkeypatch.setattr("tensmith.autotune.run.Run.search", only_a_verdict)
    model, path = blocks(1), tmp_path / "log"
    tuning = ts.autotune.tune_graph(model, TARGET, budget=1000, log=path, measure_costs=False)
    assert {place.op for place in tuning.verdict.structure} >= {"merge_siblings", "fuse_epilogue"}
    assert tuning.tuned_seconds < 0.82 * tuning.untuned_seconds
    again = ts.compile(model, threads=2, records=path)
    assert again.artifact.objects == tuning.artifact.objects != ts.compile(model, threads=2).artifact.objects
    feeds = {"x": np.random.default_rng(0).standard_normal((256, 32), np.float32)}
    np.testing.assert_allclose(again.run(feeds), run_reference(model, feeds), atol=1e-5)


@pytest.mark.parametrize(
    ("change", "elsewhere", "needs_gain", "is_taken"),
    [(0.995, 0, False, True), (0.995, 0, True, False), (1.005, 0, False, False), (0.8, 0.05, True, False)],
)
def test_another_structure_must_be_faster_and_lose_at_no_size(change, elsewhere, needs_gain, is_taken, monkeypatch):
    ratio, old = Ratio(change, change - 0.01, change + 0.01), baseline.Baseline("old")
    monkeypatch.setattr(baseline, "_measure", lambda *_: (ratio, [ratio], lambda: elsewhere))
    assert baseline.challenged(old, "new", [], 60, needs_gain) == (replace(old, build="new") if is_taken else old)


def test_small_losses_at_other_sizes_do_not_add_up(monkeypatch):
    gain = Ratio(0.8, 0.79, 0.81)
    monkeypatch.setattr(baseline, "_measure", lambda *_: (gain, [gain], lambda: 0.018))
    first = baseline.challenged(baseline.Baseline("old"), "first", [], 60, True)
    assert first.build == baseline.challenged(first, "second", [], 60, True).build == "first"
