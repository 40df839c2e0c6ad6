"""Whole tuning runs. Where a timing decides, one side is several times slower."""

import math
import os
import re
import signal
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from full_disk import room_for
from reference import run_reference
from tunable import ROWS, TARGET, WIDTH, changed, matmul_task, plan_of, trial_of, twin_layers

import tensmith as ts
from tensmith import autotune, kernels
from tensmith.autotune.journal import Journal
from tensmith.autotune.record import Verdict, load_from_file, pick_best
from tensmith.dispatch import log
from tensmith.kernels.base import Access, Kernel
from tensmith.kernels.gemm.matmul import MatmulKernel
from tensmith.kernels.generic import Generic

SLOW = {"rows": 1, "vectors": 1, "unroll": 1, "task_rows": 1}
QUICK = autotune.measure_option(runner=autotune.LocalRunner(repeat=3))


def matmuls(plan):
    return [group.choice for group in plan.groups() if group.choice.implementation == "matmul"]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "log.jsonl"


@pytest.fixture
def good(monkeypatch):
    """The usual default, in whose place matmul now has a slow one."""
    good, usual = matmul_task().default, MatmulKernel.default
    monkeypatch.setattr(MatmulKernel, "default", classmethod(lambda _, problem: replace(usual(problem), **SLOW)))
    monkeypatch.setattr(MatmulKernel, "is_requested", classmethod(lambda *_: True))  # or another kernel would win
    return good


def test_a_real_gain_is_applied_and_the_log_alone_gives_the_same_plan(path, good):
    graph = twin_layers()
    log.append(path, [trial_of(matmul_task(), 0.9, **good.config)])
    tuning = autotune.tune_graph(graph, TARGET, budget=4, log=path)
    assert len(tuning.verdict.choices) >= 2 and tuning.tuned_seconds < tuning.untuned_seconds
    assert load_from_file(path)[2:] == [*tuning.trials, tuning.verdict]
    feeds = {"x": np.random.default_rng(0).standard_normal((ROWS, WIDTH), np.float32)}
    np.testing.assert_allclose(ts.Model(tuning.artifact).run(feeds), run_reference(graph, feeds), rtol=1e-4)
    pick_best(path, path)
    with autotune.apply_history_best(path):
        assert plan_of(graph).to_json() == tuning.plan.to_json() != plan_of(twin_layers(rows=5)).to_json()
    # With no trials to go by, the earlier verdict still defends its gain.
    assert matmul_task().default not in matmuls(
        autotune.tune_graph(graph, TARGET, budget=0.01, records=tuning.verdict).plan
    )


def test_the_graph_tuner_alone_verifies_the_trials_of_a_log(path, good):
    log.append(path, [trial_of(matmul_task(), 0.9, **good.config)])
    tuning = autotune.tune_plan(twin_layers(), path, budget=1, threads=2)
    with autotune.apply_graph_best(path):
        assert [choice.config for choice in matmuls(plan_of(twin_layers()))] == [good.config] * 2
    assert not tuning.trials


def test_a_trial_whose_gain_is_not_real_in_the_model_is_overruled(path):
    task, page = matmul_task(), path.with_name("report.html")
    log.append(path, [trial_of(task, 0.1, **SLOW)])
    model = ts.tune(twin_layers(), budget=0.01, log=path, threads=2, report=page)
    assert {kernel.source for kernel in model.artifact.kernels} == {"default"}
    pick_best(path, best := path.with_name("best"))
    with autotune.apply_history_best(best):
        assert matmuls(plan_of(twin_layers())) == [task.default] * 2
    text = page.read_text()
    assert text.count("<svg") == 3 and str(task.workload) in text and not re.search(r'(src|href)="[^#]', text)


@pytest.mark.filterwarnings("error:constrained_layout")
def test_the_report_labels_kernels_without_the_formulas_of_their_sizes(path):
    with ts.GraphBuilder() as builder:
        x, y = (builder.input(name, (f"the_number_of_rows_in_{name}", WIDTH)) for name in "xy")
        graph = builder.finish([ts.ops.matmul(ts.ops.add(x, y), ts.constant(np.ones((WIDTH, 8), np.float32)))])
    ts.tune(graph, budget=0.01, log=path, threads=2, report=(page := path.with_name("report.html")))
    assert "matmul [?, 8]" in page.read_text()


