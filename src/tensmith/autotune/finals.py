"""Measures the best trials again in the whole model, where only real gains survive."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterable, Sequence
from itertools import islice

import numpy as np

from tensmith.autotune.blocks import Block
from tensmith.autotune.builds import Build, Choices, alternate
from tensmith.autotune.race import difference
from tensmith.dispatch.context import Place, logger
from tensmith.dispatch.workload import Choice
from tensmith.dtypes import Array
from tensmith.runtime.executable import Feeds

_MOST_LINEUPS = 3
_FEWEST_ROUNDS = 7
_COMPARISON_SHARE = 0.04  # of the budget
_LONGEST_COMPARISON = 15.0
_LINEUPS_SHARE = 0.1
_LEAST_GAIN = 0.01
_TOLERANCE = 1e-3  # of the largest output: rounding errors add up over the layers


class Finals:
    """A lineup is a choice for each of many blocks, so that one build tries them all: each kernel has its own clock.

    The best of each block make one more build, which has to beat the untuned model in a fresh comparison.
    """

    def __init__(self, untuned: Build, blocks: Sequence[Block], feeds: Sequence[Feeds], budget: float) -> None:
        self.untuned, self.blocks, self._feeds, self._budget = untuned, blocks, feeds, budget
        self._builds = {frozenset[tuple[Place, Choice]](): untuned}
        # Every build has its own copy of the weights.
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        self._most_lineups = int(np.clip(memory // 8 // (untuned.artifact.weights.size + 1), 1, _MOST_LINEUPS))
        self._build_seconds, begun = untuned.seconds, time.monotonic()
        self.times = alternate([untuned], feeds, min(0.2, budget / 100), 3)  # of the last comparison
        self._turn_seconds = (time.monotonic() - begun) / len(self.times[untuned])

    def _comparison(self, builds: int) -> float:
        usual = min(self._budget * _COMPARISON_SHARE, _LONGEST_COMPARISON)
        return max(usual, _FEWEST_ROUNDS * builds * self._turn_seconds)

    def shortest(self, defended: bool) -> float:
        """The seconds that it takes to put one lineup straight to the last comparison."""
        return (1 + defended) * self._build_seconds + self._comparison(2 + defended)

    def usual(self, defended: bool) -> float:
        lineups = int(np.clip(self._budget * _LINEUPS_SHARE // self._build_seconds, 1, self._most_lineups))
        return lineups * self._build_seconds + self._comparison(1 + lineups + defended) + self.shortest(defended)

    def decide(
        self, lineups: Iterable[Choices], earlier: Choices, deadline: float, tick: Callable[[], object]
    ) -> tuple[Build, float]:
        """The fastest build, and its time over the untuned one's. `earlier` won last time, and has to be beaten."""
        defenders = [self._build(earlier)] if earlier else []
        rivals = list(defenders)

        def spare(builds: int) -> float:
            last = self._build_seconds + self._comparison(2 + len(defenders))
            return deadline - time.monotonic() - last - self._comparison(1 + builds)

        for number, lineup in enumerate(islice(lineups, self._most_lineups)):
            if number and spare(len(rivals) + 1) < self._build_seconds:
                break
            tick()
            rivals = list(dict.fromkeys([*rivals, self._build(lineup)]))
        if rivals and spare(len(rivals)) > -self._budget * _COMPARISON_SHARE:
            tick()
            self._compare(rivals, self._comparison(1 + len(rivals)) + spare(len(rivals)) / 2)
            tick()
            # Gains too small to show in any one block may still add up.
            fastest = min(rivals, key=lambda build: float(np.median(self.times[build].sum(axis=(1, 2)))))
            rivals = [self._build(self._best_of_each(rivals) or fastest.choices), *defenders]
        rivals = [build for build in dict.fromkeys(rivals) if build is not self.untuned and self._agrees(build)]
        if rivals:
            tick()
            self._compare(rivals, deadline - time.monotonic())
        return self._winner(rivals)

    def _build(self, choices: Choices) -> Build:
        if (key := frozenset(choices.items())) not in self._builds:
            self._builds[key] = Build(self.untuned.graph, self.untuned.plan.target, choices)
            self._build_seconds = self._builds[key].seconds
        return self._builds[key]

    def _compare(self, rivals: Sequence[Build], seconds: float) -> None:
        """Much longer than usual tells no more, as when a small model's search ends early."""
        seconds = min(seconds, 4 * self._comparison(1 + len(rivals)))
        self.times = alternate([self.untuned, *rivals], self._feeds, seconds, _FEWEST_ROUNDS)

    def _best_of_each(self, rivals: Sequence[Build]) -> Choices:
        """For each block, the choices of the build in which its kernels were fastest, if they were clearly so."""
        untuned = self.block_times(self.untuned)
        bounds = [np.add(*_ratio(self.block_times(build), untuned)).mean(axis=0) for build in rivals]
        choices: dict[Place, Choice] = {}
        for column, block in enumerate(self.blocks):
            offers = [
                (bound[column], block.part_of(build.choices)) for build, bound in zip(rivals, bounds, strict=True)
            ]
            bound, offer = min((pair for pair in offers if pair[1]), key=lambda pair: pair[0], default=(1, {}))
            if bound < 1 - _LEAST_GAIN:
                choices |= offer
        return choices

    def block_times(self, build: Build) -> Array:
        return build.seconds_in([block.anchors for block in self.blocks], self.times[build])

    def _winner(self, rivals: Sequence[Build]) -> tuple[Build, float]:
        """It must be clearly faster than the untuned build, and slower at no size."""
        best, least = self.untuned, 1.0
        for build in rivals:
            ratio, error = _ratio(self.times[build].sum(axis=2), self.times[self.untuned].sum(axis=2))
            if (ratio + error).mean() < 1 and ratio.max() < 1 + _LEAST_GAIN and ratio.mean() < least:
                best, least = build, float(ratio.mean())
        return best, least

    def _agrees(self, build: Build) -> bool:
        """Only floats that the untuned build repeats can be compared: an index may follow from a near tie."""
        first, again, outputs = (x.executable.run(self._feeds[0]) for x in (self.untuned, self.untuned, build))
        for spec, expected, repeated, got in zip(build.artifact.outputs, first, again, outputs, strict=True):
            fair = spec.dtype.is_float and got.shape == expected.shape and expected.tobytes() == repeated.tobytes()
            if fair and (problem := difference(got, expected, _TOLERANCE)):
                logger.warning("tuned configs are dropped, since they change the output %r: %s", spec.name, problem)
                return False
        return True


def _ratio(times: Array, untuned: Array) -> tuple[Array, Array]:
    """The median over rounds, which are the first axis, and its standard error."""
    ratios = (times + 1e-12) / (untuned + 1e-12)
    median = np.median(ratios, axis=0)
    return median, 1.86 * np.median(np.abs(ratios - median), axis=0) / np.sqrt(len(ratios))
