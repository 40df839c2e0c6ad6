"""The Plan, as data that can be saved."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any, TypeVar

import xxhash

from tensmith.compute.view import Layout
from tensmith.dispatch.calibration import Calibration
from tensmith.dispatch.inquiry import Answer
from tensmith.dispatch.queries import Place
from tensmith.dispatch.workload import Choice
from tensmith.errors import ConfigError
from tensmith.graph import Graph
from tensmith.kernels.base import Access, Kernel
from tensmith.target import Target

T = TypeVar("T")

REUSES = ("best_fit", "last_freed", "none")


@dataclass(frozen=True)
class Group:
    """Nodes that one kernel computes, by id and in order. Only the last one's results are stored, in `layout`.

    The kernel is the anchor's: it inlines the nodes that feed the anchor, and runs the others as its epilogue. A node
    that only moves indices may be in several groups. An anchor that the Program runs itself has no choice.
    """

    nodes: tuple[int, ...]
    anchor: int
    choice: Choice | None
    layout: Layout | None  # None is row-major
    subplans: tuple[tuple[Step, ...], ...] = ()  # one for each of the anchor's subgraphs
    access: tuple[Access, ...] = ()  # to the anchor's first two inputs, if its kernel works on regions


KernelOf = Callable[[Group], Kernel[Any, Any]]


@dataclass(frozen=True)
class Variant:
    """What runs in a step's place while a node's size is from `first` to `last`, or from `first` up.

    Its steps compute the same nodes, and store the same results in the same layouts. They have no variants themselves.
    """

    node: int  # see `variants.size_of`
    first: int
    last: int | None
    steps: tuple[Step, ...]


@dataclass(frozen=True)
class Step:
    """One group, or several that `chain` runs depth first, each feeding the next a region at a time."""

    groups: tuple[Group, ...]
    chain: Choice | None = None
    fused_reduction: Group | None = None  # a reduction of the result, which each task makes of its own tile
    overwrites: bool = True  # the result takes the memory of a residual that dies in its epilogue, if there is one
    threads: int = 0  # the most that share each of its launches; 0 is all that the call has
    variants: tuple[Variant, ...] = ()  # for ranges of sizes that do not overlap; they share its threads and memory
    shares_launch: bool = False  # with the step before it, and all that share with that one. None needs another

    @property
    def nodes(self) -> list[int]:
        return [i for group in (*self.groups, self.fused_reduction) if group for i in group.nodes]

    @property
    def stored(self) -> list[Group]:
        """The groups whose results are kept."""
        return [self.groups[-1], *([self.fused_reduction] if self.fused_reduction else [])]


def by_launch(items: Iterable[T]) -> list[list[T]]:
    """Steps, or a Program's instructions, with those that share a launch in one list."""
    found: list[list[T]] = []
    for item in items:
        if not (found and getattr(item, "shares_launch", False)):
            found.append([])
        found[-1].append(item)
    return found


@dataclass(frozen=True)
class Placement:
    """How buffers are laid out in the workspace."""

    reuse: str = "best_fit"  # which free slot a new buffer takes: one of REUSES
    stagger: int = 5  # cache lines between slots, since a load waits behind a store with its address modulo 4 KiB
    sizes: Mapping[str, int] = field(default_factory=dict, hash=False)  # of dynamic dimensions, to fit buffers to slots


@dataclass(frozen=True)
class Plan:
    target: Target
    graph: str  # the fingerprint of the simplified graph that the node ids refer to
    steps: tuple[Step, ...]
    placement: Placement = Placement()
    model: str = ""  # the fingerprint of the imported graph
    rewrites: tuple[Answer, ...] = ()  # all that made the simplified graph of that one
    overruled: tuple[Answer, ...] = ()  # the answers that contexts gave the planner, which the steps follow
    calibration: Calibration | None = None  # the weights for its int8 kernels, where samples helped to round them

    @property
    def structure(self) -> dict[Place, Choice]:
        """The answers that contexts gave, as a verdict holds them."""
        return {x.place: x.choice for x in (*self.rewrites, *self.overruled) if not x.is_default}

    def groups(self) -> Iterator[Group]:
        return (group for step in self.steps for group in step.groups)

    def to_json(self) -> dict[str, Any]:
        parts = {name: list(map(asdict, getattr(self, name))) for name in ("steps", "rewrites", "overruled")}
        names = {"graph": self.graph, "model": self.model}
        names |= {"calibration": self.calibration.digest} if self.calibration else {}
        return {"target": self.target.to_json(), **names, **parts, "placement": asdict(self.placement)}

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Plan:
        """The file of its calibration, if it has one, is looked for in the working folder."""
        try:
            target, steps, placement = Target.from_json(data["target"]), _steps(data["steps"]), data["placement"]
            rewrites, overruled = (tuple(map(_answer, data[name])) for name in ("rewrites", "overruled"))
            plan = cls(target, data["graph"], steps, Placement(**placement), data["model"], rewrites, overruled)
            return replace(plan, calibration=Calibration(data["calibration"])) if "calibration" in data else plan
        except (KeyError, TypeError, ValueError) as error:
            raise ConfigError(f"this is not a saved plan: {error!r}") from None


def _answer(data: dict[str, Any]) -> Answer:
    return Answer(Place(**data["place"] | {"node": ()}), _choice(data["choice"]), data["node_name"])


def _choice(data: dict[str, Any]) -> Choice:
    """A Plan's choices have no ranges, since those have become variants."""
    return replace(Choice(**data), ranges=())


def _steps(data: list[dict[str, Any]]) -> tuple[Step, ...]:
    return tuple(map(_step, data))


def _step(data: dict[str, Any]) -> Step:
    chain, reduction = data["chain"] and _choice(data["chain"]), data["fused_reduction"]
    groups = tuple(map(_group, data["groups"]))
    variants = tuple(Variant(**x | {"steps": _steps(x["steps"])}) for x in data["variants"])
    resources = {name: data[name] for name in ("overwrites", "threads", "shares_launch")}
    return Step(groups, chain, reduction and _group(reduction), variants=variants, **resources)


def _group(data: dict[str, Any]) -> Group:
    layout = data["layout"] and replace(Layout(**data["layout"]), order=tuple(data["layout"]["order"]))
    choice = data["choice"] and _choice(data["choice"])
    subplans, access = tuple(map(_steps, data["subplans"])), tuple(map(Access, data["access"]))
    return Group(tuple(data["nodes"]), data["anchor"], choice, layout, subplans, access)


def fingerprint_weights(graph: Graph) -> str:
    """A hash of the values of the graph's constants."""
    digest = xxhash.xxh3_64()
    for data in (x.data for node in graph.walk() for x in node.inputs if x.data is not None):
        digest.update(data.ravel("K").view("u1").data)
    return digest.hexdigest()