def test_a_rejected_trial_stays_out_once_the_verdict_no_longer_matches(path, caplog):
    task, other = matmul_task(), twin_layers(rows=5)
    log.append(path, [trial_of(task, 0.1, **SLOW), unjudged := trial_of(matmul_task(other), 0.5, rows=2)])
    verdict = autotune.tune_plan(twin_layers(), path, budget=0.01, threads=2).verdict
    path.write_text(
        path.read_text().replace(verdict.graph, "simplified otherwise").replace(verdict.model, "imported otherwise")
    )
    caplog.clear()  # of any warning that the machine was noisy
    model = ts.compile(twin_layers(), threads=2, records=path)
    assert {kernel.source for kernel in model.artifact.kernels} == {"default"} and len(caplog.messages) == 1
    with autotune.apply_history_best(path):
        assert matmuls(plan_of(other)) == [unjudged.choice] * 2


def test_a_report_that_cannot_be_written_is_refused_before_tuning(path):
    (page := path.with_name("report.html")).mkdir()
    with pytest.raises(ts.InputError, match="cannot write the report"):
        ts.tune(twin_layers(), report=page, progress=pytest.fail)


def test_a_full_disk_costs_neither_the_old_report_nor_the_model(path, caplog):
    (page := path.with_name("report.html")).write_text("old")
    with room_for(3):
        model = ts.tune(twin_layers(), budget=0.01, log=path, threads=2, report=page)
    x = np.random.default_rng(0).standard_normal((ROWS, WIDTH), np.float32)
    np.testing.assert_allclose(model(x), ts.compile(twin_layers())(x), atol=1e-5)
    assert page.read_text() == "old" and set(path.parent.iterdir()) == {path, page}
    assert "no new report" in caplog.text and caplog.text.count("cannot write the log") == 1


def test_the_log_catches_up_once_there_is_room(path):
    journal, trials = Journal(path, None, 1, 0), [trial_of(matmul_task(), x) for x in (0.5, 0.6, 0.7)]
    with room_for(10):
        journal.add(trials[:1])
    journal.add(trials[1:2])
    journal.add(trials[2:])
    assert [trial.relative for trial in load_from_file(path)] == [0.5, 0.6, 0.7]


def test_the_graph_tuner_alone_needs_its_log(path):
    with pytest.raises(ts.RecordError, match="No such file"):
        autotune.tune_plan(twin_layers(), path)
    assert not path.exists()


def test_operators_that_the_model_lacks_get_a_warning(caplog):
    assert autotune.extract_from_program(twin_layers(), ops=["dense"]) == []
    assert "ops=['dense']; the model's are matmul, softmax" in caplog.text


def slow_verdict():
    """From a machine whose clock is ahead."""
    task = matmul_task()
    choices = {site.query.place: changed(task.default, **SLOW) for site in task.sites}
    return Verdict(task.sites[0].query.graph, task.setting.machine, choices, ({},), 2, 1, time.time() + 1e6)


def test_a_new_verdict_replaces_one_whose_clock_was_ahead(path):
    log.append(path, [slow_verdict()])
    tuning = autotune.tune_plan(twin_layers(), path, budget=0.01, threads=2)
    with autotune.apply_history_best(path):
        assert matmuls(plan_of(twin_layers())) == matmuls(tuning.plan) == [matmul_task().default] * 2


def test_a_bundled_verdict_does_not_enter_the_log_unverified(path, monkeypatch):
    def interrupt(state):
        if state.stage == "searching":
            raise KeyboardInterrupt

    verdict = slow_verdict()
    monkeypatch.setattr("tensmith.autotune.known.bundled_verdicts", lambda: [verdict])
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            ts.tune(twin_layers(), 1, path, threads=2, progress=interrupt)
    assert [record.is_placeholder for record in load_from_file(path)] == [True]


