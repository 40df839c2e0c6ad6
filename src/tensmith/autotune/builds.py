"""Builds of a whole model, and their times when they take turns."""

from __future__ import annotations

import time
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from tensmith import compiler
from tensmith.autotune.task import Task
from tensmith.dispatch.context import Place
from tensmith.dispatch.history import ApplyChoices
from tensmith.dispatch.workload import Choice
from tensmith.dtypes import Array
from tensmith.graph import Graph
from tensmith.plan import Step, make_plan
from tensmith.runtime.executable import Executable, Feeds
from tensmith.target import Target

Choices = Mapping[Place, Choice]

_TURN = 0.01  # seconds that one build runs before the next has its turn
_MOST_RUNS = 200


class Build:
    """The whole model with some choices, and the defaults elsewhere."""

    def __init__(self, graph: Graph, target: Target, choices: Choices) -> None:
        begun, self.graph, self.choices = time.monotonic(), graph, choices
        with ApplyChoices(choices):
            self.plan = make_plan(graph, target)
        self.executable = Executable(compiler.build(graph, self.plan), target.cores)
        self.artifact, self.seconds = self.executable.artifact, time.monotonic() - begun

    def turn(self, feeds: Feeds) -> Array:
        """Seconds in each kernel, once a run or more have brought this build's weights back into the caches."""
        (once,) = self.executable.time(feeds)
        runs = min(int(_TURN / max(once, 1e-9)) + 1, _MOST_RUNS)
        times: Array = np.median(self.executable.kernel_times(feeds, 1, runs)[runs // 3 :], axis=0)
        return times

    def by_task(self, times: Array, tasks: Sequence[Task]) -> Array:
        """Kernels are the last axis of `times`, and tasks that of the result. Chained groups share a time evenly."""
        clocks = [number for number, kernel in enumerate(self.artifact.kernels) if kernel.config]
        steps = zip(clocks, _anchors(self.plan.steps, ()), strict=True)
        parts = {anchor: (clock, 1 / len(anchors)) for clock, anchors in steps for anchor in anchors}
        shares = np.zeros((len(self.artifact.kernels), len(tasks)))
        for column, task in enumerate(tasks):
            for clock, part in map(parts.__getitem__, task.anchors):
                shares[clock, column] += part
        shared: Array = np.einsum("...k,kt", times, shares)  # `@` would leave BLAS's threads spinning
        return shared


def _anchors(steps: Sequence[Step], path: tuple[int, ...]) -> Iterator[list[tuple[int, ...]]]:
    """For each step that has a kernel, in the order of the clocks."""
    for step in steps:
        last = step.groups[-1]
        if last.choice:
            yield [(*path, group.anchor) for group in step.groups]
        for number, inner in enumerate(last.subplans):
            yield from _anchors(inner, (*path, last.anchor, number))


def alternate(builds: Sequence[Build], feeds: Sequence[Feeds], seconds: float, rounds: int) -> dict[Build, Array]:
    """Times by round, size and kernel, over at least so many seconds and rounds."""
    deadline, done = time.monotonic() + seconds, 0
    times: dict[Build, list[list[Array]]] = {build: [] for build in builds}
    while done < rounds or time.monotonic() < deadline:
        first, done = done % len(builds), done + 1
        for build in [*builds[first:], *builds[:first]]:
            times[build].append([build.turn(x) for x in feeds])
    return {build: np.array(own) for build, own in times.items()}
