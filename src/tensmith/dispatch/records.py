"""What tuning finds: trials of single workloads, and verdicts on whole models."""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

from tensmith.dispatch.calibration import Calibration
from tensmith.dispatch.queries import Place, Query
from tensmith.dispatch.workload import Choice, Workload
from tensmith.messages import counted
from tensmith.target import Target
from tensmith.target.description import FP32, MIXED
from tensmith.target.measured_costs import MeasuredCosts

LEAST_GAIN = 0.02  # a smaller one may be noise, so the default keeps its place
MOST_NOISE = 0.03  # more in the last comparison could hide a gain that is worth having


@dataclass(frozen=True)
class Machine:
    """As much of a target as decides whether a record applies to it."""

    cpu: str
    architecture: str
    vector_bytes: int
    threads: int
    precision: str = FP32  # that the build asked for

    @classmethod
    def of(cls, target: Target) -> Machine:
        first, *others = target.precisions or [FP32]
        precision = MIXED if first == FP32 and others else first
        return cls(target.cpu, target.architecture, target.vector_bytes, target.cores, precision)

    def fits(self, other: Machine) -> bool:
        """Configs describe register tiles, so they carry over where the registers are the same."""
        return (self.architecture, self.vector_bytes) == (other.architecture, other.vector_bytes)

    def serves(self, build: Machine) -> bool:
        """Whether a record from this machine may apply to a build for that one.

        A record neither lowers a build's precision nor raises it. A mixed build starts from fp32.
        """
        return self.fits(build) and (self.precision, build.precision) in {(build.precision,) * 2, (FP32, MIXED)}

    def distance(self, other: Machine) -> tuple[bool, bool, float]:
        """For sorting records by how well they suit the other machine, the best first."""
        return self.precision != other.precision, self.cpu != other.cpu, abs(math.log(self.threads / other.threads))

    def __str__(self) -> str:
        text = f"{self.cpu}, {counted(self.threads, 'thread')}"
        return text if self.precision == FP32 else f"{text}, {self.precision}"


@dataclass(frozen=True)
class Setting:
    """What a trial was measured for. Only trials of one setting can be compared."""

    workload: Workload
    epilogue: tuple[str, ...]
    sizes: tuple[tuple[int, ...], ...]  # the workload's dynamic dimensions, for each shape that it ran at
    machine: Machine

    def __str__(self) -> str:
        return " + ".join([str(self.workload), *self.epilogue])


@dataclass(frozen=True)
class Trial:
    """One choice, measured in turn with the default. Seconds drift from run to run; `relative` does not."""

    setting: Setting
    choice: Choice
    is_default: bool
    costs: tuple[float, ...] = ()  # seconds, for each repeat
    relative: float | None = None  # its time over the default's
    error: str | None = None  # "invalid", "build", "run", "crash", "timeout" or "wrong"
    message: str = ""
    timestamp: float = field(default_factory=time.time)

    @property
    def seconds(self) -> float:
        return statistics.median(self.costs) if self.costs else math.inf

    @property
    def score(self) -> float:
        """Its time over the default's, with a handicap of LEAST_GAIN. Lower is better, and the default has 1."""
        if self.error or self.relative is None:
            return math.inf
        return 1.0 if self.is_default else self.relative / (1 - LEAST_GAIN)


@dataclass(frozen=True)
class Accuracy:
    """How far the outputs are from those of the fp32 build."""

    tolerance: float
    error: float  # on the samples that steered the search
    held_out_error: float | None  # on the others; None if the log does not say
    metric: str = "max"
    held_out: int = 0  # the number of those samples, or 0 if the log does not say

    def __str__(self) -> str:
        text = f"Error by {self.metric} for a tolerance of {self.tolerance:g}: {self.error:.2g}"
        return text if self.held_out_error is None else f"{text}; on held-out samples, {self.held_out_error:.2g}"


