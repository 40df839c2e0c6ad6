"""The steps of a tuning run once its baseline is built: profile, trials, graph tuner and verdict."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from tensmith.autotune.accuracy import Errors, SameOutputs, WithinTolerance
from tensmith.autotune.baseline import Baseline
from tensmith.autotune.blocks import Block, find_blocks, find_layers
from tensmith.autotune.builds import Build, Choices
from tensmith.autotune.in_model import ModelMeasurer, checking_seconds, wrong_layers
from tensmith.autotune.journal import Journal
from tensmith.autotune.known import KnownRecords, usable_choices
from tensmith.autotune.measure import Measurer
from tensmith.autotune.plans.precisions import PrecisionSearch
from tensmith.autotune.plans.tuner import GraphTuner
from tensmith.autotune.replicas import Replicas, can_replicate
from tensmith.autotune.results import Gain, Roof, Tuning
from tensmith.autotune.scheduler import Scheduler
from tensmith.autotune.sensitivity import sensitivities
from tensmith.autotune.significance import Ruling
from tensmith.autotune.task import Task, extract_tasks
from tensmith.autotune.trade import with_trade
from tensmith.autotune.tuners.base import Tuner
from tensmith.autotune.verifier import Verifier
from tensmith.dispatch import log as logs
from tensmith.dispatch.queries import Place
from tensmith.dispatch.records import Machine, Trial, Verdict
from tensmith.dispatch.workload import Choice
from tensmith.messages import logger
from tensmith.plan.ir import fingerprint_weights
from tensmith.runtime.executable import Feeds
from tensmith.runtime.samples import dynamic_sizes

_SENSITIVITY_SHARE = 0.08  # of the budget


class Run:
    """Making one finds the tasks, and profiles them."""

    def __init__(
        self,
        baseline: Baseline,
        feeds: Sequence[Feeds],
        check: SameOutputs | WithinTolerance,
        journal: Journal,
        known: KnownRecords,
        make_tuner: Callable[[Task], Tuner],
    ) -> None:
        self._baseline, self._check, self._journal, untuned = baseline, check, journal, baseline.build
        target, device = untuned.plan.target, untuned.device
        sizes = tuple(dynamic_sizes(untuned.artifact.inputs, x) for x in feeds)
        self._tasks = tasks = extract_tasks(untuned.graph, target, sizes, structure=untuned.plan.structure)
        self._layers, self._tuners = find_layers(tasks), _tuners(tasks, make_tuner, known.records)
        self._verifier = Verifier(untuned, self._layers, feeds, check, journal.budget)
        self._roof = Roof(device.peak(target), device.bandwidth(target, tasks[0].footprint if tasks else 0))
        self._scheduler = _scheduler(self._tuners, self._verifier, self._roof.flops)

        is_for_its_weights = isinstance(check, WithinTolerance) or untuned.plan.calibration
        weights = fingerprint_weights(untuned.graph) if is_for_its_weights else ""
        machine, seconds = Machine.of(target), self._scheduler.untuned
        workloads = frozenset(task.workload.fingerprint for task in tasks)
        self._placeholder = Verdict(
            untuned.plan.graph, machine, {}, sizes, seconds, seconds, timestamp=0, weights=weights, workloads=workloads,
            model=untuned.plan.model,
        )  # fmt: skip
        model = machine, untuned.plan.model, untuned.plan.graph, weights
        self._latest = known.verdict(*model) or self._placeholder
        self._to_beat = known.verdict_or_bundled(*model) or self._placeholder

    def search(self, measurer: Measurer | None, replicas: Replicas | None) -> None:
        """Makes and logs trials, until the time that is kept for the verdict. Without a measurer, it makes none."""
        if isinstance(self._check, SameOutputs):  # trials of mixed precision are never applied
            self._journal.hold(self._latest)
        else:
            self._choose_precisions(self._check)
        self._tell("searching")
        if measurer is not None:
            for trials in self._trials(measurer, replicas, self._journal.deadline - self._verifier.reserve()):
                self._journal.add(trials)
                self._tell("searching")

    def _choose_precisions(self, check: WithinTolerance) -> None:
        """Before any trial, since a layer's precision gains many times what its config does."""
        journal, verifier, untuned = self._journal, self._verifier, self._verifier.untuned
        tuner = GraphTuner(self._layers, verifier.shares(), {}, {}, journal.source)

        def attempt(choices: Choices) -> Errors:
            self._tell("quantizing")
            errors = verifier.attempt(tuner, choices).errors
            assert errors is not None
            return errors

        measure = partial(sensitivities, untuned, samples=check.samples, seconds=journal.budget * _SENSITIVITY_SHARE)
        search = PrecisionSearch(tuner, check.tolerance, attempt, measure, partial(verifier.has_time, journal.deadline))
        search.run(untuned.plan.target.precisions[1:])

    def _trials(self, measurer: Measurer, replicas: Replicas | None, deadline: float) -> Iterator[list[Trial]]:
        if replicas is None:
            return self._scheduler.run(measurer, deadline)
        in_model = ModelMeasurer(replicas, self._verifier.untuned.graph, self._tasks, measurer)
        return self._scheduler.run_in_model(in_model, deadline)

    def decide(self) -> Tuning:
        """Combines the trials into whole builds, and logs the fastest as the verdict."""
        journal, verifier, earlier = self._journal, self._verifier, self._choices_to_beat()
        trials = {tuner.task: tuner.trials.values() for tuner in self._tuners}
        graph_tuner = GraphTuner(self._layers, verifier.shares(), trials, earlier, journal.source)
        deadline = journal.deadline - checking_seconds(self._to_check)
        ruling = self._checked(verifier.decide(graph_tuner, earlier, deadline, partial(self._tell, "verifying")))
        best = ruling.build
        verdict = replace(
            self._placeholder,
            choices=best.used_choices,
            structure=best.plan.structure,
            untuned_seconds=verifier.untuned_seconds,
            tuned_seconds=verifier.untuned_seconds * ruling.ratio,
            noise=ruling.noise,
            timestamp=max(time.time(), self._latest.timestamp + 1e-3),  # the latest counts, and clocks may disagree
            calibration=best.plan.calibration,
        )
        if isinstance(self._check, WithinTolerance):
            verdict = with_trade(verdict, self._check.accuracy(best), verifier.attempts)
        journal.conclude(verdict := self._baseline.included_in(verdict))
        gains, history = tuple(_gains(verifier, best, find_blocks(self._layers))), tuple(journal.history)
        plan = replace(best.plan, calibration=verdict.calibration)  # which is the one that has a file
        return Tuning(plan, best.artifact, verdict, tuple(journal.trials), gains, history, self._roof)

    @property
    def _to_check(self) -> Sequence[Tuner]:
        """Those whose trials may have been made in the whole model, by this run or an earlier one."""
        return self._tuners if can_replicate(self._verifier.untuned, self._check) else ()

    def _checked(self, ruling: Ruling[Build]) -> Ruling[Build]:
        if not (wrong := wrong_layers(self._to_check, ruling.build.choices)):
            return ruling
        self._journal.add(wrong)
        problem = f"{wrong[0].choice} is wrong for {wrong[0].setting}: {wrong[0].message}"
        logger.warning("the tuned build is dropped, since %s. Tune again with the same log to do without it", problem)
        return Ruling(self._verifier.untuned, 1.0, ruling.noise)

    def _choices_to_beat(self) -> dict[Place, Choice]:
        usable = usable_choices(self._to_beat, self._tasks)
        return {place: replace(choice, source=self._journal.source) for place, choice in usable}

    def _tell(self, stage: str) -> None:
        self._journal.tell(stage, self._scheduler.untuned / self._baseline.ratio, self._scheduler.expected)


def _tuners(tasks: Sequence[Task], make: Callable[[Task], Tuner], known: Sequence[logs.Record]) -> list[Tuner]:
    tuners = [make(task) for task in tasks if len(task.config_space) > 1]
    for tuner in tuners:
        tuner.load_history(known)
    return tuners


def _scheduler(tuners: Sequence[Tuner], verifier: Verifier, peak: float) -> Scheduler:
    times = np.median(verifier.times[verifier.untuned], axis=0)
    parts = verifier.untuned.seconds_in([tuner.task.anchors for tuner in tuners], times)
    return Scheduler(tuners, parts, times.sum(axis=1), peak)


def _gains(verifier: Verifier, best: Build, blocks: Sequence[Block]) -> Iterator[Gain]:
    times = (x.seconds_in([block.anchors for block in blocks], verifier.times[x]) for x in (verifier.untuned, best))
    before, after = (np.median(x, axis=0).mean(axis=0).tolist() for x in times)
    for block, old, new in zip(blocks, before, after, strict=True):
        yield Gain(block, tuple(dict.fromkeys(block.part_of(best.used_choices).values())), old, new)
