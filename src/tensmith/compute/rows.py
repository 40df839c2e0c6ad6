"""Savings for formulas that reduce each row and then use the results, as a softmax and a normalisation do."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from dataclasses import replace

from tensmith import sym
from tensmith.compute.formula import Formula
from tensmith.compute.lower import Scope
from tensmith.compute.tensor import Read, Reduce
from tensmith.loops.builder import local, loop
from tensmith.loops.expr import FUNCTIONS, Apply, Const, Expr, Index, postorder, splat
from tensmith.loops.vectors import across_lanes, across_rows
from tensmith.sym import Dim, Symbol

_SHORT_ROW = 16  # vectors; a block of such rows stays in L1, and longer ones hide the latency of their statistics


def short_statistics(formula: Formula, row: Symbol, within: Iterable[Symbol], lanes: int) -> list[Expr]:
    """The reductions of each row and what follows from them alone, in order, if `tabulate` suits them.

    `row` numbers the rows, and the output's axes `within` them change no reduction.
    """
    reductions = [x for x in formula.reductions if row in formula.uses[x]]

    def is_short(x: Reduce) -> bool:
        fixed = not sym.free(*x.extents) and formula.uses[x] <= set(formula.axes)
        return fixed and x in formula.unconditional and formula.runs(x.axes) <= _SHORT_ROW * lanes

    if 2 * formula.extent(row) < lanes or not all(is_short(x) and formula.best_axis(x, lanes) for x in reductions):
        return []
    loops = [(formula.root, frozenset(within)), *((x.body, frozenset(x.axes)) for x in reductions)]
    needed = {x for root, axes in loops for x in formula.invariants(root, axes)}.union(reductions)
    return [x for x in formula.nodes if x in needed and not set(postorder(x)).isdisjoint(reductions)]


def tabulate(scope: Scope, statistics: Iterable[Expr], row: Symbol, first: Dim, count: Dim) -> Scope:
    """A scope that holds the statistics of `count` rows, at most as many as a vector has lanes.

    One short row at a time spends longer on combining lanes, and on scalar roots and logarithms, than on its terms.
    """
    lanes = scope.native_lanes
    for x in statistics:
        if isinstance(x, Reduce):
            square = local(x.dtype, lanes, lanes)
            with loop(count) as i:
                (partial,) = scope.at({row: first + i}).partial(x)
                (square + i * lanes).store(across_lanes(x.combine, partial, lanes))
            values = across_rows(x.combine, [(square + i * lanes).load(lanes) for i in range(lanes)])
        else:
            values = scope.vector(row, first, lanes, count).value(x)
        (table := local(x.dtype, lanes)).store(splat(values, lanes))
        scope = replace(scope, held={**scope.held, x: (table, row - first)})
    return scope


def repeated_terms(formula: Formula, axis: Symbol) -> tuple[Reduce, Expr] | None:
    """A reduction over a row with costly terms, and the part of the result that is its term at `axis` again."""
    outer, others = list(postorder(formula.root)), {x for x in formula.axes if x.last != 0} - {axis}
    for x in formula.reductions:
        costly = isinstance(x.body, Apply) and x.body.op in FUNCTIONS
        if costly and x in outer and x.extents == (axis.last + 1,) and formula.uses[x] == others:
            form = _forms(formula, x.axes[0], axis)
            if again := [y for y in outer if form[y] == form[x.body]]:
                return x, again[0]
    return None


def _forms(formula: Formula, old: Symbol, new: Symbol) -> dict[Expr, int]:
    """Numbers the formula's nodes, alike for those that are the same once `old` is renamed."""
    forms, numbers = dict[Expr, int](), dict[Hashable, int]()
    for x in formula.nodes:
        key: Hashable = x
        match x:
            case Apply():
                key = x.op, x.detail, *(forms[arg] for arg in x.args)
            case Const():
                key = repr(x.value)
            case Index():
                key = sym.substitute(x.dim, {old: new})
            case Read():
                key = x.source, sym.substitute(formula.offsets[x], {old: new})
        forms[x] = numbers.setdefault((x.dtype, key), len(numbers))
    return forms
