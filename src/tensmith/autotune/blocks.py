"""The parts of a model that the finals judge as one."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest

from tensmith.autotune.builds import Choices
from tensmith.autotune.task import Task
from tensmith.dispatch.context import Place
from tensmith.dispatch.workload import Choice
from tensmith.graph import Node


@dataclass(eq=False)
class Block:
    """One task; or a chain's and then those of its groups, whose times cannot be told apart. It may recur."""

    tasks: tuple[Task, ...]
    places: dict[Place, Task] = field(default_factory=dict)
    anchors: list[tuple[Node, ...]] = field(default_factory=list)  # for each time that it occurs

    def part_of(self, choices: Choices) -> Choices:
        return {place: choices[place] for place in self.places if place in choices}

    def offers(self, winners: Mapping[Task, Sequence[Choice]]) -> Iterator[Choices]:
        """The likeliest first. A chain's winner and its groups' were not measured together, so they come apart too."""
        first, *rest = self.tasks
        picks = [(self.tasks, 0), ((first,), 0), (tuple(rest), 0)]
        picks += [(self.tasks, rank) for rank in range(1, max(len(winners[task]) for task in self.tasks))]
        offered: list[Choices] = [{}]
        for tasks, rank in picks:
            chosen = {task: winners[task][: rank + 1][-1] for task in tasks if winners[task]}
            if (offer := {place: chosen[task] for place, task in self.places.items() if task in chosen}) not in offered:
                offered.append(offer)
                yield offer


def find_blocks(tasks: Sequence[Task]) -> list[Block]:
    sites = [(task, site, anchors) for task in tasks for site, anchors in zip(task.sites, task.anchors, strict=True)]
    widest: dict[Node, tuple[Node, ...]] = {}
    members: dict[tuple[Node, ...], dict[Place, Task]] = {}
    for task, site, anchors in sorted(sites, key=lambda x: (-len(x[2]), not x[0].is_chain)):
        for anchor in anchors:
            widest.setdefault(anchor, anchors)
        members.setdefault(widest[anchors[0]], {})[site.query.place] = task
    blocks: dict[tuple[Task, ...], Block] = {}
    for anchors, places in members.items():
        block = blocks.setdefault(key := tuple(places.values()), Block(key))
        block.places |= places
        block.anchors.append(anchors)
    return list(blocks.values())


def lineups(blocks: Sequence[Block], winners: Mapping[Task, Sequence[Choice]]) -> Iterator[Choices]:
    """Every block's first offer, then every block's second, and so on. `winners` beat their defaults, best first."""
    for offers in zip_longest(*(block.offers(winners) for block in blocks)):
        yield {place: choice for offer in offers if offer for place, choice in offer.items()}
