"""Measuring the machine first: how measurements settle, which plan is kept, and how logs pass the costs on."""

import json
from dataclasses import replace

import numpy as np
import pytest
from tunable import TARGET, twin_layers

import tensmith as ts
from tensmith import autotune
from tensmith.autotune.baseline import is_kept, measure_machine
from tensmith.autotune.known import KnownRecords
from tensmith.autotune.significance import Ratio
from tensmith.bench import rounds
from tensmith.cli import main
from tensmith.dispatch import log
from tensmith.dispatch.records import Machine, Verdict
from tensmith.runtime.cost_probes import CostProbes, cache_sizes
from tensmith.target.costs import ROWS
from tensmith.target.measured_costs import MeasuredCosts, settled, settled_costs

WRONG = ts.Target(TARGET, l1=1024, l2=4096)
MEASURED = MeasuredCosts(32 << 10, 1 << 20, 8 << 20, replace(TARGET.costs, l2_bytes=24, source="measured"))
QUICK = autotune.measure_option(autotune.LocalBuilder(n_parallel=1))


def scattered(costs, rng, spread):
    rates = {name: x * rng.uniform(1 - spread, 1 + spread) for name, x in vars(costs).items() if "_bytes" in name}
    return costs.updated(rates | {"datapath_bytes": costs.datapath_bytes, "adders": costs.adders * rng.uniform(0.9, 1)})


@pytest.mark.parametrize("family", ROWS)
def test_noise_leaves_a_right_row_as_it_is(family):
    rng, row = np.random.default_rng(0), ROWS[family]
    for _ in range(20):
        assert settled_costs([scattered(row, rng, 0.15) for _ in range(3)], [row, ROWS["Cortex-A53"]]) == row


@pytest.mark.parametrize(
    ("name", "measured", "listed", "expected"),
    [
        ("adders", [1.8, 1.85, 1.9], [0, 0.25], 2),
        ("adders", [0.02, 0, 0.1], [2], 0),
        ("adders", [0.02, 0, 0.1], [2, 0.25], 0.25),
        ("multipliers", [0.98, 1, 1.01], [2], 1),
        ("fma_latency", [7, 7, 7], [4], 7),
        ("l2_bytes", [60, 62, 63], [28], 28),
        ("l2_bytes", [11, 12, 12.5], [28], 12),
        ("l1", [48], [32], 48),
        ("l2", [768], [256, 1024], 1024),
        ("launch_cycles", [700, 30_000, 90_000], [850], 850),  # a busy spell
        ("launch_cycles", [7900, 8000, 8600], [850], 8192),
    ],
)
def test_a_measurement_replaces_only_a_value_that_it_contradicts(name, measured, listed, expected):
    assert settled(name, measured, listed) == expected


