"""Copies of a model in worker processes, which build it with changes side by side, and then time those in turn.

A build stays in the process that made it, so only choices and times travel.
"""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pickle import PicklingError

import numpy as np

from tensmith.autotune.accuracy import SameOutputs, WithinTolerance
from tensmith.autotune.builds import Build, Choices, alternate, turn_seconds
from tensmith.autotune.clocks import Clocks, Comparison
from tensmith.autotune.measure import Measurer
from tensmith.bench.device import HERE
from tensmith.bench.workers import Failure, Workers
from tensmith.dispatch.calibration import Calibration
from tensmith.graph import Graph
from tensmith.kernels.registry import with_registered
from tensmith.processes import time_limit
from tensmith.runtime.executable import Feeds
from tensmith.target import Target

_MOST_REPLICAS, _MOST_TIMING = 8, 0.2  # they are timed one after another, in at most this part of the budget
_FEWEST_ROUNDS = 5
_FIRST_ROUNDS, _CRAWLING = 2, 4  # a build that is so many times slower than the untuned one gets no more
_MOST_FAILURES = 3  # builds in a row, after which the fault is not taken to be a candidate's
_CHANGE_LIMIT = 1.0  # seconds
_TIMING_SHARE = 0.3  # of what the builds took, for timing them all
_PATIENCE, _LEAST_LIMIT = 10, 20.0  # times what building and timing the untuned model take, and seconds
_IMPORT_SECONDS, _BUILD_SECONDS = 0.5, 0.3  # to start a worker, and to make a build whose kernels are all cached
_CACHED_SHARE = 0.3  # of the time of a first build


@dataclass(frozen=True)
class Changes:
    """What sets a build apart from the untuned one."""

    choices: Choices = field(default_factory=dict)
    structure: Choices = field(default_factory=dict)


@dataclass
class _Replica:
    """What a worker keeps."""

    graph: Graph
    target: Target
    structure: Choices
    calibration: Calibration | None
    feeds: Sequence[Feeds]
    check: SameOutputs
    limit: float  # seconds for one job
    latest: Build | None = None

    @cached_property
    def untuned(self) -> Build:
        return Build(self.graph, self.target, {}, HERE, self.structure, self.calibration)

    def build(self, changes: Changes) -> Failure | None:
        with time_limit(self.limit + _CHANGE_LIMIT * (len(changes.choices) + len(changes.structure))):
            graph, structure = self.untuned.graph, {**self.structure, **changes.structure}
            self.latest = Build(graph, self.target, changes.choices, HERE, structure, self.calibration)
            return None if self.check.accepts(self.latest) else Failure("wrong", "the model's outputs changed")

    def compare(self, seconds: float) -> Comparison:
        assert self.latest is not None
        builds, deadline = [self.untuned, self.latest], time.monotonic() + seconds
        with time_limit(self.limit + seconds):
            times = alternate(builds, self.feeds, 0, _FIRST_ROUNDS)
            if times[self.latest].sum() < _CRAWLING * times[self.untuned].sum():
                more = alternate(builds, self.feeds, deadline - time.monotonic(), _FEWEST_ROUNDS - _FIRST_ROUNDS)
                times = {build: np.concatenate([times[build], more[build]]) for build in builds}
        return Comparison(*(Clocks.of(*each) for each in times.items()))


class Replicas:
    def __init__(
        self, workers: Workers, untuned: Build, feeds: Sequence[Feeds], check: SameOutputs, budget: float
    ) -> None:
        plan, self._workers = untuned.plan, workers
        affordable = untuned.device.memory // max(untuned.artifact.weights.size, 1)  # each has three builds at times
        self._timing = 2 * _FEWEST_ROUNDS * turn_seconds(alternate([untuned], feeds, 0, 1)[untuned])
        in_time = max(1, _MOST_TIMING * budget / (self._timing + 1e-9))
        self.count, self._failures = int(min(workers.size, affordable, in_time, _MOST_REPLICAS)), 0
        self._starting = _IMPORT_SECONDS + _CACHED_SHARE * untuned.seconds
        limit = _LEAST_LIMIT + _PATIENCE * (untuned.seconds + self._timing)
        self._replica = _Replica(untuned.graph, plan.target, plan.structure, plan.calibration, feeds, check, limit)

    def follow(self, untuned: Build) -> None:
        """From now on, builds start from this one, which has the same graph."""
        if untuned.plan.structure != self._replica.structure:
            self._replica, self._starting = replace(self._replica, structure=untuned.plan.structure), _BUILD_SECONDS

    @property
    def are_broken(self) -> bool:
        return self._failures >= _MOST_FAILURES

    @property
    def least_seconds(self) -> float:
        """What the next `compare` will take if it has no kernel to compile."""
        return self._starting + _BUILD_SECONDS + self.count * self._timing

    def compare(self, builds: Sequence[Changes]) -> Iterator[Comparison | Failure]:
        """Each against the untuned build. There may be as many as `count`.

        The workers hold the builds until the last outcome, and can take no other job.
        """
        begun, failures = time.monotonic(), self._build(builds)
        seconds, self._starting = _TIMING_SHARE * (time.monotonic() - begun - self._starting) / len(builds), 0.0
        has_failed = True
        for number, failure in enumerate(failures):
            outcome = failure if failure else self._workers.call(number, _Replica.compare, self._replica, seconds)
            has_failed &= isinstance(outcome, Failure)
            yield outcome
        self._failures = self._failures + len(builds) if has_failed else 0

    def _build(self, builds: Sequence[Changes]) -> list[Failure | None]:
        try:
            return self._workers.map(with_registered(_Replica.build), self._replica, builds)
        except (PicklingError, TypeError, ValueError, RecursionError) as error:  # as a user's operator may cause
            self._failures = _MOST_FAILURES
            return [Failure("build", f"the model cannot be sent to a worker: {error}")] * len(builds)


def can_replicate(untuned: Build, check: SameOutputs | WithinTolerance) -> bool:
    """Layers are measured alone on a cluster, on a GPU and in mixed precision."""
    return untuned.device is HERE and not untuned.plan.target.gpu and isinstance(check, SameOutputs)


def replicas_of(
    untuned: Build, feeds: Sequence[Feeds], check: SameOutputs | WithinTolerance, measurer: Measurer, budget: float
) -> Replicas | None:
    """None if layers have to be measured alone, as they also do where memory is short."""
    if measurer.local_builders is None or not can_replicate(untuned, check):
        return None
    assert isinstance(check, SameOutputs)
    replicas = Replicas(measurer.local_builders, untuned, feeds, check, budget)
    return replicas if replicas.count else None
