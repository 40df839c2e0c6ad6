"""Tuning to a tolerance, and keeping the records of one precision from builds of another."""

import functools
import json
import math
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from tunable import ROWS, TARGET, WIDTH, graph_tuner, matmul_task, trial_of, twin_layers, weights

import tensmith as ts
from tensmith import autotune, compiler, ops
from tensmith.autotune.accuracy import SameOutputs, WithinTolerance
from tensmith.autotune.baseline import Baseline
from tensmith.autotune.builds import Build
from tensmith.autotune.metrics import metric_for, relative_error
from tensmith.autotune.plans.precisions import PrecisionSearch
from tensmith.autotune.samples import Division, sample_feeds
from tensmith.autotune.sensitivity import sensitivities
from tensmith.autotune.significance import Ruling
from tensmith.cli import main
from tensmith.dispatch import log
from tensmith.dispatch.calibration import Calibration
from tensmith.dispatch.records import Accuracy, Option, Verdict
from tensmith.dtypes import float32
from tensmith.ops.weight_only import PackedMatmul, packed_matmul
from tensmith.plan import make_plan
from tensmith.plan.ir import fingerprint_weights
from tensmith.runtime.artifact import TensorSpec
from tensmith.target.description import FP32

# So that on every processor, kernels have one name and even these small layers are expected to gain.
UNPAIRED = replace(TARGET, costs=replace(TARGET.costs, adders=0, dot_speed=2))
INT16, MIXED = replace(UNPAIRED, precisions=("int16",)), replace(UNPAIRED, precisions=("fp32", "int16"))
SAMPLES = [{"x": x} for x in np.random.default_rng(0).standard_normal((8, ROWS, WIDTH), np.float32)]
needs_int8 = pytest.mark.skipif(not TARGET.dot_in("int8"), reason="this CPU has no 8-bit dot instruction")
pytestmark = pytest.mark.skipif(not TARGET.dot_in("int16"), reason="this CPU has no int16 products")


def touchy_layers(offset=100.0):
    """The second layer's weights cancel a large offset in its input, which narrow products round everything else to."""
    with ts.GraphBuilder() as builder:
        x = builder.input("x", (ROWS, WIDTH))
        for seed in range(4):
            w = weights(WIDTH, WIDTH, seed=seed).data
            if seed == 1:
                x, w = ops.add(x, offset), w - w.mean(axis=0)
            x = ops.relu(ops.matmul(x, ts.constant(w)))
        return builder.finish({"y": x})


def implementations(target, records, graph=None):
    with autotune.apply_history_best(records):
        groups = make_plan(compiler.prepare(graph or twin_layers()), target).groups()
    return [group.choice.label for group in groups if "matmul" in group.choice.label]


def searched(target, tolerance, metric="max"):
    """The builds that the search tried with their errors, where each layer saves what its estimate says."""
    untuned, tried = Build(compiler.prepare(touchy_layers()), target, {}), {}
    check = WithinTolerance(untuned, Division.of(SAMPLES), tolerance, metric_for(metric), 10)
    tuner = graph_tuner(autotune.extract_from_program(touchy_layers(), target=target), [])

    def attempt(choices):
        build = untuned.with_choices(choices)
        return tried.setdefault(tuple(group.choice.label for group in build.plan.groups()), check.errors(build))

    measure = functools.partial(sensitivities, untuned, samples=check.samples, seconds=10)
    PrecisionSearch(tuner, tolerance, attempt, measure, lambda: True).run(target.precisions[1:])
    return tried


def test_the_search_finds_the_one_layer_that_cannot_be_narrow_in_its_second_build():
    _, (names, errors), *_ = searched(MIXED, 1e-3).items()
    assert names == ("matmul_int16", "matmul", "matmul_int16", "matmul_int16") and 1e-5 < errors.held_out_error < 1e-3


@needs_int8
@pytest.mark.parametrize(("metric", "tolerance"), [("l2", 0.03), ("cosine", 5e-3), ("top1", 0.06)])
def test_a_sensitive_layer_gets_a_finer_precision_than_the_rest(metric, tolerance):
    tried = searched(replace(UNPAIRED, precisions=(FP32, "int16", "int8")), tolerance, metric)
    assert tried["matmul_int8", "matmul_int16", "matmul_int8", "matmul_int8"].error <= tolerance and len(tried) < 9


