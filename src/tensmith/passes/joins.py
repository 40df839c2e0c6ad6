"""Keeps concatenations narrow: the time to compile a kernel grows faster than its number of inputs."""

from tensmith import ops
from tensmith.graph import Value
from tensmith.graph.rewrite import Site
from tensmith.ops.indexing import Concat

_WIDEST = 32


def nest_wide_concat(site: Site) -> Value | None:
    """concat(many) -> concat(concat(some), concat(some more), ...)"""
    if not isinstance(site.op, Concat) or len(site.inputs) <= _WIDEST:
        return None
    starts = range(0, len(site.inputs), _WIDEST)
    return ops.concat([ops.concat(site.inputs[i : i + _WIDEST], site.op.axis) for i in starts], site.op.axis)


RULES = (nest_wide_concat,)
