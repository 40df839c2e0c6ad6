"""Python's garbage collector, around a build. A node and its outputs refer to each other, so only it frees a graph."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_ALLOCATIONS = 200_000  # between collections
_MANY_BYTES = 32 << 20


@contextmanager
def seldom_collecting() -> Iterator[None]:
    """A build makes millions of small objects, and the usual threshold spends a third of its time on them."""
    usual = gc.get_threshold()
    if not 0 < usual[0] < _ALLOCATIONS:  # the program, or another build, has seen to it
        yield
        return
    gc.set_threshold(_ALLOCATIONS)
    try:
        yield
    finally:
        gc.set_threshold(*usual)


def free_graphs(weight_bytes: int) -> None:
    """A process that only serves may never collect again, and would keep the weights of dead graphs for good."""
    if weight_bytes >= _MANY_BYTES:
        gc.collect()
