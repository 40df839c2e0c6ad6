"""Measures the best trials again in the whole model, where only real gains survive."""

from __future__ import annotations

import time
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from tensmith import compiler
from tensmith.autotune.race import difference
from tensmith.autotune.task import Task
from tensmith.dispatch.context import Place, logger
from tensmith.dispatch.history import ApplyChoices
from tensmith.dispatch.workload import Choice
from tensmith.dtypes import Array
from tensmith.graph import Graph
from tensmith.plan import Step, make_plan
from tensmith.runtime.executable import Executable, Feeds
from tensmith.target import Target

Choices = Mapping[Place, Choice]

FEWEST_ROUNDS = 7
_TURN = 0.01  # seconds that one build runs before the next has its turn
_LEAST_TASK_GAIN = 0.01
_TOLERANCE = 1e-3  # of the largest output: rounding errors add up over the layers


class Build:
    """The whole model with some choices, and the defaults elsewhere."""

    def __init__(self, graph: Graph, target: Target, choices: Choices) -> None:
        self.choices = choices
        with ApplyChoices(choices):
            self.plan = make_plan(graph, target)
        self.executable = Executable(compiler.build(graph, self.plan), target.cores)

    def turn(self, feeds: Feeds) -> Array:
        """Seconds in each kernel, once a run or two have brought this build's weights back into the caches."""
        once = self.executable.time(feeds)[0]
        runs = min(int(_TURN / max(once, 1e-9)) + 1, 200)
        times: Array = np.median(self.executable.kernel_times(feeds, 1, runs)[runs // 3 :], axis=0)
        return times

    def shares(self, tasks: Sequence[Task]) -> Array:
        """The part of each kernel's time that belongs to each task. Groups that run chained share theirs evenly."""
        clocks = [number for number, kernel in enumerate(self.executable.artifact.kernels) if kernel.config]
        steps = zip(clocks, _anchors(self.plan.steps, ()), strict=True)
        parts = {anchor: (clock, 1 / len(anchors)) for clock, anchors in steps for anchor in anchors}
        shares = np.zeros((len(self.executable.artifact.kernels), len(tasks)))
        for column, task in enumerate(tasks):
            for site in task.sites:
                for anchors in _anchors(site.steps(site.spaces()[0][0]), site.query.node[:-1]):
                    for clock, part in map(parts.__getitem__, anchors):
                        shares[clock, column] += part
        return shares


def _anchors(steps: Sequence[Step], path: tuple[int, ...]) -> Iterator[list[tuple[int, ...]]]:
    """For each step that has a kernel, in the order of the clocks."""
    for step in steps:
        last = step.groups[-1]
        if last.choice:
            yield [(*path, group.anchor) for group in step.groups]
        for number, inner in enumerate(last.subplans):
            yield from _anchors(inner, (*path, last.anchor, number))


def alternate(
    builds: Sequence[Build], feeds: Sequence[Feeds], deadline: float, fewest: int = FEWEST_ROUNDS
) -> list[Array]:
    """For each build, seconds by round, size and kernel."""
    times: list[list[list[Array]]] = [[] for _ in builds]
    while len(times[0]) < fewest or time.monotonic() < deadline:
        first = len(times[0]) % len(builds)
        for number in [*range(first, len(builds)), *range(first)]:
            times[number].append([builds[number].turn(x) for x in feeds])
    return [np.array(own) for own in times]


def _ratio(times: Array, untuned: Array) -> tuple[Array, Array]:
    """The median over rounds, which are the first axis, and its standard error."""
    ratios = (times + 1e-12) / (untuned + 1e-12)
    median = np.median(ratios, axis=0)
    return median, 1.86 * np.median(np.abs(ratios - median), axis=0) / np.sqrt(len(ratios))


def best_of_each(tasks: Sequence[Task], untuned: Build, rivals: Sequence[Build], times: Sequence[Array]) -> Choices:
    """For each task, the choices of the build in which its kernels were fastest, if that is clearly not the default."""
    base = times[0] @ untuned.shares(tasks)
    bounds = []
    for build, own in zip(rivals, times[1:], strict=True):
        ratio, error = _ratio(own @ build.shares(tasks), base)
        bounds.append((ratio + error).mean(axis=0))
    choices: dict[Place, Choice] = {}
    for column, task in enumerate(tasks):
        places = [site.query.place for site in task.sites]
        offers = [
            (bound[column], {x: b.choices[x] for x in places if x in b.choices})
            for b, bound in zip(rivals, bounds, strict=True)
        ]
        bound, offer = min((offer for offer in offers if offer[1]), key=lambda offer: offer[0], default=(1, {}))
        if bound < 1 - _LEAST_TASK_GAIN:
            choices |= offer
    return choices


def winner(untuned: Build, rivals: Sequence[Build], times: Sequence[Array]) -> tuple[Build, float]:
    """The fastest build and its time over the untuned one's. It must be clearly faster, and slower at no size."""
    best, least = untuned, 1.0
    for build, own in zip(rivals, times[1:], strict=True):
        ratio, error = _ratio(own.sum(axis=2), times[0].sum(axis=2))
        if (ratio + error).mean() < 1 and ratio.max() < 1 + _LEAST_TASK_GAIN and ratio.mean() < least:
            best, least = build, float(ratio.mean())
    return best, least


def agrees(build: Build, untuned: Build, feeds: Feeds) -> bool:
    """Only floats that the untuned build repeats can be compared: an index may follow from a near tie."""
    first, second, got = (x.executable.run(feeds) for x in (untuned, untuned, build))
    for spec, expected, again, output in zip(untuned.executable.artifact.outputs, first, second, got, strict=True):
        comparable = spec.dtype.is_float and output.shape == expected.shape and expected.tobytes() == again.tobytes()
        if comparable and (problem := difference(output, expected, _TOLERANCE)):
            logger.warning("tuned configs are dropped, since they change the output %r: %s", spec.name, problem)
            return False
    return True
