"""What a build asks the dispatch contexts, and how a log names where it asked."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from tensmith.dispatch.space import ConfigSpace, Knobs
from tensmith.dispatch.workload import Choice, Workload
from tensmith.target import Target


@dataclass(frozen=True)
class Place:
    """Where in a model something is chosen. It stays the same whatever passes do to the rest of the model."""

    op: str  # the name of the workload's operator
    workload: str  # its fingerprint; empty in a verdict of an earlier release, which goes by `node` alone
    origin: int  # see `Node.origin`
    occurrence: int  # among the nodes with that origin and operator
    node: tuple[int, ...] = field(default=(), compare=False)  # as in a Query, so for one simplified graph only


@dataclass(frozen=True)
class Query:
    """What a build asks the dispatch contexts for each node that has a config.

    Only `workload` and `target` must match a record. The rest ranks records, or tells equal layers apart.
    """

    workload: Workload
    target: Target
    node: tuple[int, ...]  # its id, after those of the control-flow nodes around it and the numbers of their subgraphs
    epilogue: tuple[str, ...]
    sizes: tuple[int, ...]  # the likely values of the workload's dynamic dimensions
    graph: str = ""  # the fingerprint of the simplified graph, which `node` refers to
    weights: str = ""  # and that of its constants, in a build of int8 or mixed precision
    key: Any = field(default=None, compare=False)  # where a dispatcher is called, what its function returned
    model: str = ""  # the fingerprint of the graph as it was imported
    origin: int = 0
    occurrence: int = 0

    @property
    def place(self) -> Place:
        return Place(self.workload.op, self.workload.fingerprint, self.origin, self.occurrence, self.node)


@dataclass(frozen=True, kw_only=True)
class Question(Query):
    """A choice of a build's structure, such as whether to make a rewrite. The workload's `op` says which.

    `graph` is empty while the model is still being simplified.
    """

    default: Choice
    knobs: Knobs = field(compare=False)  # the values worth measuring
    node_name: str = field(default="", compare=False)  # that of the model's node, if it has one

    @property
    def config_space(self) -> ConfigSpace:
        return ConfigSpace([(self.default, self.knobs)])
