"""The distinct things in a model that can be tuned."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from tensmith.autotune.cut import Cut
from tensmith.dispatch.context import FallbackContext, Place
from tensmith.dispatch.records import Machine, Setting
from tensmith.dispatch.space import ConfigSpace
from tensmith.dispatch.workload import Choice, Workload
from tensmith.errors import ConfigError, InputError
from tensmith.graph import Graph, Kind
from tensmith.kernels.base import likely_size
from tensmith.plan.planner import likely_sizes, plan_and_sites
from tensmith.plan.sites import Site
from tensmith.sym import Symbol
from tensmith.target import Target

Sizes = Mapping[str, int]


@dataclass(frozen=True, eq=False, repr=False)
class Task:
    """One workload with one epilogue, and all the places in a model where it runs."""

    setting: Setting
    sites: tuple[Site, ...]
    sizes: tuple[Mapping[Symbol, int], ...]  # to measure at
    footprint: int  # the bytes that one run of the whole model goes through

    @property
    def workload(self) -> Workload:
        return self.setting.workload

    @property
    def target(self) -> Target:
        return self.sites[0].query.target

    @property
    def count(self) -> int:
        return len(self.sites)

    @property
    def places(self) -> list[Place]:
        return [site.query.place for site in self.sites]

    @cached_property
    def anchors(self) -> list[tuple[int, ...]]:
        """Of the groups that it runs, wherever it runs."""
        steps = ((site.query.node[:-1], step) for site in self.sites for step in site.steps(self.default))
        return [(*path, group.anchor) for path, step in steps for group in step.groups]

    @cached_property
    def config_space(self) -> ConfigSpace:
        return ConfigSpace(self.sites[0].spaces())

    @property
    def default(self) -> Choice:
        return self.config_space.defaults[0]

    @cached_property
    def cut(self) -> Cut:
        return Cut(self.sites[0], self.default)

    def is_valid(self, choice: Choice) -> bool:
        try:
            self.sites[0].steps(choice)
        except ConfigError:
            return False
        return True

    def __repr__(self) -> str:
        return f"<Task {self.setting}, {self.count} in the model>"


def checked_sizes(sizes: Sizes | Sequence[Sizes] | None) -> list[Sizes]:
    several = [sizes or {}] if isinstance(sizes, Mapping | None) else sizes
    if not isinstance(several, list | tuple) or not all(isinstance(x, Mapping) for x in several):
        raise InputError(f"sizes must be a list of dicts, each from open dimensions to their sizes, not {sizes!r}")
    return list(several) or [{}]


def extract_tasks(
    graph: Graph, target: Target, sizes: Sequence[Sizes], ops: Collection[str] | None = None
) -> list[Task]:
    """From a simplified graph, in the order that they first run."""
    values = tuple(likely_sizes(graph, x) for x in sizes)
    with FallbackContext(silent=True):
        _, sites = plan_and_sites(graph, target)
    found: dict[Setting, list[Site]] = {}
    for site in sites:
        query, anchor = site.query, site.graph.nodes[site.query.node[-1]]
        if anchor.op.kind != Kind.OPAQUE and (ops is None or query.workload.op in ops):
            open_sizes = [n for x in anchor.inputs for n in x.shape if not isinstance(n, int)]
            shapes = tuple(dict.fromkeys(tuple(likely_size(n, x) for n in open_sizes) for x in values))
            found.setdefault(Setting(query.workload, query.epilogue, shapes, Machine.of(target)), []).append(site)
    footprint = _footprint(graph, values[0])
    return [Task(setting, tuple(places), values, footprint) for setting, places in found.items()]


def _footprint(graph: Graph, sizes: Mapping[Symbol, int]) -> int:
    """The weights, but for tables that are only looked into; and the activations, which reuse two or so buffers."""
    nodes = list(graph.walk())
    weights = {x: x.data.nbytes for n in nodes if n.op.kind != Kind.GATHER for x in n.inputs if x.data is not None}
    activations = (likely_size(x.type.size, sizes) * x.dtype.size for node in nodes for x in node.outputs)
    return sum(weights.values()) + 2 * max(activations, default=0)
