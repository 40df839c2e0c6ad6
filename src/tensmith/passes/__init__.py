"""Rewrites from graph to graph that help on every target."""

from tensmith.graph import Graph
from tensmith.graph.rewrite import rewrite
from tensmith.passes import (
    algebra,
    attention,
    borders,
    branches,
    constants,
    enlarging,
    gathers,
    halves,
    joins,
    reductions,
    siblings,
    slices,
    views,
)
from tensmith.passes.quant import integers, lookup_tables, requantization, weight_only
from tensmith.target import Target

_MODULES = (algebra, branches, enlarging, attention, views, gathers, reductions, borders, joins)
_RULES = [rule for module in _MODULES for rule in module.RULES]
_MOST_ROUNDS = 6


def simplify(graph: Graph, target: Target | None = None) -> Graph:
    """Applies every rule until none fits. Rebuilding also folds constants, merges equal nodes and drops dead ones.

    The result is right on any target. `target` picks the quickest form of a quantised model, and whether 16-bit
    floats are rounded between operators.
    """
    if integers.is_quantized(graph):
        graph = rewrite(graph, [*integers.rules(target), *weight_only.rules(target)])[0]
        graph = rewrite(
            graph, [integers.release, integers.fill_words, requantization.requantize, *lookup_tables.rules(target)]
        )[0]
    graph = constants.fold_tables(graph)
    if not (target and target.gpu):
        graph = halves.keep_float32(graph)
    graph = slices.hoist_slices(graph)
    for _ in range(_MOST_ROUNDS):
        graph, changed = rewrite(graph, [*_RULES, views.activation_rule(graph)])
        if not changed:
            break
    return rewrite(graph, [siblings.merging_rule(graph)])[0]