def test_a_sensitivity_is_the_error_of_a_build_with_that_layer_alone_lowered():
    untuned = Build(compiler.prepare(touchy_layers()), MIXED, {})
    narrow = {
        x: next(c for c, _ in site.spaces() if "int16" in c.label)
        for x, site in untuned.sites.items()
        if x.op == "matmul"
    }
    found, (exact,) = sensitivities(untuned, narrow, SAMPLES[:1], 10), untuned.run(SAMPLES[0])
    for place, choice in narrow.items():
        (alone,) = untuned.with_choices({place: choice}).run(SAMPLES[0])
        assert found[place] ** 0.5 == pytest.approx(np.linalg.norm(alone - exact) / np.linalg.norm(exact), rel=0.2)
    assert len(set(sensitivities(untuned, narrow, SAMPLES[:1], 0).values())) == 2  # without the time, in groups


@pytest.mark.parametrize(("shape", "sizes"), [((1, "n", 64), [1]), (("n", 64), [1, 64])])
def test_a_precision_for_few_rows_is_an_option_whatever_the_other_sizes_are(shape, sizes):
    with ts.GraphBuilder() as builder:
        graph = builder.finish([ops.matmul(builder.input("x", shape), weights(64, 64))])
    target = replace(TARGET, precisions=(FP32, "int8_weights"))
    tasks = autotune.extract_from_program(graph, target=target, sizes=[{"n": n} for n in sizes])
    assert graph_tuner(tasks, []).savings("int8_weights")


def through_levels(x):
    return ops.dequantize(*ops.dynamic_quantize(x))


def by_packed_weights(x):
    codes, scales = np.random.default_rng(0).integers(0, 256, (16, 16), np.uint8), np.ones((1, 16), np.float32)
    return packed_matmul(PackedMatmul(4, 32, rounds=True), x, ts.constant(codes), ts.constant(scales), None)


@pytest.mark.parametrize("layer", [through_levels, by_packed_weights])
def test_a_quantised_value_may_round_the_other_way(layer):
    with ts.GraphBuilder() as builder:
        untuned = Build(compiler.prepare(builder.finish([layer(builder.input("x", (512, 32)))]), TARGET), TARGET, {})
    x, noise = np.random.default_rng(0).standard_normal((2, 512, 32), np.float32)
    check = SameOutputs(untuned, {"x": x})
    near, far = (SimpleNamespace(run=lambda _, y=x + size * noise: untuned.run({"x": y})) for size in (3e-5, 0.1))
    assert relative_error(*near.run(None), *untuned.run({"x": x})) > 1e-3
    assert check.accepts(near) and not check.accepts(far)


class Erring:
    """A build with a given error on each sample."""

    def __init__(self, *errors):
        self.errors, self.runs = errors, 0

    def run(self, sample):
        self.runs += 1
        return [np.array([1, self.errors[sample]])]


def test_held_out_samples_neither_calibrate_nor_steer():
    division = Division.of([{"x": np.array(number % 8)} for number in range(11)])
    numbers = Division(*([int(feeds["x"]) for feeds in part] for part in division))
    assert numbers == ([0, 3, 4, 7], [2, 6, 0, 3, 4, 7], [1, 5])
    check = WithinTolerance(Erring(*[0] * 8), numbers, 0.1, metric_for("max"), 10)
    assert check.accepts(lucky := Erring(0.01, 0.2, 0.02, 0, 0, 0, 0, 0)) and not check.accepts(Erring(0.2, *[0] * 7))
    assert check.accuracy(lucky) == Accuracy(0.1, 0.02, 0.2, "max", 2)
    assert lucky.runs == 8  # the winner's errors are asked for after the deadline


def wide_layers(seed=0):
    with ts.GraphBuilder() as builder:
        x = builder.input("x", (ROWS, WIDTH))
        for number, shape in enumerate([(WIDTH, 384), (384, 384), (384, 384)]):
            x = ops.relu(ops.matmul(x, weights(*shape, seed=seed + number)))
        return builder.finish({"y": x})


