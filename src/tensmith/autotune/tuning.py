"""Tunes a whole model within a budget: profile, search, finals, verdict."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import numpy as np

from tensmith import compiler
from tensmith.autotune.blocks import find_blocks, lineups
from tensmith.autotune.builds import Build, Choices
from tensmith.autotune.finals import Finals
from tensmith.autotune.measure import LocalBuilder, LocalRunner, MeasureOption, check_runnable, measuring
from tensmith.autotune.results import Gain, Progress, Tuning
from tensmith.autotune.scheduler import Scheduler
from tensmith.autotune.task import Sizes, Task, checked_sizes, extract_tasks
from tensmith.autotune.tuners.base import Tuner
from tensmith.autotune.tuners.bayesian import BayesianTuner
from tensmith.codegen.peak import measure_peak
from tensmith.dispatch import log as logs
from tensmith.dispatch.records import Machine, Trial, Verdict
from tensmith.dispatch.workload import Choice
from tensmith.graph import Graph
from tensmith.model import Model
from tensmith.runtime.executable import Feeds
from tensmith.target import Target
from tensmith.timing import check_duration


def tune_graph(
    graph: Graph,
    target: Target,
    *,
    budget: float,
    log: logs.File | None = None,
    records: logs.Records | None = None,
    sizes: Sizes | Sequence[Sizes] | None = None,
    inputs: Feeds | None = None,
    progress: Callable[[Progress], object] | None = None,
    tuner: Callable[[Task], Tuner] = BayesianTuner,
    measure_option: MeasureOption | None = None,
    started: float | None = None,
) -> Tuning:
    """Tunes for `target.cores` threads, and gives a build that is no slower than the untuned one.

    Args:
        budget: Seconds, counted from `started`, a reading of `time.monotonic()`, or else from now.
        log: The file that trials and the verdict are appended to. What it holds is not measured again.
        records: More records to start from, which are only read.
        sizes: Where to measure open dimensions.
        inputs: Real inputs to time the whole model with, in the place of `sizes`.
    """
    check_duration("budget", budget)
    check_runnable(target)
    wanted = [None] if sizes is None else checked_sizes(sizes)
    journal = _Journal(log, progress, budget, time.monotonic() if started is None else started)
    known = [*logs.load(() if records is None else records), *(() if log is None else logs.open_log(log))]
    journal.tell("building")
    with measuring(measure_option or _impatient(budget)) as measurer:  # workers start while the model builds
        untuned = Build(compiler.prepare(graph), target, {})
        feeds = [Model(untuned.artifact, target.cores).timing_inputs(inputs, x) for x in wanted]
        shapes = tuple(_open_sizes(untuned.graph, x) for x in feeds)
        tasks = [task for task in extract_tasks(untuned.graph, target, shapes) if len(task.config_space) > 1]
        tuners = [tuner(task) for task in tasks]
        for each in tuners:
            each.load_history(known)
        finals, earlier = Finals(untuned, find_blocks(tasks), feeds, budget), _earlier(known, untuned, journal.source)
        scheduler = _scheduler(tuners, finals)
        journal.tell("searching", scheduler.untuned, scheduler.expected)
        for reserve in (finals.usual, finals.shortest):
            for trials in scheduler.run(measurer, journal.deadline - reserve(bool(earlier))):
                journal.add(trials)
                journal.tell("searching", scheduler.untuned, scheduler.expected)
            if scheduler.expected < scheduler.untuned:  # or else there is nothing to verify yet
                break
    tick = partial(journal.tell, "verifying", scheduler.untuned, scheduler.expected)
    winners = {each.task: _winners(each, journal.source) for each in tuners}
    best, ratio = finals.decide(lineups(finals.blocks, winners), earlier, journal.deadline, tick)
    before = float(np.median(finals.times[untuned].sum(axis=2), axis=0).mean())
    verdict = Verdict(best.plan.graph, Machine.of(target), best.choices, shapes, before, before * ratio)
    journal.add([verdict])
    journal.tell("done", verdict.untuned_seconds, verdict.tuned_seconds)
    gains = tuple(_gains(finals, best))
    return Tuning(best.plan, best.artifact, verdict, tuple(journal.trials), gains, tuple(journal.history))


@dataclass
class _Journal:
    log: logs.File | None
    progress: Callable[[Progress], object] | None
    budget: float
    started: float
    trials: list[Trial] = field(default_factory=list)
    history: list[Progress] = field(default_factory=list)

    @property
    def deadline(self) -> float:
        return self.started + self.budget

    @property
    def source(self) -> str:
        """As a build from the log would name it."""
        return "tuning" if self.log is None else Path(self.log).name

    def add(self, records: Sequence[Trial | Verdict]) -> None:
        if self.log is not None:
            logs.append(self.log, records)
        self.trials += [record for record in records if isinstance(record, Trial)]

    def tell(self, stage: str, untuned: float | None = None, expected: float | None = None) -> None:
        seconds = time.monotonic() - self.started
        self.history.append(Progress(stage, seconds, self.budget, len(self.trials), untuned, expected))
        if self.progress:
            self.progress(self.history[-1])


def _impatient(budget: float) -> MeasureOption:
    """A stuck candidate must not cost much of the budget."""
    limit = max(5.0, budget / 20)
    return MeasureOption(LocalBuilder(timeout=limit), LocalRunner(timeout=limit))


def _open_sizes(graph: Graph, feeds: Feeds) -> Mapping[str, int]:
    dims = (pair for spec in graph.input_specs for pair in zip(spec.shape, feeds[spec.name].shape, strict=True))
    return {dim: size for dim, size in dims if isinstance(dim, str)}


def _scheduler(tuners: Sequence[Tuner], finals: Finals) -> Scheduler:
    untuned, target = finals.untuned, finals.untuned.plan.target
    times = np.median(finals.times[untuned], axis=0)
    parts = untuned.seconds_in([tuner.task.anchors for tuner in tuners], times)
    return Scheduler(tuners, parts, times.sum(axis=1), measure_peak(target, target.cores))


def _earlier(known: Sequence[logs.Record], untuned: Build, source: str) -> Choices:
    key = untuned.plan.graph, Machine.of(untuned.plan.target)
    last = [x for x in logs.best(known) if isinstance(x, Verdict) and (x.graph, x.machine) == key]
    return {place: replace(choice, source=source) for verdict in last for place, choice in verdict.choices.items()}


def _winners(tuner: Tuner, source: str) -> list[Choice]:
    return [replace(trial.choice, source=source) for trial in tuner.ranking() if trial.score < 1]


def _gains(finals: Finals, best: Build) -> Iterator[Gain]:
    before, after = (np.median(finals.block_times(x), axis=0).mean(axis=0).tolist() for x in (finals.untuned, best))
    for block, old, new in zip(finals.blocks, before, after, strict=True):
        yield Gain(block, tuple(dict.fromkeys(block.part_of(best.choices).values())), old, new)
