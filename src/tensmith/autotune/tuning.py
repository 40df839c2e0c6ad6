"""Tunes a whole model within a budget: profile, trials, graph tuner, verdict."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from tensmith import compiler, sources
from tensmith.autotune.accuracy import SameOutputs, Samples, WithinTolerance, sample_feeds
from tensmith.autotune.blocks import Block, find_blocks, find_layers
from tensmith.autotune.builds import Build
from tensmith.autotune.finals import Finals
from tensmith.autotune.measure import MeasureOption, measuring, option_for
from tensmith.autotune.plans.tuner import GraphTuner
from tensmith.autotune.results import Gain, Progress, Roof, Tuning
from tensmith.autotune.scheduler import Scheduler
from tensmith.autotune.task import Sizes, Task, checked_sizes, extract_tasks
from tensmith.autotune.tuners.base import RandomTuner, Tuner
from tensmith.autotune.tuners.bayesian import BayesianTuner
from tensmith.dispatch import log as logs
from tensmith.dispatch.bundled import bundled_verdicts
from tensmith.dispatch.context import Place, logger
from tensmith.dispatch.records import FP32, MIXED, Accuracy, Machine, Trial, Verdict
from tensmith.dispatch.workload import Choice
from tensmith.errors import InputError
from tensmith.graph import Graph
from tensmith.graph.shapes import Shapes
from tensmith.plan.ir import fingerprint_weights
from tensmith.runtime.executable import Feeds
from tensmith.target import Target, get_target
from tensmith.timing import check_duration

if TYPE_CHECKING:
    from tensmith.sources import Source


def tune_graph(
    graph: Graph,
    target: Target,
    *,
    budget: float,
    log: logs.File | None = None,
    records: logs.Records | None = None,
    bundled: bool = True,
    sizes: Sizes | Sequence[Sizes] | None = None,
    inputs: Feeds | None = None,
    tolerance: float | None = None,
    samples: Samples | None = None,
    progress: Callable[[Progress], object] | None = None,
    tuner: Callable[[Task], Tuner] | None = BayesianTuner,
    measure_option: MeasureOption | None = None,
    started: float | None = None,
) -> Tuning:
    """Tunes for `target.cores` threads, and gives a build that is no slower than the untuned one.

    Args:
        budget: Seconds, counted from `started`, a reading of `time.monotonic()`, or else from now.
        log: The file that trials and the verdict are appended to. What it holds is not measured again.
        records: More records to start from, which are only read.
        bundled: Whether to start from a bundled verdict, if those have none.
        sizes: Where to measure open dimensions.
        inputs: Real inputs to time the whole model with, in the place of `sizes`.
        tolerance: The error that the outputs may have on `samples`, for a target of mixed precision.
        tuner: What searches each task. None makes no trials, and leaves the whole budget to the graph tuner.
    """
    check_duration("budget", budget)
    if progress is not None and not callable(progress):
        raise InputError(f"progress must be a function, such as print, not {progress!r}")
    _check_tolerance(tolerance, samples, Machine.of(target).precision)
    wanted = [None] if sizes is None else checked_sizes(sizes)
    given = [] if samples is None else sample_feeds(samples, graph.input_specs)
    inputs = given[0] if given and inputs is None and sizes is None else inputs
    journal = _Journal(log, progress, budget, time.monotonic() if started is None else started)
    known = [*logs.load(() if records is None else records), *journal.open()]
    journal.tell("building")
    with measuring(measure_option or option_for(budget)) as measurer:  # workers start while the model builds
        untuned = Build(compiler.prepare(graph, target), target, {}, measurer.device)
        feeds = [untuned.timing_inputs(inputs, x) for x in wanted]
        given = [untuned.timing_inputs(x, None) for x in given]
        check = SameOutputs(untuned, feeds[0]) if tolerance is None else WithinTolerance(untuned, given, tolerance)
        shapes = tuple(_open_sizes(untuned.graph, x) for x in feeds)
        tasks = extract_tasks(untuned.graph, target, shapes)
        tuners = [(tuner or RandomTuner)(task) for task in tasks if len(task.config_space) > 1]
        for each in tuners:
            each.load_history(known)
        finals = Finals(untuned, layers := find_layers(tasks), feeds, check, budget)
        roof = Roof(untuned.device.peak(target), untuned.device.bandwidth(target, tasks[0].footprint if tasks else 0))
        scheduler = _scheduler(tuners, finals, roof.flops)
        blank = Verdict(untuned.plan.graph, Machine.of(target), {}, shapes, scheduler.untuned, scheduler.untuned, 0)
        blank = blank if tolerance is None else replace(blank, weights=fingerprint_weights(untuned.graph))
        own = _earlier(known, blank)
        earlier = own or _earlier(bundled_verdicts().values() if bundled else (), blank) or blank
        if tolerance is None:  # trials of mixed precision are never applied
            journal.hold(own or blank)
        journal.tell("searching", scheduler.untuned, scheduler.expected)
        for trials in scheduler.run(measurer, journal.deadline - finals.reserve()) if tuner else ():
            journal.add(trials)
            journal.tell("searching", scheduler.untuned, scheduler.expected)
        choices = {place: replace(choice, source=journal.source) for place, choice in _valid(earlier, tasks)}
        trials_by_task = {each.task: each.trials.values() for each in tuners}
        graph_tuner = GraphTuner(layers, finals.shares(), trials_by_task, choices, journal.source)
        tick = partial(journal.tell, "verifying", scheduler.untuned, scheduler.expected)
        best, ratio = finals.decide(graph_tuner, choices, journal.deadline, tick)
        accuracy = _accuracy(check, best)
    before = float(np.median(finals.times[untuned].sum(axis=2), axis=0).mean())
    now = max(time.time(), (own or blank).timestamp + 1e-3)  # the latest counts, and that one's clock may be ahead
    verdict = Verdict(
        blank.graph, blank.machine, best.choices, shapes, before, before * ratio, now, accuracy, blank.weights
    )
    journal.add([verdict])
    journal.tell("done", verdict.untuned_seconds, verdict.tuned_seconds)
    gains = tuple(_gains(finals, best, find_blocks(layers)))
    return Tuning(best.plan, best.artifact, verdict, tuple(journal.trials), gains, tuple(journal.history), roof)


def tune_plan(
    model: Source,
    log: logs.File,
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
    started, graph = time.monotonic(), sources.load_graph(*sources.with_shapes(model, shapes, None))
    machine = get_target(target, threads)
    return tune_graph(graph, machine, budget=budget, log=log, tuner=None, started=started, **options)


def _check_tolerance(tolerance: float | None, samples: Samples | None, precision: str) -> None:
    if (tolerance is None) != (samples is None):
        raise InputError("tolerance and samples go together: the error is measured on real inputs")
    if (tolerance is None) == (precision == MIXED):
        raise InputError(f"a tolerance and the precision {MIXED!r} go together: the one decides the other's layers")
    if tolerance is not None:
        check_duration("tolerance", tolerance)


@dataclass
class _Journal:
    log: logs.File | None
    progress: Callable[[Progress], object] | None
    budget: float
    started: float
    trials: list[Trial] = field(default_factory=list)
    history: list[Progress] = field(default_factory=list)
    verdicts: list[Verdict] = field(default_factory=list)  # that the log had

    @property
    def deadline(self) -> float:
        return self.started + self.budget

    @property
    def source(self) -> str:
        """As a build from the log would name it."""
        return "tuning" if self.log is None else Path(self.log).name

    def open(self) -> list[logs.Record]:
        found = [] if self.log is None else logs.open_log(self.log)
        self.verdicts = [record for record in found if isinstance(record, Verdict)]
        return found

    def hold(self, verdict: Verdict) -> None:
        """Should the run be cut short, this verdict keeps builds from its trials, which nothing has verified."""
        if logs.best([*self.verdicts, verdict]) != logs.best(self.verdicts):
            self.add([verdict])

    def add(self, records: Sequence[Trial | Verdict]) -> None:
        if self.log is not None:
            logs.append(self.log, records)
        self.trials += [record for record in records if isinstance(record, Trial)]

    def tell(self, stage: str, untuned: float | None = None, expected: float | None = None) -> None:
        seconds = time.monotonic() - self.started
        self.history.append(Progress(stage, seconds, self.budget, len(self.trials), untuned, expected))
        if self.progress:
            self.progress(self.history[-1])


def _open_sizes(graph: Graph, feeds: Feeds) -> Mapping[str, int]:
    dims = (pair for spec in graph.input_specs for pair in zip(spec.shape, feeds[spec.name].shape, strict=True))
    return {dim: size for dim, size in dims if isinstance(dim, str)}


def _scheduler(tuners: Sequence[Tuner], finals: Finals, peak: float) -> Scheduler:
    times = np.median(finals.times[finals.untuned], axis=0)
    parts = finals.untuned.seconds_in([tuner.task.anchors for tuner in tuners], times)
    return Scheduler(tuners, parts, times.sum(axis=1), peak)


def _earlier(known: Iterable[logs.Record], blank: Verdict) -> Verdict | None:
    """The verdict to beat, for the run that `blank` is the placeholder of. A mixed run may start from fp32."""
    machines = [x for x in (blank.machine, replace(blank.machine, precision=FP32)) if x.serves(blank.machine)]
    verdicts = (x for x in known if isinstance(x, Verdict) and not x.is_placeholder)
    found = (x for x in verdicts if x.graph == blank.graph and x.machine in machines)
    return max(found, key=lambda x: (x.weights == blank.weights, x.machine == blank.machine, x.timestamp), default=None)


def _valid(verdict: Verdict, tasks: Sequence[Task]) -> Iterator[tuple[Place, Choice]]:
    """A choice that this run passes over, such as one in bf16, must not reach its verdict: nothing has checked it."""
    by_place = {site.query.place: task for task in tasks if not task.is_chain for site in task.sites}
    for place, choice in verdict.choices.items():
        if place not in by_place or by_place[place].steps(replace(choice, layout="")):
            yield place, choice


def _accuracy(check: SameOutputs | WithinTolerance, best: Build) -> Accuracy | None:
    accuracy = check.accuracy(best) if isinstance(check, WithinTolerance) else None
    if accuracy and accuracy.held_out_error is None:
        logger.warning("no sample was left to check the tuned model on: tune with more to know its error on new inputs")
    return accuracy


def _gains(finals: Finals, best: Build, blocks: Sequence[Block]) -> Iterator[Gain]:
    times = (x.seconds_in([block.anchors for block in blocks], finals.times[x]) for x in (finals.untuned, best))
    before, after = (np.median(x, axis=0).mean(axis=0).tolist() for x in times)
    for block, old, new in zip(blocks, before, after, strict=True):
        yield Gain(block, tuple(dict.fromkeys(block.part_of(best.choices).values())), old, new)
