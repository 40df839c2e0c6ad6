"""The build that a search starts from: the model as planned with the machine's measured costs, unless that loses."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np

from tensmith.autotune.accuracy import SameOutputs, WithinTolerance
from tensmith.autotune.builds import Build, alternate
from tensmith.autotune.ladder import Ladder
from tensmith.autotune.runners import LocalRunner, RPCRunner
from tensmith.autotune.significance import PLACEMENT, Ratio
from tensmith.bench.device import HERE
from tensmith.codegen.cost_probes import cost_probes
from tensmith.dispatch.records import MOST_NOISE, Verdict
from tensmith.dtypes import Array
from tensmith.runtime.cost_probes import CostProbes
from tensmith.runtime.executable import Feeds
from tensmith.target import Target
from tensmith.target.measured_costs import MeasuredCosts

_LEAST_BUDGET = 5.0  # seconds. A shorter run needs them all to build and time the model
_PROBING_SHARE, _LONGEST_PROBING = 0.04, 1.5  # of the budget, and seconds
_COMPARISON_SHARE, _LONGEST_COMPARISON = 0.015, 3.0
_LADDER_SHARE = 0.05
_FEWEST_ROUNDS = 8
_MOST_LOSS = 0.02  # from another structure, at sizes that the model is not tuned for


def measure_machine(runner: LocalRunner, target: Target, budget: float) -> MeasuredCosts | None:
    """On the runner's device, before any worker starts that would disturb it. None for a GPU or a short budget."""
    if target.gpu or budget < _LEAST_BUDGET:
        return None
    with runner.connect() if isinstance(runner, RPCRunner) else nullcontext(HERE) as device:
        device.check(target)
        probes = cost_probes(MeasuredCosts.of(device.target("host")).applied_to(target))
        seconds = min(budget * _PROBING_SHARE, _LONGEST_PROBING)
        return device.call(
            partial(CostProbes.measure_machine, described=MeasuredCosts.of(target), seconds=seconds), probes
        )


@dataclass(frozen=True)
class Baseline:
    build: Build
    measured_costs: MeasuredCosts | None = None
    uses_measured_costs: bool = False  # whether the build was planned with that
    ratio: float = 1.0  # of its time to the untuned one's; under 1 only if a gain is certain
    noise: float = 0.0  # how far that may be off
    loss: float = 0.0  # the most that it is slower by, at sizes that the model is not tuned for

    def replaced_by(self, build: Build, change: Ratio) -> Baseline:
        """`change` is the new build's time over this one's. A gain counts only if it is certain."""
        if change.is_gain:
            ratio, noise = self.ratio * change.median, math.hypot(self.noise, change.noise)
            return replace(self, build=build, ratio=ratio, noise=noise)
        return replace(self, build=build, ratio=self.ratio * max(change.median, 1.0))

    def included_in(self, verdict: Verdict) -> Verdict:
        """Given a verdict that takes this build for the untuned one, gives it against the one that really is."""
        untuned = verdict.untuned_seconds / self.ratio
        return replace(
            verdict,
            untuned_seconds=untuned,
            tuned_seconds=min(verdict.tuned_seconds, untuned),
            options=tuple(replace(x, ratio=x.ratio * self.ratio) for x in verdict.options),
            noise=math.hypot(verdict.noise, self.noise),
            measured_costs=self.measured_costs,
            uses_measured_costs=self.uses_measured_costs,
        )


def choose_baseline(
    untuned: Build,
    build_for: Callable[[Target], Build],
    measured_costs: MeasuredCosts | None,
    feeds: Sequence[Feeds],
    check: SameOutputs | WithinTolerance,
    earlier: Verdict | None,
    budget: float,
) -> Baseline:
    """`earlier` is the verdict to beat. Its choices suit its own baseline, which only a sure gain changes."""
    target = untuned.plan.target
    if measured_costs is None or measured_costs.numbers == MeasuredCosts.of(target).numbers:
        return Baseline(untuned, measured_costs, measured_costs is not None)
    build = build_for(measured_costs.applied_to(target))
    if build.artifact.objects == untuned.artifact.objects:
        return Baseline(build, measured_costs, True)
    if not check.accepts(build):
        return Baseline(untuned, measured_costs)
    whole, by_size, elsewhere = _measure(build, untuned, feeds, budget)
    if not is_kept(whole, by_size, elsewhere, earlier):
        return Baseline(untuned, measured_costs)
    loss = 0.0 if earlier and earlier.uses_measured_costs else max(elsewhere(), 0)
    return Baseline(untuned, measured_costs, True, loss=loss).replaced_by(build, whole)


def challenged(baseline: Baseline, build: Build, feeds: Sequence[Feeds], budget: float, needs_gain: bool) -> Baseline:
    """A build of another structure takes the baseline's place if it is faster, and slower at no size."""
    whole, by_size, elsewhere = _measure(build, baseline.build, feeds, budget)
    is_faster = whole.is_gain if needs_gain else whole.median < 1
    if not is_faster or any(ratio.is_loss for ratio in by_size):
        return baseline
    if elsewhere() > min(_MOST_LOSS, MOST_NOISE - baseline.loss):  # small losses must not add up
        return baseline
    return replace(baseline, loss=baseline.loss + max(elsewhere(), 0)).replaced_by(build, whole)


def _measure(
    build: Build, untuned: Build, feeds: Sequence[Feeds], budget: float
) -> tuple[Ratio, list[Ratio], Callable[[], float]]:
    """The build's time over the other's, in all and by size, and what measures its worst loss at other sizes."""
    times = _compare(build, untuned, feeds, min(budget * _COMPARISON_SHARE, _LONGEST_COMPARISON))
    whole, by_size = Ratio.of(*times), [Ratio.of(*times[:, :, [size]]) for size in range(len(feeds))]
    ladder = Ladder(untuned, {}, feeds, np.median(times[1], axis=0).tolist())
    return whole, by_size, cache(partial(ladder.worst_change, build, min(budget * _LADDER_SHARE, ladder.seconds)))


def is_kept(whole: Ratio, by_size: Sequence[Ratio], elsewhere: Callable[[], float], earlier: Verdict | None) -> bool:
    """A tie goes to the measured costs, since they may suit other models better.

    Unlike a choice, costs cannot be confined to some sizes. So `elsewhere`, the worst loss at sizes that the model is
    not tuned for, has to be within the noise, however large the gain.
    """
    if earlier is not None and earlier.uses_measured_costs:
        return not whole.is_loss
    if any(ratio.median > 1 + MOST_NOISE or ratio.is_loss for ratio in by_size):
        return False
    is_enough = whole.is_gain if earlier is not None and earlier.choices else whole.median <= 1 + PLACEMENT
    return is_enough and elsewhere() <= MOST_NOISE


def _compare(build: Build, untuned: Build, feeds: Sequence[Feeds], seconds: float) -> Array:
    """Their seconds by build, round and size. If noise leaves the outcome open, they get more rounds."""

    def totals(length: int) -> Array:
        times = alternate([build, untuned], feeds, length * seconds, length * _FEWEST_ROUNDS)
        return np.stack([each.sum(axis=2) for each in times.values()])

    times = totals(1)
    return np.concatenate([times, totals(2)], axis=1) if Ratio.of(*times).is_noisy else times
