"""Finds the picks that make a sum of small tables of costs least."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np

from tensmith.dtypes import Array

V = TypeVar("V", bound=Hashable)

_LARGEST_TABLE = 1 << 17
_SWEEPS = 8


@dataclass(frozen=True, eq=False)
class Table(Generic[V]):
    """A cost for each combination of picks for its variables."""

    variables: tuple[V, ...]
    values: Array  # with an axis for each variable

    def at(self, picks: Mapping[V, int]) -> float:
        return float(self.values[tuple(picks[variable] for variable in self.variables)])

    def over(self, variables: Sequence[V]) -> Array:
        """The values with an axis for each of `variables`, which include the table's own."""
        own = [self.variables.index(x) for x in variables if x in self.variables]
        missing = [axis for axis, x in enumerate(variables) if x not in self.variables]
        return np.expand_dims(self.values.transpose(own), missing)

    def holding(self, variable: V, pick: int) -> Table[V]:
        rest = tuple(x for x in self.variables if x != variable)
        return Table(rest, self.values.take(pick, self.variables.index(variable)))


def cheapest(tables: Sequence[Table[V]], largest: int = _LARGEST_TABLE) -> dict[V, int]:
    """A pick for each variable, by dynamic programming that removes one variable at a time.

    That is exact for chains, trees and residual networks. Where so many branches meet that a table would have more than
    `largest` entries, it becomes a local search: a few variables keep their picks, the others get the best that go with
    those, and each sweep holds other ones.
    """
    sizes = {x: size for table in tables for x, size in zip(table.variables, table.values.shape, strict=True)}
    picks, rng = dict.fromkeys(sizes, 0), np.random.default_rng(0)
    for _ in range(_SWEEPS):
        sweep = _Sweep(tables, sizes)
        picks = sweep.improve(picks, largest, rng)
        if sweep.is_exact:
            break
    return picks


class _Sweep(Generic[V]):
    def __init__(self, tables: Sequence[Table[V]], sizes: Mapping[V, int]) -> None:
        self._sizes, self.is_exact = sizes, True
        self._tables: dict[V, list[Table[V]]] = {variable: [] for variable in sizes}
        for table in tables:
            for variable in table.variables:
                self._tables[variable].append(table)
        self._work = {variable: self._entries(variable) for variable in sizes}

    def improve(self, picks: Mapping[V, int], largest: int, rng: np.random.Generator) -> dict[V, int]:
        replies: dict[V, Table[V]] = {}  # each variable's best pick, given those that were removed after it
        while self._work:
            variable = min(self._work, key=self._work.__getitem__)
            scope = self._scope(variable)
            if self._work[variable] <= largest:
                total = np.asarray(sum(table.over(scope) for table in self._tables[variable]))
                replies[variable] = Table(scope[1:], total.argmin(axis=0))
                self._remove(variable, [Table(scope[1:], total.min(axis=0))])
            else:
                held, self.is_exact = scope[rng.integers(len(scope))], False
                replies[held] = Table((), np.array(picks[held]))
                self._remove(held, [table.holding(held, picks[held]) for table in self._tables[held]])
        found: dict[V, int] = {}
        for variable, reply in reversed(replies.items()):
            found[variable] = int(reply.at(found))
        return found

    def _scope(self, variable: V) -> tuple[V, ...]:
        """The variable, and then those that share a table with it."""
        return tuple(dict.fromkeys([variable, *(x for table in self._tables[variable] for x in table.variables)]))

    def _entries(self, variable: V) -> int:
        return math.prod(self._sizes[x] for x in self._scope(variable))

    def _remove(self, variable: V, replacements: Sequence[Table[V]]) -> None:
        neighbours = self._scope(variable)[1:]
        del self._tables[variable], self._work[variable]
        for other in neighbours:
            kept = [table for table in self._tables[other] if variable not in table.variables]
            self._tables[other] = kept + [table for table in replacements if other in table.variables]
            self._work[other] = self._entries(other)