@needs_int8
def test_the_log_and_the_file_beside_it_give_back_each_build_of_the_trade(tmp_path, caplog):
    def compiled(records, graph=None, **options):
        return ts.compile(graph or wide_layers(), threads=2, precision="mixed", records=records, **options)

    path, exact, x = tmp_path / "log", ts.compile(wide_layers(), threads=2), SAMPLES[2]
    model = ts.tune(wide_layers(), 4, path, tolerance=0.05, metric="l2", samples=SAMPLES, threads=2)
    (file,), verdict = tmp_path.glob("*.npz"), model.verdict
    assert {"matmul_int8", "matmul_int7"} & {x.label for x in verdict.choices.values()} and log.load(path)[
        -1
    ] == verdict
    (elsewhere := tmp_path / "elsewhere").mkdir()
    log.pick_best(path, elsewhere / "log")
    for records in (path, verdict, elsewhere / "log"):
        np.testing.assert_array_equal(compiled(records)(**x), model(**x))
    for option in verdict.options:
        result = compiled(path, tolerance=option.error)(**x)
        assert option.error / 2 < np.linalg.norm(result - exact(**x)) / np.linalg.norm(exact(**x)) < option.error * 1.01
    assert "int" not in str([x.config for x in compiled(path, tolerance=1e-9).artifact.kernels])
    assert "int" not in str([x.config for x in compiled(path, wide_layers(9)).artifact.kernels])
    assert "tuned with other weights" in caplog.text
    file.write_bytes(file.read_bytes()[:-999])
    with pytest.raises(ts.RecordError, match="damaged"):
        compiled(path)
    file.unlink()
    with pytest.raises(ts.RecordError, match=f"{file.name}.* Keep it in its log's folder"):
        compiled(path)


def test_a_tolerance_that_nothing_meets_gives_fp32_and_says_so(caplog):
    target = replace(TARGET, precisions=(FP32, "int16", "int8"))
    tuning = autotune.tune_graph(wide_layers(), target, budget=0.1, tolerance=1e-7, samples=SAMPLES)
    assert tuning.artifact.objects == ts.compile(wide_layers(), threads=2).artifact.objects
    assert tuning.plan.calibration == tuning.verdict.calibration
    assert "no build in lower precision met the tolerance of 1e-07" in caplog.text


def test_a_tolerance_picks_the_fastest_option_within_it():
    fine, own, coarse = (Option(0.6 / n, error, error, {n: n}) for n, error in enumerate([0.001, 0.02, 0.3], 1))
    verdict = Verdict(
        "", None, own.choices, (), 1, 0.3, accuracy=Accuracy(0.05, 0.02, 0.02), options=(fine, own, coarse)
    )
    picked = [verdict.within(tolerance).choices for tolerance in (0, 0.001, 0.019, 0.02, 0.29, 1)]
    assert picked == [{}, fine.choices, fine.choices, own.choices, own.choices, coarse.choices]


def test_an_option_keeps_its_time_when_measured_costs_gained_too():
    verdict = Baseline(None, ratio=0.8).included_in(Verdict("", None, {}, (), 4, 1, options=(Option(0.25, 0, 0, {}),)))
    assert verdict.untuned_seconds * verdict.options[0].ratio == pytest.approx(verdict.tuned_seconds)


def test_a_tuned_model_keeps_its_tolerance_and_only_a_build_that_asks_gets_it_again(tmp_path):
    graph, path = touchy_layers(), tmp_path / "log"
    model = ts.tune(graph, 3, path, tolerance=1e-3, samples=SAMPLES[:4], threads=2)
    exact, plain, again = (
        ts.compile(graph, threads=2, **options)
        for options in ({}, {"records": path}, {"records": path, "precision": "mixed"})
    )
    errors = [np.abs(model(**x) - exact(**x)).max() / np.abs(exact(**x)).max() for x in SAMPLES]
    accuracy = model.verdict.accuracy
    assert max(errors[:4]) == pytest.approx(max(accuracy.error, accuracy.held_out_error), rel=1e-3)
    assert max(errors[:4]) <= 1e-3 and max(errors) <= 2e-3 and log.load(path)[-1] == model.verdict
    assert again.artifact.objects == model.artifact.objects and plain.artifact.objects == exact.artifact.objects
    assert model.verdict.weights == fingerprint_weights(compiler.prepare(graph))


def test_tuning_in_int16_leaves_the_fp32_verdict_alone(tmp_path):
    log.append(path := tmp_path / "log", fp32 := records_for(TARGET, "matmul"))
    model = ts.tune(twin_layers(), 2, path, precision="int16", threads=2)
    again = ts.compile(twin_layers(), threads=2, precision="int16", records=path)
    assert again.artifact.objects == model.artifact.objects and not any(x.error for x in log.load(path)[3:-1])
    assert [x for x in log.pick_best(path, path) if "int16" not in str(x)] == [*fp32]


