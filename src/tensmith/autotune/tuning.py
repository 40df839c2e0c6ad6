"""Tunes a whole model within a budget: profile, search, finals, verdict."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from tensmith import compiler
from tensmith.autotune import finals
from tensmith.autotune.finals import Build, Choices
from tensmith.autotune.measure import LocalBuilder, LocalRunner, MeasureOption, Measurer, check_runnable, measuring
from tensmith.autotune.scheduler import Scheduler
from tensmith.autotune.task import Sizes, checked_sizes, extract_tasks
from tensmith.autotune.tuners.base import Tuner
from tensmith.autotune.tuners.bayesian import BayesianTuner
from tensmith.dispatch import log as logs
from tensmith.dispatch.records import Machine, Trial, Verdict
from tensmith.errors import InputError
from tensmith.graph import Graph
from tensmith.model import Model
from tensmith.plan import Plan
from tensmith.runtime.artifact import Artifact
from tensmith.runtime.executable import Feeds
from tensmith.target import Target
from tensmith.timing import check_duration

_FINALS_SHARE = 0.04  # of the budget, for each of the two comparisons of whole models
_LONGEST_FINAL = 15.0
_BUILDS_SHARE = 0.15  # of the budget, for the builds that hold the finalists
_MOST_FINALISTS = 3


@dataclass(frozen=True)
class Progress:
    stage: str  # "building", "searching", "verifying" or "done"
    seconds: float
    budget: float
    trials: int
    untuned_seconds: float | None = None
    expected_seconds: float | None = None  # if the best trials so far hold in the model


@dataclass(frozen=True)
class Gain:
    """One task's seconds in a run of the model."""

    task: str
    count: int
    trials: int
    untuned_seconds: float
    tuned_seconds: float
    choice: str


@dataclass(frozen=True)
class Tuning:
    plan: Plan
    artifact: Artifact
    verdict: Verdict
    trials: tuple[Trial, ...]  # those of this run
    gains: tuple[Gain, ...]
    history: tuple[Progress, ...]

    @property
    def untuned_seconds(self) -> float:
        return self.verdict.untuned_seconds

    @property
    def tuned_seconds(self) -> float:
        return self.verdict.tuned_seconds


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
    measure_option: MeasureOption | None = None,
    seed: int = 0,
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
    if inputs is not None and sizes is not None:
        raise InputError("give inputs or sizes, not both: the inputs' shapes already say what the sizes are")
    run = _Run(target, budget, log, progress, time.monotonic() if started is None else started)
    known = [*logs.load(() if records is None else records), *(() if log is None else logs.open_log(log))]
    # A stuck candidate must not cost much of a short budget.
    limit = max(5.0, budget / 20)
    option = measure_option or MeasureOption(LocalBuilder(timeout=limit), LocalRunner(timeout=limit))
    with measuring(option) as measurer:
        run.start(compiler.prepare(graph), checked_sizes(sizes), inputs)
        run.search(measurer, known, seed)
    return run.finish(known)


