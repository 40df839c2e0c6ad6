"""Constant data that is part of a function's object code."""

from collections.abc import Iterable
from dataclasses import dataclass

from tensmith.dtypes import pointer
from tensmith.loops.expr import Address, Expr


@dataclass(frozen=True, eq=False)
class Words(Address):
    """A pointer to these int64 values. `name` only describes them, for whoever reads the loop IR."""

    values: tuple[int, ...]


def words(description: str, values: Iterable[int]) -> Expr:
    return Words(pointer, 1, description, tuple(values))
