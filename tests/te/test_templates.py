"""Templates and dispatchers: their spaces, their tuning, and the configs that a call gets."""

import numpy as np
import pytest
from te_cases import arrays_for, product

import tensmith as ts
from tensmith import autotune, te
from tensmith.autotune import ApplyConfig, Choice
from tensmith.autotune.measure import open_measurer


@autotune.template("tests/product")
def tiled(m, k, n, dtype="float32"):
    a, b, r = te.placeholder((m, k), dtype), te.placeholder((k, n), dtype), te.reduce_axis((0, k))
    c = te.compute((m, n), lambda i, j: te.sum(a[i, r] * b[r, j], axis=r))
    s, cfg = te.create_schedule(c.op), autotune.get_config()
    cfg.define_split("rows", c.op.axis[0], num_outputs=2)
    cfg.define_split("columns", c.op.axis[1], num_outputs=3, policy="power2", max_factor=4)
    cfg.add_flop(1000)
    if cfg.is_fallback:
        cfg.fallback_split("rows", [-1, 5])
    (_, i), (*_, j) = cfg["rows"].apply(s, c, c.op.axis[0]), cfg["columns"].apply(s, c, c.op.axis[1])
    cfg.define_reorder("order", [i, j, r], policy="candidate", candidate=[[i, j, r], [r, i, j]])
    cfg.define_annotate("marks", [j, r], policy="try_unroll_vec")
    cfg["order"].apply(s, c, [i, j, r])
    cfg["marks"].apply(s, c, [j, r])
    s.cfg = cfg
    return s, [a, b, c]


KNOBS = {"rows": 6, "columns": "2x4", "order": "2,0,1", "marks": "vec,unroll"}


def test_the_space_is_that_of_the_knobs():
    task = autotune.task.create("tests/product", args=(12, 5, 10), target="llvm")
    knobs = task.config_space.knobs["direct"]
    assert knobs["rows"] == [1, 2, 3, 4, 6, 12] and knobs["order"] == ["0,1,2", "2,0,1"]
    assert knobs["columns"] == ["1x1", "1x2", "1x4", "2x1", "2x2", "2x4", "4x1", "4x2"]
    assert len(task.config_space) == 6 * 8 * 2 * 8 and task.flops == 1000
    assert task.default == Choice("direct", {"rows": 4, "columns": "1x1", "order": "0,1,2", "marks": "none,none"})
    assert task.steps(Choice("direct", KNOBS)) and not task.steps(Choice("direct", KNOBS | {"marks": "none,vec"}))


def test_a_forced_config_is_applied_and_its_workload_remembered():
    with ApplyConfig(Choice("direct", KNOBS)) as forced:
        s, tensors = tiled(12, n=10, k=5)
        function = te.build(s, tensors)
    assert forced.workload == autotune.task.create(tiled, (12, 5, 10, np.float32)).workload
    assert not s.cfg.is_fallback and s.cfg["columns"].size == [-1, 2, 4] and tiled(12, 5, 10)[0].cfg.is_fallback
    a, b = arrays_for(np.random.default_rng(0), tensors)
    np.testing.assert_allclose(function(a, b), a @ b, atol=1e-5)


@pytest.mark.parametrize(
    "choice",
    [
        Choice("direct", {"rows": 6}),
        Choice("direct", KNOBS | {"depth": 2}),
        Choice("direct", KNOBS | {"rows": 0}),
        Choice("direct", KNOBS | {"rows": 5}),
        Choice("direct", KNOBS | {"columns": 4}),
        Choice("direct", KNOBS | {"order": "1,0,2"}),
        Choice("direct", KNOBS | {"marks": "none,vec"}),
        Choice("winograd", KNOBS),
    ],
    ids=str,
)
def test_a_config_that_does_not_fit_is_passed_over(choice):
    with ApplyConfig(choice):
        assert tiled(12, 5, 10)[0].cfg.is_fallback


def test_every_tuner_tunes_a_template_and_its_log_is_applied(tmp_path):
    task, log = autotune.task.create("tests/product", args=(12, 64, 16)), tmp_path / "log.jsonl"
    option = autotune.measure_option(autotune.LocalBuilder(n_parallel=1), autotune.LocalRunner(repeat=1))
    logged = autotune.callback.log_to_file(log)
    with open_measurer(option) as measurer:
        for kind in ["GridSearchTuner", "RandomTuner", "GATuner", "XGBTuner", "BayesianTuner"]:
            tuner = getattr(autotune, kind)(task)
            tuner.load_history(log)
            trials = tuner.step(measurer, 3)
            logged(tuner, [], trials)
            assert [trial.error for trial in trials] == [None] * 3
    with autotune.apply_history_best(log):
        cfg, other = tiled(12, 64, 16)[0].cfg, tiled(12, 64, 32)[0].cfg
    assert len(tuner.trials) == 15 and not cfg.is_fallback and other.is_fallback
    assert cfg.knobs in [trial.choice.config for trial in tuner.ranking() if trial.score == tuner.best.score]


