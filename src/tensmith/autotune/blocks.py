"""The parts of a model whose time can be told apart: layers, and blocks of equal layers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from tensmith.autotune.builds import Choices
from tensmith.autotune.task import Task
from tensmith.graph import Node, Value
from tensmith.plan import Group
from tensmith.plan.sites import Site


@dataclass(frozen=True, eq=False)
class Layer:
    """One group of a Plan; or a run of groups that may be chained, and then the chain's task and site come first."""

    tasks: tuple[Task, ...]
    sites: tuple[Site, ...]  # one for each task

    @cached_property
    def groups(self) -> list[Group]:
        """Its groups under the default configs."""
        return [group for step in self.sites[0].steps(self.tasks[0].default) for group in step.groups]

    @property
    def anchors(self) -> tuple[Node, ...]:
        return tuple(self.sites[0].graph.nodes[group.anchor] for group in self.groups)

    @property
    def nodes(self) -> list[Node]:
        return [self.sites[0].graph.nodes[i] for group in self.groups for i in group.nodes]

    @property
    def reads(self) -> list[Value]:
        nodes = self.nodes
        return list(dict.fromkeys(x for node in nodes for x in node.inputs if x.node not in nodes))

    @property
    def result(self) -> Value:
        return self.nodes[-1].outputs[0]


@dataclass(frozen=True)
class Block:
    """Layers with the same tasks, such as the repeats of one convolution."""

    layers: tuple[Layer, ...]

    @property
    def tasks(self) -> tuple[Task, ...]:
        return self.layers[0].tasks

    @property
    def anchors(self) -> list[tuple[Node, ...]]:
        return [layer.anchors for layer in self.layers]

    def part_of(self, choices: Choices) -> Choices:
        places = (site.query.place for layer in self.layers for site in layer.sites)
        return {place: choices[place] for place in places if place in choices}


def find_layers(tasks: Sequence[Task]) -> list[Layer]:
    sites = [(task, site, anchors) for task in tasks for site, anchors in zip(task.sites, task.anchors, strict=True)]
    widest: dict[Node, tuple[Node, ...]] = {}
    members: dict[tuple[Node, ...], dict[Site, Task]] = {}
    for task, site, anchors in sorted(sites, key=lambda x: (not x[0].is_chain, x[1].query.node)):
        for anchor in anchors:
            widest.setdefault(anchor, anchors)
        members.setdefault(widest[anchors[0]], {})[site] = task
    return [Layer(tuple(found.values()), tuple(found)) for found in members.values()]


def find_blocks(layers: Sequence[Layer]) -> list[Block]:
    equal: dict[tuple[Task, ...], list[Layer]] = {}
    for layer in layers:
        equal.setdefault(layer.tasks, []).append(layer)
    return [Block(tuple(found)) for found in equal.values()]
