"""Builds and times the graph tuner's Plans in the whole model, where only real gains survive."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tensmith.autotune.accuracy import Errors, SameOutputs, WithinTolerance
from tensmith.autotune.blocks import Layer
from tensmith.autotune.builds import Build, Choices, alternate, turn_seconds
from tensmith.autotune.ladder import Ladder
from tensmith.autotune.plans.tuner import GraphTuner
from tensmith.autotune.significance import Ratio, Ruling, rule
from tensmith.autotune.task import kernel_steps
from tensmith.dtypes import Array
from tensmith.graph import Node
from tensmith.messages import logger
from tensmith.runtime.executable import Feeds

_FEWEST_ROUNDS = 7
_ROBUST_ROUNDS, _OVERTIME_SHARE = 14, 0.08  # so many let the sign test pass over two outliers; and of the budget
_COMPARISON_SHARE, _LONGEST_COMPARISON = 0.04, 15.0  # of the budget, and seconds
_TIMING_SHARE, _LONGEST_TIMING = 0.006, 3.0
_ATTEMPTS_SHARE = 0.25
_LADDER_SHARE, _LONGEST_LADDER = 0.12, 30.0
_USUAL_ATTEMPTS = 40
_MOST_PROPOSALS = 100
_LEAST_GAIN = 0.01


class Attempt(NamedTuple):
    choices: Choices
    is_accurate: bool
    errors: Errors | None = None  # under a tolerance
    ratio: float = 1  # of its time to the untuned one's
    layers: tuple[Array, Array] | None = None  # the same for each layer, and its standard error


class Verifier:
    """Finds the fastest build of the whole model.

    An attempt is one build, timed in turn with the untuned one. Each kernel has a clock, so one attempt tests every
    layer. The graph tuner's final proposal and the fastest attempt then have to beat the untuned model in a fresh
    comparison. With dynamic dimensions, the winner is then confined to the sizes where it wins.
    """

    def __init__(
        self,
        untuned: Build,
        layers: Sequence[Layer],
        feeds: Sequence[Feeds],
        check: SameOutputs | WithinTolerance,
        budget: float,
    ) -> None:
        self.untuned, self._feeds, self._check, self._budget = untuned, feeds, check, budget
        self._is_mixed, self._parts = isinstance(check, WithinTolerance), _timed_anchors(untuned, layers)
        self.times = alternate([untuned], feeds, min(0.2, budget / 100), 3)  # of the last comparison
        self._turn_seconds = turn_seconds(self.times[untuned])
        self._build_seconds = [untuned.seconds + check.seconds]  # of the latest, with their checks
        self.attempts = [Attempt({}, True, Errors(0, 0, 0))]
        self._leader, self._lead = untuned, 1.0
        places = (tuple(site.query.place for site in layer.sites) for layer in layers)
        parts = dict(zip(places, self._parts, strict=True))
        self._ladder = Ladder(untuned, parts, feeds, self._untuned_totals().tolist())

    @property
    def untuned_seconds(self) -> float:
        """Of one run in the last comparison, averaged over the sizes."""
        return float(self._untuned_totals().mean())

    def _untuned_totals(self) -> Array:
        totals: Array = np.median(self.times[self.untuned].sum(axis=2), axis=0)
        return totals

    def shares(self) -> dict[Node, float]:
        """Each anchor's part of the untuned time."""
        anchors = [anchor for (part,) in self._parts for anchor in part]
        shares = np.median(self._shares(self.untuned, [[[anchor]] for anchor in anchors]), axis=0)
        return dict(zip(anchors, shares.tolist(), strict=True))

    def _shares(self, build: Build, parts: Sequence[Sequence[Sequence[Node]]]) -> Array:
        """Each part's seconds in `build` over the whole untuned time, by round and part. Each size counts alike."""
        totals = self._untuned_totals() + 1e-12
        shares: Array = (build.seconds_in(parts, self.times[build]) / totals[:, None]).mean(axis=1)
        return shares

    def reserve(self) -> float:
        """The seconds that `decide` should have."""
        return min(self._budget * _ATTEMPTS_SHARE, _USUAL_ATTEMPTS * self._attempt_seconds()) + self._ending_seconds()

    def has_time(self, deadline: float) -> bool:
        """For one more attempt."""
        return time.monotonic() + self._attempt_seconds() + self._ending_seconds() < deadline

    def _timing_seconds(self) -> float:
        """How long to time an attempt: in proportion to what its build cost, and longer under a large budget."""
        usual = max(self._build_seconds[-1] / 3, min(self._budget * _TIMING_SHARE, _LONGEST_TIMING))
        return max(usual, _FEWEST_ROUNDS * 2 * self._turn_seconds)

    def _comparison_seconds(self, builds: int) -> float:
        usual = min(self._budget * _COMPARISON_SHARE, _LONGEST_COMPARISON)
        return max(usual, _FEWEST_ROUNDS * builds * self._turn_seconds)

    def _attempt_seconds(self) -> float:
        return max(self._build_seconds[-2:]) + self._timing_seconds()

    def _ending_seconds(self) -> float:
        return max(self._build_seconds[-2:]) + self._comparison_seconds(3) + self._confining_seconds()

    def _ladder_seconds(self) -> float:
        return min(self._budget * _LADDER_SHARE, _LONGEST_LADDER, self._ladder.seconds)

    def _confining_seconds(self) -> float:
        if not self._ladder.seconds:
            return 0
        return self._ladder_seconds() + max(self._build_seconds[-2:]) + self._comparison_seconds(2)

    def decide(self, tuner: GraphTuner, earlier: Choices, deadline: float, tick: Callable[[], object]) -> Ruling[Build]:
        """The fastest build, and its time over the untuned one's. `earlier` won last time, and has to be beaten."""
        for past in self.attempts:
            if past.layers:
                tuner.learn(past.choices, *past.layers)
        tick()
        self.attempt(tuner, earlier)
        defender = self._build(earlier)
        if self._is_mixed:
            tuner.keep_fastest_precisions(x.choices for x in self.attempts if x.is_accurate)
        for choices in _proposals(tuner):
            if not self.has_time(deadline):
                break
            tick()
            self.attempt(tuner, choices)
        tick()
        last = self._build(tuner.best())
        if last is None and not self._is_mixed:
            logger.warning("some tuned configs are dropped, since they change the model's outputs")
        rivals = [x for x in dict.fromkeys([last, self._leader, defender]) if x and x is not self.untuned]
        if rivals:
            tick()
            # Much longer than usual tells no more, as when a small model's search ends early.
            left = deadline - time.monotonic() - self._confining_seconds()
            self._compare(rivals, min(left, 4 * self._comparison_seconds(1 + len(rivals))))
        ruling = self._winner(rivals, defender)
        if not self._ladder.seconds:
            return ruling
        tick()
        was_confined = ruling.build is defender and any(choice.ranges for choice in earlier.values())
        ruling = ruling if ruling.build is self.untuned or was_confined else self._confined(ruling, deadline)
        return ruling if self._is_mixed else self._beside(ruling, earlier)

    def _confined(self, ruling: Ruling[Build], deadline: float) -> Ruling[Build]:
        """A build that had to change must win again, since it may have lost choices at the tuned sizes too."""
        build = self._ladder.confine(ruling.build, self.times, self._ladder_seconds(), self._build)
        if build is ruling.build:
            return ruling
        if build is None or build is self.untuned:
            return Ruling(self.untuned, 1.0, ruling.noise)
        self._compare([build], min(deadline - time.monotonic(), 2 * self._comparison_seconds(2)))
        return self._winner([build], build)

    def _beside(self, ruling: Ruling[Build], earlier: Choices) -> Ruling[Build]:
        """Keeps what an earlier run gained at other sizes, which changes no kernel at these."""
        choices = self._ladder.beside(ruling.build.choices, earlier)
        if choices == ruling.build.choices:
            return ruling
        build = self._build(choices) or ruling.build
        self._compare([build], 0)
        return replace(ruling, build=build)

    def attempt(self, tuner: GraphTuner, choices: Choices) -> Attempt:
        """Builds, checks and times the choices. The tuner learns their times even if they are not accurate."""
        if past := next((x for x in self.attempts if x.choices == choices), None):
            return past
        build, is_accurate = self._checked(choices)
        self._compare([build], self._timing_seconds())
        layers = _ratio(self._shares(build, self._parts), self._shares(self.untuned, self._parts))
        errors = self._check.errors(build) if isinstance(self._check, WithinTolerance) else None
        self.attempts.append(made := Attempt(choices, is_accurate, errors, float(self._ratio(build)[0].mean()), layers))
        tuner.learn(choices, *layers)
        if is_accurate and made.ratio < self._lead:
            self._leader, self._lead = build, made.ratio
        return made

    def _checked(self, choices: Choices) -> tuple[Build, bool]:
        begun, self.times = time.monotonic(), {self.untuned: self.times[self.untuned]}  # frees the last one's weights
        build = self.untuned.with_choices(choices)
        is_accurate = self._check.accepts(build)
        self._build_seconds.append(time.monotonic() - begun)
        return build, is_accurate

    def _build(self, choices: Choices) -> Build | None:
        """The build with these choices, made anew only if need be, or None if it is not accurate."""
        for build in (self.untuned, self._leader, *self.times):
            if build.choices == choices:
                return build if any(x[:2] == (choices, True) for x in self.attempts) else None
        build, is_accurate = self._checked(choices)
        return build if is_accurate else None

    def _compare(self, rivals: Sequence[Build], seconds: float) -> None:
        self.times = alternate([self.untuned, *rivals], self._feeds, seconds, _FEWEST_ROUNDS)

    def _ratio(self, build: Build) -> tuple[Array, Array]:
        """The build's time over the untuned one's for each size, and the standard error of that."""
        return _ratio(self.times[build].sum(axis=2), self.times[self.untuned].sum(axis=2))

    def _winner(self, rivals: Sequence[Build], defender: Build | None) -> Ruling[Build]:
        """The fastest build that is certainly faster than the untuned one, and slower at no size."""
        if not rivals:  # noise may be why, which shows when the untuned build is compared with itself
            seconds = min(2 * _ROBUST_ROUNDS * self._turn_seconds, self._budget * _OVERTIME_SHARE)
            own = alternate([self.untuned], self._feeds, seconds, 2 * _FEWEST_ROUNDS)[self.untuned].sum(axis=2)
            return Ruling(self.untuned, 1.0, Ratio.of(own[:-1:2], own[1::2]).noise)
        if any(ratio.is_noisy for ratio in self._ratios(rivals).values()):
            self._add_rounds()
        ratios = self._ratios(rivals)
        fit = {
            x: ratio for x, ratio in ratios.items() if not ratio.is_gain or self._ratio(x)[0].max() < 1 + _LEAST_GAIN
        }
        return rule(self.untuned, fit, defender)

    def _ratios(self, rivals: Sequence[Build]) -> dict[Build, Ratio]:
        untuned = self.times[self.untuned].sum(axis=2)
        return {build: Ratio.of(self.times[build].sum(axis=2), untuned) for build in rivals}

    def _add_rounds(self) -> None:
        """In the fewest rounds, which are all that a slow model gets, one interruption can hide any gain."""
        rounds = _ROBUST_ROUNDS - len(self.times[self.untuned])
        if 0 < rounds * len(self.times) * self._turn_seconds <= self._budget * _OVERTIME_SHARE:
            more = alternate(list(self.times), self._feeds, 0, rounds)
            self.times = {build: np.concatenate([times, more[build]]) for build, times in self.times.items()}


def _proposals(tuner: GraphTuner) -> Iterator[Choices]:
    yield tuner.best()
    yield from (tuner.explore() for _ in range(_MOST_PROPOSALS))


def _timed_anchors(untuned: Build, layers: Sequence[Layer]) -> list[list[list[Node]]]:
    """For each layer, the anchors whose time counts as its own.

    Those include a reduction that runs in the layer's tasks by default, since another config may set it apart.
    """
    steps = kernel_steps(untuned.graph, untuned.plan.steps)
    reductions = {anchors[-1]: step.fused_reduction.anchor for step, anchors in steps if step.fused_reduction}
    return [
        [[*layer.anchors, *(layer.sites[0].graph.nodes[reductions[x]] for x in layer.anchors if x in reductions)]]
        for layer in layers
    ]


def _ratio(times: Array, untuned: Array) -> tuple[Array, Array]:
    """The median of the ratios over the rounds, which are the first axis, and its standard error."""
    ratios = (times + 1e-12) / (untuned + 1e-12)
    median = np.median(ratios, axis=0)
    return median, 1.86 * np.median(np.abs(ratios - median), axis=0) / np.sqrt(len(ratios))