def test_an_implementation_without_knobs_is_measured_once_and_can_win(path, monkeypatch):
    class Fixed(Kernel):
        name, runs = "fixed", MatmulKernel.runs

        @classmethod
        def cycles(cls, problem, config):
            return math.inf

        def launches(self, operands):
            problem = replace(self.problem, constant=(False, False))
            operands = replace(operands, access=(Access.IN_PLACE, Access.PACKED_BY_BLOCK))
            return MatmulKernel(problem, MatmulKernel.default(problem)).launches(operands)

    def build(graph, plan):
        from tensmith import compiler, kernels

        kernels.KERNELS.append(Fixed)
        return compiler.build(graph, plan)

    usual, option = MatmulKernel.default, replace(QUICK, builder=autotune.LocalBuilder(build_func=build, n_parallel=1))
    monkeypatch.setattr(kernels, "KERNELS", [*kernels.KERNELS, Fixed])
    monkeypatch.setattr(Generic, "accepts", classmethod(lambda _, problem: problem.op.name != "matmul"))
    monkeypatch.setattr(MatmulKernel, "alternatives", classmethod(lambda _, problem: []))
    monkeypatch.setattr(MatmulKernel, "default", classmethod(lambda _, problem: replace(usual(problem), **SLOW)))
    monkeypatch.setattr(MatmulKernel, "space", classmethod(lambda _, problem: {}))
    tuner = autotune.GATuner(matmul_task())
    tuner.tune(10, option, callbacks=[autotune.callback.log_to_file(path)])
    assert [trial.choice.implementation for trial in load_from_file(path)] == ["matmul", "fixed"]
    with autotune.apply_history_best(path):
        assert sum(group.choice == autotune.Choice("fixed", {}) for group in plan_of(twin_layers()).groups()) == 2


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def test_after_a_kill_or_ctrl_c_no_trial_is_lost_or_repeated_and_no_worker_is_left(path):
    script = path.with_name("unguarded.py")
    script.write_text(f"""if True:
        import signal, sys
        sys.path += {sys.path!r}
        import tensmith, tunable
        signal.signal(signal.SIGINT, signal.default_int_handler)
        def tell(state):
            if state.trials:
                print(state.trials, flush=True)
        tensmith.tune(tunable.twin_layers(), 600, sys.argv[1], progress=tell)""")
    finished = 0
    for ending in (signal.SIGKILL, signal.SIGINT):
        with subprocess.Popen([sys.executable, script, path], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as run:
            finished += int(run.stdout.readline())
            children = [int(x.parent.name) for x in Path("/proc").glob("[0-9]*/stat") if parent_of(x) == run.pid]
            run.send_signal(ending)
        assert len(children) >= 2
        deadline = time.monotonic() + 20
        while any(map(is_running, children)):
            assert time.monotonic() < deadline
            time.sleep(0.02)
        with path.open("a") as file:
            file.write('{"tensmith": 1, "ki')
    verdict, *records = load_from_file(path)
    assert isinstance(verdict, Verdict) and not verdict.choices  # so that no build applies the trials unverified
    assert len({(trial.setting, trial.choice) for trial in records}) == len(records) >= finished


def parent_of(stat):
    try:
        return int(stat.read_text().rpartition(")")[2].split()[1])
    except OSError:
        return None


def test_ten_grid_trials_on_resnet_apply_only_what_beat_the_default(path):
    graph = ts.zoo.get("resnet18")
    tasks = autotune.extract_from_program(graph, target=TARGET, ops=["conv"])
    assert sum(task.count for task in tasks) == 20
    for task in [task for task in tasks if task.default.implementation != "winograd"][-2:]:
        autotune.GridSearchTuner(task).tune(10, QUICK, callbacks=[autotune.callback.log_to_file(path)])
    trials = load_from_file(path)
    assert len(trials) == 20 and sum(trial.is_default for trial in trials) == 2
    assert not any(trial.error for trial in trials)
    pick_best(path, best := path.with_name("best"))
    with autotune.apply_history_best(best):
        applied = {group.choice for group in plan_of(graph).groups() if group.choice.source == "best"}
    assert applied and applied <= {trial.choice for trial in trials if trial.is_default or trial.relative < 1}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"budget": 0}, "budget"),
        ({"progress": True}, "must be a function"),
        ({"log": "no/such/folder/log"}, "cannot write"),
        ({"log": os.devnull}, "not a regular file"),
        ({"report": "model.onnx"}, ".html"),
        ({"target": "aarch64" if TARGET.architecture == "x86_64" else "x86-64"}, "this machine lacks"),
    ],
)
def test_what_cannot_work_is_refused_before_any_tuning(options, message):
    with pytest.raises(ts.TensmithError, match=message):
        ts.tune(twin_layers(), **options)
