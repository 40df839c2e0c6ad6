"""Makes the Plan for a graph, from the active dispatch contexts and each kernel's defaults."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from tensmith import kernels
from tensmith.compute.view import Layout
from tensmith.dispatch.context import Query, proposals
from tensmith.dispatch.workload import Choice
from tensmith.errors import ConfigError
from tensmith.graph import Graph, Node, Value
from tensmith.kernels.base import Problem, likely_size
from tensmith.ops.control import Control, ReadSizes
from tensmith.plan.fusion import Draft, fuse, leave_unfused
from tensmith.plan.ir import Group, Plan, Step, fingerprint
from tensmith.plan.layouts import choose_layout
from tensmith.runtime.samples import typical_sizes
from tensmith.sym import Symbol
from tensmith.target import Target


def make_plan(graph: Graph, target: Target, sizes: Mapping[str, int] | None = None, fusion: bool = True) -> Plan:
    """`graph` is a simplified one. `sizes` are the likeliest values of its open dimensions."""
    return Plan(target, fingerprint(graph), _Planner(target, likely_sizes(graph, sizes), fusion).steps(graph, ()))


def likely_sizes(graph: Graph, sizes: Mapping[str, int] | None = None) -> dict[Symbol, int]:
    by_name = typical_sizes(graph.input_specs, sizes)
    return {dim: by_name[dim.name] for x in graph.inputs for dim in x.shape if isinstance(dim, Symbol)}


def problem_of(node: Node, target: Target, sizes: Mapping[Symbol, int] | None = None) -> Problem[Any]:
    inputs, outputs = (tuple(value.type for value in values) for values in (node.inputs, node.outputs))
    return Problem(node.op, inputs, outputs, tuple(x.data is not None for x in node.inputs), target, sizes or {})


@dataclass(frozen=True)
class _Planner:
    target: Target
    sizes: Mapping[Symbol, int]
    fusion: bool

    def steps(self, graph: Graph, path: tuple[int, ...]) -> tuple[Step, ...]:
        drafts = fuse(graph, partial(likely_size, sizes=self.sizes)) if self.fusion else leave_unfused(graph)
        layouts: dict[Value, Layout] = {}
        return tuple(Step((self._group(graph, draft, path, layouts),)) for draft in drafts)

    def _group(self, graph: Graph, draft: Draft, path: tuple[int, ...], layouts: dict[Value, Layout]) -> Group:
        nodes, anchor = tuple(graph.ids[node] for node in draft.nodes), graph.ids[draft.anchor]
        if isinstance(draft.anchor.op, Control | ReadSizes):
            subplans = (self.steps(inner, (*path, anchor, i)) for i, inner in enumerate(draft.anchor.subgraphs))
            return Group(nodes, anchor, None, None, tuple(subplans))
        problem = problem_of(draft.anchor, self.target, self.sizes)
        epilogue = tuple(node.op.name for node in draft.nodes if graph.ids[node] > anchor)
        open_sizes = tuple(problem.likely(n) for x in problem.inputs for n in x.shape if not isinstance(n, int))
        choice = _choose(problem, Query(problem.workload, self.target, (*path, anchor), epilogue, open_sizes))
        layout = choose_layout(graph, draft, kernels.instantiate(problem, choice).layout(), layouts)
        if layout:
            layouts[draft.result.output] = layout
        return Group(nodes, anchor, choice, layout)


def _choose(problem: Problem[Any], query: Query) -> Choice:
    for choice in proposals(query):
        with suppress(ConfigError):
            kernels.instantiate(problem, choice)
            return choice
    return kernels.default_choice(problem)
