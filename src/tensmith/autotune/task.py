"""The distinct things in a model that can be tuned."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from tensmith.autotune.excerpt import Excerpt
from tensmith.dispatch.history import ApplyChoices
from tensmith.dispatch.queries import Place
from tensmith.dispatch.records import Machine, Setting
from tensmith.dispatch.space import ConfigSpace
from tensmith.dispatch.workload import Choice, Workload
from tensmith.errors import ConfigError, InputError
from tensmith.graph import Graph, Kind, Node
from tensmith.kernels import chain, estimated_cycles, instantiate
from tensmith.kernels.base import Problem, likely_size
from tensmith.plan import Step
from tensmith.plan.planner import likely_sizes, plan_and_sites, problem_of
from tensmith.plan.sites import Site
from tensmith.sym import Symbol
from tensmith.target import Target, get_target
from tensmith.target.description import FP32, INT8
from tensmith.te.schedules.operators import TemplateCall
from tensmith.te.schedules.templates import Dispatcher, find_template

NamedSizes = Mapping[str, int]

# Of a whole model in each precision, as parts of its outputs.
USUAL_ERRORS = {
    FP32: 4e-5, "int16": 2e-3, "bf16": 6e-3, "int8_weights": 1e-2, INT8: 2e-2, "int7": 4e-2, "int4_weights": 1e-1,
}  # fmt: skip
_LEEWAY = 5  # for one layer's worst result


@dataclass(frozen=True, eq=False, repr=False)
class Task:
    """One workload with one epilogue, and all the places in a model where it runs."""

    setting: Setting
    sites: tuple[Site, ...]
    sizes: tuple[Mapping[Symbol, int], ...]  # to measure at
    footprint: int  # the bytes that one run of the whole model goes through
    _estimates: dict[Choice, float] = field(default_factory=dict, init=False)

    @property
    def workload(self) -> Workload:
        return self.setting.workload

    @property
    def name(self) -> str:
        return self.workload.op

    @property
    def target(self) -> Target:
        return self.sites[0].query.target

    @property
    def count(self) -> int:
        return len(self.sites)

    @property
    def is_chain(self) -> bool:
        return self.workload.op == chain.NAME

    @cached_property
    def config_space(self) -> ConfigSpace:
        """Its first defaults are a build's, for typical sizes. Those for the sizes that are measured follow them."""
        measured = self.sizes if any(self.setting.sizes) else ()
        return ConfigSpace(space for sizes in (None, *measured) for space in self.sites[0].spaces(sizes))

    @property
    def default(self) -> Choice:
        return self.config_space.defaults[0]

    @cached_property
    def anchors(self) -> tuple[tuple[Node, ...], ...]:
        """For each site, the anchors of the groups that are timed with it."""
        return tuple(site.anchors(self.default) for site in self.sites)

    @property
    def flops(self) -> float:
        """Operations of the plain algorithm at all its sites together, averaged over the sizes."""
        total = sum(node.op.flops(*(x.type for x in node.inputs)) for anchors in self.anchors for node in anchors)
        return sum(likely_size(total, sizes) for sizes in self.sizes) / len(self.sizes)

    @property
    def flop(self) -> float:
        """The operations at one site, under AutoTVM's name."""
        return self.flops / self.count

    @property
    def tolerance(self) -> float:
        """How far a candidate may be from the definition, as a part of the largest output."""
        return _LEEWAY * max(USUAL_ERRORS[precision] for precision in (FP32, *self.target.precisions))

    def precision_of(self, choice: Choice) -> str:
        """The precision that a valid choice multiplies in. A chain leaves that to its groups."""
        if self.is_chain:
            return FP32
        return instantiate(problem_of(_anchor(self.sites[0]), self.target), choice).precision

    def estimate(self, choice: Choice) -> float | None:
        """The choice's time over the default's by the kernels' estimates, or None where those do not tell.

        May raise ConfigError if the choice is not valid.
        """
        if self.is_chain:
            return None
        own, default = (self._cycles(x) + self._cycles_beside for x in (choice, self.default))
        return own / default if 0 < min(own, default) <= max(own, default) < math.inf else None

    def _cycles(self, choice: Choice) -> float:
        if choice not in self._estimates:
            self._estimates[choice] = sum(estimated_cycles(problem, choice) for problem in self._problems)
        return self._estimates[choice]

    @cached_property
    def _problems(self) -> list[Problem[Any]]:
        return [problem_of(_anchor(self.sites[0]), self.target, sizes) for sizes in self.sizes]

    @cached_property
    def _cycles_beside(self) -> float:
        """Of the other kernels in its chain, which are timed with it."""
        nodes, own = self.sites[0].graph.nodes, _anchor(self.sites[0])
        groups = (group for step in self.sites[0].steps(self.default) for group in step.groups)
        others = [(nodes[x.anchor], x.choice) for x in groups if x.choice and nodes[x.anchor] is not own]
        return sum(estimated_cycles(problem_of(node, self.target, x), y) for node, y in others for x in self.sizes)

    @cached_property
    def excerpt(self) -> Excerpt:
        return Excerpt(self.sites[0], self.default)

    def steps(self, choice: Choice) -> tuple[Step, ...] | None:
        """What the choice comes to in a Plan, or None if it is not valid."""
        try:
            return self.sites[0].steps(choice)
        except ConfigError:
            return None

    def completed(self, choice: Choice) -> Choice | None:
        """The choice as a build takes it, with the knobs that an older record lacks. None if it is not valid."""
        try:
            return self.sites[0].completed(choice)
        except ConfigError:
            return None

    def instantiate(self, choice: Choice) -> Any:
        """What its template returns under the choice. Raises ConfigError if that is not valid."""
        if not isinstance(call := _anchor(self.sites[0]).op, TemplateCall):
            raise InputError(f"{self.workload} is no template's task, so it has no schedule; compile under ApplyConfig")
        return call.instantiate(choice)

    def __repr__(self) -> str:
        return f"<Task {self.setting}, {self.count} in the model>"


