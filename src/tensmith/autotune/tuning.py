"""The entry points that tune a whole model within a budget: the machine's costs, structure, trials and verdict."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import TYPE_CHECKING, Any

from tensmith import compiler
from tensmith.arguments import check_amount
from tensmith.autotune.accuracy import SameOutputs, WithinTolerance
from tensmith.autotune.baseline import choose_baseline, measure_machine
from tensmith.autotune.builds import Build
from tensmith.autotune.calibrating import calibrate
from tensmith.autotune.journal import Journal
from tensmith.autotune.known import KnownRecords
from tensmith.autotune.measure import MeasureOption, open_measurer, option_for
from tensmith.autotune.metrics import Distance, metric_for
from tensmith.autotune.replicas import can_replicate
from tensmith.autotune.restructuring import restructured
from tensmith.autotune.results import Progress, Tuning
from tensmith.autotune.run import Run
from tensmith.autotune.samples import Division, Samples, sample_feeds
from tensmith.autotune.task import NamedSizes, Task, checked_sizes
from tensmith.autotune.tuners.base import RandomTuner, Tuner
from tensmith.autotune.tuners.bayesian import BayesianTuner
from tensmith.dispatch import log as logs
from tensmith.dispatch.history import ApplyChoices
from tensmith.dispatch.queries import Place
from tensmith.dispatch.records import Machine
from tensmith.dispatch.workload import Choice
from tensmith.errors import InputError
from tensmith.frontends import sources
from tensmith.graph import Graph
from tensmith.graph.shapes import Shapes
from tensmith.runtime.executable import Feeds
from tensmith.runtime.files import File
from tensmith.target import Target, get_target
from tensmith.target.description import INT8, MIXED

if TYPE_CHECKING:
    from tensmith.frontends.sources import Source

_CALIBRATING_SHARE = 0.03  # of the budget, for running the samples


def tune_graph(
    graph: Graph,
    target: Target,
    *,
    budget: float,
    log: File | None = None,
    records: logs.Records | None = None,
    bundled: bool = True,
    sizes: NamedSizes | Sequence[NamedSizes] | None = None,
    inputs: Feeds | Sequence[Feeds] | None = None,
    tolerance: float | None = None,
    metric: str | Distance = "max",
    samples: Samples | None = None,
    progress: Callable[[Progress], object] | None = None,
    tuner: Callable[[Task], Tuner] | None = BayesianTuner,
    measure_option: MeasureOption | None = None,
    measure_costs: bool = True,
    started: float | None = None,
) -> Tuning:
    """Tunes for `target.cores` threads, and gives a build that is no slower than the untuned one.

    Args:
        budget: Seconds, counted from `started`, a reading of `time.monotonic()`, or else from now.
        log: The file that trials and the verdict are appended to. What it holds is not measured again.
        records: More records to start from, which are only read.
        bundled: Whether to start from a bundled verdict, if those have none.
        sizes: Where to measure dynamic dimensions.
        inputs: Real inputs to time the whole model with, or several sets of them, in the place of `sizes`.
        tolerance: The error by `metric` that the outputs may have on `samples`, for a target of mixed precision.
        samples: For a target of int8 precision, they only calibrate it.
        tuner: What searches each task. None makes no trials, and leaves the whole budget to the graph tuner.
        measure_costs: Whether to measure the machine's costs, if the records have none.
    """
    check_amount("budget", budget)
    if progress is not None and not callable(progress):
        raise InputError(f"progress must be a function, such as print, not {progress!r}")
    _check_tolerance(tolerance, metric, samples, Machine.of(target).precision)
    distance = metric_for(metric)
    wanted = [None] if sizes is None else checked_sizes(sizes)
    given = [] if samples is None else sample_feeds(samples, graph.input_specs)
    division = Division(given, [], []) if tolerance is None else Division.of(given)
    inputs = given[0] if given and inputs is None and sizes is None else inputs
    journal = Journal(log, progress, budget, time.monotonic() if started is None else started)
    known = KnownRecords([*logs.load(() if records is None else records), *journal.open()], bundled)
    journal.tell("building")
    option, measured_costs = measure_option or option_for(budget), known.measured_costs(graph, target)
    if measure_costs and measured_costs is None:
        measured_costs = measure_machine(option.runner, target, budget)
    with open_measurer(option) as measurer:  # workers start while the model builds
        structure = known.structure(graph, target)
        prepared = cache(partial(_prepared, graph, structure))
        calibration = calibrate(prepared(target), target, division.calibration, budget * _CALIBRATING_SHARE)

        def build_for(target: Target) -> Build:
            return Build(prepared(target), target, {}, measurer.device, structure, calibration)

        untuned = build_for(target)
        feeds = [untuned.timing_inputs(each, x) for each in _several(inputs) for x in wanted]
        check = (
            SameOutputs(untuned, feeds[0])
            if tolerance is None
            else WithinTolerance(untuned, division, tolerance, distance, budget)
        )
        earlier = known.verdict(Machine.of(target), graph.imported, untuned.plan.graph)
        baseline = choose_baseline(untuned, build_for, measured_costs, feeds, check, earlier, budget)
        del untuned  # which frees its weights, unless it is the baseline
        replicas = None
        if tuner and isinstance(check, SameOutputs) and can_replicate(baseline.build, check):
            baseline, replicas = restructured(graph, baseline, feeds, check, measurer, journal, earlier)
        run = Run(baseline, feeds, check, journal, known, tuner or RandomTuner)
        run.search(measurer if tuner else None, replicas)
        return run.decide()


def tune_plan(
    model: Source,
    log: File,
    budget: float = 30,
    *,
    shapes: Shapes | None = None,
    target: str | Target | None = None,
    threads: int | None = None,
    **options: Any,
) -> Tuning:
    """The graph tuner alone: makes a verified Plan of the trials in `log`, and appends it there as a verdict.

    `model`, `shapes`, `target` and `threads` are as for `compile`, and `options` as for `tune_graph`.
    """
    logs.load(log)  # a misspelt name must not start a new log
    started, graph = time.monotonic(), sources.graph_of(model, shapes)
    machine = get_target(target, threads)
    return tune_graph(
        graph, machine, budget=budget, log=log, tuner=None, measure_costs=False, started=started, **options
    )


def _several(inputs: Feeds | Sequence[Feeds] | None) -> Sequence[Any]:
    if isinstance(inputs, list | tuple) and inputs and all(isinstance(x, Mapping) for x in inputs):
        return inputs
    return [inputs]


def _prepared(graph: Graph, structure: Mapping[Place, Choice], target: Target) -> Graph:
    with ApplyChoices({}, structure):
        return compiler.prepare(graph, target)


def _check_tolerance(tolerance: float | None, metric: object, samples: Samples | None, precision: str) -> None:
    if tolerance is not None and samples is None:
        raise InputError("a tolerance needs samples: the error is measured on real inputs")
    if tolerance is None and samples is not None and precision != INT8:
        raise InputError(f"samples go with a tolerance, or with the precision {INT8!r}. To time them, pass `inputs`")
    if tolerance is None and metric != "max":
        raise InputError("a metric goes with a tolerance, whose meaning it gives")
    if (tolerance is None) == (precision == MIXED):
        raise InputError(f"a tolerance and the precision {MIXED!r} go together: the one decides the other's layers")
    if tolerance is not None:
        check_amount("tolerance", tolerance)