@dataclass(frozen=True)
class Option:
    """The fastest build that tuning to a tolerance found with so small an error."""

    ratio: float  # of its time to the untuned one's
    error: float
    held_out_error: float
    choices: Mapping[Place, Choice] = field(hash=False, repr=False)


@dataclass(frozen=True)
class Verdict:
    """The choices that made one whole model faster. Every place that it does not name keeps its default."""

    graph: str  # the fingerprint of the simplified graph that was measured
    machine: Machine
    choices: Mapping[Place, Choice] = field(hash=False)
    sizes: tuple[Mapping[str, int], ...] = field(hash=False)  # the dynamic dimensions, for each shape that it ran at
    untuned_seconds: float
    tuned_seconds: float
    timestamp: float = field(default_factory=time.time)
    accuracy: Accuracy | None = None  # if it was tuned to a tolerance
    weights: str = ""  # the fingerprint of those that its error was measured with, or that it calibrated
    workloads: frozenset[str] = frozenset()  # the fingerprints of its model's; empty if the log does not say
    model: str = ""  # the fingerprint of the imported graph; empty if the log does not say
    structure: Mapping[Place, Choice] = field(default_factory=dict, hash=False)  # its answers to Questions
    noise: float = 0.0  # how far the ratio of its two times may be off
    measured_costs: MeasuredCosts | None = None  # what its run measured of the machine
    uses_measured_costs: bool = False  # whether its build was planned with that, which is so unless that was slower
    options: tuple[Option, ...] = ()  # under a tolerance: its own build and others, the most accurate first
    calibration: Calibration | None = None  # of their int8 layers

    def within(self, tolerance: float) -> Verdict:
        """With the choices of its fastest build whose error is no larger. Those may be none, which leaves fp32."""
        option = next((x for x in reversed(self.options) if x.error <= tolerance), Option(1, 0, 0, {}))
        if (accuracy := self.accuracy) is None or option.error <= accuracy.error <= tolerance:
            return self
        accuracy = replace(accuracy, tolerance=tolerance, error=option.error, held_out_error=option.held_out_error)
        seconds = self.untuned_seconds * option.ratio
        return replace(self, choices=option.choices, tuned_seconds=seconds, accuracy=accuracy)

    @property
    def is_noisy(self) -> bool:
        return self.noise > MOST_NOISE

    @property
    def doubt(self) -> str:
        """What the noise leaves open, as a sentence. Empty if the machine was quiet enough."""
        if not self.is_noisy:
            return ""
        if self.tuned_seconds < self.untuned_seconds:
            return f"The machine was noisy (±{self.noise:.0%}). The gain is real, but its size is uncertain"
        kept = "earlier result stays" if self.choices or self.structure else "defaults stay"
        return (
            f"The machine was too noisy for a verdict (±{self.noise:.0%}), so the {kept}. "
            "Tune again with the same log while it is idle, or for longer"
        )

    def is_on(self, model: str, graph: str) -> bool:
        """Either fingerprint will do: a new pass changes the simplified graph, and a new frontend the imported one."""
        return graph == self.graph or (model == self.model and bool(model))

    def choice_for(self, query: Query) -> Choice | None:
        place = self._place_for(query)
        return self.choices.get(place) if place else None

    def unmatched(self, queries: Iterable[Query], questioned: Collection[Place]) -> list[Place]:
        """Its places that a build does not have, given all that the build asked."""
        found = {*map(self._place_for, queries), *questioned}
        return [place for place in (*self.choices, *self.structure) if place not in found]

    def _place_for(self, query: Query) -> Place | None:
        return self._by_node.get((query.node, query.workload.op)) if query.graph == self.graph else query.place

    @cached_property
    def _by_node(self) -> dict[tuple[tuple[int, ...], str], Place]:
        return {(place.node, place.op): place for place in self.choices}

    @property
    def is_placeholder(self) -> bool:
        """Whether it stands for a tuning run that has not ended.

        It proposes nothing, and keeps builds from using that run's trials, which nothing has verified.
        """
        return not (self.timestamp or self.choices or self.structure)
