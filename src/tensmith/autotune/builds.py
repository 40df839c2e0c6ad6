"""Builds of a whole model, and their times when they take turns."""

from __future__ import annotations

import time
from collections import ChainMap
from collections.abc import Hashable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from weakref import WeakSet

import numpy as np

from tensmith import compiler
from tensmith.autotune.task import kernel_steps
from tensmith.bench.device import HERE, Device
from tensmith.bench.rounds import preload, runs_in_slice, time_in_rounds
from tensmith.dispatch.calibration import Calibration
from tensmith.dispatch.context import holding
from tensmith.dispatch.history import ApplyChoices
from tensmith.dispatch.queries import Place
from tensmith.dispatch.workload import Choice
from tensmith.dtypes import Array
from tensmith.graph import Graph, Node
from tensmith.model import Model
from tensmith.plan.planner import plan_and_sites
from tensmith.program.weights import already_packed
from tensmith.runtime.executable import Feeds
from tensmith.target import Target

Choices = Mapping[Place, Choice]

_alive: WeakSet[Build] = WeakSet()  # copying their packed weights is many times quicker than packing those again


class Build:
    """The whole model with some choices and some answers on its structure, and the defaults elsewhere."""

    def __init__(
        self, graph: Graph, target: Target, choices: Choices, device: Device = HERE, structure: Choices | None = None,
        calibration: Calibration | None = None,
    ) -> None:  # fmt: skip
        device.check(target)
        begun, self.graph, self.choices, self.device = time.monotonic(), graph, choices, device
        with ApplyChoices(choices, structure):
            plan, sites = plan_and_sites(graph, target)
        self.plan = replace(plan, calibration=calibration)
        self.sites = {site.query.place: site for site in sites}
        self.packed: dict[Hashable, Array] = {}
        with reusing_packed(target, self.packed):
            self.artifact = compiler.build(graph, self.plan)
        _alive.add(self)
        self.model = Model(self.artifact, target.cores)
        device.call(preload, self.model)  # so that the way to the device counts in what a build costs
        self.seconds = time.monotonic() - begun

    def with_choices(self, choices: Choices) -> Build:
        plan = self.plan
        return Build(self.graph, plan.target, choices, self.device, plan.structure, plan.calibration)

    @property
    def used_choices(self) -> Choices:
        """Without those for a chain that another choice has broken up."""
        return {place: choice for place, choice in self.choices.items() if place in self.sites}

    def run(self, feeds: Feeds) -> list[Array]:
        return self.device.call(partial(Model.run, inputs=feeds), self.model)

    def timing_inputs(self, inputs: Feeds | None, sizes: Mapping[str, int] | None) -> Feeds:
        return self.device.call(partial(Model.timing_inputs, inputs=inputs, sizes=sizes), self.model)

    def seconds_in(self, parts: Sequence[Iterable[Sequence[Node]]], times: Array) -> Array:
        """Turns the last axis of `times` from this build's kernels to `parts`.

        A part is a list of sites, and a site a list of anchors. The anchors of a chain share its time evenly.
        """
        clocks = [number for number, kernel in enumerate(self.artifact.kernels) if kernel.config]
        steps = zip(clocks, kernel_steps(self.graph, self.plan.steps), strict=True)
        owned = {anchor: (clock, 1 / len(anchors)) for clock, (_, anchors) in steps for anchor in anchors}
        shares = np.zeros((len(self.artifact.kernels), len(parts)))
        for column, part in enumerate(parts):
            for clock, share in (owned[anchor] for anchors in part for anchor in anchors if anchor in owned):
                shares[clock, column] += share
        shared: Array = np.einsum("...k,kp", times, shares)  # `@` would leave BLAS's threads spinning
        return shared


def reusing_packed(target: Target, own: dict[Hashable, Array]) -> AbstractContextManager[None]:
    """Inside it, builds copy the weights that a living Build has packed. `own` gains theirs."""
    return holding(already_packed, ChainMap(own, *(build.packed for build in _alive if build.plan.target == target)))


def alternate(builds: Sequence[Build], feeds: Sequence[Feeds], seconds: float, rounds: int) -> dict[Build, Array]:
    """Each build's seconds by round, size and kernel, over at least so many seconds and rounds."""
    turns = partial(time_in_rounds, feeds=feeds, seconds=seconds, rounds=rounds)
    return dict(zip(builds, builds[0].device.call(turns, [build.model for build in builds]), strict=True))


def turn_seconds(times: Array) -> float:
    """How long a build with these times holds its device in each round."""
    return float(sum(once * (1 + runs_in_slice(once)) for once in np.median(times.sum(axis=2), axis=0)))