def create(
    name: str | Dispatcher,
    args: Sequence[object] = (),
    target: str | Target | None = None,
    *,
    threads: int | None = None,
    sizes: NamedSizes | Sequence[NamedSizes] | None = None,
) -> Task:
    """The task of calling a template with these arguments. `sizes` say where to measure its dynamic dimensions."""
    machine = get_target(target, threads)
    tasks = extract_tasks(find_template(name).graph(args, machine), machine, checked_sizes(sizes))
    if not tasks:
        raise InputError(f"the result of {name} has no elements, so there is nothing to tune")
    return tasks[0]


def checked_sizes(sizes: NamedSizes | Sequence[NamedSizes] | None) -> list[NamedSizes]:
    several = [sizes or {}] if isinstance(sizes, Mapping | None) else sizes
    if not isinstance(several, list | tuple) or not all(isinstance(x, Mapping) for x in several):
        raise InputError(f"sizes must be a list of dicts, each from dynamic dimensions to their sizes, not {sizes!r}")
    return list(several) or [{}]


def extract_tasks(
    graph: Graph,
    target: Target,
    sizes: Sequence[NamedSizes],
    ops: Collection[str] | None = None,
    structure: Mapping[Place, Choice] | None = None,
) -> list[Task]:
    """The tasks of a simplified graph that is planned with these answers, in the order that they first run."""
    values = tuple(likely_sizes(graph, x) for x in sizes)
    found: dict[Setting, list[Site]] = {}
    for site in _sites(graph, target, structure):
        query = site.query
        if ops is None or query.workload.op in ops:
            first = site.anchors(site.spaces()[0][0])[0] if query.workload.op == chain.NAME else _anchor(site)
            if any(likely_size(first.output.type.size, x) < 1 for x in values):
                continue
            dynamic_sizes = [n for x in first.inputs for n in x.shape if not isinstance(n, int)]
            shapes = tuple(dict.fromkeys(tuple(likely_size(n, x) for n in dynamic_sizes) for x in values))
            found.setdefault(Setting(query.workload, query.epilogue, shapes, Machine.of(target)), []).append(site)
    footprint = _footprint(graph, values[0])
    return [Task(setting, tuple(places), values, footprint) for setting, places in found.items()]


def _sites(graph: Graph, target: Target, structure: Mapping[Place, Choice] | None) -> Iterator[Site]:
    """The sites that have a definition to check against. A group that runs in a chain is measured in that chain."""
    with ApplyChoices({}, structure):
        plan, sites = plan_and_sites(graph, target)
    steps = {anchor: step for step, anchors in kernel_steps(graph, plan.steps) for anchor in anchors}
    for site in sites:
        if site.query.workload.op == chain.NAME:
            yield site
        elif (anchor := _anchor(site)).op.kind != Kind.OPAQUE and anchor in steps:  # a fused reduction has no kernel
            yield site.within(steps[anchor]) if steps[anchor].chain else site


def _anchor(site: Site) -> Node:
    return site.graph.nodes[site.query.node[-1]]


def kernel_steps(graph: Graph, steps: Sequence[Step]) -> Iterator[tuple[Step, list[Node]]]:
    """Each step that has a kernel, with its anchors, in the order of the clocks."""
    for step in steps:
        anchors = [graph.nodes[group.anchor] for group in step.groups]
        if step.groups[-1].choice:
            yield step, anchors
        for subgraph, subplan in zip(anchors[-1].subgraphs, step.groups[-1].subplans, strict=True):
            yield from kernel_steps(subgraph, subplan)


def _footprint(graph: Graph, sizes: Mapping[Symbol, int]) -> int:
    """The bytes that one run goes through: the weights, except tables that are only looked into, and two buffers."""
    nodes = list(graph.walk())
    weights = {x: x.data.nbytes for n in nodes if n.op.kind != Kind.GATHER for x in n.inputs if x.data is not None}
    activations = (likely_size(x.type.size, sizes) * x.dtype.size for node in nodes for x in node.outputs)
    return sum(weights.values()) + 2 * max(activations, default=0)
