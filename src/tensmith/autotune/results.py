"""What tuning a model reports, as it goes and at the end."""

from __future__ import annotations

from dataclasses import dataclass

from tensmith.autotune.blocks import Block
from tensmith.dispatch.records import Trial, Verdict
from tensmith.dispatch.workload import Choice
from tensmith.model import Model
from tensmith.plan import Plan
from tensmith.runtime.artifact import Artifact


@dataclass(frozen=True)
class Progress:
    stage: str  # "building", "quantizing", "searching", "verifying" or "done"
    seconds: float
    budget: float
    trials: int
    untuned_seconds: float | None = None
    expected_seconds: float | None = None  # if the best trials so far hold in the model


@dataclass(frozen=True)
class Gain:
    """One block's seconds in a run of the model."""

    block: Block
    choices: tuple[Choice, ...]  # those that are not defaults
    untuned_seconds: float
    tuned_seconds: float


@dataclass(frozen=True)
class Roof:
    """What the machine that measured can do in a second."""

    flops: float
    bytes: float  # read, over as much memory as the model goes through


@dataclass(frozen=True, repr=False)
class Tuning:
    plan: Plan
    artifact: Artifact
    verdict: Verdict
    trials: tuple[Trial, ...]  # those of this run
    gains: tuple[Gain, ...]
    history: tuple[Progress, ...]
    roof: Roof

    @property
    def untuned_seconds(self) -> float:
        return self.verdict.untuned_seconds

    @property
    def tuned_seconds(self) -> float:
        return self.verdict.tuned_seconds

    def __repr__(self) -> str:
        times = f"{self.untuned_seconds * 1e3:.3g} ms to {self.tuned_seconds * 1e3:.3g} ms"
        return f"<Tuning from {times} in {len(self.trials)} trials{', on a noisy machine' * self.verdict.is_noisy}>"


class TunedModel(Model):
    """`verdict` says what tuning gained, how certain that is, and under a tolerance, what it costs in accuracy."""

    def __init__(self, tuning: Tuning) -> None:
        super().__init__(tuning.artifact, tuning.plan.target.cores)
        self.verdict = tuning.verdict
