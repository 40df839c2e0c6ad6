"""The places in a Plan where there is something to choose, as the tuner sees them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tensmith import kernels
from tensmith.compute.view import Layout
from tensmith.dispatch.context import Query
from tensmith.dispatch.workload import Choice
from tensmith.graph import Graph, Node, Value
from tensmith.kernels.base import Problem, Space
from tensmith.kernels.generic import Generic
from tensmith.plan.ir import Step

_TASK_KNOBS = ("task_", "by_")


@dataclass(frozen=True, eq=False)
class Site:
    query: Query
    graph: Graph  # the graph or subgraph that holds its nodes
    layouts: Mapping[Value, Layout]  # of that graph's stored values
    spaces: Callable[[], Sequence[tuple[Choice, Space]]]  # each implementation's default and knobs, the default first
    steps: Callable[[Choice], tuple[Step, ...]]  # what runs its nodes under a choice, or ConfigError

    def anchors(self, choice: Choice) -> tuple[Node, ...]:
        return tuple(self.graph.nodes[group.anchor] for step in self.steps(choice) for group in step.groups)

    def within(self, chained: Step) -> Site:
        """The site of one of a chain's groups, as the whole chain. It is the chain's knobs that cut it into tasks."""

        def steps(choice: Choice) -> tuple[Step, ...]:
            (own,) = self.steps(choice)[0].groups
            return (Step(tuple(own if x.anchor == own.anchor else x for x in chained.groups), chained.chain),)

        def spaces() -> list[tuple[Choice, Space]]:
            return [
                (default, {knob: values for knob, values in space.items() if not knob.startswith(_TASK_KNOBS)})
                for default, space in self.spaces()
            ]

        return replace(self, spaces=spaces, steps=steps)


def spaces_of(problem: Problem[Any]) -> list[tuple[Choice, Space]]:
    """The generic kernel never beats one that was written for the operator."""
    first, *others = kernels.kernels_for(problem)
    rivals = [first, *(kernel for kernel in others if kernel is not Generic)]
    return [(kernels.default_choice(problem, kernel), kernel.space(problem)) for kernel in rivals]
