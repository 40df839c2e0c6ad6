"""What a tuning run takes over from earlier ones: measured costs, a structure, and a verdict to beat."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from tensmith.autotune.task import Task
from tensmith.dispatch import log as logs
from tensmith.dispatch.bundled import bundled_verdicts
from tensmith.dispatch.queries import Place
from tensmith.dispatch.records import Machine, Verdict
from tensmith.dispatch.workload import Choice
from tensmith.graph import Graph
from tensmith.target import Target
from tensmith.target.description import FP32
from tensmith.target.measured_costs import MeasuredCosts


@dataclass(frozen=True)
class KnownRecords:
    records: Sequence[logs.Record]
    uses_bundled: bool  # where those have no verdict

    def measured_costs(self, graph: Graph, target: Target) -> MeasuredCosts | None:
        """Costs that made a model slower are measured again, since noise may have been why. So are partial ones."""
        verdict = logs.verdict_for_costs(self.records, Machine.of(target), graph.imported)
        if verdict and verdict.uses_measured_costs and verdict.machine.threads == target.cores:
            return None if not (costs := verdict.measured_costs) or costs.is_partial else costs
        return None

    def structure(self, graph: Graph, target: Target) -> Mapping[Place, Choice]:
        """That of the verdict to beat, which all builds keep."""
        verdict = self.verdict_or_bundled(Machine.of(target), graph.imported)
        return verdict.structure if verdict else {}

    def verdict(self, machine: Machine, model: str, graph: str = "", weights: str = "") -> Verdict | None:
        """The latest on the model with these fingerprints."""
        return _latest(self.records, machine, model, graph, weights)

    def verdict_or_bundled(self, machine: Machine, model: str, graph: str = "", weights: str = "") -> Verdict | None:
        own = self.verdict(machine, model, graph, weights)
        return own or _latest(bundled_verdicts() if self.uses_bundled else (), machine, model, graph, weights)


def _latest(records: Iterable[logs.Record], machine: Machine, model: str, graph: str, weights: str) -> Verdict | None:
    """A mixed run may start from fp32."""
    machines = [x for x in (machine, replace(machine, precision=FP32)) if x.serves(machine)]
    verdicts = (x for x in records if isinstance(x, Verdict) and not x.is_placeholder)
    found = (x for x in verdicts if x.is_on(model, graph) and x.machine in machines)
    return max(found, key=lambda x: (x.weights == weights, x.machine == machine, x.timestamp), default=None)


def usable_choices(verdict: Verdict, tasks: Sequence[Task]) -> Iterator[tuple[Place, Choice]]:
    """Those that are valid in these tasks. Another, such as one in bf16, would go unchecked."""
    for task in tasks:
        for query in (site.query for site in task.sites):
            if (given := verdict.choice_for(query)) and (choice := task.completed(given)):
                yield query.place, choice