@pytest.mark.parametrize(("l1", "l2", "sharers"), [(32, 256, 1), (48, 1024, 1), (128, 6144, 4), (64, None, 1)])
def test_a_caches_size_is_where_the_latency_steps_up(l1, l2, sharers):
    def latency(kib):  # which grows by half once the pages outnumber the TLB's entries
        return 4 if kib <= l1 else (14 + 7 * (kib > 384)) if kib <= (l2 or kib) else 60

    latencies = {kib << 10: latency(kib) for power in range(2, 13) for kib in (2 << power, 3 << power)}
    assert cache_sizes(latencies, sharers) == {"l1": l1 << 10} | ({"l2": (l2 << 10) // sharers} if l2 else {})


def test_the_probes_correct_a_description_that_no_machine_fits():
    found = measure_machine(autotune.LocalRunner(), replace(WRONG, costs=replace(WRONG.costs, multipliers=99)), 5)
    assert found.l1 >= 8 << 10 and found.l2 > found.l1 and found.costs.multipliers < 50
    assert measure_machine(autotune.LocalRunner(), WRONG, budget=1) is None


@pytest.mark.parametrize(("share", "launch_cycles"), [(0.5, TARGET.costs.launch_cycles), (0.99, 65536)])
def test_a_busy_machine_changes_only_the_rates_of_a_core(share, launch_cycles, monkeypatch):
    monkeypatch.setattr(CostProbes, "measure", lambda *_: replace(TARGET.costs, launch_cycles=60_000, multipliers=8))
    monkeypatch.setattr(CostProbes, "_share_of_cores", lambda _: share)
    found = measure_machine(autotune.LocalRunner(), TARGET, 5)
    assert (found.costs.launch_cycles, found.costs.multipliers) == (launch_cycles, 8)
    known = KnownRecords([replace(verdict_on(twin_layers(), True), measured_costs=found)], False)
    assert known.measured_costs(twin_layers(), WRONG) == (found if share > 0.9 else None)  # or it measures again


@pytest.fixture
def tune(tmp_path, monkeypatch):
    """On a machine where a build with the measured costs takes `ratio(rows)` times as long as any other."""
    measurings = []
    monkeypatch.setattr("tensmith.autotune.tuning.measure_machine", lambda *_: measurings.append(1) or MEASURED)

    def tune(ratio, graph=None, **options):
        def time_slice(executable, feeds):
            kernels, uses_measured_costs = len(executable.artifact.kernels), executable.artifact.target != WRONG
            return np.full(kernels, 0.1 / kernels * (ratio(len(feeds["x"])) if uses_measured_costs else 1))

        monkeypatch.setattr(rounds, "_time_slice", time_slice)
        return autotune.tune_graph(
            graph or twin_layers(), WRONG, budget=0.01, log=tune.log, measure_option=QUICK, **options
        )

    tune.log, tune.measurings = tmp_path / "log.jsonl", measurings
    return tune


def test_costs_that_win_are_logged_and_give_the_same_build_again(tune, capsys):
    tuning = tune(lambda rows: 0.8)
    assert (tuning.untuned_seconds, tuning.tuned_seconds) == pytest.approx((0.1, 0.08))
    assert tuning.plan.target == MEASURED.applied_to(WRONG) and log.load(tune.log)[-1] == tuning.verdict
    log.pick_best(tune.log, tune.log)
    assert ts.compile(twin_layers(), target=WRONG, records=tune.log).artifact.objects == tuning.artifact.objects
    assert ts.compile(twin_layers(), target=WRONG).artifact.objects != tuning.artifact.objects
    assert tune(lambda rows: 0.8).verdict.uses_measured_costs and len(tune.measurings) == 1
    with pytest.raises(SystemExit):
        main(["records", "show", str(tune.log), "--json"])
    assert json.loads(capsys.readouterr().out)["records"][-1]["measured_costs"]["costs"]["l2_bytes"] == 24


def test_costs_that_lose_are_logged_but_not_used(tune):
    tuning = tune(lambda rows: 1.2)
    assert tuning.plan.target == WRONG and tuning.untuned_seconds == tuning.tuned_seconds == pytest.approx(0.1)
    assert log.load(tune.log)[-1].measured_costs == MEASURED
    assert ts.compile(twin_layers(), target=WRONG, records=tune.log).target == WRONG


def verdict_on(graph, uses_measured_costs, **machine):
    machine = replace(Machine.of(WRONG), **machine)
    verdict = Verdict("", machine, {}, (), 1, 1, model=graph.imported, measured_costs=MEASURED)
    return replace(verdict, uses_measured_costs=uses_measured_costs)


def test_other_models_take_the_costs_on_the_same_cpu_unless_their_own_verdict_did_without():
    tuned, other = twin_layers(), twin_layers(rows=5)

    def l1_with(*records):
        return ts.compile(other, target=WRONG, records=records).target.l1

    assert l1_with(verdict_on(tuned, True)) == l1_with(verdict_on(tuned, True, threads=1)) == MEASURED.l1
    assert l1_with(verdict_on(tuned, False)) == l1_with(verdict_on(tuned, True, cpu="another")) == WRONG.l1
    assert l1_with(verdict_on(other, False), verdict_on(tuned, True)) == WRONG.l1


def test_the_plan_is_kept_only_if_it_is_slower_at_no_tuned_size():
    def keeps(*by_size, elsewhere=0, earlier=None):
        return is_kept(by_size[0], by_size, lambda: elsewhere, earlier)

    tie, gain, loss = Ratio(1.005, 0.99, 1.02), Ratio(0.8, 0.79, 0.81), Ratio(1.02, 1.015, 1.025)
    assert keeps(tie) and keeps(gain, tie) and not keeps(loss) and not keeps(gain, loss)
    assert keeps(gain, elsewhere=0.02) and not keeps(gain, elsewhere=0.04)
    earlier = replace(verdict_on(twin_layers(), False), choices={"a place": "a choice"})
    assert keeps(gain, earlier=earlier) and not keeps(tie, earlier=earlier)


def test_costs_that_lose_much_at_other_sizes_are_not_used(tune):
    verdict = tune(lambda rows: 0.9 if rows >= 64 else 1.5, twin_layers(rows="n"), sizes={"n": 64}).verdict
    assert verdict.measured_costs == MEASURED and not verdict.uses_measured_costs


@pytest.mark.parametrize("damage", [{"l1": 0}, {"l2": "1M"}, {"costs": {"multipliers": 0}}, {"costs": []}])
def test_a_verdict_with_impossible_costs_is_skipped(damage, tmp_path, caplog):
    good = log.as_line(verdict_on(twin_layers(), True))
    (data := json.loads(good))["calibration"].update(damage)
    (path := tmp_path / "log.jsonl").write_text(f"{good}\n{json.dumps(data)}\n")
    assert len(log.load(path)) == 1 and "line 2" in caplog.text
