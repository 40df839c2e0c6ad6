"""The places in a Plan where there is something to choose, as the tuner sees them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tensmith import kernels
from tensmith.compute.view import Layout
from tensmith.dispatch.context import Query
from tensmith.dispatch.workload import Choice
from tensmith.graph import Graph, Value
from tensmith.kernels.base import Problem, Space
from tensmith.kernels.generic import Generic
from tensmith.plan.ir import Step


@dataclass(frozen=True, eq=False)
class Site:
    query: Query
    graph: Graph  # the graph or subgraph that holds its nodes
    layouts: Mapping[Value, Layout]  # of that graph's stored values
    spaces: Callable[[], Sequence[tuple[Choice, Space]]]  # each implementation's default and knobs, the default first
    steps: Callable[[Choice], tuple[Step, ...]]  # what runs its nodes under a choice, or ConfigError


def spaces_of(problem: Problem[Any]) -> list[tuple[Choice, Space]]:
    """The generic kernel never beats one that was written for the operator."""
    first, *others = kernels.kernels_for(problem)
    rivals = [first, *(kernel for kernel in others if kernel is not Generic)]
    return [(kernels.default_choice(problem, kernel), kernel.space(problem)) for kernel in rivals]
