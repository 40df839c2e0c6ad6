"""Searches a model's structure before its configs: rewrites, fusions, chains, and the threads for a launch."""

from __future__ import annotations

import time
from collections.abc import Sequence

from tensmith import compiler
from tensmith.autotune.accuracy import SameOutputs
from tensmith.autotune.baseline import Baseline, challenged
from tensmith.autotune.builds import Build, Choices, alternate
from tensmith.autotune.flips import Flips, winning_answers
from tensmith.autotune.journal import Journal
from tensmith.autotune.measure import Measurer
from tensmith.autotune.replicas import Replicas, replicas_of
from tensmith.autotune.structure import find_questions
from tensmith.dispatch.history import ApplyChoices
from tensmith.dispatch.records import Verdict
from tensmith.errors import TensmithError
from tensmith.graph import Graph
from tensmith.runtime.executable import Feeds

_REWRITING_SHARE, _PLANNING_SHARE = 0.04, 0.1  # of the budget
_PROFILED_ROUNDS = 3


def restructured(
    graph: Graph, baseline: Baseline, feeds: Sequence[Feeds], check: SameOutputs, measurer: Measurer, journal: Journal,
    earlier: Verdict | None,
) -> tuple[Baseline, Replicas | None]:  # fmt: skip
    """The best baseline found, and replicas of it. A verdict's structure stays, since its choices were made for it."""
    if measurer.local_builders is None or (earlier and (earlier.choices or earlier.structure)):
        return baseline, replicas_of(baseline.build, feeds, check, measurer, journal.budget)
    search = _Restructuring(graph, baseline, feeds, check, journal)
    search.try_rewrites()
    if replicas := replicas_of(search.baseline.build, feeds, check, measurer, journal.budget):
        search.try_plans(replicas)
    return search.baseline, replicas


class _Restructuring:
    """Replaces `baseline` with builds of the imported `graph` that have other answers, if those are faster."""

    def __init__(
        self, graph: Graph, baseline: Baseline, feeds: Sequence[Feeds], check: SameOutputs, journal: Journal
    ) -> None:
        self._graph, self.baseline, self._feeds, self._check, self._journal = graph, baseline, feeds, check, journal
        self._surveyed: tuple[Baseline, Flips] | None = None

    def try_rewrites(self) -> None:
        deadline, seconds = self._deadline(_REWRITING_SHARE), self.baseline.build.seconds / 2
        for flip in self._flips().rewrites if time.monotonic() + seconds < deadline else ():
            if (begun := time.monotonic()) + seconds < deadline:
                self._try(flip.answers, is_rewrite=True)
                seconds = time.monotonic() - begun

    def try_plans(self, replicas: Replicas) -> None:
        deadline = self._deadline(_PLANNING_SHARE)
        if time.monotonic() + 2 * replicas.least_seconds > deadline:
            return
        if answers := winning_answers(self._flips().planned, replicas, deadline):
            self._try(answers, is_rewrite=False)
            replicas.follow(self.baseline.build)

    def _deadline(self, share: float) -> float:
        return min(time.monotonic() + share * self._journal.budget, self._journal.deadline)

    def _flips(self) -> Flips:
        if self._surveyed is None or self._surveyed[0] is not self.baseline:
            build = self.baseline.build
            questions = find_questions(self._graph, build.plan.target, build.plan.structure)
            times = alternate([build], self._feeds, 0, _PROFILED_ROUNDS)[build]
            self._surveyed = self.baseline, Flips(build, times, questions, self._journal.source)
        return self._surveyed[1]

    def _try(self, answers: Choices, is_rewrite: bool) -> None:
        """The planner's answers have already won on their clocks, so the whole model only must not lose."""
        self._journal.tell("building")
        old = self.baseline.build
        target, structure = old.plan.target, {**old.plan.structure, **answers}
        try:
            with ApplyChoices({}, structure):
                graph = compiler.prepare(self._graph, target) if is_rewrite else old.graph
            build = Build(graph, target, {}, old.device, structure, old.plan.calibration)
            if not self._check.accepts(build):
                return
        except TensmithError:  # such as a tensor that is too large without a rewrite
            return
        self.baseline = challenged(self.baseline, build, self._feeds, self._journal.budget, needs_gain=is_rewrite)
