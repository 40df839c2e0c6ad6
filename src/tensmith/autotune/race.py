"""Checks and times candidates, in the worker that runs them."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from tensmith.autotune.cut import Feeds
from tensmith.autotune.workers import Failure, time_limit
from tensmith.dtypes import Array
from tensmith.runtime.artifact import Artifact
from tensmith.runtime.executable import Executable
from tensmith.runtime.memory import address_of, allocate_weights
from tensmith.timing import Stopwatch, Sweep, Timing

_TOLERANCE = 2e-4  # of the largest output; Winograd's transforms lose about this much
_MOST_ROUNDS = 17
_FALLING_BEHIND = {1: 4.0, 3: 1.12, 7: 1.03}  # after so many rounds, those that are this much slower stop

_sweeps: dict[int, Sweep] = {}


@dataclass(frozen=True)
class Result:
    costs: tuple[float, ...]  # seconds, summed over the sizes
    relative: float  # to the default, averaged over the sizes


@dataclass(frozen=True)
class Course:
    """All that the candidates of one task have in common. The worker keeps it from one race to the next."""

    default: Artifact
    timed: slice  # of an artifact's kernels
    feeds: tuple[Feeds, ...]  # one for each size
    reference: tuple[Array, ...] | None  # the first outputs for each
    footprint: int
    sweep: Artifact
    timing: Timing
    repeat: int | None

    @cached_property
    def yardstick(self) -> _Contender:
        return _Contender(self, self.default)

    @cached_property
    def expected(self) -> list[Array]:
        """The reference as far as it goes, and then the default's outputs."""
        pairs = zip(self.reference or (), self.yardstick.outputs(), strict=True)
        return [np.concatenate([first.astype(rest.dtype), rest[len(first) :]]) for first, rest in pairs]


class _Contender(Executable):
    """It has a spare copy of its weights, so that a run can warm everything else and leave the weights cold."""

    def __init__(self, course: Course, artifact: Artifact) -> None:
        super().__init__(artifact, artifact.target.cores)
        self._course, weights = course, self.artifact.weights
        if self.threads not in _sweeps:
            _sweeps[self.threads] = Sweep(course.sweep, self.threads)
        self._sweep = _sweeps[self.threads]
        if course.timing.enable_cpu_cache_flush:
            self._distance = self._sweep.longest
        else:  # a few weights cost nothing to fetch from anywhere
            self._distance = course.footprint - 2 * weights.size if weights.size > artifact.target.l1 // 4 else 0
        self._spare = allocate_weights(weights.size)
        self._spare[:] = weights
        self.watches = [Stopwatch(partial(self._mean, feeds), course.timing) for feeds in course.feeds]

    def outputs(self) -> list[Array]:
        return [self.run(feeds)[0] for feeds in self._course.feeds]

    def _mean(self, feeds: Feeds, number: int) -> float:
        if self._distance > 0:
            return sum(self._cold(feeds) for _ in range(number)) / number
        self.time(feeds)
        return self._clock(feeds, number)

    def _cold(self, feeds: Feeds) -> float:
        """The weights were last read one run of the whole model ago."""
        if self._distance < self._sweep.longest:
            self.time(feeds)
        self._sweep(self._distance)
        self._weights.value = address_of(self._spare)
        self.time(feeds)
        self._weights.value = address_of(self.artifact.weights)
        return self._clock(feeds, 1)

    def _clock(self, feeds: Feeds, number: int) -> float:
        return max(float(self.kernel_times(feeds, number)[0, self._course.timed].sum()), 1e-9)


def race(course: Course, candidates: list[Artifact]) -> list[Result | Failure]:
    """The default's result and then the candidates'. They take turns, so that drift in the machine hits all alike."""
    contenders, failures = [], []
    for artifact in [None, *candidates]:
        with time_limit(course.timing.timeout):
            contenders.append(_Contender(course, artifact) if artifact else course.yardstick)
            failures.append(_check(course, contenders[-1]))
    if failures[0]:
        return [failures[0]] * len(contenders)
    times: list[list[list[float]]] = [[] for _ in contenders]
    running = [number for number, failure in enumerate(failures) if not failure]
    for rounds in range(1, (course.repeat or _MOST_ROUNDS) + 1):
        for number in running if rounds % 2 else reversed(running):
            course.timing.prepare_repeat()
            with time_limit(course.timing.timeout):
                times[number].append([watch.repeat() for watch in contenders[number].watches])
        if not course.repeat and rounds in _FALLING_BEHIND:
            running = _in_contention({number: _relative(times[number], times[0]) for number in running}, rounds)
            if running == [0] and rounds > 1:
                break
    return [
        failure or Result(tuple(round(sum(row), 9) for row in own), _relative(own, times[0]))
        for failure, own in zip(failures, times, strict=True)
    ]


def _in_contention(ratios: dict[int, float], rounds: int) -> list[int]:
    """One that seems to beat the default is not stopped early, when a single disturbed repeat could explain that."""
    leader = min(ratios.values()) if rounds == max(_FALLING_BEHIND) else 1.0
    return [number for number, ratio in ratios.items() if number == 0 or ratio < leader * _FALLING_BEHIND[rounds]]


def _relative(times: list[list[float]], yardstick: list[list[float]]) -> float:
    return round(float(np.median(np.divide(times, yardstick[: len(times)]), axis=0).mean()), 4)


def _check(course: Course, contender: _Contender) -> Failure | None:
    outputs = contender.outputs()
    for got, expected in zip(outputs, course.expected, strict=True) if course.reference else ():
        if problem := difference(got, expected):
            return Failure("wrong", problem)
    return None


def difference(got: Array, expected: Array, tolerance: float = _TOLERANCE) -> str | None:
    """What is wrong, if more is than another order of summation explains. That may move a quantised value by 1."""
    if expected.dtype.kind in "iub":
        allowed = float(expected.dtype.kind != "b" and expected.itemsize == 1)
    else:
        finite = expected[np.isfinite(expected)].astype(np.float64)
        allowed = max(tolerance, 4 * float(np.spacing(expected.dtype.type(1)))) * np.abs(finite).max(initial=0)
    wrong = ~np.isclose(got.astype(np.float64), expected.astype(np.float64), rtol=0, atol=allowed, equal_nan=True)
    if not wrong.any():
        return None
    return f"{wrong.sum()} of {wrong.size} outputs are wrong, such as {got[wrong][0]} for {expected[wrong][0]}"
