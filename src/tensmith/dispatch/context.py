"""The stack of dispatch contexts, which propose configs to a build."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Self

from tensmith.dispatch.workload import Choice, Workload
from tensmith.target import Target

_stack: ContextVar[tuple[DispatchContext, ...]] = ContextVar("dispatch", default=())


@dataclass(frozen=True)
class Query:
    """Only `workload` and `target` must match a record. The rest ranks records, or tells equal layers apart."""

    workload: Workload
    target: Target
    node: tuple[int, ...]  # its id, after those of the control-flow nodes around it and the numbers of their subgraphs
    epilogue: tuple[str, ...]
    sizes: tuple[int, ...]  # the likely values of the workload's open sizes


class DispatchContext:
    def query(self, query: Query) -> Iterable[Choice]:
        """Proposals, best first. The build takes the first that is valid."""
        raise NotImplementedError

    def __enter__(self) -> Self:
        _stack.set((*_stack.get(), self))
        return self

    def __exit__(self, *_: object) -> None:
        _stack.set(_stack.get()[:-1])


def proposals(query: Query) -> Iterator[Choice]:
    """From the innermost context outwards."""
    for context in reversed(_stack.get()):
        yield from context.query(query)