def test_an_untuned_schedule_that_no_knobs_give_can_still_win():
    @autotune.template
    def by_hand(n):
        tensors, cfg = product(n, n, n), autotune.get_config()
        s = te.create_schedule(tensors[-1].op)
        cfg.define_knob("factor", [2, 4])
        s[tensors[-1]].split(tensors[-1].op.axis[0], 7 if cfg.is_fallback else cfg["factor"].val)
        return s, tensors

    task = autotune.task.create("by_hand", (8,))
    factors = []
    for choice in filter(task.steps, task.config_space):
        with ApplyConfig(choice):
            factors.append(by_hand(8)[0].stages[-1].loops[1].extent)
    with ApplyConfig(task.default):
        assert by_hand(8)[0].stages[-1].loops[1].extent == 7 and sorted(factors) == [2, 4, 7]


def test_an_untuned_value_beyond_the_candidates_joins_them():
    @autotune.template
    def beyond():
        cfg = autotune.get_config()
        cfg.define_knob("first", [1, 2])
        cfg.define_split("second", 12, policy="candidate", candidate=[[3, 4], [2, 6]])
        if cfg.is_fallback:
            cfg["first"].val = 7
        x = te.compute(1, lambda i: cfg["first"].val * 10 + cfg["second"].size[0])
        return te.create_schedule(x.op), [x]

    task = autotune.task.create(beyond)
    results = [te.build(*task.instantiate(choice))()[0] for choice in task.config_space]
    assert sorted(results) == [12, 13, 22, 23, 72, 73]


def test_configs_that_a_template_rejects_end_neither_its_default_nor_a_search(caplog):
    @autotune.template
    def choosy(n):
        tensors, cfg = product(n, n, n), autotune.get_config()
        cfg.define_split("tile", n)
        if cfg["tile"].size[-1] < 4:
            cfg.raise_error("too small")
        assert cfg["tile"].size[-1] != 8
        cfg["tile"].apply(s := te.create_schedule(tensors[-1].op), tensors[-1], tensors[-1].op.axis[0])
        return s, tensors

    task = autotune.task.create(choosy, (32,))
    assert [x.config["tile"] for x in autotune.GridSearchTuner(task).next_batch(9)] == [4, 16, 32]
    assert "factor=4" in str(choosy(32)[0]) and caplog.text.count("AssertionError") == 1
    with pytest.raises(ts.ConfigError, match="too small"):
        choosy(2)
    with pytest.raises(ts.InputError, match="another name"):
        autotune.template("chain", choosy)


def test_a_dispatcher_picks_an_implementation_by_name():
    @autotune.dispatcher
    def either(a, b):
        return a, b

    either.register("second")(lambda cfg, a, b: b)
    assert either(1, 2) == 2
    either.register()(lambda cfg, a, b: (a, cfg.is_fallback))
    assert either(1, 2) == (1, True)
    with ApplyConfig(Choice("second", {})) as forced:
        assert either(3, 4) == 4 and str(forced.workload) == "either(args=(3, 4))"
    with pytest.raises(ts.InputError, match="override=True"):
        either.register("second")(lambda cfg, a, b: -b)
    either.register("second", lambda cfg, a, b: -b, override=True)
    with autotune.ApplyHistoryBest() as history:
        history.update(forced.workload, Choice("second", {}))
        assert (either(3, 4), either(3, 5)) == (-4, (3, True))
    with pytest.raises(ts.InputError, match="cannot be part of a workload"):
        either(object(), 1)
    with pytest.raises(ts.InputError, match="there is no template 'neither'"):
        autotune.task.create("neither")


def test_an_override_is_chosen_by_the_most_specific_key():
    name = te.generic_func(lambda: "generic")
    name.register("x86")(lambda: "x86")
    name.register(["avx512", "mine"])(lambda: "wide")
    found = []
    for target in ["aarch64", "haswell", "skylake-avx512", "llvm -mcpu=haswell -keys=mine"]:
        with ts.Target(target):
            found.append(name())
    assert found == ["generic", "x86", "wide", "wide"]
    with pytest.raises(ts.InputError, match="override=True"):
        name.register("x86")(lambda: None)
