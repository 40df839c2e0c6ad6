"""Chooses how each stored value lies in memory. A kernel that needs another layout converts as it reads."""

import math
from collections.abc import Mapping
from dataclasses import replace

from tensmith import sym
from tensmith.compute.formula import Formula, likely_extent
from tensmith.compute.schedule import axes_by_spacing
from tensmith.compute.tensor import Tensor
from tensmith.compute.view import Layout
from tensmith.dtypes import pointer
from tensmith.graph import Graph, Kind, Value
from tensmith.graph.inline import Inliner
from tensmith.kernels.base import CACHE_LINE
from tensmith.loops.builder import Pointer
from tensmith.loops.expr import const
from tensmith.ops.views import Transpose
from tensmith.plan.fusion import Draft

_CONFLICTING_PITCH = 1024  # rows a multiple of this apart share a few of L1's sets


def choose_layout(graph: Graph, draft: Draft, wanted: Layout | None, layouts: Mapping[Value, Layout]) -> Layout | None:
    """`wanted` is the kernel's own wish. None is row-major, as the caller's arrays are."""
    if draft.anchor.op.kind == Kind.OPAQUE:
        return None
    value = draft.result.output
    if value in graph.outputs:
        layout = wanted
    else:
        layout = _with_pitch(graph, value, wanted or _like_inputs(draft, layouts))
    return None if layout is None or (layout.is_row_major(value.shape) and not wanted) else layout


def _like_inputs(draft: Draft, layouts: Mapping[Value, Layout]) -> Layout:
    """The order of axes in which the group reads the most memory in sequence."""
    value = draft.result.output
    if not any(isinstance(node.op, Transpose) or any(x in layouts for x in node.inputs) for node in draft.nodes):
        return Layout.row_major(value.rank)

    def stored(x: Value) -> Tensor:
        layout = layouts.get(x, Layout.row_major(x.rank))
        return layout.view(Pointer(const(0, pointer), x.dtype), x.shape).tensor()

    with sym.fresh_names():
        formula = Formula(Inliner(draft.nodes, stored)[value])
        votes: dict[tuple[int, ...], int] = {}
        for read, offset in formula.offsets.items():
            if all(axis in sym.free(offset) or axis.last == 0 for axis in formula.axes):
                order = axes_by_spacing(offset, formula.axes)
                votes[order] = votes.get(order, 0) + math.prod(map(likely_extent, formula.uses[read]))
    # On a tie the rearranged order wins, since some kernel asked for it.
    plain = Layout.row_major(value.rank)
    best = max(votes, key=lambda order: (votes[order], not Layout(order).is_row_major(value.shape)), default=None)
    return plain if best is None else Layout(best)


def _with_pitch(graph: Graph, value: Value, layout: Layout) -> Layout:
    """A register tile reads several rows in step, so they should not compete for a cache set."""
    run = value.shape[layout.order[-1]] if layout.order else 1
    conflicts = isinstance(run, int) and run * value.dtype.size % _CONFLICTING_PITCH == 0 and run != value.type.size
    if conflicts and not layout.block and _feeds_heavy(graph, value):
        return replace(layout, pad=CACHE_LINE // value.dtype.size)
    return layout


def _feeds_heavy(graph: Graph, value: Value, depth: int = 3) -> bool:
    """Directly, or through views that keep the innermost run whole."""
    for user in graph.users[value]:
        if user.op.kind == Kind.HEAVY:
            return True
        if user.op.kind == Kind.VIEW and depth and _feeds_heavy(graph, user.output, depth - 1):
            return True
    return False