def test_the_command_reports_the_error_and_how_to_use_the_log(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("tensmith.frontends.sources.load_graph", lambda *_: touchy_layers())
    monkeypatch.setattr("tensmith.frontends.sources.is_onnx", lambda _: False)
    np.save("x.npy", np.stack([sample["x"] for sample in SAMPLES]))
    with pytest.raises(SystemExit, match="0"):
        main(["tune", "net.onnx", "--budget", "0.1", "--tolerance", "1e-3", "--samples", "x.npy"])
    printed = capsys.readouterr().out
    assert "held-out samples" in printed and "--records net.tuning.jsonl --precision mixed" in printed
    with pytest.raises(SystemExit, match="0"):
        main(
            ["bench", "net.onnx", "--seconds", "0", "--records", "net.tuning.jsonl", "--precision", "mixed", "--check"]
        )


def records_for(target, implementation):
    (task,) = autotune.extract_from_program(twin_layers(), target=target, ops=["matmul"])
    choice = next(x for x in task.config_space.defaults if x.label == implementation)
    query = task.sites[0].query
    verdict = Verdict(query.graph, task.setting.machine, {query.place: choice}, ({},), 2, 1)
    return replace(trial_of(task, 0.5, rows=2), choice=choice), verdict


def test_a_lost_calibration_keeps_no_record_out_of_a_log(tmp_path, caplog):
    trial, verdict = records_for(MIXED, "matmul")
    records = [trial, replace(verdict, calibration=Calibration("0" * 16, folder=tmp_path))]
    log.append(tmp_path / "log", records)
    assert log.merge(tmp_path / "log", tmp_path / "merged") == records and "cannot read" in caplog.text


def test_records_apply_only_at_the_precision_that_they_were_tuned_for(tmp_path):
    plain, narrow = "matmul", "matmul_int16"
    fp32, int16, mixed = records_for(TARGET, plain), records_for(INT16, plain), records_for(MIXED, narrow)
    assert log.pick_best([*fp32, *int16, *mixed], path := tmp_path / "log") == log.load(path) == [*fp32, *int16, *mixed]
    assert [implementations(x, path) for x in (TARGET, INT16, MIXED)] == [[plain] * 2, [plain, narrow], [narrow, plain]]
    assert implementations(INT16, [*fp32, *mixed]) == [narrow] * 2
    assert implementations(MIXED, mixed[0]) == implementations(TARGET, [*records_for(INT16, narrow)]) == [plain] * 2
    with autotune.apply_history_best(fp32) as history:
        make_plan(compiler.prepare(twin_layers()), INT16)
    assert [note.partition(": ")[2] for note in history.unused()] == [
        "tuned for the precision fp32, and this build has int16"
    ] * 2


def test_a_mixed_verdict_is_only_for_the_weights_that_its_error_was_measured_with(tmp_path):
    graphs = [touchy_layers(offset) for offset in (0.5, 2.0, 100.0)]
    (task, *_) = tasks = autotune.extract_from_program(graphs[0], target=MIXED, ops=["matmul"])
    narrow = next(x for x in task.config_space.defaults if x.label == "matmul_int16")
    queries = sorted((site.query for task in tasks for site in task.sites), key=lambda query: query.node)
    verdicts = [
        Verdict(query.graph, task.setting.machine, {query.place: narrow}, ({},), 2, 1, weights=fingerprint_weights(x))
        for query, x in zip(queries, map(compiler.prepare, graphs[:2]), strict=False)
    ]
    log.pick_best(verdicts, path := tmp_path / "log")
    found = [[i for i, name in enumerate(implementations(MIXED, path, x)) if name != "matmul"] for x in graphs]
    assert found == [[0], [1], []]


@pytest.mark.skipif(not TARGET.dot_in("bf16"), reason="this CPU has no bf16")
def test_an_earlier_verdict_that_wins_again_loses_the_precision_that_was_ruled_out(tmp_path, monkeypatch):
    _, loose = records_for(all_three := replace(TARGET, precisions=("fp32", "int16", "bf16")), "matmul_bf16")
    other = {matmul_task().sites[1].query.place: trial_of(matmul_task(), 1, rows=2).choice}
    log.append(path := tmp_path / "log", [replace(loose, choices=loose.choices | other)])
    monkeypatch.setattr(
        "tensmith.autotune.verifier.Verifier._winner", lambda _, rivals, defender: Ruling(rivals[-1], 0.5, 0)
    )
    ts.tune(twin_layers(), 0.01, path, precision="int16", tolerance=1e-4, samples=SAMPLES, threads=2)
    assert implementations(all_three, path) == ["matmul"] * 2


def test_a_narrow_models_target_does_not_pass_its_precision_on():
    narrow = ts.compile(twin_layers(), precision="int16")
    plain = ts.compile(twin_layers(), target=narrow.target)
    assert ["int16" in x.artifact.kernels[0].config for x in (narrow, plain)] == [True, False]


def test_readers_that_know_only_fp32_skip_the_other_records(tmp_path):
    log.append(path := tmp_path / "log", [*records_for(INT16, "matmul"), *records_for(MIXED, "matmul")])
    assert not {json.loads(line)["kind"] for line in path.read_text().splitlines()} & {"trial", "verdict"}
    log.append(path, [trial_of(matmul_task(), 1)])
    assert "precision" not in path.read_text().splitlines()[-1]


@pytest.mark.parametrize(
    ("got", "expected", "error"),
    [
        ([4, 1], [4, 2], 0.25),
        ([np.nan, -np.inf, 1], [np.nan, -np.inf, 2], 0.5),
        ([0, 0], [0, 0], 0),
        ([np.nan, 1], [1, 1], math.inf),
        ([1, 1], [np.inf, 1], math.inf),
        ([1], [0], math.inf),
        ([1, 1], [1], math.inf),
    ],
)
def test_the_error_is_the_largest_difference_over_the_largest_output(got, expected, error):
    assert relative_error(np.array(got), np.array(expected)) == error


@pytest.mark.parametrize(
    ("metric", "got", "expected", "error"),
    [
        ("l2", [[3.0, 5]], [[3.0, 4]], 0.2),
        ("cosine", [[2.0, 0], [1, 1], [0, 0]], [[1.0, 0], [1, 0], [0, 0]], 1 - 0.5**0.5),
        ("cosine", [[1.5], [2]], [[0.0], [2]], 0.75),
        ("top1", [[1.0, 2], [3, 4]], [[2.0, 1], [0, 9]], 0.5),
        ("top1", [[np.nan, 1]], [[2.0, 1]], math.inf),
        ("top1", [1, 2, 3, 4], [1, 2, 3, 0], 0.25),
        (lambda got, expected: (got - expected).sum(), [3.0], [1.0], 2),
        (lambda *_: math.nan, [3.0], [1.0], math.inf),
        (lambda *_: 1 - np.float32(1.0000001), [1.0], [1.0], 0),
    ],
)
def test_the_other_metrics(metric, got, expected, error):
    assert metric_for(metric).of_outputs([np.array(got)], [np.array(expected)]) == pytest.approx(error)


def test_samples_come_by_name_by_position_bare_or_stacked():
    x, specs = np.float32([0, 1, 2]), [TensorSpec("x", float32, (3,))]
    for samples in ([{"x": x}] * 2, [(x,), [x]], iter([x, x]), np.stack([x, x]), {"x": np.stack([x, x])}):
        assert [feeds["x"].tolist() for feeds in sample_feeds(samples, specs)] == [[0, 1, 2]] * 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tolerance": 1e-3}, "samples"),
        ({"samples": SAMPLES}, "tolerance"),
        ({"precision": "mixed"}, "tolerance"),
        ({"tolerance": -1, "samples": SAMPLES}, "tolerance"),
        ({"tolerance": 1e-3, "samples": []}, "empty"),
        ({"tolerance": 1e-3, "samples": SAMPLES[:1] * 9}, "one sample is too few"),
        ({"tolerance": 1e-3, "samples": [*SAMPLES, SAMPLES[0]["x"].T]}, r"sample 9 of 9 .* shape \(48, 192\)"),
        ({"tolerance": 1e-3, "samples": SAMPLES, "metric": "L1"}, "max, l2, cosine, top1, or a function"),
        ({"tolerance": 1e-3, "samples": SAMPLES, "metric": lambda *_: 1.0}, "must be a distance"),
        ({"tolerance": 1e-3, "samples": SAMPLES, "metric": np.subtract}, "must return a number"),
        ({"metric": "l2"}, "goes with a tolerance"),
        ({"tolerance": 1e-3, "samples": [{"z": 1}]}, "'z'"),
        ({"tolerance": 1e-3, "samples": [(1, 2)]}, "2 inputs"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(ts.InputError, match=message):
        ts.tune(twin_layers(), **options)
