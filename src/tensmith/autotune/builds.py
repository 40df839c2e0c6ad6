"""Builds of a whole model, and their times when they take turns."""

from __future__ import annotations

import time
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from tensmith import compiler
from tensmith.autotune.task import kernel_steps
from tensmith.dispatch.context import Place
from tensmith.dispatch.history import ApplyChoices
from tensmith.dispatch.workload import Choice
from tensmith.dtypes import Array
from tensmith.graph import Graph, Node
from tensmith.plan import make_plan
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

    def seconds_in(self, parts: Sequence[Iterable[Sequence[Node]]], times: Array) -> Array:
        """Turns the last axis of `times` from kernels to parts: anchors, by site. A chain's share its time evenly."""
        clocks = [number for number, kernel in enumerate(self.artifact.kernels) if kernel.config]
        steps = zip(clocks, kernel_steps(self.graph, self.plan.steps), strict=True)
        owned = {anchor: (clock, 1 / len(anchors)) for clock, (_, anchors) in steps for anchor in anchors}
        shares = np.zeros((len(self.artifact.kernels), len(parts)))
        for column, part in enumerate(parts):
            for clock, share in (owned[anchor] for anchors in part for anchor in anchors if anchor in owned):
                shares[clock, column] += share
        shared: Array = np.einsum("...k,kp", times, shares)  # `@` would leave BLAS's threads spinning
        return shared


def alternate(builds: Sequence[Build], feeds: Sequence[Feeds], seconds: float, rounds: int) -> dict[Build, Array]:
    """Times by round, size and kernel, over at least so many seconds and rounds."""
    deadline, done = time.monotonic() + seconds, 0
    times: dict[Build, list[list[Array]]] = {build: [] for build in builds}
    while done < rounds or time.monotonic() < deadline:
        first, done = done % len(builds), done + 1
        for build in [*builds[first:], *builds[:first]]:
            times[build].append([build.turn(x) for x in feeds])
    return {build: np.array(own) for build, own in times.items()}