class _Run:
    def __init__(
        self,
        target: Target,
        budget: float,
        log: logs.File | None,
        progress: Callable[[Progress], object] | None,
        started: float,
    ) -> None:
        self.target, self.budget, self.log, self.progress, self.started = target, budget, log, progress, started
        self.source = "tuning" if log is None else Path(log).name
        self.trials: list[Trial] = []
        self.history: list[Progress] = []

    def tell(self, stage: str, untuned: float | None = None, expected: float | None = None) -> None:
        seconds = time.monotonic() - self.started
        self.history.append(Progress(stage, seconds, self.budget, len(self.trials), untuned, expected))
        if self.progress:
            self.progress(self.history[-1])

    def start(self, graph: Graph, sizes: Sequence[Sizes], inputs: Feeds | None) -> None:
        """Builds and profiles the untuned model, and plans how long the finals will take."""
        self.tell("building")
        begun = time.monotonic()
        self.graph, self.untuned = graph, Build(graph, self.target, {})
        self.build_seconds = time.monotonic() - begun
        model = Model(self.untuned.executable.artifact, self.target.cores)
        self.feeds = [model._feeds(inputs, None if inputs is not None else x) for x in sizes]
        self.sizes = [_open_sizes(graph, feeds) for feeds in self.feeds]
        self.tasks = [task for task in extract_tasks(graph, self.target, self.sizes) if len(task.config_space) > 1]
        begun = time.monotonic()
        (times,) = finals.alternate([self.untuned], self.feeds, begun + min(0.2, self.budget / 100), fewest=3)
        self.turn_seconds = (time.monotonic() - begun) / len(times)
        self.profile = np.median(times, axis=0)
        self.finalists = int(np.clip(self.budget * _BUILDS_SHARE // self.build_seconds, 1, _MOST_FINALISTS))

    def final_seconds(self, builds: int) -> float:
        return max(min(self.budget * _FINALS_SHARE, _LONGEST_FINAL), finals.FEWEST_ROUNDS * builds * self.turn_seconds)

    def search(self, measurer: Measurer, known: Sequence[logs.Record], seed: int) -> None:
        self.tuners: dict[object, Tuner] = {}
        tuners = {task: BayesianTuner(task, seed) for task in self.tasks}
        for tuner in tuners.values():
            tuner.load_history(known)
        self.tuners |= tuners
        # Each size counts alike, however long it runs.
        totals = self.profile.sum(axis=1, keepdims=True) + 1e-12
        untuned = float(totals.mean())
        parts = (self.profile / totals).mean(axis=0) @ self.untuned.shares(self.tasks) * untuned
        scheduler = Scheduler(tuners, dict(zip(self.tasks, parts.tolist(), strict=True)))
        builds = self.finalists + 1 + bool(self.earlier(known))
        reserve = builds * self.build_seconds + self.final_seconds(builds) + self.final_seconds(3)
        self.tell("searching", untuned, untuned - scheduler.saved)
        for trials in scheduler.run(measurer, self.started + self.budget - reserve):
            if self.log is not None:
                logs.append(self.log, trials)
            self.trials += trials
            self.tell("searching", untuned, untuned - scheduler.saved)

    def earlier(self, known: Sequence[logs.Record]) -> Choices:
        """The choices of the last verdict, which a new one has to beat."""
        key = self.untuned.plan.graph, Machine.of(self.target)
        verdicts = [x for x in logs.best(known) if isinstance(x, Verdict) and (x.graph, x.machine) == key]
        return {place: replace(x, source=self.source) for verdict in verdicts for place, x in verdict.choices.items()}

    def lineups(self) -> Iterator[Choices]:
        """Every task's best choice, then every task's second best, and so on."""
        gains = {task: [x for x in self.tuners[task].ranking() if x.score < 1] for task in self.tasks}
        for rank in range(self.finalists):
            if any(len(trials) > rank for trials in gains.values()):
                best = {task: trials[min(rank, len(trials) - 1)].choice for task, trials in gains.items() if trials}
                yield {s.query.place: replace(x, source=self.source) for task, x in best.items() for s in task.sites}

    def finish(self, known: Sequence[logs.Record]) -> Tuning:
        last = self.history[-1]
        builds = {frozenset[object](): self.untuned}

        def build(choices: Choices) -> Build:
            if (key := frozenset(choices.items())) not in builds:
                self.tell("verifying", last.untuned_seconds, last.expected_seconds)
                builds[key] = Build(self.graph, self.target, choices)
            return builds[key]

        defending = [build(earlier)] if (earlier := self.earlier(known)) else []
        rivals = list(dict.fromkeys([*map(build, self.lineups()), *defending]))
        if rivals:
            deadline = time.monotonic() + self.final_seconds(len(rivals) + 1)
            times = finals.alternate([self.untuned, *rivals], self.feeds, deadline)
            merged = build(finals.best_of_each(self.tasks, self.untuned, rivals, times))
            rivals = [x for x in dict.fromkeys([merged, *defending]) if x is not self.untuned]
        rivals = [x for x in rivals if finals.agrees(x, self.untuned, self.feeds[0])]
        deadline = min(self.started + self.budget, time.monotonic() + 2 * self.final_seconds(3)) if rivals else 0
        times = finals.alternate([self.untuned, *rivals], self.feeds, deadline)
        best, ratio = finals.winner(self.untuned, rivals, times)
        untuned = float(np.median(times[0].sum(axis=2), axis=0).mean())
        verdict = Verdict(
            best.plan.graph, Machine.of(self.target), best.choices, tuple(self.sizes), untuned, untuned * ratio
        )
        if self.log is not None:
            logs.append(self.log, [verdict])
        self.tell("done", untuned, untuned * ratio)
        gains = self.gains(best, times[0], times[[self.untuned, *rivals].index(best)])
        return Tuning(best.plan, best.executable.artifact, verdict, tuple(self.trials), gains, tuple(self.history))

    def gains(self, best: Build, *times: np.ndarray) -> tuple[Gain, ...]:
        builds = zip((self.untuned, best), times, strict=True)
        before, after = (np.median(own, axis=0).mean(axis=0) @ build.shares(self.tasks) for build, own in builds)
        return tuple(
            Gain(
                str(task.setting),
                task.count,
                len(self.tuners[task].trials),
                old,
                new,
                str(best.choices.get(task.sites[0].query.place, task.default)),
            )
            for task, old, new in zip(self.tasks, before.tolist(), after.tolist(), strict=True)
        )


def _open_sizes(graph: Graph, feeds: Feeds) -> Mapping[str, int]:
    dims = (pair for spec in graph.input_specs for pair in zip(spec.shape, feeds[spec.name].shape, strict=True))
    return {dim: size for dim, size in dims if isinstance(dim, str)}
