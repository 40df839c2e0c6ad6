"""Unique names that depend only on the work in hand, so that the same kernel always comes out as the same text."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from tensmith.sym.algebra import Dim, Symbol, symbol

_scoped: ContextVar[Iterator[int] | None] = ContextVar("names", default=None)
_unscoped = itertools.count()


@contextmanager
def fresh_names() -> Iterator[None]:
    """Numbers names from zero, unless a block around it already does. They must not meet another block's names."""
    token = _scoped.set(_scoped.get() or itertools.count())
    try:
        yield
    finally:
        _scoped.reset(token)


def fresh_name(prefix: str) -> str:
    counter = _scoped.get()
    return f"{prefix}_{next(_unscoped)}" if counter is None else f"{prefix}{next(counter)}"


def fresh_symbol(prefix: str, first: Dim, last: Dim, source: object = None) -> Symbol:
    # The source keeps it apart from a model's dimension that happens to have the same name.
    return symbol(fresh_name(prefix), first, last, fresh_symbol if source is None else source)
